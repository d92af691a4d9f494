"""The process of `agent.python`. Its parent holds the episodes' tokens, and serves their endpoints."""

import asyncio
import json
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from rlhf.agents.function import Activity, AgentFunction
from rlhf.agents.timeouts import exit_when_blocked
from rlhf.grade import BadReturn, Grade
from rlhf.plugins.runner import Failure, Plugin, controller

_POLL_S = 0.1


@dataclass(frozen=True)
class GuestChat:
    """`chat`, as an agent under another interpreter gets it."""

    base_url: str
    user: dict[str, Any]

    async def __call__(
        self,
        messages: Any,
        tools: Any = None,
        max_tokens: int | None = None,
        stop: Any = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The assistant's message. `tools` are JSON schemas. A call that is refused raises `ValueError`."""
        request = {"messages": messages, "tools": tools, "max_tokens": max_tokens, "stop": stop}
        answer = await self._post(request | {"chat_template_kwargs": chat_template_kwargs})
        if "error" in answer:
            raise ValueError(answer["error"]["message"])
        message = answer["choices"][0]["message"]
        message.pop("reasoning", None)  # a second name for `reasoning_content`
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message

    async def _post(self, request: dict[str, Any]) -> Any:
        """In HTTP/1.0, where an answer ends with its connection. The standard library has no async client."""
        url, body = urlsplit(self.base_url), json.dumps(request, default=_fields_of).encode()
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        with closing(writer):
            head = f"POST {url.path}/chat/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(head.encode() + body)
            return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])


def _fields_of(value: Any) -> Any:
    """A client's message object, as JSON."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"under agent.python, messages and tools must be JSON, and {value!r:.80} is not")
    return value.model_dump(exclude_none=True)


def load_guest(entry: str, timeout_s: float) -> Plugin:
    """Its calls take a row and a `GuestChat`. A call with None is answered once the event loop is free."""
    activities: dict[str, Activity] = {}
    function = AgentFunction(entry, timeout_s, lambda chat: activities.get(chat.base_url, (False, 0)))

    def follow_the_episodes() -> None:
        """Tell the parent whose code is running, and learn what each episode's model is doing."""
        nonlocal activities
        while True:
            running = function.running_chat()
            activities = controller.ask(running and running.base_url).result()
            time.sleep(min(_POLL_S, timeout_s / 10))

    async def play(episode: tuple[dict[str, Any], GuestChat] | None) -> Grade | Failure | None:
        try:
            return await function.play(*episode) if episode else None
        except (BadReturn, TimeoutError) as error:
            return Failure(str(error), timed_out=isinstance(error, TimeoutError))

    threading.Thread(target=follow_the_episodes, daemon=True).start()
    exit_when_blocked(timeout_s, is_excused=function.waits_for_model)
    return Plugin(play, True, None)
