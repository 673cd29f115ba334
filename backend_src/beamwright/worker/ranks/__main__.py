"""A follower that the leader started on its own machine: `PORT RANK SIZE`."""

import os
import sys
import threading

from beamwright.worker.ranks import leave_stopping_to_leader


def _exit_with_leader() -> None:
    """Nothing is written there, so the read ends only when the leader's process does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    leave_stopping_to_leader()
    threading.Thread(target=_exit_with_leader, daemon=True).start()

    from beamwright.worker.ranks.follower import follow
    from beamwright.worker.ranks.rendezvous import Rendezvous

    follow(Rendezvous.join_local(*map(int, sys.argv[1:])))
