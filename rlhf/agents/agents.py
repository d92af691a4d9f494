"""The controller's side of agents: it hands episodes to their processes, and their calls to the engines."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlhf.agents.channel import Ask, Caller, Switchboard
from rlhf.agents.episodes import FailedEpisode, Played, Setup, Task
from rlhf.agents.player import load_player
from rlhf.agents.tree import Turn
from rlhf.plugins.loading import file_of
from rlhf.plugins.pool import Pool
from rlhf.plugins.runner import Failure, Source
from rlhf.rewards.contracts import Conversation
from rlhf.signals import stop_if_asked
from workers.rollout.group import EngineGroup, sample_numbers
from workers.rollout.response import Response
from workers.spec import Sampling

# Fewer than for single responses, since a call that comes in waits for the engine's next turn.
_DECODE_STEPS = 4
_EPISODE_LIMIT_S = 86_400  # the players keep `agent.timeout_s` themselves


class Stint(NamedTuple):
    """An episode's part in one round."""

    task: Task
    sampling: Sampling
    allowance: int  # the tokens that it may have added to its first call by the round's end


@dataclass(eq=False)
class _Call:
    caller: Caller
    ask: Ask
    response: Response = field(default_factory=Response)


@dataclass
class _Playing:
    """An episode that has been begun.

    When it is played again, each call that it has made before gets the same reply. So the second attempt
    tests the very tokens on which the first one failed, whatever the weights are by then.
    """

    task: Task
    sampling: Sampling
    place: float  # decides its engine
    outcome: Future = field(init=False)
    calls: dict[tuple[int, ...], _Call] = field(default_factory=dict)  # of all its attempts
    latest: list[_Call] = field(default_factory=list)  # the calls of the last attempt that has made any
    attempts: int = 0  # that have called the model

    def failed(self, failure: Failure) -> Played:
        """The episode as far as the engines have served it, since its process could not report it."""
        calls = [call for call in self.latest if call.response.has_ended]
        if failure.outage or not calls:
            return Played.left_out(failure)
        calls.sort(key=lambda call: (len(call.ask.context), call.ask.seed))  # so that no race shows
        replies = [call.response for call in calls]
        turns = [
            Turn(call.ask.context, reply.ids, reply.logprobs, reply.routes)
            for call, reply in zip(calls, replies, strict=True)
        ]
        ids = np.concatenate([reply.ids for reply in replies]).tolist()
        conversation = Conversation([], 0, ids, grade=failure, is_final=True)
        return Played.of(turns, [reply.versions for reply in replies], conversation)


