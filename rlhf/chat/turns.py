"""From a conversation to the texts that train each assistant turn in the context it would have in use.

That context is what the chat template writes for the earlier messages, with its generation prompt. Where it
continues the text of the turn before, the two turns share one text. Where the template rewrites earlier
turns, as those that drop old reasoning do, the turn begins a text of its own.
"""

from models.errors import UserError, naming
from rlhf.chat.messages import Content, Message, Messages, joined, name_of
from rlhf.chat.replies import reply_text
from rlhf.chat.template import PLACEHOLDER, ChatTemplate, Text, Variables
from rlhf.chat.turn_ends import TurnEnds

# False or 0 for a turn that is only context, as OpenAI, ms-swift, Axolotl and slime write it.
_LOSS_MARKS = ("weight", "loss", "train", "training", "step_loss_mask")


def trained_texts(
    prompt: Messages, response: Content, variables: Variables, template: ChatTemplate, ends: TurnEnds
) -> list[Text]:
    """One or more texts, which between them train each assistant turn of the response once."""
    messages = joined(prompt, response)
    whole = template.render(messages, variables)

    def turn(index: int) -> tuple[str, str]:
        """A turn's context, and its reply."""
        if index < len(prompt):
            assert isinstance(response, str)
            context = template.prompt(prompt, variables)
            continued = whole.startswith(context)
            return context, whole[len(context) :] if continued else response + ends.closing

        context = template.render(messages[:index], variables, add_generation_prompt=True)
        _require_shown(messages[:index], variables, template)
        so_far = whole if index == len(messages) - 1 else template.render(messages[: index + 1], variables)
        reply = reply_text(messages[: index + 1], context, so_far, template, variables)
        if any(name_of(call) not in reply for call in messages[index].get("tool_calls", ())):
            raise UserError(
                "the chat template leaves its tool_calls out. Give one that writes them as "
                "data.chat_template_kwargs.chat_template"
            )
        return context, reply

    texts: list[Text] = []
    for index in range(min(len(prompt), len(messages) - 1), len(messages)):
        if messages[index]["role"] != "assistant" or _is_left_out(messages[index]):
            continue
        with naming(f"message {index + 1}"):
            context, reply = turn(index)
        next_role = messages[index + 1]["role"] if index + 1 < len(messages) else None
        text = context + ends.ended(
            reply, next_role or ("tool" if "tool_calls" in messages[index] else "user")
        )
        earlier = _trained_within(texts[-1], context, ends) if texts else []
        if earlier:
            texts.pop()
        texts.append(Text(text, [*earlier, (len(context), len(text))]))

    if not texts:
        raise UserError(
            "every assistant message has the weight 0 or the like, so the row has nothing to train"
        )
    # Where it can be, the last text is that of `apply_chat_template`, with what follows the last reply.
    if whole.startswith(texts[-1].text):
        texts[-1] = Text(whole, texts[-1].trained)
    return texts


def _is_left_out(message: Message) -> bool:
    marks = {name: message[name] for name in _LOSS_MARKS if name in message}
    for name in (name for name in marks if marks[name] not in (0, 1)):
        raise UserError(f"a message's {name} must be 0 or 1, not {marks[name]!r:.40}")
    return not all(marks.values())


def _require_shown(context: Messages, variables: Variables, template: ChatTemplate) -> None:
    """A template may know a role, and still drop it in some places, such as a result that follows no call."""
    for index in reversed(range(1, len(context))):
        if (role := context[index]["role"]) == "assistant":
            return
        marked = [*context[:index], context[index] | {"content": PLACEHOLDER}, *context[index + 1 :]]
        if role != "user" and PLACEHOLDER not in template.prompt(marked, variables):
            raise UserError(f"the chat template leaves out message {index + 1}, whose role is {role!r}")


def _trained_within(earlier: Text, context: str, ends: TurnEnds) -> list[tuple[int, int]]:
    """The earlier text's ranges if a later turn's context continues it, and otherwise none."""
    for text in earlier.text, ends.without_extra_eos(earlier.text):
        if context.startswith(text):
            return [(start, min(stop, len(text))) for start, stop in earlier.trained]
    return []
