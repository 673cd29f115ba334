"""The model `lora_adapters`, which every pipeline gains with `lora_dir`."""

from collections.abc import Iterable

from beamwright.fields import LIST, SCALAR
from beamwright.triton_backend.config.model_configs import Model, python_model
from beamwright.triton_backend.config.tensors import TensorSpec

ADAPTERS_MODEL = "lora_adapters"
ENGINES_KEY = "engine_model_names"
NAMES = TensorSpec("lora_names", "STRING", LIST)
_INPUTS = (
    *(TensorSpec(name, "STRING", SCALAR) for name in ("action", "lora_name", "lora_path")),
    TensorSpec("load_inplace", "BOOL", SCALAR),
)


def adapters_model(pipeline: Iterable[Model]) -> Model:
    cores = ",".join(model.config["name"] for model in pipeline if model.module == "core")
    return python_model(ADAPTERS_MODEL, "lora_adapters", {ENGINES_KEY: cores}, _INPUTS, [NAMES])
