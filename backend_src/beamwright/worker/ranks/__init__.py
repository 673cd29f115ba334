"""Tensor parallelism: a worker in each of several processes, all taking the same plans.

The leader is rank 0, inside the engine. It alone picks tokens, and tells the followers its picks.
"""

import signal

RANKS_VARIABLE = "_BEAMWRIGHT_RANKS_FROM_TORCHRUN"
"""Set by `beamwright serve`. An engine inside any other torchrun job starts its own followers."""


def leave_stopping_to_leader() -> None:
    """A signal may reach every rank, while the leader still has requests to drain."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
