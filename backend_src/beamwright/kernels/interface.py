"""The functions every kernel set offers. `reference` is the oracle for the others.

Tensors live on the set's device, and no kernel waits for that device. `logits` is always
contiguous float32 `[rows, vocab]`. A row's result never depends on the other rows.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE
from beamwright.kernels.quantized import Quantized

NO_LEGAL_TOKEN = -1
"""Drawn for a row that is all minus infinity."""
BROKEN_LOGITS = -2
"""Drawn for a row that holds NaN or plus infinity."""
FLAT_BIASES = 16
MOST_BEAM_READERS = 64


class Linear(Protocol):
    """A linear layer whose weight is held once, in a kernel set's own layout."""

    def __call__(self, inputs: Tensor) -> Tensor:
        """`F.linear` on contiguous `[tokens, in]`."""

    def float32(self, inputs: Tensor) -> Tensor:
        """The same for logits: the float32 sums, never rounded to the weight's type."""

    def read_rows(self, rows: Tensor) -> Tensor:
        """These int64 rows of the plain `[out, in]` weight: a tied model's embedding lookup."""

    def read(self) -> Any:
        """The weight as it was given: a tensor, or `Quantized`. It may be the one that is held."""

    def assign(self, weight: Any, bias: Tensor | None) -> None:
        """Overwrites it with one of the same form, so that a captured graph sees the new one."""


@dataclass(slots=True)
class Beams:
    """Which of a step's sequences are beams of wide searches. Each of those brings one token."""

    readers: Tensor
    """int32 `[sequences]`: n for the first of n neighbours, of one length, that share their first
    blocks, and 0 for the others among them. It is at most `MOST_BEAM_READERS`, and 1 for no beam.
    """
    shared_lengths: Tensor
    """int32 `[sequences]`: the tokens in those blocks, which are full. 0 for no beam."""
    ancestors: Tensor
    """int32 `[sequences, ANCESTOR_SPAN]`: for each later position, the block that holds it at its
    usual slot. A row of -1 leaves that to the block table."""


