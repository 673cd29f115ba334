# Each target sets up what it needs in .venv. ARGS goes to its command:
#   make serve ARGS="--model openai-community/gpt2"

BIN := .venv/bin
# The tests start hundreds of processes, and without bytecode each would compile its imports.
unexport PYTHONDONTWRITEBYTECODE
IS_SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))
PYTHON ?= $(shell for python in python3 python3.11 python3.12; do \
	$$python -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$python && break; done)

define new_environment
	@$(or $(PYTHON),false) -c '$(IS_SUPPORTED)' || { \
		echo 'Beamwright needs Python 3.11 or 3.12. Name one: make PYTHON=/path/to/python'; exit 1; }
	test -x $(@D)/bin/pip || $(PYTHON) -m venv --clear $(@D)
endef

.PHONY: install serve test lint bench bench-peers gpu-check soak schemas schemas-sweep architectures
.PHONY: test-all bench-formats templates frameworks load router-check chart-check install-check

install: .venv/.installed

serve: install
	@exec $(BIN)/beamwright serve $(ARGS)

# Two processes: most tests keep only one core busy. ARGS=-n0 runs them in one.
test: install
	$(BIN)/python -m pytest -n2 --dist=loadgroup -m 'not extended' $(ARGS)

test-all: install
	$(BIN)/python -m pytest -n2 --dist=loadgroup $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m scripts.bench $(ARGS)

# SEQ2SEQ=no leaves out translation and speech.
bench-peers: install .venv-peers/.installed .venv-vllm/.installed
	$(BIN)/python -m scripts.bench.serving --peers .venv-peers --vllm .venv-vllm $(ARGS)
	$(if $(filter no,$(SEQ2SEQ)),,$(BIN)/python -m scripts.bench.seq2seq --peers .venv-peers)

bench-formats: install .venv-formats/.installed
	$(BIN)/python -m scripts.bench.formats --tools .venv-formats $(ARGS)

# Installs nothing, so that it runs offline on a machine that has its own torch.
gpu-check:
	$(if $(wildcard .venv/.installed),$(BIN)/python,python3) -m scripts.gpu_check $(ARGS)

soak: install
	$(BIN)/python -m scripts.soak $(ARGS)

architectures: install
	$(BIN)/python -m scripts.architectures $(ARGS)

schemas: install
	$(BIN)/python -m scripts.schemas $(ARGS)

schemas-sweep: install
	SCHEMA_SEEDS=2000 $(BIN)/python -m pytest tests/text/test_random_schemas.py $(ARGS)

templates: install
	$(BIN)/python -m scripts.templates $(ARGS)

frameworks load: %: install .venv-%/.installed
	$(BIN)/python -m scripts.clients $@ .venv-$@ $(ARGS)

install-check: install
	$(BIN)/python -m pytest deploy/checks/test_install.py $(ARGS)

router-check: install .venv-router/.installed
	$(BIN)/python -m pytest deploy/checks/test_router*.py $(ARGS)

# In a network of its own, since a pod has fixed ports and listens on every interface.
chart-check: install .venv-router/.installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(BIN)/python -m pytest deploy/checks/test_chart*.py $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	$(new_environment)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

.venv-peers/.installed: scripts/bench/peers-requirements.txt
	$(new_environment)
	$(@D)/bin/pip install --requirement $<
	$(@D)/bin/pip uninstall --yes torchvision nncf openvino-telemetry
	@touch $@

.venv-vllm/.installed: scripts/bench/vllm-requirements.txt
	$(new_environment)
	$(@D)/bin/pip install --requirement $<
	$(@D)/bin/pip uninstall --yes torchvision torchaudio torchcodec
	@touch $@

.venv-formats/.installed: scripts/bench/formats-requirements.txt
	$(new_environment)
	$(@D)/bin/pip install --requirement $<
	@touch $@

.venv-frameworks/.installed .venv-load/.installed: .venv-%/.installed: scripts/clients/%-requirements.txt
	$(new_environment)
	$(@D)/bin/pip install --requirement $<
	@touch $@

.venv-router/.installed: deploy/router-requirements.txt
	$(new_environment)
	$(@D)/bin/pip install --requirement $<
	@touch $@
