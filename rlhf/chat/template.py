"""A tokenizer's chat template, with the variables that the settings and each row give it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import count
from typing import Any

from models.errors import UserError
from rlhf import console
from rlhf.chat.images import TAG, parts_of
from rlhf.chat.messages import SYSTEM_ROLES, Message, Messages, name_of, with_all_spellings, with_tool_names
from rlhf.chat.plain import MAX_CHARACTERS, each_text, from_json

type Variables = Mapping[str, Any]

# What made-up conversations consist of, which show how a template behaves.
QUESTION = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": "?"}
PLACEHOLDER = "m7c1e09a4"  # stands for a text, to see where a template puts it. It survives any escaping
_CALL_ID = "123456789"
_HIDDEN = "m4b9d7e21"  # stands for a marker in a message's text, and survives any escaping


@dataclass(frozen=True)
class Text:
    """A text that a tokenizer can read."""

    text: str
    trained: Sequence[tuple[int, int]] = ()  # the ranges of characters that the assistant wrote
    is_plain: bool = False  # no template wrote it, so it gets the tokenizer's special tokens

    def __post_init__(self) -> None:
        if len(self.text) > MAX_CHARACTERS:
            raise UserError(f"the prompt has more than {MAX_CHARACTERS:,} characters")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            half = self.text[error.start]
            raise UserError(f"the prompt holds half a character, {half!a}; remove it") from None


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: Variables, now: datetime | None, marker: str = "") -> None:
        """`marker` is what it writes for an image, if the model reads any."""
        self.tokenizer, self._marker = tokenizer, marker
        self._variables = {"strftime_now": (now or datetime.now()).strftime, **variables}
        template = variables.get("chat_template", tokenizer.chat_template)
        named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
        self.source = str(named.get(str(template), template) or "")
        self.warn_once, self._leaves_out = cache(console.warn), cache(self._probe_role)
        for name in variables.keys() - {"chat_template"}:
            if name not in self.source:
                raise UserError(f"data.chat_template_kwargs.{name}: the chat template has no such variable")

    def prompt(self, messages: Messages, variables: Variables) -> str:
        """The text that the model continues. If the last message is the assistant's, it is left open."""
        begun = messages[-1]["role"] == "assistant"
        return self.render(messages, variables, add_generation_prompt=not begun, continue_final_message=begun)

    def render(self, messages: Messages, variables: Variables, **options: bool) -> str:
        """`options` are those of `apply_chat_template`."""
        if not self.source:
            raise UserError(
                "the row is a conversation, but the tokenizer of model.path has no chat template. "
                "Use text, or give one as data.chat_template_kwargs.chat_template"
            )
        messages = list(map(with_all_spellings, messages))
        if any("tool_calls" in message for message in messages):
            messages = with_tool_names([self._with_writable_calls(message) for message in messages])
            if self._needs_call_ids or self._names_calls_by_id:
                messages = _with_call_ids(messages, self._names_calls_by_id)
        if variables.get("tools") and not self._takes_bare_schemas:
            variables = {**variables, "tools": list(map(_wrapped, variables["tools"]))}
        messages = self._in_known_roles(messages)
        try:
            return self._apply(messages, {**variables, **options})
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"the chat template refuses this conversation: {error}") from None

    def _in_known_roles(self, messages: Messages) -> Messages:
        """The messages in roles that the template writes, so that none is lost.

        `developer` becomes `system` unless the template names it. If the template has no place for a system
        message or a tool's result, its text begins the user's turn that follows, or is one.
        """
        known: Messages = []
        follows_lost = False
        for message in messages:
            role = message["role"]
            if role == "developer" and role not in self.source:
                role = "system"
            if is_lost := self._leaves_out(role, bool(known)):
                if role not in (*SYSTEM_ROLES, "tool"):
                    raise UserError(
                        f"the chat template leaves out a message with the role {role!r}; rename the role"
                    )
                role = "user"
            if follows_lost and role == "user":
                message = message | {"content": f"{known.pop()['content']}\n\n{message['content']}"}
            known.append(message | {"role": role})
            follows_lost = is_lost
        return known

    def _probe_role(self, role: str, is_later: bool) -> bool:
        """Whether the template has no place for a message with this role, as the first or a later one."""
        if role in SYSTEM_ROLES and is_later:  # Qwen3.5's template refuses it, and gpt-oss's drops it
            return "probe" not in self.tried([QUESTION, ANSWER, {"role": role, "content": "probe"}, QUESTION])
        names = [role] if role in ("system", "tool") else [f"'{role}'", f'"{role}"']
        if role in ("user", "assistant") or any(name in self.source for name in names):
            return False
        # A template that raises here will refuse the real conversation too, with its own reason.
        return "probe" not in (self.tried([{"role": role, "content": "probe"}, QUESTION]) or "probe")

    def _apply(self, messages: Messages, variables: Variables) -> str:
        """Each image's tag comes to stand after the marker that the template writes for it."""
        if not (marker := self._marker):
            return self._written(messages, variables)
        tags = [tag[0] for x in messages if _shows_images(x) for tag in TAG.finditer(x["content"])]
        if tags and marker in repr([messages, variables]):  # as text, where it marks no image
            messages, variables = each_text([messages, variables], lambda text: text.replace(marker, _HIDDEN))
        messages = [
            x | {"content": parts_of(x["content"], lambda _: {"type": "image"})}
            if self._needs_parts or _shows_images(x)
            else x
            for x in messages
        ]
        text = self._written(messages, variables)
        if not tags:
            return text
        first, *pieces = text.split(marker)
        if len(pieces) != len(tags):
            roles = ", ".join(
                dict.fromkeys(x["role"] for x in messages if {"type": "image"} in list(x["content"]))
            )
            raise ValueError(
                f"it writes {marker} {len(pieces)} times for {len(tags)} images of the roles {roles}. "
                "Give one that shows them as data.chat_template_kwargs.chat_template"
            )
        text = first + "".join(marker + tag + piece for tag, piece in zip(tags, pieces, strict=True))
        return text.replace(_HIDDEN, marker)

    def _written(self, messages: Messages, variables: Variables) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, **{**self._variables, **variables}
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Idefics3's writes nothing for content that is a string."""
        try:
            return "probe" not in self._written([{"role": "user", "content": "probe"}], {})
        except Exception:
            return True

    def _with_writable_calls(self, message: Message) -> Message:
        def readable(call: dict[str, Any]) -> dict[str, Any]:
            """Arguments may be a mapping or JSON text, and most templates write only one form."""
            if isinstance(call.get("function"), dict):
                return call | {"function": readable(call["function"])}
            arguments = call.get("arguments")
            if isinstance(arguments, str) and not self._writes_text_arguments:
                return call | {"arguments": from_json(arguments or "{}")}
            if (
                isinstance(arguments, dict)
                and self._writes_text_arguments
                and not self._writes_mapped_arguments
            ):
                return call | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
            return call

        if not (calls := message.get("tool_calls")):
            return message
        if len(calls) > 1 and self._drops_later_calls:
            raise UserError(
                "the chat template writes only one of a message's tool_calls; give each a message"
            )
        if message.get("thinking") and message["content"] and self._takes_one_text_beside_calls:
            message = message | {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}
        return message | {"tool_calls": list(map(readable, calls))}

    @cached_property
    def _drops_later_calls(self) -> bool:
        text = self.tried([QUESTION, calling("first_probe", "second_probe")])
        return "first_probe" in text and "second_probe" not in text

    @cached_property
    def _takes_one_text_beside_calls(self) -> bool:
        """gpt-oss's refuses a call with both reasoning and a sentence for the user."""
        reply = calling("f") | {"thinking": "?"}
        return bool(self.tried([QUESTION, reply])) and not self.tried([QUESTION, reply | {"content": "?"}])

    @cached_property
    def _needs_call_ids(self) -> bool:
        call = {"type": "function", "function": {"name": "f", "arguments": {}}}
        reply = calling() | {"tool_calls": [call]}
        bare: Messages = [QUESTION, reply, {"role": "tool", "content": "probe"}]
        return "probe" not in self.tried(bare) and "probe" in self.tried(_with_call_ids(bare))

    @cached_property
    def _names_calls_by_id(self) -> bool:
        """Kimi's writes a call's id in place of its name."""
        text = self.tried([QUESTION, calling("probe")])
        return _CALL_ID in text and "probe" not in text

    @cached_property
    def _takes_bare_schemas(self) -> bool:
        """As ShareGPT's data has them, without OpenAI's `{"type": "function", "function": ...}`."""
        schema = {"name": "probe", "description": "?", "parameters": {"type": "object", "properties": {}}}
        return "probe" in self.tried([QUESTION], tools=[schema])

    @cached_property
    def _writes_text_arguments(self) -> bool:
        return '{"probe": 1}' in self.tried([QUESTION, calling("f", arguments='{"probe": 1}')])

    @cached_property
    def _writes_mapped_arguments(self) -> bool:
        text = self.tried([QUESTION, calling("f", arguments={"probe": 1})])
        return "probe" in text and "{'probe': 1}" not in text

    def tried(self, messages: Messages, **variables: Any) -> str:
        """The text of a made-up conversation, or the empty text if the template raises."""
        try:
            return self._apply(messages, variables)
        except Exception:
            return ""


