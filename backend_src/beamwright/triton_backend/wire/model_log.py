"""Which of a request's hops through the models logs it: the one that answers its client."""

import os
from typing import Any

import triton_python_backend_utils as pb_utils

from beamwright.triton_backend.config.tensors import RECEIVED_AT
from beamwright.triton_backend.request_log import (
    FORM_VARIABLE,
    ROUTES_PREFIX_VARIABLE,
    RequestLog,
)

ENSEMBLE = "ensemble"


class ModelLog:
    """The log of this process's model instance. Triton gives each instance its own process."""

    lines: RequestLog
    _model_name = ""
    _routes_prefix = ""

    @classmethod
    def open(cls, model_name: str) -> None:
        cls.lines = RequestLog(os.environ.get(FORM_VARIABLE) or "text")
        cls._model_name = model_name
        cls._routes_prefix = os.environ.get(ROUTES_PREFIX_VARIABLE, "")

    @classmethod
    def entry_of(cls, request: Any) -> str | None:
        """The entry point to log. None if the OpenAI routes sent the request, since they log it."""
        if cls._routes_prefix and request.request_id().startswith(cls._routes_prefix):
            return None
        is_later_step = pb_utils.get_input_tensor_by_name(request, RECEIVED_AT.name) is not None
        return ENSEMBLE if is_later_step else cls._model_name
