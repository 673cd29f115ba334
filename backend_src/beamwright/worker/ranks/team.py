"""The followers as the leader sees them: it starts them, watches them, and ends them."""

import logging
import os
import pickle
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import replace

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.kernels.collectives import ALONE
from beamwright.processes import start_module
from beamwright.worker.devices import device_of_rank
from beamwright.worker.ranks import RANKS_VARIABLE
from beamwright.worker.ranks.channel import Channel
from beamwright.worker.ranks.heartbeat import BEAT_SECONDS, Beat, Heartbeat
from beamwright.worker.ranks.rendezvous import Rendezvous

_GATHERING_SECONDS = 1800
_POLL_SECONDS = 0.05

_logger = logging.getLogger(__name__)


class Team:
    def __init__(self, config: EngineConfig) -> None:
        self._config, self.ranks = config, ALONE
        self._processes: dict[int, subprocess.Popen] = {}
        self._heartbeat: Heartbeat | None = None
        self._closing, self._is_closed = threading.Lock(), False
        self.fault: str | None = None
        """Set by another thread, once a rank is lost."""
        self._is_torchrun = RANKS_VARIABLE in os.environ
        self._rendezvous = (
            Rendezvous.join_torchrun()
            if self._is_torchrun
            else Rendezvous.open_local(config.tensor_parallel_size)
        )

    def assemble(self) -> None:
        config, rendezvous = self._config, self._rendezvous
        self.device = device_of_rank(config.device, 0, rendezvous.local_size)
        # What only the leader uses need not be picklable, or be on the other machines.
        theirs = replace(config, logits_processors={}, catalogs={}, loras=dict(config.loras))
        rendezvous.store.set("config", pickle.dumps(theirs))
        for rank in () if self._is_torchrun else range(1, rendezvous.size):
            self._processes[rank] = start_follower(rendezvous.port, rank, rendezvous.size)
        self._wait_for_all()
        self._heartbeat = Heartbeat(rendezvous, config.step_timeout_seconds, self._notice)
        hosts = rendezvous.connect_hosts("messages")
        self.ranks = rendezvous.connect_devices(self.device)
        self.channel = Channel(hosts, self.ranks, self.device)

    def close(self, is_clean: bool) -> None:
        """Any thread may call it, more than once. It frees a leader that waits for a rank."""
        with self._closing:
            if self._is_closed:
                return
            self._is_closed = True
            if heartbeat := self._heartbeat:
                heartbeat.end(Beat.STOPPED if is_clean else Beat.LOST)
                if heartbeat is not threading.current_thread():
                    heartbeat.join(BEAT_SECONDS)
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.communicate()
            self._processes.clear()
            if self.ranks.group is not None and self.device.type == "cuda":
                # It waits for as long as a CUDA graph holds one of its collectives.
                threading.Thread(target=self.ranks.group.abort, daemon=True).start()

    def explain(self, error: BaseException) -> str | None:
        """The follower's fault behind an error of the leader's, if a broken collective is one."""
        if not isinstance(error.__cause__ or error, RuntimeError):
            return None
        time.sleep(_POLL_SECONDS)  # A process's sockets close just before it has a status.
        if not (fault := self._find_fault()) and self._heartbeat:
            # Only the next beat tells of a rank on another machine.
            self._heartbeat.join(1.2 * BEAT_SECONDS)
        return self.fault or fault

    def _find_fault(self) -> str | None:
        """A killed rank comes first, since the others then fail too."""
        codes = {rank: process.poll() or 0 for rank, process in list(self._processes.items())}
        for rank, code in codes.items():
            if code < 0:
                return f"Rank {rank} was ended by {signal.Signals(-code).name}"
        with suppress(RuntimeError):
            if reported := self._rendezvous.read_fault():
                return reported
        return next((f"Rank {rank} exited with {n}" for rank, n in codes.items() if n), None)

    def _wait_for_all(self) -> None:
        deadline, has_said = time.monotonic() + _GATHERING_SECONDS, not self._is_torchrun
        while absent := self._rendezvous.find_absent():
            if fault := self._find_fault():
                raise ConfigError(f"{fault}.")
            if time.monotonic() > deadline:
                raise ConfigError(f"Rank {absent[0]} did not start within {_GATHERING_SECONDS} s.")
            if not has_said:
                _logger.warning(f"Waiting for rank {absent[0]} to start.")
            has_said = True
            time.sleep(_POLL_SECONDS)

    def _notice(self, beat: Beat) -> None:
        if beat == Beat.LOST and not self._is_closed:
            time.sleep(_POLL_SECONDS)
            self.fault = self._find_fault() or "A rank died or stopped answering"
            self.close(is_clean=False)


def start_follower(port: int, rank: int, size: int) -> subprocess.Popen:
    return start_module("beamwright.worker.ranks", port, rank, size, stdin=subprocess.PIPE)
