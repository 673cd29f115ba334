"""Each set's decoding kernels, against independent oracles and known answers."""

import math
from collections import Counter

import pytest
import torch

from beamwright.kernels import reference
from beamwright.kernels.interface import BROKEN_LOGITS, NO_LEGAL_TOKEN
from beamwright.kernels.reference.noise import draw_key
from tests.support import kernel_oracles as oracle

INF, NAN = math.inf, math.nan
VOCABS = [1, 33, 1000, pytest.param(50257, marks=pytest.mark.large)]
# Temperature, top-k, top-p, min-p.
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.7, 5, 1.0, 0.0),
    (0.8, 0, 0.9, 0.0),
    (1.3, 0, 1.0, 0.05),
    (2.0, 20, 0.6, 0.3),
    (1.0, 2**31 - 1, 1e-9, 0.0),
    (1.0, 1, 1.0, 1.0),
    (1e-30, 0, 0.9, 0.0),
    (1e30, 7, 0.5, 0.0),
]


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def keys_for(count, seed=7):
    return torch.tensor([draw_key(seed, position) for position in range(count)])


def as_columns(settings):
    temperature, top_k, top_p, min_p = zip(*settings, strict=True)
    return torch.tensor(temperature), ints(top_k), torch.tensor(top_p), torch.tensor(min_p)


def make_logits(kind, rows, vocab):
    logits = torch.randn(rows, vocab) * 3
    if kind == "ties":
        logits = logits.round()
    if kind == "masked":
        logits[:, :-1].masked_fill_(torch.rand(rows, vocab - 1) > 3 / vocab, -INF)
    if kind == "outliers":
        logits[:, ::3] -= 10 ** (38 * torch.rand(rows, 1))
    return logits


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_bias_adds_and_bans_whatever_the_logit(kernels, moved):
    logits = torch.tensor([[1.0, 2.0, NAN], [INF, 5.0, -INF]])
    rows, tokens = ints([0, 0, 1, 1, 1, 1]), ints([1, 2, 0, 0, 1, 2])
    values = torch.tensor([0.5, -INF, -INF, -INF, -7.0, 100.0])
    logits, *entries = moved(logits, rows, tokens, values)
    kernels.add_bias(logits, *entries)
    assert logits.tolist() == [[1.0, 2.5, -INF], [-INF, -2.0, -INF]]


@pytest.mark.parametrize("vocab", VOCABS)
def test_penalties_match_a_count_of_each_token(kernels, moved, vocab):
    tokens = torch.randint(vocab + 3, (3, 2100))
    spans = torch.tensor([[2, 5, 1100], [0, 0, 0], [1, 1, 1], [0, 0, 2100]])
    penalties = torch.tensor([[1.3, 0.5, 0.25], [2, 2, 2], [1, 0, 0], [0.5, -1, -0.1]])
    logits = make_logits("plain", 4, vocab)
    logits[3, 0] = -INF
    actual, *inputs = moved(logits, tokens, spans, penalties)
    kernels.apply_penalties(actual, *inputs)
    for row, (at, counted, length), sizes in zip(logits.numpy(), spans, penalties, strict=True):
        seen, (repetition, presence, frequency) = tokens[at, :length].tolist(), sizes.tolist()
        counts = Counter(seen[counted:])
        for token in set(seen).intersection(range(vocab)):
            row[token] *= 1 / repetition if row[token] > 0 else repetition
            row[token] -= presence * (token in counts) + frequency * counts[token]
    torch.testing.assert_close(actual.cpu(), logits)


