"""Tensor parallelism: a worker in each of several processes, all taking the same plans.

The leader is rank 0, inside the engine. It alone picks tokens, and tells the followers its picks.
"""

RANKS_VARIABLE = "_BEAMWRIGHT_RANKS_FROM_TORCHRUN"
"""Set by `beamwright serve`. An engine inside any other torchrun job starts its own followers."""
