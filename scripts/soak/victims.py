"""The server's processes that `--faults` kills."""

import psutil

from scripts.soak.traffic import MODELS
from tests.support.footprint import words_of
from tests.support.server import Server

RANK = "A tensor-parallel rank"
_MARKS = {
    RANK: " beamwright.worker.ranks ",
    "The HTTP API": " beamwright.cli openai ",
    "Triton": " --model-repository=",
    **{
        f"Model {model}": f"/{model}/1/model.py "
        for model in ("preprocessing", "postprocessing", *MODELS)
        if model != "ensemble"
    },
}
"""What only that process has in its command line."""


def victims(num_ranks: int) -> list[str]:
    """The first rank is the core model's own process."""
    return [name for name in _MARKS if name != RANK or num_ranks > 1]


def find(server: Server, victim: str) -> psutil.Process:
    """Looks only among the descendants of the launcher."""
    for process in psutil.Process(server.process.pid).children(recursive=True):
        if _MARKS[victim] in " ".join([*words_of(process), ""]):
            return process
    raise LookupError(f"{victim} is not among the server's processes.")
