"""What to ask of Triton for a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from beamwright.errors import InvalidRequestError
from beamwright.field_checks import INT32_MAX
from beamwright.http_api import limits
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.served_model import ServedModel
from beamwright.sampling_config import SamplingConfig
from beamwright.text.tokenizer import Tokenizer

DEFAULT_TOKENS_FOR_SEVERAL = 1024
"""The default `max_tokens` of a chat with beams or several choices, which must all fit
the KV cache at full length.
"""


@dataclass(frozen=True, kw_only=True)
class RequestPlan:
    model_name: str
    entry_point: str
    """The Triton model that takes the prompts."""
    tokenizer: Tokenizer = field(compare=False)
    prompts: list[list[int]]
    fields: dict[str, Any]
    """Sent with each prompt."""
    simpler_guide: dict[str, str] | None = None
    """Fields for a second try, should the guide be refused."""
    stream: bool
    is_beam_search: bool
    choices_per_prompt: int
    num_log_probs: int | None
    num_prompt_log_probs: int | None
    """The alternatives that vLLM's `prompt_logprobs` asks for."""
    wants_outputs: bool
    """Whether one of Beamwright's own `return_...` fields asks for more than the dialect has."""
    echoes: list[str] | None
    """The text that each prompt's choices start with."""
    has_encoder: bool = False
    scores_only: bool = False
    """The core must generate a token, but the caller asked for none."""


def make_plan(
    model: ServedModel,
    name: str | None,
    keywords: Mapping[str, Any],
    prompts: list[list[int]],
    *,
    count_draws: Callable[[SamplingConfig], int] = attrgetter("num_sequences"),
    num_log_probs: int | None = None,
    num_prompt_log_probs: int | None = None,
    echo: bool = False,
) -> RequestPlan:
    """`keywords` has its defaults. The two numbers are of alternatives; None asks for no scores."""
    given = Keywords(keywords)
    # Unless the body says, the context limit ends it.
    sampling = SamplingConfig(**{"max_tokens": INT32_MAX, **given})
    wants_outputs = bool(sampling.num_top_log_probs) or any(
        getattr(sampling, keyword) for keyword in given if keyword.startswith("return_")
    )
    if num_log_probs is not None:
        given.set_from("logprobs", return_log_probs=True, num_top_log_probs=num_log_probs or None)
    if num_prompt_log_probs is not None:
        given.set_from("prompt_logprobs", return_prompt_log_probs=True)
        given["num_top_log_probs"] = max(given.get("num_top_log_probs", 0), num_prompt_log_probs)
    sampling = SamplingConfig(**{"max_tokens": INT32_MAX, **given})
    drawn = count_draws(sampling)
    if "max_tokens" not in given and (drawn > 1 or sampling.is_beam_search):
        sampling = replace(sampling, max_tokens=DEFAULT_TOKENS_FOR_SEVERAL)
    echo = echo or (sampling.exclude_input_in_output is False and not sampling.stream)
    if model.has_encoder and (echo or num_prompt_log_probs is not None):
        raise InvalidRequestError(
            "echo, prompt_logprobs and a false exclude_input_in_output need a model that continues "
            "its prompt. This one is an encoder-decoder."
        )
    if (kept := sampling.truncate_prompt_tokens or 0) > 0:
        prompts = [prompt[-kept:] for prompt in prompts]
    elif kept and echo:
        raise InvalidRequestError.for_field("truncate_prompt_tokens", kept, "at least 1 with echo")
    scores_echo = echo and num_log_probs is not None
    _check_size(sampling, prompts, drawn, len(model.tokenizer), scores_echo)

    fields = {name: getattr(sampling, name) for name in {"max_tokens", *given} - {"stream"}}
    fields |= {"num_return_sequences": drawn, "exclude_input_in_output": True}
    if drawn > sampling.num_sequences:
        fields["return_log_probs"] = True
    if scores_echo:
        fields["return_prompt_log_probs"] = True
    return RequestPlan(
        model_name=name or model.name,
        entry_point=model.entry_point,
        tokenizer=model.tokenizer,
        prompts=prompts,
        fields=fields,
        stream=sampling.stream,
        is_beam_search=sampling.is_beam_search,
        choices_per_prompt=sampling.num_sequences,
        num_log_probs=num_log_probs,
        num_prompt_log_probs=num_prompt_log_probs,
        wants_outputs=wants_outputs,
        has_encoder=model.has_encoder,
        echoes=[model.tokenizer.decode(ids, False) for ids in prompts] if echo else None,
    )


def _check_size(
    sampling: SamplingConfig,
    prompts: list[list[int]],
    drawn: int,
    vocab_size: int,
    scores_echo: bool,
) -> None:
    num_sequences = len(prompts) * drawn
    if num_sequences > limits.MAX_CHOICES:
        raise InvalidRequestError(
            f"{len(prompts)} prompts with {drawn} sequences each (n or best_of) make "
            f"{num_sequences}, but the limit is {limits.MAX_CHOICES}."
        )
    # Each choice repeats its prompt's numbers.
    prompt_rows = sum(map(len, prompts)) * drawn
    prompt_scores = prompt_rows * (1 + sampling.num_top_log_probs)
    counts = {
        "return_context_logits": prompt_rows * vocab_size,
        "return_generation_logits": sampling.max_tokens * num_sequences * vocab_size,
        "return_prompt_log_probs": prompt_scores,
    }
    asked = {name: count for name, count in counts.items() if getattr(sampling, name)}
    if scores_echo:
        asked["echo with logprobs"] = prompt_scores
    if (num_logits := sum(asked.values())) > limits.MAX_LOGITS:
        raise InvalidRequestError(
            f"{' with '.join(asked)} could give {num_logits} numbers, but a JSON reply holds at "
            f"most {limits.MAX_LOGITS}. Triton's own ports return more."
        )
