"""Starts a server on loopback, sends it the traffic in rounds, and exits with 1 on any fault."""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence

from scripts.bench.harness import Table
from scripts.soak.load import Load, Outage
from scripts.soak.traffic import MIXES, Order, draw_orders
from scripts.soak.usage import idle_usage, leaks, strays
from scripts.soak.victims import victims
from tests.support.footprint import Footprint
from tests.support.server import STOP_SECONDS, Server, running_server
from tests.support.tiny_models import save_tiny_model

ROUNDS = 10
WARM_UP_ROUNDS = 3
KILLING_ROUNDS = range(1, 6)
"""The rest run on one set of processes, since a restart would hide a leak."""
CHECKED_SHARE = 0.03
MOST_CHECKED = 1500
_FAULTS_SHOWN = 20


def victims_by_round(num_kills: int, num_ranks: int) -> list[list[str]]:
    rounds: list[list[str]] = [[] for _ in range(ROUNDS)]
    turns = zip(itertools.cycle(KILLING_ROUNDS), itertools.cycle(victims(num_ranks)))
    for number, victim in itertools.islice(turns, num_kills):
        rounds[number].append(victim)
    return rounds


async def run(server: Server, orders: list[Order], arguments: argparse.Namespace) -> list[str]:
    rows, usages, footprints, start = [], [], [], time.monotonic()
    load = Load(server, arguments.concurrency)
    async with asyncio.timeout(arguments.seconds):
        for number, doomed in enumerate(victims_by_round(arguments.kills, arguments.ranks)):
            share = orders[number::ROUNDS]
            for index, victim in enumerate(doomed or [None]):
                footprints.append(Footprint(server.process))
                await load.send(share[index :: len(doomed) or 1], victim)
                if load.faults:
                    return load.faults
            usages.append(idle_usage(server))
            rows.append((load.outcomes.total(), len(load.outages), time.monotonic() - start))
            print(f"{load.outcomes.total()} of {len(orders)} requests", file=sys.stderr)
        num_drawn = min(round(len(orders) * CHECKED_SHARE), MOST_CHECKED, len(load.answered))
        sample = random.Random(arguments.seed).sample(load.answered, num_drawn)
        sample += [answer for outage in load.outages for answer in outage.answered]
        await load.compare_with_runs_alone(sample)

    columns = "Requests", "Kills", "Seconds", "Memory, MiB", "Threads", "Descriptors", "Shared, MiB"
    rows = [(*row, *usage) for row, usage in zip(rows, usages, strict=True)]
    print(Table("The idle server after each round", columns, rows).markdown())
    if load.outages:
        print(f"\n{table_of(load.outages).markdown()}")
    kinds = "completed", "cancelled", "refused", "failed"
    counts = ", ".join(f"{load.outcomes[kind]} {kind}" for kind in kinds)
    print(f"\n{counts}, none lost. {len(sample)} compared with their runs alone.")

    openai = server.openai_url is not None
    warm = usages[KILLING_ROUNDS.stop if load.outages else WARM_UP_ROUNDS - 1]
    faults = load.faults + leaks(warm, usages[-1], "after the warm-up", openai=openai)
    if load.outages:
        faults += leaks(usages[0], warm, "over the restarts", openai=openai)
        faults += [f"A restart left {process} behind." for process in strays(footprints)]
    return faults


def table_of(outages: Sequence[Outage]) -> Table:
    rows = []
    for victim in dict.fromkeys(outage.victim for outage in outages):
        own = [outage for outage in outages if outage.victim == victim]
        seconds = statistics.mean(outage.end - outage.start for outage in own)
        rows.append((victim, len(own), sum(outage.errors for outage in own), seconds))
    return Table("The kills", ("Process", "Kills", "Errors", "Mean seconds to serve again"), rows)


def faults_of_exit(server: Server) -> list[str]:
    footprint = Footprint(server.process)
    server.process.terminate()
    status = server.process.wait(STOP_SECONDS)
    faults = [f"The exit left {leftover} behind." for leftover in footprint.leftovers()]
    return [*faults, f"The launcher ended with {status}."] if status else faults


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--mix", choices=MIXES, help="(default: all, or short with --faults)")
    parser.add_argument("--faults", action="store_true", help="kill processes, under --restart")
    parser.add_argument("--kills", type=int, help="with --faults (default: each process twice)")
    parser.add_argument("--ranks", type=int, help="(default: 1, or 2 with --faults)")
    parser.add_argument(
        "--requests", type=int, help="(default: all 10,000; short 100,000; bls 2,000)"
    )
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=7200, help="past which the soak fails")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="one with a chat template (default: a tiny random Llama)")
    given = parser.parse_args(argv)
    if given.kills is not None and not given.faults:
        parser.error("--kills needs --faults")
    if given.faults and given.mix == "bls":
        parser.error("--faults needs a mix that uses every process")
    if given.mix is None:
        given.mix = "short" if given.faults else "all"
    if given.ranks is None:
        given.ranks = 2 if given.faults else 1
    if given.kills is None:
        given.kills = 2 * len(victims(given.ranks)) if given.faults else 0
    if given.requests is None:
        given.requests = MIXES[given.mix].requests
    if given.requests < (least := max(ROUNDS, 100 * given.kills)):
        parser.error(f"--requests must be at least {least}")
    return given


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    mix = MIXES[arguments.mix]
    orders = draw_orders(mix, arguments.requests, arguments.seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(
            f"--model={arguments.model or save_tiny_model(folder)}",
            "--dtype=float32",
            f"--kv-cache-tokens={mix.kv_cache_tokens}",
            f"--tensor-parallel-size={arguments.ranks}",
            "--request-log=off",
            *["--restart"] * arguments.faults,
            openai=any(protocol == "openai" for protocol, _ in mix.routes),
        ) as server,
    ):
        faults = asyncio.run(run(server, orders, arguments)) or faults_of_exit(server)
        if faults:
            print(server.log(), *faults[:_FAULTS_SHOWN], f"{len(faults)} faults.", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
