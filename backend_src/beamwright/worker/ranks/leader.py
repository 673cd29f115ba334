"""The first rank's worker, which passes on to the followers all that it is told."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.kernels.transfers import Download
from beamwright.models.loading import check_divisible
from beamwright.models.lora.directory import Entry
from beamwright.sampling_config import SamplingConfig
from beamwright.scheduling.plan import Join, Masks, StepPlan, StepResult
from beamwright.worker.ranks.team import Team
from beamwright.worker.worker import Worker


class Leader(Worker):
    def __init__(self, config: EngineConfig) -> None:
        check_divisible(config)
        self._team = team = Team(config)
        self._sent_adapters: dict[int, weakref.ref[Entry]] = {}
        try:
            team.assemble()
            super().__init__(replace(config, device=str(team.device)), team.ranks)
        except BaseException as error:
            fault = team.explain(error)
            team.close(is_clean=False)
            if fault:
                raise ConfigError(f"{fault}.") from error
            raise

    @property
    def fault(self) -> str | None:
        return self._team.fault

    def forward(self, plan: StepPlan) -> None:
        with self._in_step():
            theirs = plan
            if plan.joins:
                self._send_adapters({join.settings.adapter_id for join in plan.joins} - {0})
                theirs = copy.copy(plan)
                theirs.joins = list(map(_without_decoding, plan.joins))
            self._team.channel.send(("forward", theirs))
            super().forward(plan)

    def sample(self, masks: Masks | None) -> Download[StepResult]:
        download = super().sample(masks)
        with self._in_step():
            self._team.channel.send(("advance", self.picks))
        return download

    def update_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        weights = self.runner.model.weights
        for names, tensor in weights.check(state_dict).items():
            with self._in_step():
                change = {names: tensor.detach().to(self.runner.device)}
                self._team.channel.send(("write_weights", change))
                weights.write(change)

    def close(self, is_clean: bool) -> None:
        self._team.close(is_clean)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """A failure here leaves the ranks at different collectives, which nothing can mend."""
        try:
            yield
        except Exception as error:
            self.is_intact = False
            self._team.fault = self._team.explain(error) or f"{type(error).__name__}: {error}"
            raise

    def _send_adapters(self, wanted: set[int]) -> None:
        """An adapter is sent with its first request, and dropped when the leader drops its own."""
        sent, known = self._sent_adapters, self.runner.model.adapters.directory.by_id
        dropped = [key for key, adapter in sent.items() if adapter() is None]
        for key in dropped:
            del sent[key]
        added = {key: known[key] for key in wanted - sent.keys()}
        if added or dropped:
            matrices = {key: adapter.matrices for key, adapter in added.items()}
            self._team.channel.send(("change_adapters", matrices, dropped))
            sent |= {key: weakref.ref(adapter) for key, adapter in added.items()}


def _without_decoding(join: Join) -> Join:
    """Guides, adapters' tensors and processors' tables are large, and of no use to a follower."""
    asked = join.settings.sampling
    sampling = SamplingConfig(
        max_tokens=1,
        beam_width=asked.widest_beam,
        prompt_embedding_table=asked.prompt_embedding_table,
    )
    return join._replace(
        settings=replace(join.settings, sampling=sampling, choices=None, controls=())
    )
