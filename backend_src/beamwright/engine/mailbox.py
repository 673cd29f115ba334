"""Hands one request's stream from the engine's thread to a reader that may be slower."""

import threading

from beamwright.errors import BeamwrightError
from beamwright.outputs import RequestOutput, merge_outputs


class Mailbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pieces: list[RequestOutput] = []
        self._error: BeamwrightError | None = None

    def put(self, item: RequestOutput | BeamwrightError) -> None:
        with self._changed:
            if isinstance(item, BeamwrightError):
                self._error = item
            elif item.is_beam_search:
                # Each piece repeats the beams whole, so unread ones must not pile up.
                self._pieces = [merge_outputs([*self._pieces, item])]
            else:
                self._pieces.append(item)
            self._changed.notify()

    def take(self) -> RequestOutput:
        """Waits for news, and returns all of it as one piece."""
        with self._changed:
            self._changed.wait_for(lambda: self._pieces or self._error)
            if self._error is not None and not self._pieces:
                raise self._error
            pieces, self._pieces = self._pieces, []
        return merge_outputs(pieces)