@dataclass(slots=True)
class AttentionBatch:
    """The sequences of a step, in any order.

    Sequence `s` owns tokens `query_starts[s]` up to `query_starts[s + 1]`. They are the last of
    its `context_lengths[s]` tokens; the earlier ones are in the cache already.
    """

    query_starts: Tensor
    """int32 `[sequences + 1]`."""
    context_lengths: Tensor
    """int32 `[sequences]`."""
    block_tables: Tensor
    """int32 `[sequences, any width that is enough]`. Entries past a context are never used."""
    max_query_length: int
    max_context_length: int
    """An upper bound, since only the device knows the lengths."""
    is_causal: bool = True
    """If false, every query sees the whole context, which may then be shorter than the queries."""
    beams: Beams | None = None

    def blocks_at(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """The blocks that hold these positions of these sequences. The two broadcast."""
        blocks = self.block_tables[sequences, positions // BLOCK_SIZE]
        if self.beams is None:
            return blocks
        later = positions - self.beams.shared_lengths[sequences]
        traced = self.beams.ancestors[sequences, later.clamp(0, ANCESTOR_SPAN - 1)]
        return traced.where((later >= 0) & (traced >= 0), blocks)


@dataclass(slots=True)
class StateBatch:
    """The same sequences, for layers that keep a state of fixed size in numbered slots."""

    query_starts: Tensor
    owners: Tensor
    """int64 `[tokens]`: each token's sequence."""
    reads: Tensor
    """int64 `[sequences]`: the slot with the state before its first token, or -1 for zeros."""
    writes: Tensor
    """int64 `[tokens]`: the slot that gets the state after this token, or -1.

    A sequence may write the slot that it reads. It writes no slot twice, and none of another's.
    """


class DecodingKernels(Protocol):
    def add_bias(self, logits: Tensor, rows: Tensor, tokens: Tensor, values: Tensor) -> None:
        """Adds `values[i]` to `logits[rows[i], tokens[i]]` (int32, int32, float32).

        Minus infinity bans the token, whatever its logit. Only bans may repeat a (row, token).
        """

    def apply_penalties(
        self, logits: Tensor, tokens: Tensor, spans: Tensor, penalties: Tensor
    ) -> None:
        """With `at, counted, length = spans[r]`, row r has seen `tokens[at, :length]` (int64).

        `penalties` is float32 `[rows, 3]`: repetition, presence, frequency. Repetition divides
        each seen token's logit if positive, else multiplies it. Then, where a token occurs from
        position `counted` on, presence + frequency * its count there is subtracted. Tokens past
        the vocabulary are passed over.
        """

    def apply_masks(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """Bans token t of row `rows[i]` (int32) unless bit t % 32 of `masks[i, t // 32]` is set.

        `masks` is int32 `[len(rows), ceil(vocab / 32)]`.
        """

    def find_cutoffs(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> Tensor:
        """Per row, a float32 value such that `logits >= value` are the tokens to draw from.

        Top-k (int32; 0 is off), top-p (1 is off) and min-p (0 is off) act in that order on
        softmax(logits / temperature). Ties with the last kept token are kept. The value means
        nothing for a row at temperature 0, or one that `draw` reports as faulty.
        """

    def draw(self, logits: Tensor, temperature: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
        """Per row an int64 token, or one of the two fault codes above.

        At temperature 0 it is the first largest logit. Otherwise it is a Gumbel-max draw among
        `logits >= cutoff`, with the noise that `reference.noise` derives from the int64 key.
        """

    def log_softmax(self, logits: Tensor, output: Tensor | None = None) -> Tensor:
        """`output` may be the logits. A row that holds NaN or plus infinity comes out all NaN."""

    def top_candidates(
        self, scores: Tensor, row_offsets: Tensor, group_starts: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """The `count` largest `scores[r, t] + row_offsets[r]` of each group of rows, best first.

        Group g is rows `group_starts[g]` up to `group_starts[g + 1]` (int32), at least one.
        Returns those float32 sums and their int64 indices `(r - group_starts[g]) * vocab + t`,
        both `[groups, count]`. Ties go to the lower index. NaN and minus infinity are never
        candidates: a group that runs out is padded with minus infinity and index -1.
        """


class ModelKernels(Protocol):
    """Activations are float32, bfloat16 or float16, and sums are taken in float32.

    A cache is `[blocks, kv_heads, BLOCK_SIZE, head_dim]`. Each block is contiguous, and keys and
    values have the same stride between blocks. Values have a `head_dim` of their own, and
    attention also takes the keys' first elements as values. It is of the activations' type, or
    int8 as `int8_cache` describes. Slots past a sequence's end or before
    its window may hold anything, NaN included, and must not reach its result. States are float32
    `[slots, ...]`, each slot contiguous. Inputs `[tokens, heads, head_dim]` have any strides but
    for the last, which is 1.
    """

    def write_cache(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
    ) -> None:
        """Stores each token's key and value at its int64 slot. A slot of -1 is skipped."""

    def copy_blocks(self, caches: Tensor, copies: Tensor) -> None:
        """Copies block `copies[i, 0]` to `copies[i, 1]` in each of `[caches, blocks, ...]`.

        A pair whose two blocks are the same is skipped. Among the others, no block is both a
        source and a destination.
        """

    def paged_attention(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: AttentionBatch,
        scale: float,
        window: int,
        softcap: float,
        is_chunked: bool = False,
        sinks: Tensor | None = None,
        slopes: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        """Attention with grouped heads, as contiguous `[tokens, heads, value dim]`.

        A token sees the last `window` positions, its own included, or with `is_chunked` those
        since the last multiple of `window`. Scaled scores s become softcap * tanh(s / softcap).
        0 turns either off. Sinks and slopes are float32 `[heads]`. A sink is the score of one more
        key, whose value is zero. ALiBi lowers a score by its slope times the key's distance.

        `biases` is contiguous float32 `[heads, 2 * r + 1]`. Column r + d is added to the score of a
        key d positions after its query. The first `FLAT_BIASES` columns are equal, and hold for any
        earlier key too; likewise the last. Windows and slopes need a causal batch.
        """

    def causal_conv(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, batch: StateBatch
    ) -> Tensor:
        """A depthwise convolution of contiguous `[tokens, channels]` by `[taps, channels]`.

        The last tap meets the token itself. A state is the `[taps - 1, channels]` latest inputs.
        """

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        rates: Tensor | None,
        beta: Tensor | None,
        states: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        """A linear recurrence over `[heads, key dim, value dim]` states S, all in float32.

        Each token multiplies S by exp(decay), adds the outer product of its key and value, and
        gives query @ S. Heads are grouped as in attention. `decay` is `[tokens, heads, 1 or key
        dim]`. With `rates`, shaped like S, it is `[tokens, heads, value dim]` and multiplies them
        first. With `beta` `[tokens, heads]`, the value is beta * (value - key @ S): the delta rule.
        """

    def add_rms_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        """Adds `update` to `residual` in place, then returns the RMS norm of `residual`.

        Both are contiguous `[tokens, hidden]`.
        """

    def rotate_and_cache(
        self,
        qkv: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Applies RoPE to queries and keys, caches keys and values, and returns the queries.

        `qkv` is contiguous `[tokens, (heads + 2 * kv_heads) * head_dim]` and may be overwritten.
        `cos_sin` is float32 `[max positions, head_dim]`: half a row of cosines, then the sines.
        Element i of a head pairs with element i + head_dim / 2.
        """

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        """silu(left half) * right half of contiguous `[tokens, 2 * width]`."""

    def add_low_rank(
        self, inputs: Tensor, outputs: Tensor, adapters: Tensor, layers: range
    ) -> None:
        """Adds to each token's outputs the updates that its adapter has for these layers.

        `adapters` is int64 `[tokens]`: the address of a live `PackedAdapter`, or 0 for none.
        Inputs and outputs are a projection's, both contiguous `[tokens, features]`.
        """

    def pack_groups(self, weights: Tensor | Quantized) -> Any:
        """`[groups, out, in]` in the set's own layout. The result may be the same tensor."""

    def grouped_product(self, inputs: Tensor, packed: Any, starts: Tensor, out: int) -> Tensor:
        """Multiplies rows `starts[g]` up to `starts[g + 1]` (int32) by the weight of group g.

        The outputs of rows past the last group may hold anything.
        """

    def prepare_linear(
        self, weight: Tensor | Quantized, bias: Tensor | None, dtype: torch.dtype | None = None
    ) -> Linear:
        """The result may keep the tensors it is given. A quantized one's inputs are `dtype`.

        A tuned set may round those inputs to 8 bits, a few neighbours of one row at a time.
        """


class Kernels(DecodingKernels, ModelKernels, Protocol):
    """A whole kernel set. Each set's package is one."""
