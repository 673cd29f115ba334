"""The markers around a model's reasoning."""

import re
from typing import NamedTuple

_CLOSING_TAG = re.compile(r"\s*([<\[◁])/(\S+)\s*")
_THINKING_TAG = re.compile(r"[<\[◁]/[\w:]*think[\w:]*[>\]▷]", re.IGNORECASE)


class Markers(NamedTuple):
    start: str
    end: str
    may_be_skipped: bool = True
    """Whether a reply that lacks `start` is known to have no reasoning."""

    @classmethod
    def ending_in(cls, end: str) -> "Markers":
        """`<think>` starts what `</think>` ends. Any other end has no start."""
        closing = _CLOSING_TAG.fullmatch(end)
        return cls("".join(closing.groups()) if closing else "", end, may_be_skipped=False)


_UNPAIRED = {
    "<|channel|>analysis": Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "<channel|>": Markers("<|channel>thought", "<channel|>"),
    "<|END_THINKING|>": Markers("<|START_THINKING|>", "<|END_THINKING|>"),
}
"""Markers that are no pair of tags, by a text that shows that a template uses them."""


def markers_in(source: str) -> Markers | None:
    if known := next((markers for sign, markers in _UNPAIRED.items() if sign in source), None):
        return known
    found = _THINKING_TAG.search(source)
    return Markers.ending_in(found[0])._replace(may_be_skipped=True) if found else None
