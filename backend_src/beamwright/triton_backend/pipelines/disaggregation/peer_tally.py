"""Another server sends only tensors back, so the request log's figures are read from those."""

import time
from collections.abc import Callable, Collection, Iterator

import numpy as np

from beamwright.triton_backend.request_log import Tally

_Arrays = dict[str, np.ndarray]
_SWITCH, _COUNT = "return_num_output_tokens", "num_output_tokens"


def tallied(
    ask: Callable[[_Arrays, Collection[str]], Iterator[_Arrays]],
    inputs: _Arrays,
    outputs: Collection[str],
    tally: Tally,
) -> Iterator[_Arrays]:
    """A response may hold outputs beyond those asked for."""
    asked = inputs.get(_SWITCH, np.zeros((len(inputs["input_ids"]), 1), bool))
    needed = {*outputs, _COUNT, "batch_index", "finish_reason", "settled_lengths"}
    for response in ask(inputs | {_SWITCH: np.ones_like(asked)}, needed):
        reasons = [reason.decode() for reason in response["finish_reason"].flat if reason]
        # A later response repeats unfinished beams.
        count = 0 if "settled_lengths" in response else response[_COUNT].item()
        now = time.monotonic_ns()
        tally.add(Tally(output_tokens=count, first_token_at_ns=now, finish_reasons=reasons))
        if not asked[response["batch_index"].item()].item():
            del response[_COUNT]
        yield response
