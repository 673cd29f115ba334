"""The blocks with a request's cross-attention keys and values, which all its rows read.

They come from the same pool as the decoder's own. They are kept for later requests only as a whole,
since each position of an encoder depends on all the others.
"""

import numpy as np

from beamwright.scheduling.block_pool import BlockPool, blocks_for
from beamwright.scheduling.plan import Source


class SourceBlocks:
    def __init__(self, source: Source | None, cache_salt: bytes | None) -> None:
        """The salt covers the source."""
        self.count = blocks_for(source.length) if source else 0
        self._names = [(cache_salt, at) for at in range(self.count if cache_salt else 0)]
        self.held = np.empty(0, np.int32)
        self.must_encode = False
        """True from `take` until a step has filled the blocks."""

    def cached(self, pool: BlockPool) -> list[int]:
        found = [block for block in map(pool.find, self._names) if block is not None]
        return found if len(found) == self.count else []

    def take(self, pool: BlockPool) -> None:
        if cached := self.cached(pool):
            pool.retain(held := np.array(cached, np.int32))
        else:
            held = pool.allocate(self.count)
        self.held, self.must_encode = held, len(cached) < self.count

    def remember(self, pool: BlockPool) -> None:
        for name, block in zip(self._names, self.held.tolist(), strict=False):
            pool.remember(name, block)
        self.must_encode = False

    def release(self, pool: BlockPool) -> None:
        pool.release(self.held)
        self.held = self.held[:0]
