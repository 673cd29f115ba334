"""Compiled grammars, kept in a bounded cache and made off the engine's thread."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from beamwright.constraints.automata.token_trie import TokenTrie
from beamwright.constraints.grammars import limits
from beamwright.constraints.grammars.grammar import Grammar
from beamwright.constraints.grammars.sandbox import NICENESS, Sandbox
from beamwright.errors import (
    BeamwrightError,
    EngineStoppedError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
)

if TYPE_CHECKING:
    from xgrammar import GrammarCompiler

Source = tuple[str, str, bool]
"""A guide's type and text, and whether a space goes before it."""
T = TypeVar("T")

_QUICK_SECONDS = 1.0
_QUICK_THREADS = 4
_GRAMMARS_SIZED_PER_USE = 16


@dataclass(eq=False)
class _Job:
    source: Source
    waiters: dict[Future[Any], Callable[[Grammar], Any]] = field(default_factory=dict)


class GrammarCache:
    """A guide is compiled twice: in the sandbox, to see that it can be, and then here.

    Handing over the sandbox's result would be far slower, since xgrammar writes out every mask:
    a schema that compiles in 0.1 s took 20 s. A guide that needs more than `_QUICK_SECONDS` starts
    again in a queue for slow guides, so that it keeps no ordinary one waiting.
    """

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._sandbox = Sandbox(pieces)
        self._compiler: GrammarCompiler | None = None
        self._trie: TokenTrie | None = None
        self._compiler_lock = threading.Lock()
        self._lock = threading.Lock()
        self._ready: OrderedDict[Source, Grammar] = OrderedDict()
        self._uses_since_trim = 0
        self._jobs: dict[Source, _Job] = {}
        self._is_closed = False
        self._quick = ThreadPoolExecutor(_QUICK_THREADS, "guide")
        # On Linux, `nice` changes only the calling thread.
        self._slow = ThreadPoolExecutor(1, "slow-guide", os.nice, (NICENESS,))

    def request(self, source: Source, finish: Callable[[Grammar], T]) -> Future[T]:
        """A future of `finish(grammar)`. Requests for one source share one compilation."""
        future: Future[T] = Future()
        with self._lock:
            self._uses_since_trim += 1
            if self._uses_since_trim > len(self._ready) // _GRAMMARS_SIZED_PER_USE:
                self._trim()
            if source in self._ready:
                self._ready.move_to_end(source)
                _resolve(future, finish, self._ready[source])
                return future
            job = self._jobs.get(source) or self._start(source)
            job.waiters[future] = finish
        future.add_done_callback(lambda _: self._leave(job, future))
        return future

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            jobs = list(self._jobs.values())
        for job in jobs:
            self._settle(job, EngineStoppedError("The engine has shut down."))
        self._quick.shutdown()
        self._slow.shutdown()
        self._sandbox.close()

    def _start(self, source: Source) -> _Job:
        if self._is_closed:
            raise EngineStoppedError("The engine has shut down.")
        if len(self._jobs) >= limits.MAX_WAITING_GUIDES:
            raise OverloadedError(
                f"The request queue is full: {len(self._jobs)} guides are waiting to be compiled."
            )
        job = self._jobs[source] = _Job(source)
        self._quick.submit(self._run, job, min(_QUICK_SECONDS, limits.MAX_COMPILE_SECONDS))
        return job

    def _leave(self, job: _Job, future: Future[Any]) -> None:
        with self._lock:
            job.waiters.pop(future, None)
            if not job.waiters and self._is_wanted(job):
                del self._jobs[job.source]

    def _is_wanted(self, job: _Job) -> bool:
        return self._jobs.get(job.source) is job

    def _run(self, job: _Job, seconds: float) -> None:
        try:
            grammar = self._sandbox.convert(job.source, seconds, lambda: self._is_wanted(job))
            if grammar is not None:
                self._settle(job, self._compile(job.source, grammar))
            elif seconds < limits.MAX_COMPILE_SECONDS and self._is_wanted(job):
                self._slow.submit(self._run, job, limits.MAX_COMPILE_SECONDS)
            else:
                self._settle(job, _too_complex())
        except BeamwrightError as error:
            self._settle(job, error)
        except Exception as error:
            self._settle(job, GenerationError(f"The guide could not be compiled: {error!r}"))

    def _compile(self, source: Source, grammar: Grammar) -> Grammar:
        from beamwright.constraints.grammars.conversion import new_compiler

        with self._compiler_lock:
            self._compiler = self._compiler or new_compiler(self._pieces)
            self._trie = self._trie or TokenTrie(self._pieces)
        if grammar.automaton:
            grammar.automaton.trie = self._trie
        if grammar.ebnf is not None:
            grammar.compiled = self._compiler.compile_grammar(grammar.ebnf)
        with self._lock:
            self._ready[source] = grammar
            self._trim()
        return grammar

    def _trim(self) -> None:
        """Sizes are taken afresh, since an automaton grows as it is used."""
        sizes = [len(text) + each.memory_size_bytes for (_, text, _), each in self._ready.items()]
        total = sum(sizes)
        for size in sizes:
            if total > limits.MAX_CACHE_BYTES:
                self._ready.popitem(last=False)
                total -= size
        self._uses_since_trim = 0

    def _settle(self, job: _Job, outcome: Grammar | BeamwrightError) -> None:
        with self._lock:
            if self._is_wanted(job):
                del self._jobs[job.source]
            waiters, job.waiters = job.waiters, {}
        for future, finish in waiters.items():
            if not future.set_running_or_notify_cancel():
                continue
            if isinstance(outcome, BeamwrightError):
                future.set_exception(outcome)
            else:
                _resolve(future, finish, outcome)


def _resolve(future: Future[T], finish: Callable[[Grammar], T], grammar: Grammar) -> None:
    try:
        future.set_result(finish(grammar))
    except InvalidRequestError as refusal:
        future.set_exception(refusal)


def _too_complex() -> InvalidRequestError:
    return InvalidRequestError(
        "guided_decoding_guide is too complex: compiling it took more than "
        f"{limits.MAX_COMPILE_SECONDS:g} s or {limits.MAX_COMPILE_BYTES // 2**20} MiB, "
        "or crashed the compiler."
    )
