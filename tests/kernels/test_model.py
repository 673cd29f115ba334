"""Each set's model kernels, against transformers' and torch's own functions."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.nn import functional

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE
from beamwright.kernels import reference
from beamwright.kernels.interface import FLAT_BIASES, AttentionBatch, Beams
from beamwright.kernels.packed_adapter import LowRankUpdate, PackedAdapter
from tests.support import kernel_oracles as oracle
from tests.support.marks import extended

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
LARGE = pytest.mark.large


@pytest.fixture(params=[torch.float32, torch.bfloat16, extended(torch.float16)], ids=str)
def dtype(request):
    return request.param


def assert_close(actual, expected):
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance)


def paged_cache(lengths, kv_heads, head_dim, dtype):
    """Random keys and values in shuffled blocks, with NaN in every slot that is not in use."""
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    blocks = (torch.randperm(sum(counts)) + 1).split(counts)
    tables = torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True).int()
    caches = torch.full((2, sum(counts) + 1, kv_heads, BLOCK_SIZE, head_dim), math.nan, dtype=dtype)
    for table, length in zip(tables.long(), lengths, strict=True):
        positions = torch.arange(length)
        slots = table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        reference.write_cache(*torch.randn(2, length, kv_heads, head_dim).to(dtype), *caches, slots)
    return *caches, tables


def attention_batch(new_tokens, lengths, tables, device):
    return AttentionBatch(
        query_starts=torch.tensor([0, *new_tokens]).cumsum(0).int().to(device),
        context_lengths=torch.tensor(lengths).int().to(device),
        block_tables=tables.to(device),
        max_query_length=max(new_tokens),
        max_context_length=max(lengths),
    )


@pytest.mark.parametrize(
    ("new_tokens", "lengths", "heads", "kv_heads", "head_dim", "window", "softcap"),
    [
        ([1, 1, 1], [1, 16, 70], 3, 1, 64, 0, 0.0),
        ([5, 1, 37], [5, 17, 70], 2, 2, 8, 0, 0.0),
        ([1, 40], [90, 75], 2, 1, 80, 20, 2.0),
        ([3, 1], [3, 33], 2, 1, 21, 1, 0.0),
        ([1, 10, 2], [140, 170, 30], 2, 1, 16, 0, 0.0),
        ([9], [230], 2, 1, 16, 150, 0.0),
        pytest.param([1, 600, 3], [9000, 4700, 2500], 8, 2, 128, 0, 0.0, marks=LARGE),
        pytest.param([1] * 300 + [70], [20] * 300 + [90], 4, 1, 64, 0, 0.0, marks=LARGE),
        pytest.param([1, 1], [1500, 64], 8, 2, 128, 0, 0.0, marks=LARGE),
        pytest.param([300, 1, 129], [300, 700, 500], 7, 1, 64, 0, 0.0, marks=LARGE),
        pytest.param([200, 1], [450, 600], 4, 2, 256, 130, 50.0, marks=LARGE),
    ],
)
def test_attention_matches_the_oracle(
    kernels, moved, device, dtype, new_tokens, lengths, heads, kv_heads, head_dim, window, softcap
):
    keys, values, tables = paged_cache(lengths, kv_heads, head_dim, dtype)
    query = torch.randn(heads, sum(new_tokens), head_dim).to(dtype).transpose(0, 1)
    options = head_dim**-0.5, window, softcap
    batch = attention_batch(new_tokens, lengths, tables, device)
    actual = kernels.paged_attention(*moved(query, keys, values), batch, *options)
    batch = attention_batch(new_tokens, lengths, tables, "cpu")
    assert actual.is_contiguous()
    assert_close(actual, oracle.paged_attention(query, keys, values, batch, *options))


@pytest.mark.parametrize(("is_causal", "reach"), [(True, 20), (False, 20), (False, 0)])
def test_attention_for_encoder_decoders(kernels, moved, device, dtype, is_causal, reach):
    """Without a bias it is cross-attention, whose queries may outnumber its keys."""
    counts, lengths, heads = [70, 3, 1], [70 if reach else 9, 90, 140], 2
    keys, values, tables = paged_cache(lengths, heads, 16, dtype)
    query, biases = torch.randn(sum(counts), heads, 16).to(dtype), None
    if reach:
        middle = torch.randn(heads, 2 * (reach - FLAT_BIASES) + 1)
        biases = functional.pad(middle, (FLAT_BIASES, FLAT_BIASES), "replicate")
    batch = replace(attention_batch(counts, lengths, tables, device), is_causal=is_causal)
    options = 0.25, 0, 0.0, False, None, None, *moved(biases)
    actual = kernels.paged_attention(*moved(query, keys, values), batch, *options).split(counts)
    for found, own, table, length in zip(actual, query.split(counts), tables, lengths, strict=True):
        seen = (each[table].transpose(0, 1).flatten(1, 2)[:, :length] for each in (keys, values))
        ahead = torch.arange(length) - torch.arange(length - len(own), length)[:, None]
        mask = biases[:, reach + ahead.clamp(-reach, reach)] if reach else torch.zeros(ahead.shape)
        expected = functional.scaled_dot_product_attention(
            *(each.float() for each in (own.transpose(0, 1), *seen)),
            mask.masked_fill((ahead > 0) & is_causal, -math.inf),
        )
        assert_close(found, expected.transpose(0, 1).to(dtype))


@pytest.mark.parametrize(
    ("widths", "prompt", "heads", "options"),
    [
        ((3, 2), 150, 4, {"window": 0, "softcap": 0.0}),
        ((3, 2), 80, 2, {"window": 30, "softcap": 2.0, "slopes": torch.tensor([0.1, 0.2])}),
        ((2, 2), 70, 2, {"window": 4, "softcap": 0.0, "sinks": torch.tensor([1.0, -1.0])}),
        ((2, 1), 9, 2, {"window": 0, "softcap": 0.0, "sinks": torch.tensor([1.0, -1.0])}),
        pytest.param((2, 3), 64, 200, {"window": 0, "softcap": 0.0}, marks=LARGE),
        pytest.param((64, 50), 1000, 6, {"window": 0, "softcap": 0.0}, marks=LARGE),
    ],
)
def test_wide_beams_attend_as_sequences_of_their_own(
    kernels, moved, device, dtype, widths, prompt, heads, options
):
    """After a prompt's chunk come a search that traces its ancestors, and one that does not."""
    shared, length, total = prompt // BLOCK_SIZE, prompt + 19, sum(widths)
    counts, lengths = [3] + [1] * total, [40] + [length] * total
    keys, values, tables = paged_cache(lengths, 2, 16, dtype)
    tables[1:, :shared] = tables[1, :shared].clone()
    query, later = torch.randn(sum(counts), heads, 16).to(dtype), range(shared * BLOCK_SIZE, length)
    ancestors = torch.full((1 + total, ANCESTOR_SPAN), -1, dtype=torch.int32)
    gathered = keys.clone(), values.clone()
    for beam, position in product(range(1, 1 + widths[0]), later):
        column, slot = divmod(position, BLOCK_SIZE)
        block = tables[1 + int(torch.randint(widths[0], ())), column]
        ancestors[beam, position - later.start] = block
        for whole, cache in zip(gathered, (keys, values), strict=True):
            whole[tables[beam, column], :, slot] = cache[block, :, slot]
    readers = torch.tensor([1, *(0 if at else width for width in widths for at in range(width))])
    shared_lengths = torch.tensor([0] + [later.start] * total)
    plain = attention_batch(counts, lengths, tables, device)
    batch = replace(plain, beams=Beams(*moved(readers.int(), shared_lengths.int(), ancestors)))
    named = {name: moved(v)[0] if torch.is_tensor(v) else v for name, v in options.items()}
    actual = kernels.paged_attention(*moved(query, keys, values), batch, 0.25, **named)
    on_host = attention_batch(counts, lengths, tables, "cpu")
    assert_close(actual, reference.paged_attention(query, *gathered, on_host, 0.25, **options))
    if kernels.__name__.endswith("cpu"):
        assert torch.equal(actual, kernels.paged_attention(query, *gathered, plain, 0.25, **named))


