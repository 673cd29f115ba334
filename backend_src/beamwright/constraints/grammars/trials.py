"""The sandbox's helper process. Its standard input is a socket; it exits when that closes."""

import os
import pickle
import random
import re
import resource
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import numpy as np
import xgrammar

from beamwright.constraints.automata.endings import Endings
from beamwright.constraints.automata.token_trie import TokenTrie
from beamwright.constraints.grammars.conversion import convert, new_compiler
from beamwright.constraints.grammars.grammar import Grammar
from beamwright.constraints.grammars.limits import HANDOVER_SECONDS, MAX_COMPILE_BYTES
from beamwright.constraints.grammars.sandbox import NICENESS
from beamwright.constraints.grammars.watchdog import Task, Watchdog
from beamwright.errors import InvalidRequestError
from beamwright.sampling_config import JSON_GUIDE_TYPES

_STACK_BYTES = 2 * 2**20
"""No more than any thread of the engine has, so what passes here cannot overflow there."""
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Warning: )?(Check failed: .*? is false: )?")
_LONGEST_REASON = 400
_TRIAL_TOKENS = 24
_MOST_FRAMES = 3000
"""A chain of references takes about ten for each."""


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which may drain.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the trials.
    with Connection(os.dup(sys.stdin.fileno())) as parent:
        pieces = parent.recv()
        compiler, trie = new_compiler(pieces), TokenTrie(pieces)
        parent.send("ready")
    control = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                _run_trial(connection, compiler, trie)


def _run_trial(
    connection: Connection, compiler: xgrammar.GrammarCompiler, trie: TokenTrie
) -> NoReturn:
    def work() -> None:
        try:
            with open(connection.fileno(), "wb", closefd=False) as stream:
                pickle.dump(_try_guide(source, compiler, trie), stream)
        finally:
            os._exit(0)

    try:
        source, seconds = connection.recv()
        _limit_resources(seconds)
        threading.stack_size(_STACK_BYTES)
        threading.Thread(target=work).start()
        connection.poll(None)  # Returns when the engine hangs up.
    finally:
        os._exit(0)


def _limit_resources(seconds: float) -> None:
    os.nice(NICENESS)
    sys.setrecursionlimit(_MOST_FRAMES)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Unhandled, its signal kills the process.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_COMPILE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _try_guide(
    source: tuple[str, str, bool], compiler: xgrammar.GrammarCompiler, trie: TokenTrie
) -> Grammar | InvalidRequestError | None:
    # Where xgrammar drops a part of a guide, it says so only on the standard error stream.
    log, guide_type = os.memfd_create("log"), source[0]
    os.dup2(log, 2)
    try:
        grammar = convert(*source)
        if automaton := grammar.automaton:
            automaton.trie = trie
            if guide_type in JSON_GUIDE_TYPES:
                grammar.endings = Endings(automaton)
                grammar.shortest_answer = grammar.endings.tokens_needed(automaton.start)
        allows_text = _allows_text(grammar, compiler)
    except (MemoryError, RecursionError):
        return None
    except Exception as error:  # xgrammar raises many types.
        if "bad_alloc" in str(error):
            return None
        return _refusal(f"is refused as {guide_type}", str(error))
    if warning := os.pread(log, 4096, 0).decode(errors="replace"):
        return _refusal("cannot be enforced in full. xgrammar warns", warning.splitlines()[0])
    return grammar if allows_text else _refusal("is refused", "no text of this model can match it")


def _allows_text(grammar: Grammar, compiler: xgrammar.GrammarCompiler) -> bool:
    automaton = grammar.automaton
    if automaton and grammar.ebnf is None:
        start = automaton.start
        return not automaton.distance(start) or bool(automaton.mask(start).any())
    compiled = compiler.compile_grammar(grammar.ebnf or "")
    matcher = xgrammar.GrammarMatcher(compiled)
    vocab_size = compiled.tokenizer_info.vocab_size
    mask = np.zeros(-(-vocab_size // 32), np.int32)
    matcher.fill_next_token_bitmask(mask)
    allows_text = matcher.is_completed() or bool(mask.any())
    grammar.is_slow_in_xgrammar = automaton is not None and _is_slow(matcher, mask, vocab_size)
    return allows_text


def _is_slow(matcher: xgrammar.GrammarMatcher, mask: np.ndarray, vocab_size: int) -> bool:
    """Writes a few random tokens and times the masks.

    Most ambiguous grammars are slow that early, and finding out here delays no batch.
    """
    rng = random.Random(0)

    def step() -> None:
        bits = np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little")
        legal = np.flatnonzero(bits)
        if len(legal) and matcher.accept_token(legal.item(rng.randrange(len(legal)))):
            matcher.fill_next_token_bitmask(mask)

    tasks = [Task(step, number, HANDOVER_SECONDS) for number in range(_TRIAL_TOKENS)]
    return Watchdog().run(tasks) < len(tasks)


def _refusal(verdict: str, message: str) -> InvalidRequestError:
    reason = " ".join(_LOG_PREFIX.sub("", message).split())[:_LONGEST_REASON].rstrip(".")
    return InvalidRequestError(f"guided_decoding_guide {verdict}: {reason}.")
