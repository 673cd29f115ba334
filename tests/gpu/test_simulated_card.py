"""The rules that the simulated card keeps. On a real one, these show that they are torch's."""

import pytest
import torch

from beamwright.worker.capture import count_host_syncs


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda values: values[0].item(), True),
        (lambda values: values.cpu(), True),
        (lambda values: values[values > 1], True),
        (lambda values: values[[0, 2]], True),
        (lambda values: torch.ones(3).to(values.device), True),
        (lambda values: torch.tensor([1], device=values.device), True),
        (lambda values: torch.ones(3).pin_memory().to(values.device, non_blocking=True), False),
        (lambda values: values.to("cpu", non_blocking=True), False),
        (lambda values: values[values.clamp(max=1)] * 2, False),
    ],
)
def test_which_calls_wait_for_the_device(card, work, waits):
    values = torch.arange(3, device=card)
    assert bool(count_host_syncs(lambda: work(values))) == waits


def test_host_and_device_tensors_do_not_mix(card):
    values = torch.ones(3, device=card)
    with pytest.raises(RuntimeError, match="device"):
        values[1:] + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        (values * 2).numpy()
