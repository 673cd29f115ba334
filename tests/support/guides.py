"""Guides, and texts written under them, with no model."""

import json

import numpy as np

from beamwright import SamplingConfig
from beamwright.constraints.matching.matcher import fill_masks

END = 0


def guide_fields(guide_type, guide):
    text = guide if isinstance(guide, str | None) else json.dumps(guide)
    return {"guided_decoding_guide_type": guide_type, "guided_decoding_guide": text}


def submit(compiler, guide_type, guide, **fields):
    sampling = SamplingConfig(**{"max_tokens": 100, **guide_fields(guide_type, guide), **fields})
    return compiler.submit(sampling, [END], sampling.max_tokens)


def compiled(compiler, guide_type, guide, **fields):
    return submit(compiler, guide_type, guide, **fields).result(timeout=200)


def legal_tokens(matcher, may_end=True):
    mask = fill_masks([matcher], [may_end])[0]
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def allows(guide, tokenizer, text):
    """Whether the text is a whole answer."""
    matcher, tokens = guide.new_matcher(), tokenizer.encode_word(text)
    legal = tokens[: matcher.legal_prefix(tokens)]
    assert not guide.is_too_slow
    for token in legal:
        matcher.accept(token)
    return legal == tokens and matcher.ends(END)


def random_text(guide, rng, most_tokens=300):
    """What a model with no taste writes, or None if it does not end. Closing marks are favoured."""
    matcher, pieces, text = guide.new_matcher(), guide.tokens.pieces, b""
    for _ in range(most_tokens):
        legal = legal_tokens(matcher)
        closing = [token for token in legal if pieces[token] in (b'"', b"]", b"}", b",", b"")]
        token = rng.choice(closing if closing and rng.random() < 0.3 else legal)
        if matcher.ends(token):
            return text.decode()
        text += matcher.accept(token)[1]
    return None


def spelt_at_random(tokenizer, text, rng):
    """One of the many token sequences that spell the text."""
    rest, tokens = text.encode(), []
    while rest:
        fitting = [
            token
            for token in range(len(tokenizer))
            if (piece := tokenizer.text_bytes(token)) and rest.startswith(piece)
        ]
        tokens.append(rng.choice(fitting))
        rest = rest[len(tokenizer.text_bytes(tokens[-1])) :]
    return tokens
