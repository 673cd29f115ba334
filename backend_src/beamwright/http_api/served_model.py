"""What this server must know of the model behind Triton."""

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from beamwright.errors import ConfigError
from beamwright.http_api.chat.template import ChatTemplate
from beamwright.http_api.errors import ApiError
from beamwright.http_api.settings import OpenAISettings
from beamwright.models.generation_config import GenerationSettings, SamplingDefaults
from beamwright.models.whisper import Whisper
from beamwright.text.tokenizer import Tokenizer

CORE_MODEL = "tensorrt_llm"
IMAGE_ENTRY_POINT = "tensorrt_llm_bls"

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    entry_point: str
    """The Triton model that takes token ids."""
    takes_images: bool
    adapters: tuple[str, ...]
    has_lora_dir: bool = False
    """Whether adapters can load and unload, so that `adapters` may have changed since the start."""
    tokenizer: Tokenizer
    template: ChatTemplate | None
    reasoning_end: str | None
    max_seq_len: int | None = None
    """Known only where the server was given one."""
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    """The checkpoint's, which go before OpenAI's."""
    has_encoder: bool = False
    whisper: Whisper | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def load(
        cls,
        settings: OpenAISettings,
        core_parameters: Mapping[str, str],
        entry_point: str = CORE_MODEL,
        takes_images: bool = False,
    ) -> "ServedModel":
        source = settings.tokenizer or core_parameters.get("tokenizer_dir")
        if not source:
            raise ConfigError("Triton's core model names no tokenizer_dir. Give --tokenizer.")
        revision = None if settings.tokenizer else core_parameters.get("revision") or None
        # Whether to run a model's code on this machine is not for the remote server to say.
        try:
            tokenizer = Tokenizer.load(source, settings.trust_remote_code, revision)
        except ConfigError as error:
            advice = "" if settings.tokenizer else " If Triton read a folder, give --tokenizer."
            raise ConfigError(f"{error}{advice}") from error
        tokenizer.token_bytes(0)  # Builds the table of tokens now, not during a request.
        if takes_images and (template := _processors_template(source, revision)):
            tokenizer.pretrained.chat_template = template
        if settings.chat_template:
            tokenizer.pretrained.chat_template = settings.chat_template
        if isinstance(template := tokenizer.pretrained.chat_template, str):
            # transformers keeps a byte-order mark, which would then start every prompt.
            tokenizer.pretrained.chat_template = template.removeprefix("\ufeff")
        defaults, generation = SamplingDefaults(), GenerationSettings.read(source, revision)
        if core_parameters.get("generation_config") == "auto":
            defaults = generation.sampling_defaults()
        chat = ChatTemplate(tokenizer) if tokenizer.pretrained.chat_template else None
        if chat and chat.markers and not (settings.reasoning_end or chat.form.answer_header):
            logger.warning(
                "The chat template ends reasoning with %s. With --reasoning-end auto, "
                "/v1/chat/completions returns it as reasoning_content.",
                chat.markers.end,
            )
        return cls(
            name=settings.served_model_name or core_parameters.get("tokenizer_dir") or source,
            entry_point=entry_point,
            takes_images=takes_images,
            adapters=tuple(json.loads(core_parameters.get("loras") or "{}")),
            has_lora_dir=bool(core_parameters.get("lora_dir")),
            tokenizer=tokenizer,
            template=chat,
            max_seq_len=int(core_parameters.get("max_seq_len") or 0) or None,
            reasoning_end=settings.reasoning_end or None,
            defaults=defaults,
            has_encoder=generation.has_encoder,
            whisper=Whisper.of(generation, tokenizer),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.adapters)

    def adapter_for(self, name: str | None) -> str | None:
        """The LoRA adapter that a request's `model` chooses, if any."""
        if name in self.adapters:
            return name
        if name and name != self.name:
            raise ApiError(
                404,
                f"There is no model {name[:256]!r}. This server has {', '.join(self.names)}.",
                param="model",
                code="model_not_found",
            )
        return None


def _processors_template(source: str, revision: str | None) -> str | dict[str, str] | None:
    """A vision model may keep its template in a file that its tokenizer does not read."""
    from transformers.processing_utils import ProcessorMixin

    return ProcessorMixin.get_processor_dict(source, revision=revision)[0].get("chat_template")
