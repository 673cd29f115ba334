"""Products with quantized weights, and the int8 cache."""

import math

import pytest
import torch

from beamwright.kernels import reference
from beamwright.kernels.int8_cache import read_entries, scales_of
from beamwright.kernels.interface import AttentionBatch
from beamwright.models.caches.layers import AttentionLayer
from beamwright.models.caches.paged import entries_in
from tests.support.quantized import LAYOUTS, random_quantized


def whole_steps(rows, width):
    """Inputs that lose nothing when a kernel rounds them to int8, 16 or 32 at a time."""
    inputs = torch.randint(-127, 128, (rows, width)).float()
    inputs[:, ::16] = 127
    return inputs / 64


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_is_that_of_the_dequantized_weight(kernels, device, layout):
    width = 272 if layout in ("int8 with units", "int8 by channel", "fp8") else 288
    weight, bias, inputs = (
        random_quantized(layout, 37, width),
        torch.randn(37),
        whole_steps(15, width),
    )
    linear = kernels.prepare_linear(weight.to(device), bias.to(device), torch.float32)
    expected = inputs @ weight.dequantize().T + bias
    torch.testing.assert_close(linear(inputs.to(device)).cpu(), expected, rtol=1e-4, atol=1e-4)
    rows = torch.tensor([36, 0, 5])
    assert torch.equal(linear.read_rows(rows.to(device)).cpu(), weight.dequantize()[rows])


@pytest.mark.parametrize("layout", ["int4", "int4 with zeros"])
def test_a_row_is_close_and_the_same_in_any_batch(kernels, set_name, device, layout):
    weight, inputs = random_quantized(layout, 40, 128), torch.randn(23, 128).bfloat16().to(device)
    inputs[1], inputs[2, 7] = 0, math.nan
    linear = kernels.prepare_linear(weight.to(device), None, torch.bfloat16)
    logits, expected = linear.float32(inputs), inputs.cpu().float() @ weight.dequantize().T
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=0.04, equal_nan=True)
    assert linear(inputs).dtype == torch.bfloat16
    if set_name == "cpu":
        pieces = torch.cat([linear.float32(each) for each in inputs.split([1, 0, 2, 7, 13])])
        torch.testing.assert_close(pieces, logits, rtol=0, atol=0, equal_nan=True)


def test_a_weight_is_replaced_in_place(kernels, device):
    first, second = (random_quantized("int4", 33, 64) for _ in range(2))
    linear = kernels.prepare_linear(first.to(device), torch.zeros(33, device=device), torch.float32)
    linear.assign(second.to(device), torch.ones(33, device=device))
    assert torch.equal(linear.read().dequantize().cpu(), second.dequantize())
    assert torch.equal(linear(torch.zeros(1, 64, device=device)).cpu(), torch.ones(1, 33))


@pytest.mark.parametrize("layout", ["fp4", "int4 with zeros"])
def test_each_group_of_rows_meets_its_own_expert(kernels, device, layout):
    counts = [3, 0, 19, 1]
    weights, inputs = random_quantized(layout, 4, 40, 128), whole_steps(sum(counts), 128)
    starts = torch.tensor([0, *counts]).cumsum(0).int()
    packed = kernels.pack_groups(weights.to(device))
    found = kernels.grouped_product(inputs.to(device), packed, starts.to(device), 40)
    groups = zip(inputs.split(counts), weights.dequantize(), strict=True)
    expected = torch.cat([rows @ weight.T for rows, weight in groups])
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_fp8_products_round_the_inputs_a_row_at_a_time(kernels, set_name, device, monkeypatch):
    if set_name != "gpu":
        pytest.skip("Only a GPU has them.")
    if device.type == "cpu":
        monkeypatch.setattr(kernels.quantized, "has_fp8_products", lambda: True)
    weight, inputs = random_quantized("fp8", 40, 320), torch.randn(5, 320).bfloat16()
    inputs[0] *= 1000
    found = kernels.prepare_linear(weight.to(device), None, inputs.dtype).float32(inputs.to(device))
    expected = inputs.float() @ weight.dequantize().T
    assert ((found.cpu() - expected).std(1) < 0.06 * expected.std(1)).all()


def int8_caches(device, **sizes):
    layer = AttentionLayer(heads=4, scale_size=2, **sizes)
    # Every scale starts as NaN.
    blocks = torch.full((6, layer.key_size + layer.value_size), -1, dtype=torch.int8, device=device)
    return entries_in(blocks, layer, 0, 0)[2:]


@pytest.mark.parametrize(
    "sizes",
    [
        {"kv_heads": 2, "head_dim": 64, "value_dim": 64},
        {"kv_heads": 2, "head_dim": 24, "value_dim": 10},
        {"kv_heads": 1, "head_dim": 40, "value_dim": 32, "is_latent": True},
    ],
)
def test_attention_over_an_int8_cache(kernels, device, moved, sizes):
    (keys, values), length = int8_caches(device, **sizes), 70
    table = torch.tensor([[4, 0, 5, 2, 1]], dtype=torch.int32)
    slots = (16 * table[0, :, None] + torch.arange(16)).flatten()[:length]
    key, value = (torch.randn(length, *each.shape[1::2]) for each in (keys, values))
    key[3], value = 0, key if sizes.get("is_latent") else value * torch.rand(length, 1, 1)
    kernels.write_cache(*moved(key, value), keys, keys if value is key else values, *moved(slots))
    plain = [read_entries(each, slice(None)).cpu() for each in (keys, values)]
    for cache, given in zip(plain, (key, value), strict=True):
        errors = cache[slots // 16, :, slots % 16] - given[..., : cache.shape[3]]
        assert (errors.abs() <= given.abs().amax(2, keepdim=True) / 250).all()
    query, lengths = torch.randn(9, 4, sizes["head_dim"]), torch.tensor([0, 9, length]).int()
    batch = lengths[:2], lengths[2:], table, 9, length
    found = kernels.paged_attention(
        *moved(query), keys, values, AttentionBatch(*moved(*batch)), 0.2, 0, 0
    )
    expected = reference.paged_attention(query, *plain, AttentionBatch(*batch), 0.2, 0, 0)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_rotated_keys_are_cached_as_int8(kernels, device, moved):
    sizes = {"kv_heads": 2, "head_dim": 24, "value_dim": 24}
    inputs = torch.randn(3, 8 * 24), torch.tensor([2, 0, 1]), torch.randn(3, 24)
    inputs[0][2, -1], slots = math.nan, torch.tensor([37, -1, 5])
    found, expected = int8_caches(device, **sizes), int8_caches("cpu", **sizes)
    kernels.rotate_and_cache(*moved(*inputs), *found, *moved(slots))
    reference.rotate_and_cache(*inputs, *expected, slots)
    for own, wanted in zip(found, expected, strict=True):
        entries = (read_entries(each, slice(None)).cpu() for each in (own, wanted))
        torch.testing.assert_close(*entries, rtol=0, atol=0.06, equal_nan=True)
    assert [int(scales_of(each).isfinite().sum()) for each in found] == [4, 3]
