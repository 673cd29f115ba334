"""What the benchmarks run: on a GPU, and in the rehearsal without one."""

from dataclasses import dataclass
from typing import NamedTuple

from scripts.gpu_check.random_llama import Shape


class Load(NamedTuple):
    batch: int
    context: int
    target: float | None = None
    """The most that a step may take, in floors."""


@dataclass(frozen=True, kw_only=True)
class Sizes:
    copy_bytes: int
    logits: tuple[int, int]
    repeats: int
    model: Shape
    step_tokens: int
    decodes: tuple[Load, ...]
    beside_prompts: tuple[Load, ...]
    """Sequences that decode in steps which prompts fill up."""
    full_batch: Load
    beam_model: Shape
    beam_widths: tuple[int, ...]
    """The last has the target."""


FULL = Sizes(
    copy_bytes=2**30,
    logits=(128, 131_072),
    repeats=64,
    model=Shape(32, 4096, 14_336, 32, 8, 128_256),  # Llama 3 8B
    step_tokens=4096,
    decodes=(Load(1, 128, 1.3), Load(64, 1024, 1.4)),
    beside_prompts=(Load(8, 7168), Load(64, 1024)),
    full_batch=Load(256, 128),
    beam_model=Shape(28, 2048, 6144, 16, 8, 151_936),  # Qwen3 1.7B
    beam_widths=(50, 512, 4096),
)
TINY = Shape(1, 64, 96, 4, 1, 512)
REHEARSAL = Sizes(
    copy_bytes=2**16,
    logits=(2, 512),
    repeats=2,
    model=TINY,
    step_tokens=32,
    decodes=(Load(1, 8, 1.3), Load(2, 24, 1.4)),
    beside_prompts=(Load(1, 8),),
    full_batch=Load(2, 8),
    beam_model=TINY,
    beam_widths=(16,),
)
