"""What to ask of Triton for a body. Tokenizing makes this slow: keep it off the event loop."""

from dataclasses import replace
from functools import partial
from typing import Any

from beamwright.errors import InvalidRequestError
from beamwright.field_checks import INT32_MAX, flag
from beamwright.http_api import limits
from beamwright.http_api.chat.grammar import guide_fields
from beamwright.http_api.generation.chat_plan import ChatPlan, PreparedChat
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.generation.plan import RequestPlan, make_plan
from beamwright.http_api.openai.conversation import answer_format, conversation_of
from beamwright.http_api.openai.sampling import keywords_of, sequences_to_draw, with_defaults
from beamwright.http_api.openai.schemas import Body, ChatBody, CompletionBody
from beamwright.http_api.served_model import ServedModel
from beamwright.limits import MAX_PROMPT_BYTES

DEFAULT_COMPLETION_TOKENS = 16


def completion_plan(body: CompletionBody, model: ServedModel) -> RequestPlan:
    keywords = keywords_of(body, model.adapter_for(body.model))
    given = _prompts_of(body.prompt)
    adds = flag("add_special_tokens", keywords.pop("add_special_tokens", True))
    prompts = [model.tokenizer.encode(p, adds) if isinstance(p, str) else p for p in given]
    max_tokens = keywords.setdefault("max_tokens", DEFAULT_COMPLETION_TOKENS)
    scores_only = type(max_tokens) is int and max_tokens == 0
    if scores_only:
        keywords["max_tokens"] = 1
    if body.echo:
        keywords.set_from("echo", exclude_input_in_output=False)
    if body.echo and body.logprobs is not None and max_tokens == 1:
        # Evaluation harnesses drop the last entry to score the prompt, so there must be one even
        # when the model would end here.
        keywords.setdefault("end_id", -1)
    if answer := answer_format(body.response_format):
        keywords.set_from("response_format", **guide_fields(answer))
    plan = _plan(body, model, keywords, prompts, body.logprobs, echo=body.echo)
    if plan.echoes and plan.prompts == prompts:
        texts = [p if isinstance(p, str) else e for p, e in zip(given, plan.echoes, strict=True)]
        plan = replace(plan, echoes=texts)
    return replace(plan, scores_only=scores_only)


def chat_plan(body: ChatBody, model: ServedModel) -> ChatPlan:
    keywords = keywords_of(body, model.adapter_for(body.model))
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.")
    keywords.set_from("max_completion_tokens", max_tokens=body.max_completion_tokens)
    chat = PreparedChat(conversation_of(body), model, keywords)
    num_log_probs = (body.top_logprobs or 0) if body.logprobs else None
    return chat.finish(_plan(body, model, keywords, [chat.prompt], num_log_probs))


def _prompts_of(prompt: Any) -> list[str | list[int]]:
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_several else [prompt]
    if len(prompts) > limits.MAX_CHOICES:
        raise InvalidRequestError(
            f"prompt has {len(prompts)} entries, but the limit is {limits.MAX_CHOICES}."
        )
    for entry in prompts:
        if not isinstance(entry, str) and not _is_token_ids(entry):
            raise InvalidRequestError.for_field(
                "prompt", entry, "a text or a list of token ids, or a list of either"
            )
    return prompts


def _is_token_ids(entry: Any) -> bool:
    return (
        isinstance(entry, list)
        and 0 < len(entry) <= MAX_PROMPT_BYTES
        and all(type(token) is int and 0 <= token <= INT32_MAX for token in entry)
    )


def _plan(
    body: Body,
    model: ServedModel,
    keywords: Keywords,
    prompts: list[list[int]],
    num_log_probs: int | None,
    echo: bool = False,
) -> RequestPlan:
    return make_plan(
        model,
        body.model,
        with_defaults(body, keywords, model.defaults),
        prompts,
        count_draws=partial(sequences_to_draw, body),
        num_log_probs=num_log_probs,
        num_prompt_log_probs=body.prompt_logprobs,
        echo=echo,
    )
