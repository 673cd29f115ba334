"""Sets of token ids as bit masks: token t is bit t % 32 of int32 word t // 32."""

from collections.abc import Iterable

import numpy as np

from beamwright.text.tokenizer import Tokenizer

_SECOND_BYTES = {
    b"\xe0": range(0xA0, 0xC0),
    b"\xed": range(0x80, 0xA0),
    b"\xf0": range(0x90, 0xC0),
    b"\xf4": range(0x80, 0x90),
}
"""UTF-8 limits what follows these bytes. xgrammar lets surrogates and overlong forms through."""


class TokenSets:
    """Masks for one model, whose vocabulary may be wider or narrower than its tokenizer's."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, spells_special: bool = False) -> None:
        piece_of = tokenizer.token_bytes if spells_special else tokenizer.text_bytes
        self.pieces = list(map(piece_of, range(vocab_size)))
        """What each token adds to the text. A grammar allows none that adds nothing."""
        self.width = -(-vocab_size // 32)
        self.everything = self.mask_of(range(vocab_size))
        self._followers = {
            lead: self.mask_of(
                token for token, piece in enumerate(self.pieces) if piece and piece[0] in allowed
            )
            for lead, allowed in _SECOND_BYTES.items()
        }

    def mask_of(self, token_ids: Iterable[int]) -> np.ndarray:
        bits = np.zeros(self.width * 32, np.bool_)
        bits[token_ids if isinstance(token_ids, np.ndarray) else list(token_ids)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def keep_valid_utf8(self, mask: np.ndarray, last_byte: bytes) -> None:
        if last_byte in self._followers:
            mask &= self._followers[last_byte]

    def may_follow(self, last_byte: bytes, token: int) -> bool:
        """Whether a grammar may be asked about the token at all."""
        piece = self.pieces[token]
        return bool(piece) and piece[0] in _SECOND_BYTES.get(last_byte, range(256))


def add_token(mask: np.ndarray, token: int) -> None:
    mask.view(np.uint8)[token // 8] |= 1 << token % 8
