"""What the server needs of each API's adapter."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rlhf.agents.history import Call
from rlhf.chat.messages import Message

type Json = dict[str, Any]


class Arguments(NamedTuple):
    """Those of `Chat.call`, which checks them."""

    messages: Any
    tools: Any
    max_tokens: int | None
    stop: Any
    chat_template_kwargs: Json


class Request(BaseModel):
    """A request's body. An adapter adds its API's fields, reads them, and writes the answer."""

    model_config = ConfigDict(extra="allow")

    # What a request cannot ask for, with the values that ask for nothing. Dots reach into mappings.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    END_OF_STREAM: ClassVar[str] = ""

    model: str | None = "policy"
    stream: bool | None = None
    chat_template_kwargs: Json | None = None

    @classmethod
    def of(cls, body: Any) -> Self:
        """The request, or a `ValueError` that names the field."""
        try:
            request = cls.model_validate(body)
        except ValidationError as error:
            fault = max(
                error.errors(), key=lambda each: len(each["loc"])
            )  # of a union, the form that was meant
            field = ".".join(str(part) for part in fault["loc"] if "[" not in str(part)) or "the request"
            given = f", not {fault['input']!r:.60}" if fault["type"] == "literal_error" else ""
            raise ValueError(f"{field}: {fault['msg']}{given}") from None
        for name, harmless in (cls.UNSUPPORTED | {"chat_template": ()}).items():
            value = body
            for part in name.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value not in (None, *harmless):
                raise ValueError(f"{name}={value!r:.60} is not supported in training")
        return request

    def arguments(self, stored: Json) -> Arguments:
        """The model call that it asks for. `stored` is what earlier answers of the episode have kept."""
        raise NotImplementedError

    def answer(self, call: Call | None, stored: Json) -> Json:
        """The body of the answer. `call` is `None` once the episode is at a limit."""
        raise NotImplementedError

    def events(self, answer: Json) -> Iterator[Json]:
        """The same answer as a stream."""
        raise NotImplementedError

    def heartbeat(self) -> Json | None:
        """The event that begins a stream or keeps it alive, if a comment will not do."""
        return None

    @staticmethod
    def error(text: str, status: int) -> Json:
        return {"error": {"message": text, "type": "invalid_request_error", "param": None, "code": None}}

    def variables(self, **own: Any) -> Json:
        """For the chat template: those that the API's own fields set, and `chat_template_kwargs`."""
        return {name: each for name, each in own.items() if each is not None} | (
            self.chat_template_kwargs or {}
        )


def outcome(call: Call | None) -> tuple[Message, int, int]:
    """The reply, the tokens that the model has read, and those that it has written."""
    if call is None:
        return {"role": "assistant", "content": ""}, 0, 0
    return call.reply, len(call.turn.context), len(call.turn.sampled)
