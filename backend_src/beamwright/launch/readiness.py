"""Makes Triton say that it is not ready, while its models go on serving.

Triton has no switch for that. But it is ready only while every model of its repository has
loaded, and it can watch the repository for new models.
"""

from pathlib import Path

NOTICING_SECONDS = 3
_MODEL = "shutting_down"
_CONFIG = """backend: "python"
input { name: "in" data_type: TYPE_BOOL dims: 1 }
output { name: "out" data_type: TYPE_BOOL dims: 1 }
"""


def watch_repository(repository: Path) -> list[str]:
    """Returns Triton's flags for it. From here on, a change in a model's folder reloads it."""
    for code in repository.glob("*/1/model.py"):
        # With a file of this name in the way, Python writes no bytecode there.
        code.with_name("__pycache__").touch()
    return ["--model-control-mode=poll", "--repository-poll-secs=1"]


def withdraw(repository: Path) -> None:
    """Adds a model that has no version to load."""
    draft = repository.with_name(_MODEL)
    draft.mkdir()
    (draft / "config.pbtxt").write_text(_CONFIG)
    draft.rename(repository / _MODEL)
