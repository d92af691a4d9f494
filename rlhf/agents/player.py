"""The plugin that plays episodes, in a process of the pool."""

import asyncio
from contextlib import AsyncExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from models.errors import UserError
from models.images import Image
from rlhf.agents.chat import Chat, EpisodeOver
from rlhf.agents.endpoint.server import Endpoint, ServedChat, keep_clients_local
from rlhf.agents.environments.base import Environment
from rlhf.agents.environments.loading import load_environments
from rlhf.agents.episodes import Caller, FailedEpisode, Setup, StateLost, Task
from rlhf.agents.function import Activity, AgentFunction
from rlhf.agents.loop import Loop
from rlhf.agents.other_python import OtherPython
from rlhf.agents.script import Script
from rlhf.agents.timeouts import Timeout, exit_when_blocked
from rlhf.agents.tools.base import ToolContext
from rlhf.agents.tools.loading import load_tools
from rlhf.agents.tools.verl import selected_by
from rlhf.agents.tree import episode_of
from rlhf.chat.images import data_url, images_in, with_data_urls, with_images_as, with_parts
from rlhf.chat.messages import Messages, normalised, text_of
from rlhf.config.agent import is_url
from rlhf.data.columns import Row
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.grade import BadReturn, Grade
from rlhf.plugins.outages import Unavailable, host, outage_in
from rlhf.plugins.runner import Failure, Plugin
from rlhf.rewards.context import Context
from rlhf.rewards.live import LiveRewards
from rlhf.secrets import learn, redacted
from workers.prefixes import common_length

_BLOCKED_S = 1


def load_player(setup: Setup) -> Plugin:
    keep_clients_local()
    # A tool may quote a credential, which would reach the run's files as tokens.
    learn({"user": setup.user, "reward": setup.reward.model_dump(mode="json")})
    player = Player(setup)
    return Plugin(player.play, True, setup.server_schemas)


