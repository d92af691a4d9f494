"""The loop behind `agent.tools` and `agent.env`: the model speaks, and tools or the environment answer."""

import time
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import ValidationError

from models.errors import UserError
from rlhf.agents.chat import Chat, Model
from rlhf.agents.environments import Live
from rlhf.agents.episodes import StateLost
from rlhf.agents.tools import Tool, ToolContext, by_name
from rlhf.chat.messages import Message, Messages, text_of
from rlhf.data.columns import Row, find
from rlhf.plugins.outages import Unavailable, host, outage_in
from rlhf.secrets import redacted


class Loop:
    """One episode."""

    def __init__(
        self, model: Model, chat: Chat, context: ToolContext, tools: list[Tool], live: Live | None
    ) -> None:
        self._model, self._chat, self._context, self._live = model, chat, context, live
        self._tools = by_name([*_chosen_by(context.row, tools), *(live.tools if live else ())])
        self.messages: Messages = [dict(message) for message in context.row["prompt"]]
        self.tool_rewards = context.agent_data.tool_rewards
        if self._tools:
            model.format.require_shown_tools()
        if live and live.opening:
            self.messages = self.messages or [{"role": "user", "content": ""}]
            separator = "\n\n" if live.is_stepped and self.messages[-1]["content"] else ""  # TRL has none
            self.messages[-1]["content"] += separator + redacted(live.opening)
        context.agent_data.messages = self.messages
        context.agent_data.tools_kwargs = find(context.row, "extra_info.tools_kwargs", None) or {}

    async def play(self) -> None:
        """Until a reply calls no tool, the environment is done, or a limit is reached."""
        chat, live, schemas = self._chat, self._live, [tool.schema for tool in self._tools.values()]
        while not (live and live.done):
            reply = await chat.reply(self.messages, schemas or None)
            if not reply.tokens:
                return
            self.messages.append(reply.message)
            if reply.malformed and not reply.truncated:
                head = {"role": self._model.format.error_role}
                self._answer(head, _error(f"the tool call cannot be read: {reply.malformed}"))
            elif calls := reply.message.get("tool_calls"):
                for call in calls:  # in order, since they may share state
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    head = {"role": "tool", "name": name, "tool_call_id": call["id"]}
                    self._answer(head, await self._call(name, arguments))
            elif live and live.is_stepped:
                self._answer({"role": "user"}, await self._step(live, reply.message["content"]))
            else:
                return

    def _answer(self, head: Message, text: str) -> None:
        limit = self._model.setup.settings.max_reply_tokens
        content = self._model.contexts.shortened(redacted(text_of(text)), limit)
        self.messages.append(head | {"content": content})

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if name not in self._tools:
            self._chat.counts["unknown_tools"] += 1
            return _error(f"there is no tool {name!r}; there are: {', '.join(self._tools)}")
        tool, retry_s = self._tools[name], self._model.setup.reward.retry_s
        return await host(tool.host or name).ask(partial(self._result, tool, arguments), retry_s)

    async def _result(self, tool: Tool, arguments: dict[str, Any]) -> str:
        """What the model reads. It reads the tool's own errors, and never an outage."""
        name, counts, started, failed = tool.name, self._chat.counts, time.perf_counter(), False
        try:
            text, reward = await tool.call(deepcopy(arguments), self._context)  # the call is on record
            self.tool_rewards += [] if reward is None else [reward]
        except (UserError, Unavailable, StateLost):  # about what surrounds the tool
            raise
        except Exception as error:
            if outage := outage_in(error):
                raise Unavailable(redacted(f"{name}: {outage}")) from None
            text, failed = _error(redacted(str(error))), True
            counts["tool_timeouts"] += isinstance(error, TimeoutError)
            if self._live and isinstance(error, TimeoutError):
                self._live.has_timed_out = True
        counts.update({f"tool/{name}/calls": 1, f"tool/{name}/errors": failed, "tool_errors": failed})
        counts[f"tool/{name}/seconds"] += time.perf_counter() - started  # type: ignore[assignment]
        return text

    async def _step(self, live: Live, reply: str) -> str:
        try:
            return await live.step(reply)
        except ValidationError as error:
            self._chat.counts["malformed_calls"] += 1
            faults = (f"{'.'.join(map(str, each['loc']))} {each['msg']}".strip() for each in error.errors())
            return _error(f"that is no action: {'; '.join(faults)}")


def _chosen_by(row: Row, tools: list[Tool]) -> list[Tool]:
    """verl's data may choose among the tools, or do without them."""
    if find(row, "agent_name", None) == "single_turn_agent":
        return []
    names = find(row, "extra_info.tool_selection", None)
    if names is not None and (unknown := set(names) - {tool.name for tool in tools}):
        raise ValueError(f"extra_info.tool_selection names {min(unknown)!r}, which agent.tools lacks")
    return [tool for tool in tools if names is None or tool.name in names]


def _error(text: str) -> str:
    return str({"error": text})  # as TRL shows it
