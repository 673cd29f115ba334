"""A rank other than the first: it loads its share, and then does as the leader says."""

import logging
import os
import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers import logging as transformers_logging

from beamwright.engine_config import EngineConfig
from beamwright.models.lora.adapter import Adapter
from beamwright.models.support import one_line
from beamwright.scheduling.plan import StepPlan
from beamwright.worker.devices import device_of_rank
from beamwright.worker.ranks import leave_stopping_to_leader
from beamwright.worker.ranks.channel import Channel
from beamwright.worker.ranks.heartbeat import BEAT_SECONDS, Beat, Heartbeat
from beamwright.worker.ranks.rendezvous import Rendezvous
from beamwright.worker.worker import Worker


class Follower:
    """A message is one of these methods' names, and its arguments."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._model = worker, worker.runner.model
        self.advance, self.write_weights = worker.advance, self._model.weights.write
        self._adapters: dict[int, Adapter] = {}
        """The adapters, by the ids that the leader gave them."""

    def forward(self, plan: StepPlan) -> None:
        plan.joins = [
            join._replace(settings=replace(join.settings, adapter_id=self._adapters[theirs].id))
            if (theirs := join.settings.adapter_id)
            else join
            for join in plan.joins
        ]
        self._worker.forward(plan)

    def change_adapters(self, added: Mapping[int, Any], dropped: list[int]) -> None:
        for adapter_id in dropped:
            del self._adapters[adapter_id]
        self._adapters |= {key: self._model.adapters.fit(each) for key, each in added.items()}


def follow(rendezvous: Rendezvous) -> NoReturn:
    """Exits with 0 only if the leader stopped in good order."""
    # The leader gives the same warnings.
    logging.disable(logging.WARNING)
    transformers_logging.disable_progress_bar()
    heartbeat = None
    try:
        rendezvous.announce()
        config = pickle.loads(rendezvous.store.get("config"))
        heartbeat = Heartbeat(rendezvous, config.step_timeout_seconds, _exit)
        leave_stopping_to_leader()
        _serve(rendezvous, config)
    except Exception as error:
        with suppress(RuntimeError):
            rendezvous.report_fault(one_line(error))
        # If the cause is that the leader has ended, the heartbeat now says how.
        if heartbeat and isinstance(error, RuntimeError):
            heartbeat.join(2 * BEAT_SECONDS)
        if not isinstance(error, ValueError):
            logging.getLogger(__name__).exception("Rank %d failed.", rendezvous.rank)
    _exit(Beat.LOST)


def _serve(rendezvous: Rendezvous, config: EngineConfig) -> NoReturn:
    hosts = rendezvous.connect_hosts("messages")
    device = device_of_rank(config.device, rendezvous.local_rank, rendezvous.local_size)
    ranks = rendezvous.connect_devices(device)
    follower = Follower(Worker(replace(config, device=str(device)), ranks))
    channel = Channel(hosts, ranks, device)
    with torch.inference_mode():
        while True:
            method, *arguments = channel.receive()
            getattr(follower, method)(*arguments)


def _exit(beat: Beat) -> NoReturn:
    """Exits at once, since the main thread may be waiting for a rank that is gone."""
    os._exit(beat != Beat.STOPPED)