@pytest.mark.parametrize("vocab", VOCABS)
def test_masks_match_the_oracle(kernels, moved, vocab):
    logits, rows = make_logits("plain", 4, vocab), ints([3, 0, 1])
    masks = torch.randint(-(2**31), 2**31, (3, -(-vocab // 32))).int()
    masks[1], logits[0, 0] = 0, NAN
    actual, *inputs = moved(logits, rows, masks)
    kernels.apply_masks(actual, *inputs)
    logits[rows] = logits[rows].where(oracle.allowed_by(masks, vocab), -INF)
    assert_same(actual, logits)


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("kind", ["plain", "ties", "masked", "outliers"])
def test_cutoffs_keep_the_oracles_tokens(kernels, moved, kind, vocab):
    logits, settings = make_logits(kind, len(SETTINGS), vocab), as_columns(SETTINGS)
    actual = kernels.find_cutoffs(*moved(logits, *settings)).cpu()
    expected = oracle.find_cutoffs(logits, *settings)
    legal = logits > -INF
    assert_same((logits >= actual[:, None]) & legal, (logits >= expected[:, None]) & legal)


def test_cutoffs_keep_ties_with_the_last_token(kernels, moved):
    logits = torch.tensor([[3.0, 1.0, 1.0, 1.0, 0.0], [0.0, -0.0, 0.0, -0.0, -1.0]])
    settings = as_columns([(1.0, 2, 1.0, 0.0), (1.0, 0, 0.1, 0.0)])
    cutoffs = kernels.find_cutoffs(*moved(logits, *settings)).cpu()
    assert (logits >= cutoffs[:, None]).tolist() == [[True, True, True, True, False]] * 2


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize("kind", ["plain", "ties", "masked", "outliers"])
def test_a_key_draws_the_oracles_token(kernels, moved, kind, vocab):
    settings = as_columns([*SETTINGS, (0.0, 0, 1.0, 0.0), (1e30, 0, 1.0, 0.0)])
    logits = make_logits(kind, len(settings[0]), vocab)
    inputs = logits, settings[0], reference.find_cutoffs(logits, *settings), keys_for(len(logits))
    assert_same(kernels.draw(*moved(*inputs)), oracle.draw(*inputs))


def test_greedy_takes_the_first_largest_whatever_the_cutoff(kernels, moved):
    logits = torch.full((3, 70), -1.0)
    logits[0, [69, 37, 53]], logits[1, 3], logits[1, 40] = 2.0, -0.0, 0.0
    inputs = moved(logits, torch.zeros(3), torch.tensor([INF, NAN, 0.0]), keys_for(3))
    assert kernels.draw(*inputs).tolist() == [37, 3, 0]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_faulty_row_is_reported_and_harms_no_other(kernels, moved, temperature):
    logits = torch.full((5, 37), -INF)
    logits[1:3], logits[1, 36], logits[2, 5], logits[3, 0], logits[4, 20] = 0, NAN, INF, NAN, -3e38
    logits, *settings = moved(logits, *as_columns([(temperature, 3, 0.9, 0.1)] * 5))
    cutoffs = kernels.find_cutoffs(logits, *settings)
    tokens = kernels.draw(logits, settings[0], cutoffs, *moved(keys_for(5)))
    assert tokens.tolist() == [NO_LEGAL_TOKEN, BROKEN_LOGITS, BROKEN_LOGITS, BROKEN_LOGITS, 20]


@pytest.mark.large
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (12, 0.9)])
def test_draws_follow_the_distribution(kernels, moved, top_k, top_p):
    draws, temperature = 8000, 0.8
    logits = torch.linspace(-2, 1, 37)[torch.randperm(37)]
    settings = as_columns([(temperature, top_k, top_p, 0.0)])
    cutoff = kernels.find_cutoffs(*moved(logits[None], *settings)).cpu()
    inputs = logits.repeat(draws, 1), settings[0].repeat(draws), cutoff.repeat(draws)
    counts = kernels.draw(*moved(*inputs, keys_for(draws))).cpu().bincount(minlength=37)

    ordered, order = (logits / temperature).sort(descending=True)
    chances = ordered[: top_k or None].softmax(0)
    chances = chances[chances.cumsum(0) - chances < top_p]
    observed, expected = counts[order[: len(chances)]], draws * chances / chances.sum()
    chi_square = ((observed - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(chances) - 1) / 2), chi_square / 2)
    assert observed.sum() == draws
    assert p_value > 0.001


@pytest.mark.parametrize("vocab", VOCABS)
def test_log_softmax_matches_float64(kernels, moved, vocab):
    logits = torch.cat([make_logits(kind, 2, vocab) for kind in ("plain", "masked", "plain")])
    logits[1] -= 1e4
    logits[4, -1], logits[5, 0] = NAN, INF
    [given] = moved(logits)
    actual, expected = kernels.log_softmax(given).cpu(), logits.double().log_softmax(1).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=2e-5, equal_nan=True)
    assert_same(given, logits)


@pytest.mark.parametrize("kind", ["plain", "ties", "masked"])
@pytest.mark.parametrize(
    ("vocab", "group_sizes", "count"),
    [
        (1, [1, 3], 2),
        (37, [1, 4, 2], 8),
        (1000, [3], 70),
        pytest.param(50257, [1, 4], 16, marks=pytest.mark.large),
        pytest.param(2051, [256, 1], 600, marks=pytest.mark.large),
    ],
)
def test_candidates_match_the_oracle(kernels, moved, kind, vocab, group_sizes, count):
    rows = sum(group_sizes)
    scores, offsets = make_logits(kind, rows, vocab), -torch.randint(3, (rows,)).float()
    scores[-1, vocab // 2] = NAN
    inputs = scores, offsets, ints([0, *group_sizes]).cumsum(0).int(), count
    actual, expected = kernels.top_candidates(*moved(*inputs)), oracle.top_candidates(*inputs)
    assert_same(actual[0], expected[0])
    assert_same(actual[1], expected[1])


def test_candidates_break_ties_by_index_and_pad_when_they_run_out(kernels, moved):
    scores = torch.tensor([[-0.0, NAN, -INF], [1.0, 0.0, -2.0], [5.0, 5.0, 5.0]])
    offsets = torch.tensor([-0.0, 0.0, -INF])
    sums, indices = kernels.top_candidates(*moved(scores, offsets, ints([0, 2, 3])), 5)
    assert sums.tolist() == [[1.0, 0.0, 0.0, -2.0, -INF], [-INF] * 5]
    assert indices.tolist() == [[3, 0, 4, 5, -1], [-1] * 5]


def test_empty_edits_change_nothing(kernels, moved):
    logits = make_logits("plain", 2, 33)
    actual, none, no_values, no_masks = moved(
        logits, ints([]), torch.empty(0), torch.empty(0, 2, dtype=torch.int32)
    )
    spans, penalties = moved(torch.zeros(2, 3, dtype=torch.int64), torch.full((2, 3), 2.0))
    kernels.add_bias(actual, none, none, no_values)
    kernels.apply_penalties(actual, spans, spans, penalties)
    kernels.apply_masks(actual, none, no_masks)
    assert_same(actual, logits)
