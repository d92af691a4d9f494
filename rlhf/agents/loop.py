"""The loop behind `agent.tools` and `agent.env`: the model speaks, and tools or the environment answer."""

import time
from copy import deepcopy
from functools import partial
from typing import Any

from models.errors import UserError
from rlhf.agents.chat import Chat
from rlhf.agents.environments.base import Environment, InvalidAction
from rlhf.agents.episodes import StateLost
from rlhf.agents.tools.base import Tool, ToolContext, by_name
from rlhf.chat.images import TAG, UNSHOWN, is_text_part
from rlhf.chat.messages import Message, Output, text_of
from rlhf.plugins.outages import Unavailable, host, outage_in
from rlhf.secrets import redacted


class Loop:
    """One episode. Its conversation grows in `context.messages`."""

    def __init__(self, chat: Chat, context: ToolContext, tools: list[Tool], environment: Environment) -> None:
        self._chat, self._context, self._environment = chat, context, environment
        self._reader = chat.history.reader
        self._tools = by_name([*tools, *environment.tools])
        if self._tools:
            chat.renderer.format.require_shown_tools()

    async def play(self) -> None:
        """Play until the environment is done, nothing answers a reply, or a limit is reached."""
        messages, environment = self._context.messages, self._environment
        if environment.opening:
            if not messages:
                messages.append({"role": "user", "content": ""})
            separator = environment.separator if messages[-1]["content"] else ""
            messages[-1]["content"] += separator + redacted(self._text(environment.opening))
        while not environment.done:
            made = await self._chat.call(messages, [tool.schema for tool in self._tools.values()] or None)
            if not made:
                return
            messages.append(reply := deepcopy(made.reply))
            if made.malformed and not made.truncated:
                head = {"role": self._chat.renderer.format.error_role}
                self._answer(head, _error(f"the tool call cannot be read: {made.malformed}"))
            elif calls := reply.get("tool_calls"):
                for call in calls:  # in order, since they may share state
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    head = {"role": "tool", "name": name, "tool_call_id": call["id"]}
                    self._answer(head, await self._call(name, arguments))
            elif (observation := await self._step(reply["content"])) is not None:
                self._answer({"role": "user"}, observation)
            else:
                return

    def _answer(self, head: Message, text: str) -> None:
        limit = self._chat.setup.settings.max_tool_output_tokens
        pieces = TAG.split(text)  # texts, with an image's hash between each two. The texts share the limit
        share = max(limit // max(sum(map(bool, pieces[::2])), 1), 1)
        pieces[::2] = [self._chat.renderer.shortened(redacted(text_of(each)), share) for each in pieces[::2]]
        pieces[1::2] = [
            f"<image:{each}>" if each in self._reader.images else UNSHOWN for each in pieces[1::2]
        ]
        self._context.messages.append(head | {"content": "".join(pieces)})

    def _text(self, output: Output) -> str:
        """With a tag for each image. A model that reads only text is told that there was one."""
        if isinstance(output, str):
            return output
        if not self._reader.rules.processor:
            return "".join(part["text"] if is_text_part(part) else UNSHOWN for part in output)
        try:
            return self._reader.text_of(output)
        except UserError as error:  # as of an empty crop, which is the model's to mend
            raise ValueError(str(error)) from None

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if name not in self._tools:
            self._chat.counts["unknown_tools"] += 1
            return _error(f"there is no tool {name!r}; there are: {', '.join(self._tools)}")
        tool, retry_s = self._tools[name], self._chat.setup.reward.retry_s
        return await host(tool.host or name).ask(partial(self._result, tool, arguments), retry_s)

    async def _result(self, tool: Tool, arguments: dict[str, Any]) -> str:
        """What the model reads. It reads the tool's own errors, and never an outage."""
        name, counts, started, failed = tool.name, self._chat.counts, time.perf_counter(), False
        try:
            text = self._text(await tool.call(deepcopy(arguments), self._context))  # the call is on record
        except (UserError, Unavailable, StateLost):  # about what surrounds the tool
            raise
        except Exception as error:
            if outage := outage_in(error):
                raise Unavailable(redacted(f"{name}: {outage}")) from None
            text, failed = _error(redacted(str(error))), True
            counts["tool_timeouts"] += isinstance(error, TimeoutError)
        counts.update({f"tool/{name}/calls": 1, f"tool/{name}/errors": failed, "tool_errors": failed})
        counts[f"tool/{name}/seconds"] += time.perf_counter() - started  # type: ignore[assignment]
        return text

    async def _step(self, reply: str) -> str | None:
        try:
            observation = await self._environment.step(reply)
        except InvalidAction as error:
            self._chat.counts["malformed_calls"] += 1
            return _error(str(error))
        return None if observation is None else self._text(observation)


def _error(text: str) -> str:
    return str({"error": text})  # as TRL shows it