def test_attention_survives_huge_scores(kernels, moved, device):
    keys, values, tables = paged_cache([100], 1, 16, torch.float32)
    query = torch.randn(2, 2, 16) * 1e6
    batch = attention_batch([2], [100], tables, device)
    actual = kernels.paged_attention(*moved(query, keys, values), batch, 1.0, 0, 0.0)
    batch = attention_batch([2], [100], tables, "cpu")
    assert_close(actual, oracle.paged_attention(query, keys, values, batch, 1.0, 0, 0.0))


def test_cache_write_fills_its_slots_and_no_others(kernels, moved, dtype):
    key, value = torch.randn(2, 3, 4, 20).to(dtype).transpose(1, 2)
    caches, slots = torch.randn(2, 3, 3, BLOCK_SIZE, 20).to(dtype), torch.tensor([47, -1, 0, 17])
    actual, *inputs = moved(caches, key, value, slots)
    kernels.write_cache(inputs[0], inputs[1], *actual, inputs[2])
    for token, block, offset in ((0, 2, 15), (2, 0, 0), (3, 1, 1)):
        caches[0, block, :, offset], caches[1, block, :, offset] = key[token], value[token]
    assert torch.equal(actual.cpu(), caches)


def test_blocks_are_copied_in_every_cache(kernels, moved, dtype):
    caches = torch.randn(3, 5, 2, BLOCK_SIZE, 6).to(dtype)
    actual, copies = moved(caches, torch.tensor([[0, 0], [4, 0], [4, 2], [1, 3], [3, 3]]))
    kernels.copy_blocks(actual, copies)
    assert torch.equal(actual.cpu(), caches[:, [4, 1, 4, 1, 4]])


