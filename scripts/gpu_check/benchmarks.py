"""The GPU benchmarks, each beside its floor: its bytes over the bandwidth that a copy reaches."""

import argparse
from dataclasses import dataclass
from typing import Any

import torch

from scripts.gpu_check import decoding, sampling
from scripts.gpu_check.decoding import Load
from scripts.gpu_check.timing import bytes_per_second


@dataclass(frozen=True, kw_only=True)
class Sizes:
    copy_bytes: int
    logits: tuple[int, int]
    repeats: int
    model: dict[str, Any]
    loads: tuple[Load, ...]


def _llama(layers: int, hidden: int, mlp: int, heads: int, vocab: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
    }


FULL = Sizes(
    copy_bytes=2**30,
    logits=(128, 131_072),
    repeats=64,
    model=_llama(32, 4096, 14_336, 32, 128_256),  # Llama 3 8B
    loads=(Load(1, 128, 1.5), Load(64, 1024, 1.6)),
)
REHEARSAL = Sizes(
    copy_bytes=2**16,
    logits=(2, 512),
    repeats=4,
    model=_llama(1, 64, 96, 4, 512),
    loads=(Load(1, 8, 1.5), Load(2, 24, 1.6)),
)


def run(sizes: Sizes) -> None:
    device = torch.device("cuda:0")
    bandwidth = bytes_per_second(device, sizes.copy_bytes)
    name = torch.cuda.get_device_name(device)
    print(f"{name}, torch {torch.__version__}: a copy moves {bandwidth / 1e9:,.0f} GB/s.")
    print(f"\n{sampling.measure(device, bandwidth, *sizes.logits, sizes.repeats).markdown()}")
    steps = decoding.measure(device, bandwidth, sizes.model, sizes.loads, sizes.repeats)
    print(f"\n{steps.markdown()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on a simulated card")
    if parser.parse_args().rehearse:
        from tests.gpu.simulated_card import simulated_cards

        print("These figures come from a simulation, and mean nothing.")
        with simulated_cards():
            run(REHEARSAL)
    else:
        run(FULL)


if __name__ == "__main__":
    main()
