"""From a conversation to its prompt, the fields that guide its reply, and how that is read."""

from dataclasses import dataclass, replace
from typing import Any

from beamwright.errors import InvalidRequestError
from beamwright.field_checks import flag
from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat import grammar
from beamwright.http_api.chat.conversation import Conversation, Tool
from beamwright.http_api.chat.events import ReplyLayout
from beamwright.http_api.chat.reasoning import Markers
from beamwright.http_api.chat.template import ChatTemplate, Prompt
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.generation.plan import RequestPlan, make_plan
from beamwright.http_api.served_model import IMAGE_ENTRY_POINT, ServedModel
from beamwright.http_api.settings import AUTO

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


@dataclass(frozen=True, kw_only=True)
class ChatPlan(RequestPlan):
    layout: ReplyLayout


def plan_one_reply(
    conversation: Conversation, model: ServedModel, name: str | None, keywords: Keywords
) -> ChatPlan:
    """Plans a chat for a dialect whose reply has no room for several choices."""
    if (count := keywords.get("num_return_sequences", 1)) != 1:
        raise InvalidRequestError.for_field("num_return_sequences", count, "1 on this route")
    chat = PreparedChat(conversation, model, keywords)
    return chat.finish(make_plan(model, name, keywords.completed(model.defaults), [chat.prompt]))


class PreparedChat:
    """Adds the guide and the reasoning trigger to `keywords`."""

    def __init__(self, conversation: Conversation, model: ServedModel, keywords: Keywords) -> None:
        self._conversation, self._model, self._keywords = conversation, model, keywords
        self._template = template = _template_of(model, conversation)
        self._tools = conversation.callable_tools()
        # A model that was never taught a format cannot be kept from calling in one of its own.
        self._shows_tools = bool(self._tools or (conversation.tools and template.knows_tools))
        prompt = template.encode(conversation, self._shows_tools)
        self.prompt = prompt.token_ids
        if flag("add_special_tokens", keywords.pop("add_special_tokens", False)):
            self.prompt = model.tokenizer.with_opening(self.prompt)
        self._has_own_guide = bool(keywords.get("guided_decoding_guide_type"))
        self._finds_reasoning = False
        if "guidance_start_token_id" not in keywords and not keywords.get("guidance_start_text"):
            self._set_trigger(prompt)
        self._set_guide()

    def finish(self, plan: RequestPlan) -> ChatPlan:
        conversation, fields = self._conversation, plan.fields
        if urls := conversation.image_urls:
            plan = _with_images(plan, urls)
        lax = [t if t.strict else t._replace(parameters=_ANY_ARGUMENTS) for t in self._tools]
        if lax != self._tools:
            plan = replace(plan, simpler_guide=grammar.guide_fields(self._calls_format(lax)))
        is_free = not (self._has_own_guide or conversation.answer_format or plan.echoes)
        must_call = conversation.choice.mode == "required"
        is_new = is_free and conversation.ending == "new turn"
        trigger = None if fields.get("reasoning_start_text") else fields.get("guidance_start_text")
        layout = ReplyLayout(
            form=self._template.form if self._tools else None,
            schemas={tool.name: tool.parameters or {} for tool in self._tools},
            must_call=must_call,
            calls_come_first=must_call or conversation.answer_format is not None,
            reasoning_opening=Markers.ending_in(trigger or "").start,
            drops_first_space=is_new and self._model.tokenizer.has_dummy_prefix,
            drops_blank_lines=is_free and self._finds_reasoning,
        )
        return ChatPlan(**vars(plan), layout=layout)

    def _markers(self) -> Markers | None:
        template, given = self._template, self._model.reasoning_end
        known = template.markers
        if given and given != AUTO and not template.form.answer_header:
            is_known = known and known.end == given.strip()
            return known._replace(end=given) if known and is_known else Markers.ending_in(given)
        is_wanted = given or self._conversation.finds_reasoning or template.form.answer_header
        return known if is_wanted else None

    def _set_trigger(self, prompt: Prompt) -> None:
        conversation, keywords, markers = self._conversation, self._keywords, self._markers()
        if markers is None:
            if conversation.finds_reasoning:
                keywords.pop("max_reasoning_tokens", None)  # No reasoning is within any budget.
            return
        header, tail = self._template.form.answer_header, prompt.text.rstrip()
        is_open = bool(markers.start) and tail.endswith(markers.start)
        last = "\n".join(map(str, conversation.messages[-1].content)).strip()
        # Only in the new turn's opening: earlier turns and users may hold the marker too.
        opening = (
            tail.rpartition(last)[2] if last and last in tail and not markers.may_be_skipped else ""
        )
        end = markers.end.strip() or markers.end
        is_closed = (end in opening or tail.endswith(end)) and not (header or is_open)
        if conversation.ending == "continue":
            is_open = bool(markers.start) and last.rfind(markers.start) > last.rfind(markers.end)
            is_closed = not is_open
        elif header and conversation.ending == "new turn" and not self._tools:
            # Headers then stay out of the answer, to which any guide can apply.
            is_open, is_closed = True, conversation.thinks is False
            self.prompt += self._model.tokenizer.encode_word(header if is_closed else markers.start)
            markers = markers._replace(end=markers.end + header)
        if is_closed:
            keywords.pop("max_reasoning_tokens", None)
            return
        self._finds_reasoning = True
        keywords["guidance_start_text"] = markers.end
        if markers.may_be_skipped and not is_open:
            keywords.setdefault("reasoning_start_text", markers.start)
        if conversation.thinks is False:
            keywords.setdefault("max_reasoning_tokens", 0)

    def _set_guide(self) -> None:
        keywords, template = self._keywords, self._template
        if self._tools and self._has_own_guide:
            raise InvalidRequestError(
                "tools need a grammar for their calls, so tool_choice must be none with a guide "
                "of your own. For a structured answer beside tools, use response_format."
            )
        if self._tools:
            keywords.set_from(
                "tool_choice", **grammar.guide_fields(self._calls_format(self._tools))
            )
            keywords.set_from("tools", keep_special_tokens=template.special_marks or None)
        elif answer := self._conversation.answer_format:
            keywords.set_from("response_format", **grammar.guide_fields(answer))
        elif self._shows_tools and not self._has_own_guide and not template.form.answer_header:
            keywords.set_from(
                "tool_choice", **grammar.guide_fields(grammar.no_calls(template.form))
            )

    def _calls_format(self, tools: list[Tool]) -> JsonObject:
        form, (mode, _, parallel) = self._template.form, self._conversation.choice
        answer = self._conversation.answer_format
        # A model that was never taught the format does not know when to stop writing calls.
        parallel = self._template.knows_tools if parallel is None else parallel
        reply = grammar.only_calls(form, tools, parallel)
        if mode != "required":
            reply = grammar.calls_or_answer(form, reply, answer)
        is_bound = mode == "required" or answer is not None
        has_space = is_bound and self._finds_reasoning and not form.answer_header
        return grammar.after_space(reply) if has_space else reply


