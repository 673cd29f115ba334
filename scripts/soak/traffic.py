"""The requests of a soak, drawn from a seed."""

import random
from dataclasses import dataclass, replace
from typing import Any, Literal

Fate = Literal["completed", "cancelled", "invalid"]
Route = tuple[str, str]
"""A protocol, and a Triton model or an OpenAI path."""

UNARY_MODEL = "tensorrt_llm_bls_unary"
MODELS = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm", UNARY_MODEL)
_WORDS = ("one,", "two,", "three,", "The capital of", "France", "is", "Hello", "world.", "聪", "é")
_LONG = {"max_tokens": 256, "end_id": -1}
_CONTROLS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 1.5, "top_k": 20, "frequency_penalty": 0.5, "return_log_probs": True},
    {"temperature": 1.2, "min_p": 0.05, "num_return_sequences": 2},
    {"temperature": 0, "stop_words": ["e", "th"], "bad_words": ["one"], "min_tokens": 2},
    {"temperature": 0, "num_draft_tokens": 3},
    {"temperature": 0, "return_generation_logits": True},
    {"beam_width": 3, "length_penalty": 1.0},
    {"top_p": 1, "guided_decoding_guide_type": "regex", "guided_decoding_guide": "A[0-9]{6}Z"},
    {"beam_width": 2, "guided_decoding_guide_type": "choice", "guided_decoding_guide": '["a","b"]'},
)
_FAULTS: tuple[dict[str, Any], ...] = (
    {"top_k": -5},
    {"top_p": 2},
    {"early_stopping": 3},
    {"beam_width": 10_000},
    {"end_id": 2**30},
    {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("},
)


@dataclass(frozen=True, kw_only=True)
class Mix:
    routes: tuple[Route, ...]
    requests: int
    streamed: float
    cancelled: float
    invalid: float = 0.1
    most_words: int = 24
    most_tokens: int = 16
    kv_cache_tokens: int = 1024
    """Small, so that all of it has been touched when the warm-up ends."""


MIXES = {
    "all": Mix(
        routes=(
            *((protocol, model) for protocol in ("grpc", "http") for model in MODELS),
            ("openai", "completions"),
            ("openai", "chat/completions"),
        ),
        requests=10_000,
        streamed=0.5,
        cancelled=1 / 5,
    ),
    "bls": Mix(routes=(("grpc", "tensorrt_llm_bls"),), requests=2000, streamed=1, cancelled=1 / 3),
}
# Short requests in full batches cost less, so there can be more.
MIXES["short"] = replace(
    MIXES["all"], requests=100_000, most_words=6, most_tokens=8, kv_cache_tokens=4096
)


@dataclass(frozen=True, kw_only=True)
class Order:
    route: Route
    prompt: str | list[int]
    fields: dict[str, Any]
    stream: bool
    fate: Fate
    patience_seconds: float
    """How long one that is to be cancelled is left running."""


def draw_orders(mix: Mix, count: int, seed: int) -> list[Order]:
    draws = random.Random(seed)
    fates: list[Fate] = ["cancelled"] * round(count * mix.cancelled)
    fates += ["invalid"] * round(count * mix.invalid)
    fates += ["completed"] * (count - len(fates))
    draws.shuffle(fates)
    return [_draw_order(mix, fate, draws) for fate in fates]


def probe_of(route: Route) -> Order:
    prompt = [3] if route[1] == "tensorrt_llm" else "one"
    fields = {"max_tokens": 1}
    return Order(
        route=route,
        prompt=prompt,
        fields=fields,
        stream=False,
        fate="completed",
        patience_seconds=0,
    )


def _draw_order(mix: Mix, fate: Fate, draws: random.Random) -> Order:
    route = draws.choice(mix.routes)
    length = draws.randint(1, mix.most_words)
    fields = {"max_tokens": draws.randint(1, mix.most_tokens), "seed": draws.getrandbits(32)}
    fields |= draws.choice(_FAULTS if fate == "invalid" else _CONTROLS)
    fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])
    return Order(
        route=route,
        prompt=draws.choices(range(3, 256), k=length)
        if route[1] == "tensorrt_llm"
        else " ".join(draws.choices(_WORDS, k=length)),
        fields=fields | _LONG if fate == "cancelled" else fields,
        stream=draws.random() < mix.streamed and route[1] != UNARY_MODEL,
        fate=fate,
        # From before the request has left, to well after its first token.
        patience_seconds=draws.random() ** 2,
    )
