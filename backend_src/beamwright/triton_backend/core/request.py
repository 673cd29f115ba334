"""One Triton request to the core, from its rows' submission to its final response."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING

from beamwright.engine_config import BLOCK_SIZE
from beamwright.errors import BeamwrightError, InvalidRequestError
from beamwright.outbox import Outbox
from beamwright.outputs import RequestMetrics, RequestOutput
from beamwright.request import Request
from beamwright.triton_backend.request_log import Tally
from beamwright.triton_backend.wire.reply import Reply
from beamwright.triton_backend.wire.request_decoding import naming_row
from beamwright.triton_backend.wire.response_encoding import Response, RowEncoder, join_rows

if TYPE_CHECKING:
    from beamwright.engine.engine import Engine


class Delivery(Enum):
    DECOUPLED = auto()
    """A response for each row and sequence, whenever one has changed."""
    ONE_ROW = auto()
    """One response, whose texts have no batch axis."""
    ALL_ROWS = auto()
    """One response for the whole batch."""


class CoreRequest:
    def __init__(
        self,
        engine: "Engine",
        requests: Sequence[Request],
        reply: Reply,
        delivery: Delivery,
    ) -> None:
        _check_delivery(requests, delivery)
        self.ids = reply.ids
        self.reply = reply
        self._engine = engine
        self._requests = requests
        self._delivery = delivery
        self._cancels: list[Callable[[], None]] = []
        self._outboxes = {index: Outbox() for index in range(len(requests))}
        unary = delivery is not Delivery.DECOUPLED
        self._encoders = [
            RowEncoder(index, request.sampling, engine.limits.vocab_size, unary)
            for index, request in enumerate(requests)
        ]
        self._answered_rows: dict[int, Response] = {}
        self._begun_rows: set[int] = set()

    @property
    def is_bulky(self) -> bool:
        """Whether its responses hold logits or a KV cache."""
        return any(
            one.context_only
            or one.sampling.return_context_logits
            or one.sampling.return_generation_logits
            for one in self._requests
        )

    def submit(self, on_output: Callable[["CoreRequest", int], None]) -> None:
        """`on_output` runs on the engine's thread, and is told the row."""

        def deliver(index: int, outbox: Outbox, item: RequestOutput | BeamwrightError) -> None:
            outbox.put(item)
            on_output(self, index)

        for index, outbox in list(self._outboxes.items()):
            with naming_row(index, len(self._requests)):
                ticket = self._engine.submit(self._requests[index], partial(deliver, index, outbox))
            self._cancels.append(partial(self._engine.cancel, ticket))

    def is_abandoned(self) -> bool:
        return self.reply.is_cancelled()

    def cancel(self) -> None:
        for cancel in self._cancels:
            cancel()

    def send_row(self, index: int) -> RequestMetrics | None:
        """Sends all that waits for the row, and returns its metrics if it has ended."""
        if index not in self._outboxes or self._outboxes[index].is_empty():
            return None
        output = self._outboxes[index].take()
        if output.finished:
            del self._outboxes[index]
        self.reply.tally.add(_tally_of(self._requests[index], output, index in self._begun_rows))
        self._begun_rows.add(index)
        self._send(index, list(self._encoders[index].encode(output)), final=not self._outboxes)
        return output.metrics if output.finished else None

    def _send(self, index: int, responses: Sequence[Response], final: bool) -> None:
        if self._delivery is Delivery.ALL_ROWS:
            (self._answered_rows[index],) = responses
            rows = [response for _, response in sorted(self._answered_rows.items())]
            responses = [join_rows(rows)] if final else []
        for response in responses:
            self.reply.send(response, final and response is responses[-1])
        if final:
            self.reply.close()


def _tally_of(request: Request, output: RequestOutput, has_begun: bool) -> Tally:
    """In disaggregated serving, the first phase counts the prompt and the second the output."""
    metrics = output.metrics
    tally = Tally(scheduled_at_ns=metrics.first_scheduled_time_ns)
    if not (has_begun or request.context_phase_params or request.is_cancelled):
        tally.prompt_tokens = output.num_input_tokens
        tally.cached_tokens = metrics.kv_cache_reused_blocks * BLOCK_SIZE
    # A later piece repeats unfinished beams.
    if not request.context_only and (output.finished or not output.is_beam_search):
        tally.output_tokens = sum(one.num_generated for one in output.sequences)
        tally.finish_reasons = [one.finish_reason for one in output.sequences if one.finish_reason]
    if not request.context_only:
        tally.first_token_at_ns = metrics.first_token_time_ns
    return tally


def _check_delivery(requests: Sequence[Request], delivery: Delivery) -> None:
    if delivery is not Delivery.DECOUPLED and any(one.sampling.stream for one in requests):
        raise InvalidRequestError(
            "stream is true, but must be false on a model that is not decoupled."
        )
    if delivery is Delivery.ONE_ROW and len(requests) > 1:
        raise InvalidRequestError(
            f"The batch has {len(requests)} rows, but a model that is not decoupled answers one."
        )
