"""A body's fields, under OpenAI's names and defaults, as keywords of `SamplingConfig`."""

from collections.abc import Mapping
from typing import Any

from beamwright.errors import InvalidRequestError
from beamwright.field_checks import words
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.openai.schemas import Body
from beamwright.models.generation_config import SamplingDefaults
from beamwright.sampling_config import SamplingConfig
from beamwright.vllm_fields import bias_keywords


def keywords_of(body: Body, adapter: str | None) -> Keywords:
    keywords = Keywords.of(body, adapter)
    keywords.set_from("n", num_return_sequences=body.n)
    if stop := words("stop", body.stop or ()):
        keywords.set_from("stop", stop_words=list(stop))
    keywords.set_from("no_stop_trim", include_stop_words=body.no_stop_trim or None)
    keywords.set_from("logit_bias", **bias_keywords(body.logit_bias or {}))
    if body.use_beam_search:
        keywords.set_from("best_of", beam_width=body.best_of)
        if not keywords.get("beam_width_array"):
            keywords.setdefault("beam_width", keywords.get("num_return_sequences", 1))
    seed = keywords.get("seed")
    if isinstance(seed, int) and -(2**63) <= seed < 0:
        keywords["seed"] = seed + 2**64  # OpenAI's seeds are signed: these are the same 64 bits.
    return keywords


def with_defaults(
    body: Body, keywords: Mapping[str, Any], checkpoint: SamplingDefaults
) -> dict[str, Any]:
    """What the body leaves unset comes from the checkpoint, and then from OpenAI's defaults."""
    own = Keywords(keywords)
    # The core knows none of OpenAI's names, so what they rule out is said in its fields.
    if checkpoint.beams and (body.best_of or body.use_beam_search is False):
        own.setdefault("beam_width", 1)
    if checkpoint.sampling and body.use_beam_search:
        own.setdefault("temperature", 0)
    # A search of one beam is plain greedy decoding.
    return own.completed(checkpoint, may_sample=not body.use_beam_search)


def sequences_to_draw(body: Body, sampling: SamplingConfig) -> int:
    """More than are returned, when `best_of` picks among samples."""
    wanted = sampling.num_sequences
    if sampling.is_beam_search:
        if body.use_beam_search is False:
            raise InvalidRequestError(
                f"use_beam_search is false, but the beam width is {sampling.widest_beam}."
            )
        if body.best_of not in (None, 1, sampling.widest_beam):
            raise InvalidRequestError.for_field("best_of", body.best_of, "the beam width")
        return wanted
    drawn = body.best_of or wanted
    if drawn < wanted:
        raise InvalidRequestError.for_field("best_of", drawn, f"at least n, {wanted}")
    if drawn > wanted and sampling.stream:
        raise InvalidRequestError.for_field("best_of", drawn, f"n, {wanted}, when streaming")
    if drawn > 1 and sampling.is_greedy:
        raise InvalidRequestError(
            f"{'best_of' if drawn > wanted else 'n'} is {drawn}, but greedy decoding has one "
            "result. Raise temperature, or set use_beam_search."
        )
    return drawn
