"""The Triton server behind the routes, which may come up later, or come back with another model."""

import asyncio
import logging
from contextlib import suppress
from typing import NamedTuple

from beamwright.errors import ConfigError
from beamwright.http_api.errors import ApiError
from beamwright.http_api.served_model import CORE_MODEL, ServedModel
from beamwright.http_api.settings import OpenAISettings
from beamwright.triton_backend.config.model_configs import RENAMED_CORE
from beamwright_client import AccessError, AsyncClient, ClientError

_ENGINES_BY_ENTRY_POINT = {
    RENAMED_CORE: RENAMED_CORE,
    CORE_MODEL: CORE_MODEL,
    "disaggregated_serving_bls": "context",
}
"""The models that take token ids, each with the one whose config names the tokenizer."""
_IMAGE_ENCODER = "multimodal_encoders"
_POLL_SECONDS = 0.2
_WATCH_SECONDS = 1
"""The pause between checks of a Triton that is up. No restart is this quick."""

logger = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    model: ServedModel
    parameters: dict[str, str]
    """The engine's, from which `model` was loaded."""


class Backend:
    def __init__(self, settings: OpenAISettings) -> None:
        self._settings = settings
        self._loaded: _Loaded | None = None
        self._loading = asyncio.Lock()
        self._first_checkpoint: tuple[str, str] | None = None
        self.client = AsyncClient(
            settings.triton_url,
            api_key=settings.triton_api_key,
            ca_certs=settings.triton_ca_certs,
            server_name=settings.triton_server_name,
        )
        self.is_stopping = False

    async def model(self) -> ServedModel:
        """Asks Triton each time: another model would take this one's token ids with no error."""
        if loaded := self._loaded:
            engine = _ENGINES_BY_ENTRY_POINT[loaded.model.entry_point]
            if await self._parameters_of(engine) == loaded.parameters:
                return loaded.model
            if self._loaded is loaded:
                self._loaded = None
        # Unlike the question of readiness, this one tells a failure of TLS from a server's absence.
        await self._parameters_of(CORE_MODEL)
        await self._require_ready()
        async with self._loading:
            self._loaded = self._loaded or await self._load()
            return self._loaded.model

    async def follow(self) -> None:
        """Notices a restart between requests, after which the same path may hold other files.

        Raises only if the first model that it finds cannot be served.
        """
        complaint = None
        while True:
            try:
                with suppress(ApiError):
                    await self.model()
            except ConfigError as error:
                if self._first_checkpoint is None:
                    raise
                if str(error) != complaint:
                    complaint = str(error)
                    logger.error(complaint)
            await asyncio.sleep(_WATCH_SECONDS if self._loaded else _POLL_SECONDS)

    async def check_health(self) -> None:
        if self.is_stopping:
            raise ApiError(503, "The server is shutting down.")
        await self.model()
        await self._require_ready()

    async def _require_ready(self) -> None:
        if not await self.client.is_ready():
            raise self._not_ready()

    async def _load(self) -> _Loaded:
        for entry_point, engine in _ENGINES_BY_ENTRY_POINT.items():
            if (parameters := await self._parameters_of(engine)) is not None:
                checkpoint = parameters.get("tokenizer_dir", ""), parameters.get("revision", "")
                if self._settings.tokenizer and self._first_checkpoint not in (None, checkpoint):
                    raise ConfigError(
                        f"Triton now serves {checkpoint[0]}, but --tokenizer was given for another "
                        "model or revision. Start the OpenAI routes again with the new tokenizer."
                    )
                takes_images = await self._parameters_of(_IMAGE_ENCODER) is not None
                model = await asyncio.to_thread(
                    ServedModel.load, self._settings, parameters, entry_point, takes_images
                )
                self._first_checkpoint = self._first_checkpoint or checkpoint
                return _Loaded(model, parameters)
        raise self._not_ready()

    async def _parameters_of(self, name: str) -> dict[str, str] | None:
        """The parameters of a Triton model's config, or None if there is no such model."""
        try:
            return await self.client.model_parameters(name)
        except AccessError as error:
            raise ConfigError(f"{self._settings.triton_url} cannot be used. {error}") from None
        except ClientError:
            return None

    def _not_ready(self) -> ApiError:
        url = self._settings.triton_url
        return ApiError(503, f"Triton's {CORE_MODEL} model at {url} is not ready.")
