"""`beamwright serve` as one of the processes that torchrun starts, on one machine or several."""

import argparse
import os

from beamwright.errors import ConfigError
from beamwright.worker.ranks import RANKS_VARIABLE


def take_rank(arguments: argparse.Namespace) -> dict[str, str]:
    """Returns only in the process that is to serve, with the variables that its engine needs."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return {}
    size, started = arguments.tensor_parallel_size, int(os.environ["WORLD_SIZE"])
    if size != started:
        raise ConfigError(
            f"--tensor-parallel-size is {size}, but torchrun started {started} ranks."
        )
    if size == 1:
        return {}
    if arguments.restart:
        raise ConfigError("--restart cannot start torchrun's ranks again. Use its --max-restarts.")
    if arguments.pipeline == "disaggregated" and not arguments.generation_url:
        raise ConfigError("torchrun's ranks hold one engine, so give --generation-url as well.")
    if int(os.environ["RANK"]):
        from beamwright.worker.ranks.follower import follow
        from beamwright.worker.ranks.rendezvous import Rendezvous

        follow(Rendezvous.join_torchrun())
    return {RANKS_VARIABLE: "1"}