def _template_of(model: ServedModel, conversation: Conversation) -> ChatTemplate:
    if model.template is None:
        raise InvalidRequestError(
            f"{model.name} reads audio. Use /v1/audio/transcriptions."
            if model.whisper
            else f"{model.name} has no chat template. Use /v1/completions, or start the server "
            "with --chat-template."
        )
    if conversation.image_urls and not model.takes_images:
        raise InvalidRequestError(
            "The request holds an image, but this server takes no images. "
            "That needs a vision model and --pipeline multimodal."
        )
    return model.template


def _with_images(plan: RequestPlan, urls: list[str]) -> RequestPlan:
    """Triton checks the URLs, and widens each image's one token in the prompt to its own many."""
    for name in ("return_context_logits", "truncate_prompt_tokens"):
        if plan.fields.get(name):
            raise InvalidRequestError(f"{name} must be unset when the request holds an image.")
    if plan.num_prompt_log_probs is not None:
        raise InvalidRequestError("prompt_logprobs must be unset when the request holds an image.")
    fields: dict[str, Any] = plan.fields | {"image_url_input": urls}
    return replace(plan, entry_point=IMAGE_ENTRY_POINT, fields=fields)


def prompt_of(conversation: Conversation, model: ServedModel, keywords: Keywords) -> list[int]:
    """The prompt that a reply would get."""
    if conversation.image_urls:
        raise InvalidRequestError("The request holds an image, whose tokens only a reply counts.")
    return PreparedChat(conversation, model, keywords).prompt
