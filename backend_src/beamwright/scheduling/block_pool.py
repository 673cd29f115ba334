"""Who holds each KV block, and which idle blocks still hold a known prefix."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.sequence import TokenSequence


class BlockPool:
    """Reference-counted blocks. A cached block counts as free until it is held again."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = np.zeros(num_blocks, np.int32)
        # A stack, so that a lightly used cache touches little memory.
        self._blank = list(reversed(range(num_blocks)))
        self._idle_cached: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle_cached)

    def is_shared(self, block: int) -> bool:
        return bool(self._holders[block] > 1)

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle_cached for block in blocks)

    def allocate(self) -> int:
        """The caller has checked `num_free`."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle_cached.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self._holders[block] = 1
        return block

    def retain(self, tables: Iterable[array]) -> None:
        blocks = _joined(tables)
        for block in blocks[self._holders[blocks] == 0].tolist():
            self._idle_cached.pop(block, None)
        np.add.at(self._holders, blocks, np.int32(1))

    def release(self, tables: Iterable[array]) -> None:
        blocks = _joined(tables)
        np.subtract.at(self._holders, blocks, np.int32(1))
        # Last block first: a prefix is only of use from its start, so its end is evicted first.
        for block in dict.fromkeys(blocks[self._holders[blocks] == 0][::-1].tolist()):
            if block in self._hash_by_block:
                self._idle_cached[block] = None
            else:
                self._blank.append(block)

    def find_prefix(self, tokens: array, salt: bytes, most_tokens: int) -> tuple[array, bytes]:
        """The cached blocks that start `tokens`, and the hash of the last one."""
        blocks, prefix_hash = array("i"), b""
        for index in range(most_tokens // BLOCK_SIZE):
            longer_hash = _extend_hash(prefix_hash or salt, tokens, index)
            if longer_hash not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[longer_hash])
            prefix_hash = longer_hash
        return blocks, prefix_hash

    def cache_full_blocks(self, sequence: TokenSequence, salt: bytes) -> None:
        for index in range(sequence.num_hashed_blocks, sequence.num_computed // BLOCK_SIZE):
            prefix_hash = _extend_hash(sequence.prefix_hash or salt, sequence.tokens, index)
            sequence.prefix_hash, sequence.num_hashed_blocks = prefix_hash, index + 1
            if prefix_hash not in self._block_by_hash:
                self._block_by_hash[prefix_hash] = sequence.blocks[index]
                self._hash_by_block[sequence.blocks[index]] = prefix_hash

    def forget_prefixes(self) -> None:
        self._blank.extend(self._idle_cached)
        self._idle_cached.clear()
        self._block_by_hash.clear()
        self._hash_by_block.clear()


def _joined(tables: Iterable[array]) -> np.ndarray:
    return np.frombuffer(b"".join(tables), np.int32)


def _extend_hash(earlier: bytes, tokens: array, index: int) -> bytes:
    # Cryptographic, since a collision would hand one user's context to another.
    block = tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
    return blake2b(earlier + block.tobytes(), digest_size=24).digest()
