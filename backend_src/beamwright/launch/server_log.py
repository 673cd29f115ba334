"""Passes on what a child process prints, less the noise, and finds in it why a start failed."""

import contextlib
import re
import sys
import threading
from collections import deque
from collections.abc import Iterable

from beamwright.triton_backend.repository import LOAD_FAILURE_PREFIX
from beamwright.triton_backend.request_log import LINE_START

_HELD_LINES = 500
_LAST_WORDS_SECONDS = 1

# Triton's remarks on a machine that has no GPU, and on our own SIGTERM.
_NOISE = re.compile(
    r"to allocate pinned system memory|CudaDriverHelper has not been initialized"
    r"|CUDA memory pool|\bNVML\b|\bDCGM\b|dcgm|Cannot get CUDA device count"
    r"|unable to create stream for ensemble: CUDA driver|^Signal \(15\) received|^\s*$"
    # The launcher's doing, and what it has said already.
    r"|failed to load model 'shutting_down'|^Warning: --host "
)
_OUR_REFUSAL = re.compile(f"(?:{LOAD_FAILURE_PREFIX}|^beamwright: )(.+)")
_OTHER_FAILURE = re.compile(r'((?:error while loading shared|failed to (?:load|start)) [^\\"\n]+)')


class ServerLog:
    """Holds lines back until `release`, so that a refusal at start-up can be one line."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._held: deque[str] = deque(maxlen=_HELD_LINES)
        self._released = False
        self._lock = threading.Lock()
        self._reader = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._reader.start()

    def release(self) -> None:
        with self._lock:
            self._released = True
            self._flush()

    def wait_for_end(self) -> None:
        self._reader.join(_LAST_WORDS_SECONDS)

    def cause_of_failure(self) -> str | None:
        """Shows the whole log too, unless the cause is a sentence of our own."""
        self.wait_for_end()
        if refusal := self._search(_OUR_REFUSAL):
            return refusal
        cause = self._search(_OTHER_FAILURE)
        self.release()
        return cause

    def _search(self, pattern: re.Pattern[str]) -> str | None:
        with self._lock:
            found = next(filter(None, map(pattern.search, self._held)), None)
        return found[1] if found else None

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            # A caller chose the id in it, so it is neither noise nor a cause of failure.
            if LINE_START.search(line):
                _show(line)
            elif not _NOISE.search(line):
                with self._lock:
                    self._held.append(line)
                    self._flush()

    def _flush(self) -> None:
        while self._released and self._held:
            _show(self._held.popleft())


def _show(line: str) -> None:
    # With the terminal gone, reading must go on, or the server would block on its pipe.
    with contextlib.suppress(OSError):
        print(line, end="", file=sys.stderr, flush=True)
