"""Settings fixed when the OpenAI server starts."""

from dataclasses import dataclass, field

from beamwright import field_checks
from beamwright.errors import ConfigError, InvalidRequestError

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class OpenAISettings:
    triton_url: str = "127.0.0.1:8001"
    """Triton's gRPC address."""
    triton_api_key: str | None = field(default=None, repr=False)
    triton_ca_certs: str | None = None
    triton_server_name: str | None = None
    metrics_url: str | None = None
    host: str = "127.0.0.1"
    port: int = 9000
    api_key: str | None = field(default=None, repr=False)
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    allowed_origins: tuple[str, ...] = ()
    shutdown_delay_seconds: int = 0
    reasoning_end: str | None = None
    """The text that closes the model's reasoning: every chat request's trigger, or `AUTO`."""
    chat_template: str | None = field(default=None, repr=False)
    """A template's text, in place of the model's own."""
    served_model_name: str | None = None
    tokenizer: str | None = None
    """A hub name or a folder. By default, the one that Triton's core model names."""
    trust_remote_code: bool = False
    request_log: str = "text"

    def __post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise ConfigError("The API key must not be empty, nor start or end with white space.")
        try:
            field_checks.word("reasoning_end", self.reasoning_end or "")
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None