def _shows_images(message: Message) -> bool:
    return message["role"] != "assistant" and bool(TAG.search(message["content"]))


def calling(*names: str, arguments: object = None) -> Message:
    """A made-up reply that calls these functions."""
    functions = [{"name": name, "arguments": arguments or {}} for name in names]
    calls = [{"id": _CALL_ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": schema} if "name" in schema else schema


def _with_call_ids(messages: Messages, with_names: bool = False) -> Messages:
    """Each call without an id gets one, and the results that follow answer the calls in their order.

    `with_names`, an id that lacks its call's name becomes `functions.NAME:NUMBER`, as Kimi writes it.
    """
    numbered: Messages = []
    unanswered: list[dict[str, Any]] = []
    renamed, numbers = {}, count()
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [{"id": f"{place:06}{at:03}"} | call for at, call in enumerate(calls)]  # Mistral's length
            for call, number in zip(calls, numbers, strict=False):
                if with_names and f"{name_of(call)}:" not in (given := call["id"]):
                    call["id"] = renamed[given] = f"functions.{name_of(call)}:{number}"
            message, unanswered = message | {"tool_calls": calls}, list(calls)
        elif message.get("tool_call_id") in renamed:
            message = message | {"tool_call_id": renamed[message["tool_call_id"]]}
        elif message["role"] == "tool" and unanswered and "tool_call_id" not in message:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": name_of(call)} | message
        numbered.append(message)
    return numbered