@pytest.mark.parametrize("has_update", [True, False])
@pytest.mark.parametrize("shape", [(3, 23), pytest.param((130, 576), marks=LARGE)])
def test_norm_matches_the_oracle(kernels, moved, dtype, shape, has_update):
    residual, weight = (torch.randn(shape) * 100).to(dtype), torch.randn(shape[1]).to(dtype)
    residual[0] = 0
    update = torch.randn(shape).to(dtype) if has_update else None
    inputs = moved(update, residual, weight)
    actual = kernels.add_rms_norm(*inputs, 1e-5)
    residual = residual + update if has_update else residual
    assert_close(actual, oracle.rms_norm(residual, weight, 1e-5))
    assert torch.equal(inputs[1].cpu(), residual)


@pytest.mark.parametrize("head_dim", [6, 64, 80])
def test_rope_matches_the_oracle(kernels, moved, dtype, head_dim):
    qkv, angles = torch.randn(3, 10 * head_dim).to(dtype), torch.rand(50, head_dim // 2) * 7
    where = torch.tensor([49, 0, 7]), torch.cat([angles.cos(), angles.sin()], 1)
    caches, slots = (
        torch.zeros(2, 2, 2, BLOCK_SIZE, head_dim, dtype=dtype),
        torch.tensor([9, -1, 31]),
    )
    inputs = moved(qkv, *where, *caches, slots)
    actual = kernels.rotate_and_cache(*inputs)
    query, key, value = qkv.view(3, 10, head_dim).split([6, 2, 2], 1)
    query, key = oracle.rotate(query, key, angles[where[0]])
    for token, block, offset in ((0, 0, 9), (2, 1, 15)):
        caches[0, block, :, offset], caches[1, block, :, offset] = key[token], value[token]
    assert_close(actual, query)
    assert_close(torch.stack(inputs[3:5]), caches)


@pytest.mark.parametrize("shape", [(3, 38), pytest.param((40, 3072), marks=LARGE)])
def test_gate_matches_the_oracle(kernels, moved, dtype, shape):
    gate_up = (torch.randn(shape) * 4).to(dtype)
    gate_up[0, :2] = torch.tensor([-200.0, 200.0])
    assert_close(kernels.silu_gate(*moved(gate_up)), oracle.silu_gate(gate_up))


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(
    ("rows", "features", "outputs"),
    [
        (0, 8, 8),
        (1, 64, 96),
        (7, 33, 5),
        (21, 50, 77),
        (49, 96, 40),
        pytest.param(150, 2048, 70, marks=LARGE),
    ],
)
def test_linear_matches_float32(kernels, moved, dtype, rows, features, outputs, has_bias):
    inputs = torch.randn(rows, features).to(dtype)
    weight = (torch.randn(outputs, features) / features**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if has_bias else None
    linear = kernels.prepare_linear(*moved(weight, bias))
    expected = functional.linear(inputs.float(), weight.float(), bias.float() if has_bias else None)
    assert_close(linear(*moved(inputs)), expected.to(dtype))
    torch.testing.assert_close(linear.float32(*moved(inputs)).cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("features", "widths", "ranks", "choices"),
    [
        (48, (32, 16), [(4, 0), (35, 3)], [2, 0, 1, 2, 2]),
        (21, (7, 70), [(1, 5), (2, 2)], [1] * 15 + [2, 1, 0, 2]),
        pytest.param(
            1040, (2064, 512), [(16, 16), (300, 8), (0, 64)], [3] * 70 + [0, 1, 2] * 9, marks=LARGE
        ),
    ],
)
def test_each_token_gets_its_own_adapters_update(
    kernels, moved, device, dtype, features, widths, ranks, choices
):
    def update(rank, part):
        down, up = torch.randn(rank, features) / features**0.5, torch.randn(rank, widths[part])
        return LowRankUpdate(down.to(dtype), (up / (4 * rank) ** 0.5).to(dtype), sum(widths[:part]))

    # Layer 0 belongs to another projection.
    adapters = [
        {0: update(2, 0)} | {1 + part: update(rank, part) for part, rank in enumerate(own) if rank}
        for own in ranks
    ]
    packed = [PackedAdapter(updates, 3, device) for updates in adapters]
    addresses = torch.tensor([0, *(adapter.address for adapter in packed)])[choices]
    inputs, outputs = (
        torch.randn(len(choices), size).to(dtype) for size in (features, sum(widths))
    )
    inputs[choices.index(0)] = math.nan
    given, actual, addresses = moved(inputs, outputs, addresses)
    kernels.add_low_rank(given, actual, addresses, range(1, 3))

    expected = outputs.double()
    for token, choice in enumerate(choices):
        for layer, (down, up, start) in adapters[choice - 1].items() if choice else ():
            if layer:
                change = up.double().T @ down.double() @ inputs[token].double()
                expected[token, start : start + len(change)] += change
    assert_close(actual, expected.to(dtype))
