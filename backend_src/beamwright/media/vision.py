"""The half of a vision-language model that the engine leaves out: processor and vision tower."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, Idefics3Processor, LlavaProcessor

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError, GenerationError
from beamwright.models.loading import decoder_path
from beamwright.models.support import (
    failures_as,
    longest_sequence,
    read_supported_config,
    without_warnings,
)
from beamwright.models.weights.formats import forget_quantization
from beamwright.worker.devices import choose_device
from beamwright.worker.hardware import choose_dtype

# SmolVLM's own processor lays images out as Idefics3's does, but needs torchvision for video.
_PROCESSORS: Mapping[str, Any] = {
    "idefics3": Idefics3Processor,
    "smolvlm": Idefics3Processor,
    "llava": LlavaProcessor,
}
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True, eq=False)
class PreparedImage:
    token_ids: np.ndarray
    """What takes the image's place in a prompt. Each image token in it stands for one row."""
    tower_inputs: Mapping[str, Tensor]


class VisionModel:
    """For one thread at a time."""

    def __init__(self, config: EngineConfig) -> None:
        model_config = read_supported_config(
            config.model, config.trust_remote_code, config.revision
        )
        if model_config.model_type not in _PROCESSORS:
            raise ConfigError(
                f"Cannot serve {config.model} ({model_config.model_type}) with the multimodal "
                f"pipeline: the vision-language architectures served are {', '.join(_PROCESSORS)}."
            )
        text_config = model_config.text_config
        self.vocab_size: int = text_config.vocab_size
        self.hidden_size: int = text_config.hidden_size
        self.max_seq_len = config.max_seq_len or longest_sequence(text_config)
        self.image_token_id: int = model_config.image_token_id
        with failures_as(f"Cannot load the image processor of {config.model}"):
            self._processor = _PROCESSORS[model_config.model_type].from_pretrained(
                config.model,
                revision=config.revision,
                trust_remote_code=config.trust_remote_code,
                backend="pil",
            )
            self.image_token: str = self._processor.image_token
            if self.image_token_id not in self.prepare(Image.new("RGB", (64, 8))).token_ids:
                raise ValueError(f"{self.image_token} is not the model's image token.")
        self.bos_token_id: int | None = self._processor.tokenizer.bos_token_id
        self._device = choose_device(config.device)
        self._dtype = choose_dtype(config.dtype, self._device, model_config)
        with failures_as(f"Cannot load the vision tower of {config.model}"):
            self._tower = _load_tower(config, model_config, self._device, self._dtype)

    def prepare(self, image: Image.Image) -> PreparedImage:
        outputs = self._processor(
            images=[image], text=self.image_token, add_special_tokens=False, return_tensors="pt"
        )
        tower_inputs = {name: outputs[name] for name in outputs if name not in _TEXT_OUTPUTS}
        return PreparedImage(outputs["input_ids"][0].int().numpy(), tower_inputs)

    @torch.inference_mode()
    def embed(self, image: PreparedImage) -> np.ndarray:
        """Float32 `[rows, hidden_size]`."""
        inputs = {
            name: tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
            for name, tensor in image.tower_inputs.items()
        }
        (rows,) = self._tower.get_image_features(**inputs, return_dict=True).pooler_output
        if len(rows) != (num_tokens := np.count_nonzero(image.token_ids == self.image_token_id)):
            raise GenerationError(
                f"The model's files disagree: its vision tower gives {len(rows)} rows for an "
                f"image, and its processor writes {num_tokens} tokens."
            )
        return rows.float().cpu().numpy()


def _load_tower(
    config: EngineConfig, model_config: Any, device: torch.device, dtype: torch.dtype
) -> Any:
    """The decoder's layers, which are most of the checkpoint, are never read."""
    model_config = copy.deepcopy(model_config)
    model_config.text_config.num_hidden_layers = 0
    forget_quantization(model_config)
    loader: Any = AutoModelForImageTextToText
    with without_warnings():
        whole, report = loader.from_pretrained(
            config.model,
            revision=config.revision,
            config=model_config,
            dtype=dtype,
            trust_remote_code=config.trust_remote_code,
            output_loading_info=True,
        )
    if report["missing_keys"]:  # transformers fills these with random numbers.
        raise ValueError(f"its checkpoint lacks {min(report['missing_keys'])}.")
    held = dict(whole.named_modules())
    for layer, _, part in (name.rpartition(".") for name in report["unexpected_keys"]):
        if part.startswith("weight_scale") and layer in held and layer != "lm_head":
            raise ValueError(f"{layer} is quantized, which only the language model may be.")
    whole.set_submodule(decoder_path(whole), nn.Identity())
    return whole.model.to(device).eval()
