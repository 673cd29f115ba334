"""Log-probabilities in the two forms that OpenAI has for them."""

import codecs

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.generation.scores import ScoredToken
from beamwright.text.tokenizer import Tokenizer


def chat_log_probs(tokens: list[ScoredToken], tokenizer: Tokenizer) -> JsonObject:
    def entry(token_id: int, log_prob: float | None) -> JsonObject:
        spelling = tokenizer.token_bytes(token_id)
        return {"token": _name(spelling), "logprob": log_prob, "bytes": list(spelling)}

    content = [
        entry(token.id, token.log_prob)
        | {"top_logprobs": [entry(*alternative) for alternative in token.alternatives]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


class CompletionLogProbs:
    """Follows one choice through its pieces, to say where in the text each token starts."""

    def __init__(self, tokenizer: Tokenizer, may_drop_space: bool = False) -> None:
        """An encoder-decoder's text may lack its first token's space."""
        self._tokenizer, self._may_drop_space = tokenizer, may_drop_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def write(
        self,
        echo: str,
        echo_tokens: list[ScoredToken],
        generated: list[ScoredToken],
        text: str = "",
    ) -> JsonObject:
        offsets = [self._advance(self._tokenizer.token_bytes(token.id)) for token in echo_tokens]
        if echo_tokens:
            # The tokenizer may have put a start token or a space before the prompt's own text.
            added, self._offset = self._offset - len(echo), len(echo)
            offsets = [max(offset - added, 0) for offset in offsets]
        for spelling in (self._tokenizer.text_bytes(token.id) for token in generated):
            if self._may_drop_space and spelling:
                self._may_drop_space = False
                spelling = spelling if text.startswith(" ") else spelling.removeprefix(b" ")
            offsets.append(self._advance(spelling))
        tokens = echo_tokens + generated
        return {
            "tokens": [self._name_of(token.id) for token in tokens],
            "token_logprobs": [token.log_prob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _advance(self, spelling: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(spelling))
        return start

    def _top(self, token: ScoredToken) -> dict[str, float] | None:
        if token.log_prob is None:
            return None
        top: dict[str, float] = {}
        for token_id, log_prob in token.alternatives:
            top.setdefault(self._name_of(token_id), log_prob)
        # Harnesses tell a greedy token by whether its own value equals the best here, bit for bit.
        return top | {self._name_of(token.id): token.log_prob}

    def _name_of(self, token_id: int) -> str:
        return _name(self._tokenizer.token_bytes(token_id))


def _name(spelling: bytes) -> str:
    """Parts of characters get OpenAI's escaped names, which keep them apart as keys."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
