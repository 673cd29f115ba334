"""Starts a server on loopback, sends it the traffic in rounds, and exits with 1 on any fault."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace

from beamwright_client import InvalidRequestError
from scripts.bench.harness import Table
from scripts.soak.caller import Caller
from scripts.soak.traffic import MIXES, Order, draw_orders
from scripts.soak.usage import idle_usage, leaks
from tests.support.footprint import Footprint
from tests.support.server import STOP_SECONDS, Server, running_server
from tests.support.tiny_models import save_tiny_model

ROUNDS = 10
WARM_UP_ROUNDS = 3
CHECKED_SHARE = 0.03
LOST_AFTER_SECONDS = 120
_FAULTS_SHOWN = 20
# Small, so that all of it has been touched when the warm-up ends.
_KV_CACHE_TOKENS = 1024


class Soak:
    def __init__(self, server: Server, concurrency: int) -> None:
        self._server = server
        self._concurrency = concurrency
        self.completed: list[tuple[Order, list[str]]] = []
        self.faults: list[str] = []

    async def send(self, orders: Sequence[Order]) -> None:
        waiting = iter(orders)

        async def work(caller: Caller) -> None:
            for order in waiting:
                if fault := await self._fault_of(caller, order):
                    self.faults.append(f"{fault}: {order}")

        async with Caller(self._server) as caller:
            await asyncio.gather(*(work(caller) for _ in range(self._concurrency)))

    async def compare_with_runs_alone(self, sample: Sequence[tuple[Order, list[str]]]) -> None:
        async with Caller(self._server) as caller:
            for order, texts in sample:
                if (alone := await caller.texts(replace(order, stream=False))) != texts:
                    self.faults.append(f"{texts} under load, but {alone} alone: {order}")

    async def _fault_of(self, caller: Caller, order: Order) -> str | None:
        is_cancelled = order.fate == "cancelled"
        try:
            async with asyncio.timeout(
                order.patience_seconds if is_cancelled else LOST_AFTER_SECONDS
            ):
                self.completed.append((order, await caller.texts(order)))
        except TimeoutError:
            return None if is_cancelled else "Lost"
        except InvalidRequestError as error:
            return None if order.fate == "invalid" else f"Refused ({error})"
        except Exception as error:
            return f"Failed ({error!r})"
        return "Accepted" if order.fate == "invalid" else None


async def run(server: Server, orders: list[Order], arguments: argparse.Namespace) -> list[str]:
    soak = Soak(server, arguments.concurrency)
    rows, usages, sent, start = [], [], 0, time.monotonic()
    async with asyncio.timeout(arguments.seconds):
        for number in range(ROUNDS):
            share = orders[number::ROUNDS]
            await soak.send(share)
            if soak.faults:
                return soak.faults
            sent += len(share)
            usages.append(idle_usage(server))
            rows.append((sent, time.monotonic() - start, *usages[-1]))
            print(f"{sent} of {len(orders)} requests", file=sys.stderr)
        num_checked = round(len(orders) * CHECKED_SHARE)
        await soak.compare_with_runs_alone(
            random.Random(arguments.seed).sample(soak.completed, num_checked)
        )
    columns = ("Requests", "Seconds", "Memory, MiB", "Threads", "Descriptors", "Shared, MiB")
    print(Table("The idle server after each round", columns, rows).markdown())
    num_refused = sum(order.fate == "invalid" for order in orders)
    print(
        f"\n{len(soak.completed)} completed, {sent - len(soak.completed) - num_refused} cancelled, "
        f"{num_refused} refused, none lost. {num_checked} compared with their runs alone."
    )
    openai = server.openai_url is not None
    return soak.faults + leaks(usages[WARM_UP_ROUNDS - 1], usages[-1], openai=openai)


def faults_of_exit(server: Server) -> list[str]:
    footprint = Footprint(server.process)
    server.process.terminate()
    status = server.process.wait(STOP_SECONDS)
    faults = [f"The exit left {leftover} behind." for leftover in footprint.leftovers()]
    return [*faults, f"The launcher ended with {status}."] if status else faults


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--mix", choices=MIXES, default="all", help="every route, or BLS streams")
    parser.add_argument("--requests", type=int, help="(default: 10,000, or 2,000 BLS streams)")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=1800, help="past which the soak fails")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="one with a chat template (default: a tiny random Llama)")
    arguments = parser.parse_args(argv)
    mix = MIXES[arguments.mix]
    orders = draw_orders(mix, arguments.requests or mix.requests, arguments.seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(
            f"--model={arguments.model or save_tiny_model(folder)}",
            "--dtype=float32",
            f"--kv-cache-tokens={_KV_CACHE_TOKENS}",
            openai=any(protocol == "openai" for protocol, _ in mix.routes),
        ) as server,
    ):
        faults = asyncio.run(run(server, orders, arguments)) or faults_of_exit(server)
        if faults:
            print(server.log(), *faults[:_FAULTS_SHOWN], f"{len(faults)} faults.", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
