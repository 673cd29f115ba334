"""The line that each request leaves on standard error, whichever process saw it first."""

import atexit
import json
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from queue import Full, Queue
from typing import Any

from beamwright.errors import ConfigError

FORMS = ("text", "json", "off")
FORM_VARIABLE = "BEAMWRIGHT_REQUEST_LOG"
ROUTES_PREFIX_VARIABLE = "_BEAMWRIGHT_ROUTES_PREFIX"
"""Starts the ids of the calls that a server's own routes make, which they log themselves."""
MAX_ID_LENGTH = 128
MAX_WAITING_LINES = 16384
LINE_START = re.compile(r'(time=|\{"time": ")[-0-9]{10}T[:.0-9]{12}Z')

_BARE = re.compile(r"[\w./:,@+-]+", re.ASCII)
_LAST_LINES_SECONDS = 1


@dataclass
class Tally:
    """What was done for a request. Times are `time.monotonic_ns` readings, and 0 if unknown."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    audio_seconds: float = 0
    scheduled_at_ns: int = 0
    first_token_at_ns: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    lacks_output: bool = False
    """A call ended with no response, so nobody counted what it had generated."""

    def add(self, other: "Tally") -> None:
        self.lacks_output |= other.lacks_output
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens
        self.audio_seconds += other.audio_seconds
        self.scheduled_at_ns = _earlier(self.scheduled_at_ns, other.scheduled_at_ns)
        self.first_token_at_ns = _earlier(self.first_token_at_ns, other.first_token_at_ns)
        if other.finish_reasons:
            self.finish_reasons = sorted({*self.finish_reasons, *other.finish_reasons})

    def take(self) -> list[Any]:
        """Empties it, and returns the arguments that make it again."""
        values = list(vars(self).values())
        vars(self).update(vars(Tally()))
        return values


class RequestLog:
    """Writes from a thread of its own, so that a terminal that does not read holds up nobody."""

    def __init__(self, form: str, descriptor: int = 2) -> None:
        if form not in FORMS:
            raise ConfigError(
                f"{FORM_VARIABLE} is {form!r}, but must be one of {', '.join(FORMS)}."
            )
        self.is_on = form != "off"
        self._form, self._descriptor = form, descriptor
        self._waiting: Queue[str | None] = Queue(MAX_WAITING_LINES)
        self._num_dropped, self._dropping = 0, threading.Lock()
        self._writer = threading.Thread(target=self._write, name="beamwright-log", daemon=True)
        self._writer.start()
        atexit.register(self.close)

    def request(
        self, request_id: str, entry: str, status: int | str, received_at_ns: int, tally: Tally
    ) -> None:
        """Logs one request. An error's message is left out, since it may quote the request."""
        if not self.is_on:
            return

        def milliseconds_to(moment: int) -> float | None:
            return round((moment - received_at_ns) / 1e6, 1) if moment else None

        self._put(
            {
                "event": "request",
                "id": request_id[:MAX_ID_LENGTH] or None,
                "entry": entry[:MAX_ID_LENGTH],
                "status": status,
                "finish_reason": ",".join(tally.finish_reasons) or None,
                "prompt_tokens": tally.prompt_tokens,
                "cached_tokens": None if tally.lacks_output else tally.cached_tokens,
                "output_tokens": None if tally.lacks_output else tally.output_tokens,
                "audio_seconds": round(tally.audio_seconds, 2) or None,
                "queue_ms": milliseconds_to(tally.scheduled_at_ns),
                "first_token_ms": milliseconds_to(tally.first_token_at_ns),
                "total_ms": milliseconds_to(time.monotonic_ns()),
            }
        )

    def show_notices(self) -> None:
        """Gives the package's INFO records a line each. Warnings are printed as Python would."""
        logger = logging.getLogger("beamwright")
        logger.setLevel(logging.INFO)
        logger.addHandler(_NoticeHandler(self))
        if logging.lastResort:
            logger.addHandler(logging.lastResort)
        logger.propagate = False

    def notice(self, message: str) -> None:
        self._put({"event": "notice", "message": message})

    def close(self) -> None:
        with suppress(Full):
            self._waiting.put_nowait(None)
        self._writer.join(_LAST_LINES_SECONDS)

    def _put(self, values: Mapping[str, Any]) -> None:
        try:
            self._waiting.put_nowait(self._line(values))
        except Full:
            with self._dropping:
                self._num_dropped += 1

    def _line(self, values: Mapping[str, Any]) -> str:
        """The line is all ASCII, so that nothing in a value can end it or steer a terminal."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        known = {"time": now} | {key: value for key, value in values.items() if value is not None}
        if self._form == "json":
            return json.dumps(known) + "\n"
        return " ".join(f"{key}={_as_word(str(value))}" for key, value in known.items()) + "\n"

    def _write(self) -> None:
        for line in iter(self._waiting.get, None):
            with suppress(OSError):
                # One short write, which a pipe keeps whole among those of other processes.
                os.write(self._descriptor, line.encode())
            if self._num_dropped and self._waiting.empty():
                with self._dropping:
                    count, self._num_dropped = self._num_dropped, 0
                self.notice(f"{count} lines were dropped, since the log was not being read.")


class _NoticeHandler(logging.Handler):
    def __init__(self, log: RequestLog) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self._log.notice(record.getMessage())


def launch_environment(form: str) -> dict[str, str]:
    """The variables that one server's Triton and routes share.

    The id prefix is secret, so no other caller can use it to stay out of the log.
    """
    return {FORM_VARIABLE: form, ROUTES_PREFIX_VARIABLE: secrets.token_hex(8)}


def _earlier(first: int, second: int) -> int:
    return min(first, second) or max(first, second)


def _as_word(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)
