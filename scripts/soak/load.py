"""Sends orders, kills a process among them if asked, and judges what became of each."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from beamwright.launch.service import STEADY_SECONDS
from beamwright.launch.workspace import is_alive
from beamwright_client import InvalidRequestError
from scripts.soak import victims
from scripts.soak.caller import BrokenAnswerError, Caller
from scripts.soak.traffic import Order, probe_of
from tests.support.server import Server

LOST_AFTER_SECONDS = 120
_LONGEST_OUTAGE_SECONDS = 400
_PROBE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10
"""After an error. Without one, an outage would use up the orders."""

Answered = tuple[Order, list[str]]


@dataclass
class Outage:
    """From a kill until every route answers again."""

    victim: str
    start: float = field(default_factory=time.monotonic)
    end: float = float("inf")
    errors: int = 0
    answered: list[Answered] = field(default_factory=list)
    """Those that were open during it, and were answered all the same."""


class Load:
    def __init__(self, server: Server, concurrency: int) -> None:
        self._server, self._concurrency = server, concurrency
        self._is_up = asyncio.Event()
        self.outages: list[Outage] = []
        self.answered: list[Answered] = []
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []

    async def send(self, orders: Sequence[Order], victim: str | None = None) -> None:
        """The victim is killed once half of the orders have left."""
        if victim and self.outages:  # Deaths that follow sooner count as a crash loop.
            await asyncio.sleep(self.outages[-1].end + STEADY_SECONDS - time.monotonic())
        waiting = enumerate(orders)

        async def work() -> None:
            for index, order in waiting:
                if victim and index == len(orders) // 2:
                    tasks.create_task(self._kill_and_await_restart(victim, caller, orders))
                await self._send_one(caller, order)

        async with Caller(self._server) as caller, asyncio.TaskGroup() as tasks:
            for _ in range(self._concurrency):
                tasks.create_task(work())

    async def compare_with_runs_alone(self, sample: Sequence[Answered]) -> None:
        async with Caller(self._server) as caller:
            for order, texts in sample:
                if (alone := await caller.texts(replace(order, stream=False))) != texts:
                    self.faults.append(f"{texts} under load, but {alone} alone: {order}")

    async def _send_one(self, caller: Caller, order: Order) -> None:
        sent_at, is_cancelled = time.monotonic(), order.fate == "cancelled"
        try:
            async with asyncio.timeout(
                order.patience_seconds if is_cancelled else LOST_AFTER_SECONDS
            ):
                answer = order, await caller.texts(order)
        except TimeoutError:
            self._note(order, "cancelled", "Lost", is_fine=is_cancelled)
        except InvalidRequestError as error:
            self._note(order, "refused", f"Refused ({error})", is_fine=order.fate == "invalid")
        except Exception as error:
            outage = None if isinstance(error, BrokenAnswerError) else self._outage_since(sent_at)
            self._note(order, "failed", f"Failed ({error!r})", is_fine=outage is not None)
            if outage:
                outage.errors += 1
                await self._pause()
        else:
            self._note(order, "completed", "Accepted", is_fine=order.fate != "invalid")
            outage = self._outage_since(sent_at)
            (outage.answered if outage else self.answered).append(answer)

    def _note(self, order: Order, outcome: str, fault: str, *, is_fine: bool) -> None:
        self.outcomes[outcome] += 1
        if not is_fine:
            self.faults.append(f"{fault}: {order}")

    def _outage_since(self, moment: float) -> Outage | None:
        return self.outages[-1] if self.outages and self.outages[-1].end > moment else None

    async def _pause(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_up.wait(), random.uniform(0, _LONGEST_PAUSE_SECONDS))

    async def _kill_and_await_restart(
        self, victim: str, caller: Caller, orders: Sequence[Order]
    ) -> None:
        process = victims.find(self._server, victim)
        self._is_up.clear()
        self.outages.append(outage := Outage(victim))
        process.kill()
        probes = [probe_of(route) for route in {order.route for order in orders}]
        while is_alive(process) or not await self._answers(caller, probes):
            if self._server.process.poll() is not None:
                raise RuntimeError(f"{victim} was killed, and the launcher ended.")
            if time.monotonic() > outage.start + _LONGEST_OUTAGE_SECONDS:
                raise RuntimeError(f"{victim} was killed, and the server did not come back.")
            await asyncio.sleep(_PROBE_SECONDS)
        outage.end = time.monotonic()
        self._is_up.set()

    async def _answers(self, caller: Caller, probes: Sequence[Order]) -> bool:
        try:
            async with asyncio.timeout(LOST_AFTER_SECONDS):
                for probe in probes:
                    await caller.texts(probe)
        except TimeoutError:
            self.faults.append(f"Lost: {probe}")
            return False
        except Exception:
            return False
        return True
