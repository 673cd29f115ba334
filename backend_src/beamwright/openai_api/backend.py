"""The Triton server behind the routes, which may come up later than they do."""

import asyncio

from beamwright.openai_api.errors import ApiError
from beamwright.openai_api.served_model import ServedModel
from beamwright.openai_api.settings import OpenAISettings
from beamwright_client import AsyncClient, UnavailableError

CORE_MODEL = "tensorrt_llm"
_POLL_SECONDS = 0.2


class Backend:
    def __init__(self, settings: OpenAISettings) -> None:
        self._settings = settings
        self._model: ServedModel | None = None
        self.client = AsyncClient(settings.triton_url)

    @property
    def model(self) -> ServedModel:
        if self._model is None:
            raise self._not_ready()
        return self._model

    async def connect(self) -> None:
        """Waits for Triton for as long as it takes, then loads its model's tokenizer."""
        while (parameters := await self._core_parameters()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        self._model = await asyncio.to_thread(ServedModel.load, self._settings, parameters)

    async def check_health(self) -> None:
        if self._model is None or not await self.client.is_ready():
            raise self._not_ready()

    async def _core_parameters(self) -> dict[str, str] | None:
        try:
            if await self.client.is_ready():
                return await self.client.model_parameters(CORE_MODEL)
        except UnavailableError:
            pass
        return None

    def _not_ready(self) -> ApiError:
        url = self._settings.triton_url
        return ApiError(503, f"Triton's {CORE_MODEL} model at {url} is not ready.")