class Player:
    def __init__(self, setup: Setup) -> None:
        self._setup, settings = setup, setup.settings
        self._renderer = setup.new_renderer()
        self._tools = load_tools(setup)
        if self._tools:
            self._renderer.format.require_shown_tools()
        self._function: AgentFunction | OtherPython | None = None
        if settings.python:
            self._function = OtherPython(settings, _activity_of)
        elif settings.fn:
            self._function = AgentFunction(settings.fn, settings.timeout_s, _activity_of)
        self._live_rewards = LiveRewards(setup.reward, setup.live_rewards)
        self._environments = load_environments(settings.env, setup) if settings.env else None
        self._endpoint = Endpoint(self._require_free_loop)
        exit_when_blocked(
            settings.timeout_s, self._function.waits_for_model if self._function else lambda _: False
        )

    async def play(self, task: Task) -> Episode | Failure:
        """Play an episode. One on which the user's code fails is played again, and blamed if that repeats."""
        outcome = await self._despite_outages(task)
        is_blamed = isinstance(outcome, Failure) and not outcome.outage
        return await self._despite_outages(task) if is_blamed else outcome

    async def _despite_outages(self, task: Task) -> Episode | Failure:
        with suppress(Unavailable):  # the first attempt neither waits for a pause nor ends others' outage
            return await self._attempt(task)
        retry_s = 0 if task.scripted else self._setup.reward.retry_s
        return await host("episodes").ask(partial(self._attempt, task), retry_s)

    async def _attempt(self, task: Task) -> Episode | Failure:
        """Raises `Unavailable` if an outage calls for another attempt."""
        sample = Script(self._renderer, task.prompt) if task.scripted else Caller(task.number).send
        chat = ServedChat(self._renderer, self._setup, task, sample, self._endpoint)
        try:
            row = self._row_of(task.prompt)
            play = self._play_users_loop if self._function else self._play_built_in_loop
            return await play(task, chat, row)
        except StateLost as error:
            raise Unavailable(redacted(str(error))) from None
        except (UserError, BadReturn, EpisodeOver, TimeoutError) as error:
            failure = Failure(str(error), timed_out=isinstance(error, TimeoutError))
        except Exception as error:
            failure = Failure.of(error)
        finally:
            chat.close()
        failure = replace(failure, text=redacted(text_of(failure.text)))
        if failure.outage:
            return failure
        episode = Episode.left_out(task.prompt, failure)
        if chat.history.calls:
            episode = _episode(task, chat, None, grade=failure, is_final=True)
        return FailedEpisode(failure.text, failure.timed_out, episode=episode)

    def _row_of(self, prompt: Prompt) -> Row:
        """The row for the user's code. An agent's prompt has its images as any client can send them."""
        row = deepcopy({**(prompt.columns or {}), "prompt": prompt.messages or []})
        images = {each.hash: each for each in prompt.message_images}
        if not images or not (self._function or self._environments):
            return row
        settings = self._setup.settings
        is_json = settings.python or is_url(settings.env or "")
        row["prompt"] = (with_data_urls if self._function or is_json else with_parts)(row["prompt"], images)
        return with_images_as(row, data_url if is_json else Image.open)

    async def _require_free_loop(self, chat: Chat) -> None:
        """A call that pauses while it holds the event loop would keep the segment from ever ending."""
        if not (self._setup.may_pause and self._function):
            return
        turn = asyncio.wrap_future(self._function.next_turn())
        while not (await asyncio.wait([turn], timeout=_BLOCKED_S))[0]:
            if self._function.running_chat() is chat:
                raise UserError(
                    "under rollout.segments an `async def` must not use a blocking client. Use "
                    "openai.AsyncOpenAI, or make the agent a plain `def`"
                )

    async def _play_users_loop(self, task: Task, chat: ServedChat, row: Row) -> Episode:
        assert self._function
        try:
            grade = await self._function.play(row, chat)
        except (EpisodeOver, Exception) as error:
            if outage := outage_in(error):
                raise StateLost(f"agent.fn: {outage}") from None
            if not (isinstance(error, EpisodeOver) or chat.is_over):  # which a client sees as an HTTP error
                raise
            grade = None
        return _episode(task, chat, None, grade=grade, is_final=grade is not None)

    async def _play_built_in_loop(self, task: Task, chat: Chat, row: Row) -> Episode:
        timeout = Timeout(self._setup.settings.timeout_s)
        async with AsyncExitStack() as cleanup:
            environment = Environment(None, timeout)
            if self._environments:
                opened = self._environments.open(row, task.group_seed % 2**31, timeout)
                environment = await cleanup.enter_async_context(opened)
            messages = task.prompt.messages if task.prompt.message_images else row["prompt"]
            context = ToolContext(
                row, list(map(dict, messages or ())), timeout, cleanup, chat.history.reader.images
            )
            await Loop(chat, context, selected_by(row, self._tools), environment).play()
            reward = await environment.reward()
            grade = None if reward is None else Grade(reward)
            episode = _episode(task, chat, context.messages, grade=grade, tool_rewards=context.tool_rewards)
            run = Context(self._renderer.tokenizer, task.step, task.steps)
            await self._live_rewards.grade(episode, environment.instance, run, timeout.call)
            return episode


def _episode(task: Task, chat: Chat, messages: Messages | None, **outcome: Any) -> Episode:
    """`messages` are those of the built-in loop, which may go on after its last model call."""
    if not (calls := chat.calls_in_order()):
        raise UserError("the episode has called no model")
    said, ids = chat.history.transcript(calls)
    messages = normalised(messages) if messages else said
    return episode_of(
        task.prompt,
        [call.turn for call in calls],
        {**chat.counts, "branches": len(chat.budget.branches) - 1},
        truncated=chat.truncated,
        messages=messages,
        message_images=images_in(messages, chat.history.reader.images),
        prompt_messages=common_length([calls[0].messages, said]),
        transcript=ids,
        **outcome,
    )


def _activity_of(chat: Chat) -> Activity:
    return chat.waiting, len(chat.history.calls)
