"""What a model should write after a chat template's generation prompt, to give one assistant message.

Mostly that is the rest of the template's text for the finished conversation. But templates are written for
a conversation's past: some cut a reply's reasoning, or begin it otherwise than their generation prompt does.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

from models.errors import UserError
from rlhf.chat.messages import REASONING, REASONING_TAGS, Message, Messages
from rlhf.chat.template import PLACEHOLDER, QUESTION, ChatTemplate, Variables
from workers.prefixes import common_length

type Render = Callable[[Message], str]  # the template's text for the conversation that ends in this message

OPEN, CLOSE = "<think>", "</think>"
# How each family's model writes reasoning, for a template that has no field for it.
_BLOCKS = {
    OPEN: "<think>\n{}\n</think>\n\n",
    "[THINK]": "[THINK]{}[/THINK]",
    "<|channel>thought": "<|channel>thought\n{}\n<channel|>",
}
_FIRST_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")


def reply_text(
    messages: Messages, context: str, whole: str, template: ChatTemplate, variables: Variables
) -> str:
    """The last message as it follows `context`, with its reasoning and ending. `whole` renders them all."""
    *earlier, message = messages

    def render(last: Message, before: Messages = earlier) -> str:
        return whole if last is message and before is earlier else template.render([*before, last], variables)

    reasoning, answer = _reasoning_and_answer(message)
    if reasoning is None:
        reply = _as_written(message, context, render)
        if context.rstrip().endswith(OPEN) and CLOSE not in reply:  # or the answer would pass for reasoning
            return "\n" * context.endswith("\n") + f"{CLOSE}\n\n{reply}"
        return reply
    if context.rstrip().endswith(tuple(REASONING_TAGS.values())):
        if not reasoning.strip():
            return _without_reasoning(answer, context, render)
        raise UserError(
            "it has reasoning, but the chat template's generation prompt switches reasoning off. Switch it "
            "on in data.chat_template_kwargs (most call it enable_thinking), or remove the reasoning"
        )
    # A template may look for the reasoning elsewhere than the data has it.
    forms = message, answer | dict.fromkeys(REASONING, reasoning.strip())
    if own := _with_reasoning(forms, context, render):
        return own
    # gpt-oss's cuts the reasoning of earlier calls once there is an answer, so try the reply by itself.
    cue = template.prompt([QUESTION], variables)
    if own := _with_reasoning(forms, cue, partial(render, before=[QUESTION])):
        return own

    written = message["content"]
    if CLOSE not in written:
        block = next((block for tag, block in _BLOCKS.items() if tag in template.source), _BLOCKS[OPEN])
        written = block.format(reasoning.strip()) + written
    if context.rstrip().endswith(OPEN):
        written = written.lstrip().removeprefix(OPEN)
        written = written.lstrip("\n") if context.endswith("\n") else written
    return written + _around_content(answer, render)[1]


def _with_reasoning(forms: Sequence[Message], context: str, render: Render) -> str | None:
    """The template's own text after `context`, for the first form whose reasoning it writes properly."""
    for form in forms:
        whole = render(form)
        reply = whole[len(context) :]
        has_second_block = reply.count(CLOSE) > max(form["content"].count(CLOSE), 1)
        opens_twice = context.rstrip().endswith(OPEN) and reply.lstrip().startswith(OPEN)
        is_well_formed = whole.startswith(context) and not has_second_block and not opens_twice
        if is_well_formed and PLACEHOLDER in render(_with_marked_reasoning(form)):
            return reply
    return None


def _as_written(message: Message, context: str, render: Render) -> str:
    """The reply with all of its content, though the template may cut reasoning under tags of its own."""
    reply, content = _without_reasoning(message, context, render), message["content"]
    if "".join(content.split()) in "".join(reply.split()):
        return reply
    marked = _without_reasoning(message | {"content": PLACEHOLDER}, context, render)
    if (tag := _FIRST_TAG.match(content)) and context.rstrip().endswith(tag[1]):  # the cue has opened it
        content = content[tag.end() :].lstrip("\n" * context.endswith("\n"))
    return marked.replace(PLACEHOLDER, content)


def _without_reasoning(message: Message, context: str, render: Render) -> str:
    """The rest of the template's text or, if it does not continue `context`, all from the content on."""
    whole = render(message)
    if whole.startswith(context):
        if message["content"].strip() not in whole[len(context) :] and "tool_calls" not in message:
            _around_content(message, render)  # raises if the content is left out, and not just reworded
        return whole[len(context) :]
    before, _ = _around_content({"role": "assistant"}, render)
    heading = before.rstrip()
    if not whole.startswith(heading):  # as for a tool call, which may have a heading of its own
        shared = common_length([context, whole])
        if context[shared:].strip() not in ("", OPEN):
            raise UserError(
                "the chat template does not write it as its generation prompt and then the reply. Give one "
                "that does as data.chat_template_kwargs.chat_template"
            )
        return whole[shared:]
    if context.rstrip().endswith(OPEN) and heading.endswith(CLOSE):
        return whole[heading.rindex(CLOSE) :]
    return whole[common_length([before, whole]) :]


def _around_content(message: Message, render: Render) -> tuple[str, str]:
    """The template's text before the message's content, and after it."""
    before, found, after = render(message | {"content": PLACEHOLDER}).partition(PLACEHOLDER)
    if not found:
        raise UserError("the chat template leaves its content out")
    return before, after


def _reasoning_and_answer(message: Message) -> tuple[str | None, Message]:
    """The reasoning, from a field of its own or from within the content, and the message without it."""
    answer = {name: value for name, value in message.items() if name not in REASONING}
    for name in REASONING:
        if isinstance(message.get(name), str) and message[name].strip():
            return message[name], answer
    reasoning, closed, content = message["content"].partition(CLOSE)
    if not closed:
        return None, message
    return reasoning.lstrip().removeprefix(OPEN), answer | {"content": content.lstrip("\n")}


def _with_marked_reasoning(message: Message) -> Message:
    fields = [name for name in REASONING if message.get(name)]
    if fields:
        return message | dict.fromkeys(fields, PLACEHOLDER)
    return message | {"content": message["content"].replace(CLOSE, PLACEHOLDER + CLOSE, 1)}
