"""The controller's side of agents: it hands episodes to their processes, and their calls to the engines."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

from rlhf.agents.channel import Ask, Caller, Switchboard
from rlhf.agents.episodes import Played, Setup, Task
from rlhf.agents.player import load_player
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


class _Call(NamedTuple):
    caller: Caller
    ask: Ask
    response: Response


@dataclass
class _Playing:
    """An episode that has been begun."""

    outcome: Future
    sampling: Sampling
    place: float  # decides its engine
    waiting: list[_Call] = field(default_factory=list)  # for an engine, or for the next round


class Agents:
    def __init__(self, setup: Setup, log: Path | None) -> None:
        settings, self._switchboard = setup.settings, Switchboard()
        self._playing: dict[int, _Playing] = {}  # by the task's number
        self._decoding: dict[int, _Call] = {}  # by the number that the engines know
        places = [
            entry.partition(":")[0] for entry in (settings.fn, settings.env, *settings.tool_entries) if entry
        ]
        load = partial(load_player, replace(setup, address=self._switchboard.address))
        source = Source(next(filter(file_of, places), ""), load, _EPISODE_LIMIT_S, "a day", spread=True)
        size = settings.processes or min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
        try:
            self._pool = Pool([source], size, settings.concurrency, log)
        except BaseException:
            self._switchboard.close()
            raise

    def close(self) -> None:
        self._pool.close()
        self._switchboard.close()

    def rehearse(self, task: Task) -> Played:
        """Play one episode with a script in the model's place."""
        return _as_played(self._pool.submit([(0, replace(task, scripted=True))])[0].result())

    def play(self, stints: Sequence[Stint], engines: EngineGroup) -> Iterator[dict[int, Played]]:
        """Whenever some episodes have ended, those by their numbers.

        One that has used its allowance waits in its model call, and goes on when it is given more.
        """
        self._begin([each for each in stints if each.task.number not in self._playing])
        allowances = {each.task.number: each.allowance for each in stints}
        try:
            while True:
                stop_if_asked()
                self._submit(allowances, engines)
                done = [number for number in allowances if self._playing[number].outcome.done()]
                yield {number: _as_played(self._playing.pop(number).outcome.result()) for number in done}
                allowances = {number: each for number, each in allowances.items() if number in self._playing}
                if engines.busy:
                    self._advance(engines)
                elif all(self._playing[number].waiting for number in allowances):
                    return
                self._take_calls(wait_s=0 if engines.busy else 0.05)
        except BaseException:
            self.give_up()
            raise

    def give_up(self) -> None:
        """End all episodes that are under way."""
        self._pool.cancel_waiting()
        for call in (
            *self._decoding.values(),
            *(call for each in self._playing.values() for call in each.waiting),
        ):
            call.caller.answer(None)
        self._playing, self._decoding = {}, {}

    def _begin(self, stints: Sequence[Stint]) -> None:
        self._pool.begin_step()
        outcomes = self._pool.submit([(0, each.task) for each in stints])
        for at, (stint, outcome) in enumerate(zip(stints, outcomes, strict=True)):
            self._playing[stint.task.number] = _Playing(outcome, stint.sampling, at / len(stints))
            outcome.add_done_callback(lambda _: self._switchboard.inbox.put(None))

    def _take_calls(self, wait_s: float) -> None:
        for caller, ask in filter(None, _drained(self._switchboard.inbox, wait_s)):
            self._keep(_Call(caller, ask, Response()))

    def _keep(self, call: _Call) -> None:
        if playing := self._playing.get(call.ask.episode):
            playing.waiting.append(call)
        else:  # it has ended, or has been given up
            call.caller.answer(None)

    def _submit(self, allowances: dict[int, int], engines: EngineGroup) -> None:
        """Send the waiting calls to the engines, as far as their episodes' allowances go."""
        # After a crash, episodes are played again one by one. A pause in one would hold up the others.
        extra = inf if self._pool.is_replaying else 0
        for episode, playing in self._playing.items():
            calls, playing.waiting = playing.waiting, []
            for call in calls:
                _, ask, response = call
                room = allowances.get(episode, 0) + extra - ask.spent - len(response.ids)
                if room <= 0:
                    playing.waiting.append(call)
                    continue
                self._decoding[number := next(sample_numbers)] = call
                sampling = replace(playing.sampling, max_tokens=ask.max_tokens, stop=ask.stop)
                tokens = int(min(room, ask.max_tokens))
                engines.submit_at(
                    playing.place,
                    response.request(number, ask.context, ask.seed, sampling, tokens, ask.known_routes),
                )

    def _advance(self, engines: EngineGroup) -> None:
        segments = engines.advance(_DECODE_STEPS)
        for segment in (each for each in segments if each.number in self._decoding):
            caller, ask, response = self._decoding.pop(segment.number)
            if (response := response.extended(segment, segments.version, ask.max_tokens)).has_ended:
                caller.answer(response)
            else:
                self._keep(_Call(caller, ask, response))


def _drained[Item](items: queue.SimpleQueue[Item], wait_s: float) -> Iterator[Item]:
    try:
        yield items.get(timeout=wait_s)
        while True:
            yield items.get_nowait()
    except queue.Empty:
        return


def _as_played(outcome: Played | Failure) -> Played:
    return (
        Played(None, Conversation([], 0, [], grade=outcome, is_final=True))
        if isinstance(outcome, Failure)
        else outcome
    )
