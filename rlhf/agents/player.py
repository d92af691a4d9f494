"""The plugin that plays episodes, in a process of the pool."""

import asyncio
import inspect
import sys
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from models.errors import UserError
from models.files.source import load_tokenizer
from rlhf.agents.channel import Line
from rlhf.agents.chat import Chat, EpisodeOver, Model
from rlhf.agents.contexts import Contexts
from rlhf.agents.endpoint import Endpoint
from rlhf.agents.environments import Environments
from rlhf.agents.episodes import Played, Setup, Task
from rlhf.agents.formats import Format
from rlhf.agents.limits import Clock, awaited
from rlhf.agents.loop import Loop
from rlhf.agents.messages import normalised
from rlhf.agents.script import Script
from rlhf.agents.tools import by_name, load_tools
from rlhf.agents.tree import tree_of
from rlhf.data.chat_template import ChatTemplate
from rlhf.data.columns import Row
from rlhf.data.messages import Messages
from rlhf.plugins.loading import Folder, file_of
from rlhf.plugins.runner import Failure, Plugin
from rlhf.rewards.contracts import BadReturn, Conversation, Grade, verl_grade
from rlhf.rewards.live import LiveRewards
from rlhf.rewards.samples import decode_samples
from workers.batch import common_length

_BLOCKED_S = 1
_current: ContextVar[Chat] = ContextVar("chat")


def load_player(setup: Setup, folder: Folder) -> Plugin:
    player = Player(setup, folder)
    return Plugin(player.play, True, None)


class Player:
    def __init__(self, setup: Setup, folder: Folder) -> None:
        settings, self._tokenizer = setup.settings, load_tokenizer(setup.model, "model.path")
        template = ChatTemplate(self._tokenizer, setup.template_variables, setup.started)
        stops = self._tokenizer.convert_ids_to_tokens(list(setup.stop_ids))
        self._model = Model(
            setup, Contexts(template), Format(template, settings.format, list(filter(None, stops)))
        )
        # The process has one folder of modules, which is that of the agent's first file.
        entries = [*settings.tool_entries, *(setup.reward.functions[at] for at in setup.live_rewards)]
        files = (file_of(entry.partition(":")[0]) for entry in entries)
        sys.path.extend(str(file.parent) for file in files if file)
        self._tools = [tool for entry in settings.tool_entries for tool in load_tools(entry, folder)]
        if by_name(self._tools):
            self._model.format.require_tools()
        self._function = settings.fn and _loaded("agent.fn", settings.fn, folder, "play")
        if self._function:
            try:
                inspect.signature(self._function).bind("row", "chat")
            except (TypeError, ValueError):
                raise UserError(f"agent.fn: {settings.fn} must be `async def play(row, chat)`") from None
        factories = settings.env and _loaded("agent.env", settings.env, folder, None)
        self._live_rewards = LiveRewards(setup.reward, setup.live_rewards, folder)
        self._clock = Clock(settings.timeout_s, _waits_for_model)
        self._environments = Environments(factories, self._clock) if factories else None
        self._line, self._endpoint = Line(setup.address), Endpoint(self._require_free_loop)
        self._loop = asyncio.get_event_loop()

    async def play(self, task: Task) -> Played | Failure:
        sample = Script(self._model, task.prompt) if task.scripted else lambda ask, _: self._line.ask(ask)
        chat = Chat(self._model, task, sample, self._endpoint.url_for)
        row = {**(task.prompt.columns or {}), "prompt": [dict(each) for each in task.prompt.messages or ()]}
        _current.set(chat)
        try:
            return await (self._own_loop if self._function else self._our_loop)(task, chat, row)
        except (UserError, BadReturn, EpisodeOver, TimeoutError) as error:
            return Failure(str(error), timed_out=isinstance(error, TimeoutError))
        finally:
            self._endpoint.end(chat)

    async def _require_free_loop(self, chat: Chat) -> None:
        """A call that pauses while it holds the event loop would keep the round from ever ending."""
        if not self._model.setup.may_pause:
            return
        turn = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop))
        while not (await asyncio.wait([turn], timeout=_BLOCKED_S))[0]:
            if _chat_of(asyncio.current_task(self._loop)) is chat:
                raise UserError(
                    "under rollout.segments an `async def` must not use a blocking client. Use "
                    "openai.AsyncOpenAI, or make the agent a plain `def`"
                )

    async def _own_loop(self, task: Task, chat: Chat, row: Row) -> Played:
        assert self._function
        seen = 0

        def is_with_the_model() -> bool:
            nonlocal seen
            before, seen = seen, len(chat.turns)
            return chat.waiting or seen > before

        try:
            value = await self._clock.limited(awaited(self._function, row, chat), is_with_the_model)
        except (EpisodeOver, Exception) as error:
            if not (isinstance(error, EpisodeOver) or chat.is_over):  # which a client sees as an HTTP error
                raise
            value = None
        return self._played(
            task, chat, None, grade=None if value is None else verl_grade(value), is_final=value is not None
        )

    async def _our_loop(self, task: Task, chat: Chat, row: Row) -> Played:
        async with (
            self._environments.playing(row, task.group_seed) if self._environments else nullcontext() as live
        ):
            loop = Loop(self._model, self._clock, chat, row, self._tools, live)
            await loop.play()
            reward = await live.reward() if live else None
            grade: Grade | None = None if reward is None else (reward, {})
            played = self._played(
                task, chat, normalised(loop.messages), grade=grade, tool_rewards=loop.tool_rewards
            )
            if not (live and self._model.setup.live_rewards):
                return played
            (sample,) = decode_samples([task.prompt], [played.conversation.ids], self._tokenizer)
            sample = replace(sample, conversation=played.conversation)
            grades = await self._live_rewards.grade(
                sample, live.instance, task.trainer_state, self._clock.call
            )
            return replace(played, conversation=replace(played.conversation, live_grades=grades))

    def _played(self, task: Task, chat: Chat, messages: Messages | None, **outcome: Any) -> Played:
        """Rewards see the conversation of the last call, unless `messages` go further."""
        if not (calls := chat.calls_in_order()):
            raise UserError("the episode has called no model")
        first, last, turns = calls[0], calls[-1], [call.turn for call in calls]
        messages, whole = messages or last.messages, last.turn.context + last.turn.sampled
        prompt_messages = common_length([first.messages[:-1], messages])
        ids = whole[common_length([first.turn.context, last.turn.context]) :]
        tree, apart = tree_of(turns), sum(len(turn.context) + len(turn.sampled) for turn in turns)
        counts: dict[str, float] = {**chat.counts, "turns": len(calls), "tokens_apart": apart}
        conversation = Conversation(messages, prompt_messages, ids, **outcome)
        return Played(
            tree, conversation, chat.truncated, counts, np.concatenate([each.versions for each in calls])
        )


def _waits_for_model(task: asyncio.Task | None) -> bool:
    """As one does that calls the endpoint with a blocking client."""
    chat = _chat_of(task)
    return bool(chat and chat.waiting)


def _chat_of(task: asyncio.Task | None) -> Chat | None:
    return task.get_context().get(_current) if task else None


def _loaded(key: str, entry: str, folder: Folder, usual_name: str | None) -> Any:
    place, _, name = entry.partition(":")
    try:
        if not (name := name or usual_name or ""):
            raise UserError("write it as file.py:Class")
        return folder.load(place, [name])[0]
    except UserError as error:
        raise UserError(f"{key}: {entry}: {error}") from None
