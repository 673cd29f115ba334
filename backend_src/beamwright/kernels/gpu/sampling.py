"""The Gumbel-max draw, and log-softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index
from beamwright.kernels.interface import BROKEN_LOGITS, NO_LEGAL_TOKEN
from beamwright.kernels.reference.noise import MIX_MULTIPLIERS

TILE = tl.constexpr(4096)
FINAL_ROWS = tl.constexpr(32)
LOWEST_FINITE = tl.constexpr(torch.finfo(torch.float32).min)
_BROKEN, _NO_LEGAL = tl.constexpr(BROKEN_LOGITS), tl.constexpr(NO_LEGAL_TOKEN)
_FIRST_MIX, _SECOND_MIX = (tl.constexpr(multiplier) for multiplier in MIX_MULTIPLIERS)


def draw(logits: Tensor, temperature: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
    """Reads the logits once: each stretch of a row holds a heat, and the winners meet."""
    rows, vocab = logits.shape
    width = min(triton.next_power_of_2(vocab), TILE.value)
    height, stretches = TILE.value // width, triton.cdiv(vocab, width)
    temperature, cutoffs, keys = dense(temperature, cutoffs, keys)
    heats = (
        logits.new_empty(rows, stretches),
        logits.new_empty(rows, stretches),
        logits.new_empty(rows, stretches, dtype=torch.int32),
    )
    grid = (triton.cdiv(rows, height), stretches)
    inputs = (logits, temperature, cutoffs, keys)
    launch(_draw_heats, grid, *inputs, *heats, rows, vocab, height, width, num_warps=8)

    tokens = logits.new_empty(rows, dtype=torch.int64)
    final_grid = (triton.cdiv(rows, FINAL_ROWS.value),)
    padded = triton.next_power_of_2(stretches)
    launch(_draw_final, final_grid, tokens, temperature, *heats, rows, stretches, padded)
    return tokens


def log_softmax(logits: Tensor, output: Tensor | None = None) -> Tensor:
    rows, vocab = logits.shape
    output = torch.empty_like(logits) if output is None else output
    launch(_log_softmax, (rows,), logits, output, vocab, num_warps=16)
    return output


@kernel(vectorized=("logits", "vocab"))
def _draw_heats(
    logits: tl.tensor,
    temperatures: tl.tensor,
    cutoffs: tl.tensor,
    keys: tl.tensor,
    maxima: tl.tensor,
    best_scores: tl.tensor,
    winners: tl.tensor,
    num_rows: tl.tensor,
    vocab: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Scores count from the stretch's largest logit, so that float32 does not swamp the noise."""
    rows = program_index(0) * HEIGHT + tl.arange(0, HEIGHT)
    tokens = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    real = rows < num_rows
    inside = real[:, None] & (tokens < vocab)
    tile = tl.load(logits + rows[:, None] * vocab + tokens, inside, float("-inf"))
    tile = tl.where(tile == tile, tile, float("inf"))
    largest = tl.max(tile, 1)
    temperature = tl.load(temperatures + rows, real, 0.0)
    cutoff = tl.where(temperature > 0, tl.load(cutoffs + rows, real, 0.0), largest)

    kept = (tile >= cutoff[:, None]) & (tl.abs(tile) < float("inf"))
    scores = tl.where(kept, 0.0, float("-inf"))
    if tl.max(tl.where(largest >= cutoff, temperature, 0.0)) > 0:
        noise = _gumbel_noise(tl.load(keys + rows, real, 0)[:, None], tokens)
        noisy = (tile - largest[:, None]) / temperature[:, None] + noise
        scores = tl.where(kept & (temperature[:, None] > 0), noisy, scores)

    heats = rows * tl.num_programs(1) + tl.program_id(1)
    best, winner = _first_best(scores, tokens)
    tl.store(maxima + heats, largest, real)
    tl.store(best_scores + heats, best, real)
    tl.store(winners + heats, winner, real)


@kernel()
def _draw_final(
    tokens: tl.tensor,
    temperatures: tl.tensor,
    maxima: tl.tensor,
    best_scores: tl.tensor,
    winners: tl.tensor,
    num_rows: tl.tensor,
    stretches: tl.tensor,
    PADDED: tl.constexpr,
) -> None:
    rows = program_index(0) * FINAL_ROWS + tl.arange(0, FINAL_ROWS)
    columns = tl.arange(0, PADDED)[None, :]
    real = rows < num_rows
    heats, inside = rows[:, None] * stretches + columns, real[:, None] & (columns < stretches)
    maximum = tl.load(maxima + heats, inside, float("-inf"))
    largest = tl.max(maximum, 1)
    temperature = tl.load(temperatures + rows, real, 0.0)[:, None]
    handicap = tl.where(temperature > 0, (maximum - largest[:, None]) / temperature, float("-inf"))
    handicap = tl.where(maximum == largest[:, None], 0.0, handicap)
    scores = tl.load(best_scores + heats, inside, float("-inf")) + handicap
    _, token = _first_best(scores, tl.load(winners + heats, inside, 0))
    token = tl.where(largest == float("-inf"), _NO_LEGAL, token)
    token = tl.where(largest == float("inf"), _BROKEN, token)
    tl.store(tokens + rows, token, real)


@triton.jit
def _first_best(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores, 1)
    return best, tl.min(tl.where(scores == best[:, None], tokens, 0x7FFFFFFF), 1)


@triton.jit
def _gumbel_noise(keys: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`reference.noise.gumbel_noise`, in float32."""
    hashes = _mix(_mix(tokens.to(tl.uint32) ^ keys.to(tl.uint32)) + (keys >> 32).to(tl.uint32))
    uniform = (hashes.to(tl.float32) + 0.5) * 2.0**-32
    complement = ((hashes ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # The winners have a tiny `uniform`, which 1 - uniform would lose: there, take the series.
    series = 1 / 3 + uniform * (1 / 4 + uniform * (1 / 5 + uniform * (1 / 6)))
    series = uniform * (1 + uniform * (1 / 2 + uniform * series))
    return -tl.log(tl.where(uniform < 1 / 16, series, -tl.log(complement)))


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    value = (value ^ value >> 16) * _FIRST_MIX
    value = (value ^ value >> 13) * _SECOND_MIX
    return value ^ value >> 16


@kernel(vectorized=("logits", "output", "vocab"))
def _log_softmax(logits: tl.tensor, output: tl.tensor, vocab: tl.tensor) -> None:
    row_start = program_index(0) * vocab
    # Starting from a finite maximum keeps a lane of banned tokens from turning into NaN.
    maxima = tl.full([TILE], LOWEST_FINITE, tl.float32)
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        tile = tl.load(logits + row_start + tokens, tokens < vocab, float("-inf"))
        raised = tl.maximum(maxima, tile)
        sums = sums * tl.exp(maxima - raised) + tl.exp(tile - raised)
        maxima = raised
    largest = tl.max(maxima)
    log_sum = tl.log(tl.sum(sums * tl.exp(maxima - largest)))
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        tile = tl.load(logits + row_start + tokens, tokens < vocab, 0.0)
        tl.store(output + row_start + tokens, tile - largest - log_sum, tokens < vocab)
