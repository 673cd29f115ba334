"""Turns a conversation into token ids with the model's own template."""

import copy
import inspect
import re
import reprlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jinja2

from beamwright.errors import InvalidRequestError
from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.conversation import Conversation
from beamwright.http_api.chat.formats import HERMES
from beamwright.http_api.chat.history import Chat, TemplateStyle, plain_chat, styled
from beamwright.http_api.chat.probing import Prober
from beamwright.http_api.chat.reasoning import markers_in
from beamwright.http_api.limits import MAX_ESCAPED_TOKENS
from beamwright.text.tokenizer import Tokenizer

_LONG_CONVERSATION_TOKENS = 2**15
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Prompt(NamedTuple):
    token_ids: list[int]
    text: str


class ChatTemplate:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pretrained = tokenizer.pretrained
        # Escaping control tokens flips a switch inside the tokenizer, so it needs one to itself.
        # Long conversations take the second, where they hold up no short one.
        self._escapers = [(copy.deepcopy(self._pretrained), threading.Lock()) for _ in range(2)]
        self._own_arguments = {
            *inspect.signature(self._pretrained.apply_chat_template).parameters,
            *("self", "messages", "conversations"),
        }
        source = self._source(with_tools=True)
        render = partial(self._render, variables={}, ending="new turn")
        prober = Prober(render, source, _words_in(source))
        native = prober.native(has_tools=True)
        self.knows_tools = native is not None
        """Whether the template has a known tool format.

        If not, the prompt teaches the model one.
        """
        self.form = native.form if native else HERMES
        self.markers = markers_in(source)
        self.special_marks = [
            token for token in tokenizer.special_tokens if token in "\0".join(self.form.texts)
        ]
        """The special tokens that calls are written with."""
        self._taught = replace(prober.taught, form=HERMES if self.form.answer_header else self.form)
        self._styles = {True: native, False: native and prober.native(has_tools=False)}

        written = "\0".join([source, *self.form.texts])
        listed = getattr(self._pretrained, "chat_control_tokens", None) or ()
        controls = {
            token: token_id
            for token, token_id in self._pretrained.get_added_vocab().items()
            if token_id in tokenizer.special_ids
            or token in listed
            or (token in written and not token.isspace())
        }
        self._control_ids = frozenset(controls.values())
        longest_first = map(re.escape, sorted(controls, key=len, reverse=True))
        self._control_pattern = re.compile("|".join(longest_first) or "(?!)")

    def encode(self, conversation: Conversation, shows_tools: bool) -> Prompt:
        """Only the template can write control tokens: spelt out in a message, they stay text."""
        from transformers.utils.chat_template_utils import encode_marked_chat

        chat = plain_chat(conversation, shows_tools)
        variables = self._variables(conversation, chat.tools is not None)
        given_ids = self._tokenizer.encode("\n".join(_strings_in([*chat, variables])), False)
        num_spelt_out = sum(token_id in self._control_ids for token_id in given_ids)
        if num_spelt_out > MAX_ESCAPED_TOKENS:
            raise InvalidRequestError(
                f"messages spells out {num_spelt_out} of the model's control tokens, "
                f"but the limit is {MAX_ESCAPED_TOKENS}."
            )
        if not num_spelt_out:
            text = self._render_styled(chat, variables, conversation.ending)
            return Prompt(self._tokenizer.encode(text, add_special_tokens=False), text)
        messages, tools, variables = self._marked([*chat, variables])
        text = self._render_styled(Chat(messages, tools), variables, conversation.ending)
        escaper, lock = self._escapers[len(given_ids) > _LONG_CONVERSATION_TOKENS]
        with lock:
            try:
                return Prompt(encode_marked_chat(escaper, text), text)
            except ValueError as error:
                raise InvalidRequestError(f"messages spells out a control token: {error}") from None

    def _marked(self, value: Any) -> Any:
        """transformers would leave a key as it is."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        if isinstance(value, dict):
            return {self._marked(key): self._marked(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._marked, value))
        return mark_control_tokens(value, self._control_pattern)

    def _render_styled(self, chat: Chat, variables: JsonObject, ending: str) -> str:
        """Tries ever plainer styles, since probing cannot cover every schema and history.

        The last writes tools and calls as ordinary text.
        """
        styles: list[TemplateStyle] = [self._taught]
        if native := self._styles[chat.tools is not None]:
            styles[:0] = [native, replace(native, fills_tools=True)] if chat.tools else [native]
            styles.insert(-1, replace(native, tools="text"))
        failures = []
        for style in styles:
            try:
                return self._render(styled(chat, style), variables, ending)
            except InvalidRequestError as failure:
                failures.append(failure)
        raise failures[0]

    def _render(self, chat: Chat, variables: JsonObject, ending: str) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {
            "tools": chat.tools,
            "add_generation_prompt": ending == "new turn",
            "continue_final_message": ending == "continue",
            **variables,
        }
        try:
            if all(message["content"] is not None for message in chat.messages):
                return self._pretrained.apply_chat_template(
                    chat.messages, tokenize=False, **options
                )
            # That method would drop the None by which DeepSeek's templates know a call.
            options = self._pretrained.special_tokens_map | options
            source = self._source(chat.tools is not None)
            return render_jinja_template([chat.messages], chat_template=source, **options)[0][0]
        except Exception as error:  # A template is a program, and fails as one on data it dislikes.
            raise InvalidRequestError(
                f"The model's chat template cannot render these messages: {str(error)[:500]}"
            ) from error

    def _source(self, with_tools: bool) -> str:
        # A model may have a second template for conversations with tools.
        return self._pretrained.get_chat_template(tools=[] if with_tools else None)

    def _variables(self, conversation: Conversation, with_tools: bool) -> JsonObject:
        words = _words_in(self._source(with_tools))
        for name in conversation.variables:
            if name in self._own_arguments:
                raise InvalidRequestError(f"chat_template_kwargs cannot set {name}.")
            if name not in words:
                raise InvalidRequestError(
                    f"This model's chat template does not read {reprlib.repr(name)}, "
                    "so it would have no effect. Leave it out."
                )
        hints: JsonObject = dict.fromkeys(_THINKING_SWITCHES, conversation.thinks)
        hints["reasoning_effort"] = conversation.effort
        read = {name: value for name, value in hints.items() if name in words and value is not None}
        return read | conversation.variables


@lru_cache(maxsize=2)
def _words_in(source: str) -> frozenset[str]:
    """The variables, keys and roles that a template's code mentions."""
    try:
        tokens = list(jinja2.Environment().lex(source))
    except jinja2.TemplateSyntaxError:
        return frozenset()  # Each chat is refused with the cause, and completions still work.
    return frozenset(text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string"))


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings_in(each)