class Agents:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._playing: dict[int, _Playing] = {}  # by the task's number
        self._decoding: dict[int, _Call] = {}  # by the number that the engines know
        self._paused: dict[int, list[_Call]] = {}  # until a later round, by the task's number
        self._allowances: dict[int, int] = {}  # of this round's episodes that have not ended
        self._running: set[int] = set()  # those of them without a paused call

    @contextmanager
    def running(self, log: Path | None, live_rewards: tuple[int, ...]) -> Iterator[None]:
        """Start the agent's processes for this block."""
        settings = self._setup.settings
        places = [
            entry.partition(":")[0] for entry in (settings.fn, settings.env, *settings.tool_entries) if entry
        ]
        size = settings.processes or min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
        with closing(Switchboard()) as self._switchboard:
            address = self._switchboard.address
            setup = replace(self._setup, live_rewards=live_rewards, address=address, mcp_tools={})
            load = partial(load_player, setup)
            source = Source(next(filter(file_of, places), ""), load, _EPISODE_LIMIT_S, "a day", spread=True)
            with closing(Pool([source], size, settings.concurrency, log)) as self._pool:
                setup.mcp_tools.update(self._pool.descriptions[0])
                yield

    def rehearse(self, task: Task) -> Played:
        """Play one episode with a script in the model's place. One that fails has no tree."""
        outcome = self._pool.submit([(0, replace(task, scripted=True))])[0].result()
        return Played.left_out(outcome) if isinstance(outcome, Failure) else outcome

    def play(self, stints: Sequence[Stint], engines: EngineGroup) -> Iterator[dict[int, Played]]:
        """Whenever some episodes have ended, those by their numbers.

        One that has used its allowance waits in its model call, and goes on when it is given more.
        """
        self._allowances = {each.task.number: each.allowance for each in stints}
        self._running = set(self._allowances)
        self._begin([each for each in stints if each.task.number not in self._playing])
        try:
            self._resume(engines)
            reported = list(self._allowances)  # any may have ended between two rounds
            while True:
                stop_if_asked()
                yield {number: played for number in reported if (played := self._ended(number))}
                if engines.busy:
                    self._advance(engines)
                elif self._paused and self._pool.is_replaying:
                    # After a crash, episodes are played again one by one. A pause would hold up the others.
                    self._resume(engines, extra=inf)
                elif not self._running:
                    return
                reported = []
                for event in _drained(self._switchboard.inbox, wait_s=0 if engines.busy else 0.05):
                    if isinstance(event, int):
                        reported.append(event)
                    else:
                        self._take(*event, engines)
        except BaseException:
            self.give_up()
            raise

    def give_up(self) -> None:
        """End all episodes that are under way."""
        self._pool.cancel_waiting()
        for number in list(self._playing):
            self._forget(number)
        self._decoding.clear()

    def _begin(self, stints: Sequence[Stint]) -> None:
        self._pool.begin_step()
        self._start([_Playing(each.task, each.sampling, at / len(stints)) for at, each in enumerate(stints)])

    def _start(self, episodes: Sequence[_Playing]) -> None:
        def report(number: int, _: Future) -> None:
            self._switchboard.inbox.put(number)

        outcomes = self._pool.submit([(0, each.task) for each in episodes])
        for playing, outcome in zip(episodes, outcomes, strict=True):
            self._playing[playing.task.number], playing.outcome = playing, outcome
            outcome.add_done_callback(partial(report, playing.task.number))

    def _ended(self, number: int) -> Played | None:
        """The episode, if it is one of this round's and has ended for good."""
        if number not in self._allowances or not (playing := self._playing[number]).outcome.done():
            return None
        outcome = playing.outcome.result()
        if isinstance(outcome, FailedEpisode):
            outcome = outcome.played
        elif isinstance(outcome, Failure):
            if not outcome.outage and playing.attempts < 2:  # its process was lost, perhaps by chance
                playing.attempts = 2
                self._start([playing])
                return None
            outcome = playing.failed(outcome)
        self._forget(number)
        return outcome

    def _forget(self, number: int) -> None:
        self._allowances.pop(number, None)
        self._paused.pop(number, None)
        self._running.discard(number)
        for call in self._playing.pop(number).calls.values():
            if not call.response.has_ended:
                call.caller.answer(None)

    def _take(self, caller: Caller, ask: Ask, engines: EngineGroup) -> None:
        if not (playing := self._playing.get(ask.episode)):  # it has ended, or has been given up
            caller.answer(None)
            return
        if ask.is_first:
            playing.latest, playing.attempts = [], playing.attempts + 1
        key = ask.seed, ask.max_tokens, ask.known_routes  # the seed follows from the context
        if not (call := playing.calls.get(key)):
            call = playing.calls[key] = _Call(caller, ask)
            self._submit(call, engines)
        elif call.response.has_ended:
            caller.answer(call.response)
        else:  # an earlier attempt has left it under way
            call.caller.answer(None)
            call.caller = caller
        playing.latest.append(call)

    def _resume(self, engines: EngineGroup, extra: float = 0) -> None:
        paused, self._paused = self._paused, {}
        self._running.update(paused.keys() & self._allowances.keys())
        for calls in paused.values():
            for call in calls:
                self._submit(call, engines, extra)

    def _submit(self, call: _Call, engines: EngineGroup, extra: float = 0) -> None:
        """Send the call to an engine, as far as its episode's allowance goes. Pause it if that is used up."""
        ask, playing = call.ask, self._playing[call.ask.episode]
        room = self._allowances.get(ask.episode, 0) + extra - ask.spent - len(call.response.ids)
        if room <= 0:
            self._paused.setdefault(ask.episode, []).append(call)
            self._running.discard(ask.episode)
            return
        self._decoding[number := next(sample_numbers)] = call
        sampling = replace(playing.sampling, max_tokens=ask.max_tokens, stop=ask.stop)
        context, tokens = ask.context.tolist(), int(min(room, ask.max_tokens))
        request = call.response.request(number, context, ask.seed, sampling, tokens, ask.known_routes)
        engines.submit_at(playing.place, request)

    def _advance(self, engines: EngineGroup) -> None:
        segments = engines.advance(_DECODE_STEPS)
        for segment in segments:
            call = self._decoding.pop(segment.number, None)
            if not call or call.ask.episode not in self._playing:
                continue
            call.response = call.response.extended(segment, segments.version, call.ask.max_tokens)
            if call.response.has_ended:
                call.caller.answer(call.response)
            else:
                self._submit(call, engines)


def _drained[Item](items: queue.SimpleQueue[Item], wait_s: float) -> Iterator[Item]:
    try:
        yield items.get(timeout=wait_s)
        while True:
            yield items.get_nowait()
    except queue.Empty:
        return
