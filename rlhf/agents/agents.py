"""The controller's side of agents: it hands episodes to their processes, and answers their model calls."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from rlhf.agents.calls import TurnRequest, turns_of
from rlhf.agents.episodes import FailedEpisode, Setup, Task
from rlhf.agents.player import load_player
from rlhf.agents.tree import episode_of
from rlhf.episode import Episode, Group, Turn
from rlhf.plugins.pool import Pool, Request
from rlhf.plugins.runner import Failure, Source
from rlhf.sandbox.plugins import with_sandbox
from workers.completion import NO_IDS

_EPISODE_LIMIT_S = 86_400  # the players keep `agent.timeout_s` themselves
_WAIT_S = 0.05  # after which the scheduler looks for signals and crashes


@dataclass(eq=False)
class _Playing:
    """The controller's dealings with the process that plays an episode.

    When an episode is played again, each call that is among its turns gets the same reply. So a second
    attempt tests the very tokens on which the first one failed, whatever the weights are by then.
    """

    group: Group
    episode: Episode
    task: Task
    recorded: dict[tuple[int, ...], Turn]  # the episode's turns, by `_key`
    outcome: Future = field(init=False)
    waiting: dict[Turn, Request] = field(default_factory=dict)  # the turns that are not answered yet
    calls: list[TurnRequest] = field(default_factory=list)  # of the last attempt that has made any
    context: np.ndarray = field(default_factory=NO_IDS.copy)  # of the last of those
    attempts: int = 0  # that have called the model

    def take(self, request: Request) -> Turn | None:
        """The turn that this call asks for, unless it has been sampled or is under way."""
        call: TurnRequest = request.question
        if call.is_first:
            self.calls, self.attempts = [], self.attempts + 1
        self.calls.append(call)
        asked = call.turn(self.context)
        self.context = asked.context
        if (turn := self.recorded.setdefault(_key(asked), asked)) is asked:
            self.episode.turns.append(turn)
        if turn.has_ended:
            request.reply(tuple(turn.completion))
            return None
        turn.context, turn.stop, turn.spent = asked.context, asked.stop, asked.spent
        earlier, self.waiting[turn] = self.waiting.get(turn), request
        if earlier:  # of an earlier attempt
            earlier.reply(None)
        return None if earlier else turn

    def failed(self, failure: Failure) -> Episode:
        """The episode as far as the engines have served it, since its process could not report it."""
        turns = [replace(x, completion=self.recorded[_key(x)].completion) for x in turns_of(self.calls)]
        turns = [turn for turn in turns if turn.has_ended]
        if failure.outage or not turns:
            return Episode.left_out(self.task.prompt, failure)
        turns.sort(key=lambda turn: (len(turn.context), turn.seed))  # so that no race shows
        ids = np.concatenate([turn.sampled for turn in turns]).tolist()
        return episode_of(self.task.prompt, turns, messages=[], transcript=ids, grade=failure, is_final=True)


class Agents:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._numbers = setup, count()
        self._playing: dict[Episode, _Playing] = {}
        self._by_task: dict[int, _Playing] = {}  # the same, by the number that their processes know
        self._inbox: queue.SimpleQueue[Request | int] = queue.SimpleQueue()  # calls, and tasks that are done

    @contextmanager
    def running(self, log: Path | None, live_rewards: tuple[int, ...]) -> Iterator[None]:
        """Start the agent's processes for this block."""
        settings, setup = self._setup.settings, replace(self._setup, live_rewards=live_rewards, mcp_tools={})
        source = Source(partial(load_player, setup), _EPISODE_LIMIT_S, "a day", spread=True)
        size = settings.processes or min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
        with closing(
            Pool([with_sandbox(source)], size, settings.concurrency, log, self._inbox.put)
        ) as self._pool:
            setup.mcp_tools.update(self._pool.descriptions[0])
            yield

    def rehearse(self, task: Task) -> Episode:
        """Play one episode with a script in the model's place."""
        outcome = self._pool.submit([(0, replace(task, scripted=True))])[0].result()
        return Episode.left_out(task.prompt, outcome) if isinstance(outcome, Failure) else outcome

    @property
    def is_replaying(self) -> bool:
        """Whether episodes that were lost with their process are still to be played again."""
        return self._pool.is_replaying

    def begin(self, groups: Sequence[Group], steps: int) -> None:
        """Start those unfinished episodes of the groups that are not being played yet."""
        begun = []
        for group in groups:
            for at, episode in enumerate(group.episodes):
                if not episode.has_ended and episode not in self._playing:
                    task = Task(
                        next(self._numbers), group.prompt, group.seed + at, group.seed, group.step, steps
                    )
                    begun.append(_Playing(group, episode, task, {_key(x): x for x in episode.turns}))
        self._pool.begin_step()
        self._start(begun)

    def waiting(self) -> list[tuple[Group, Episode, Turn]]:
        """The turns that agents wait for."""
        return [(each.group, each.episode, turn) for each in self._playing.values() for turn in each.waiting]

    def receive(self, wait: bool) -> Iterator[tuple[Group, Episode, Turn | None]]:
        """The turns that agents have asked for since last time. None stands for an episode to `collect`."""
        for event in _drained(self._inbox, _WAIT_S if wait else 0):
            if isinstance(event, int):
                if playing := self._by_task.get(event):
                    yield playing.group, playing.episode, None
            elif not (playing := self._by_task.get(event.question.task)):  # it has ended, or was given up
                event.reply(None)
            elif turn := playing.take(event):
                yield playing.group, playing.episode, turn

    def answer(self, episode: Episode, turn: Turn) -> None:
        """Give the agent a turn that has ended."""
        # Not as a `Completion`: over there, `workers` may be a package of the user's.
        self._playing[episode].waiting.pop(turn).reply(tuple(turn.completion))
        turn.context = NO_IDS  # or a long episode's memory would grow with the square of its turns

    def collect(self, episode: Episode) -> bool:
        """Fill the episode in, if its agent has ended for good. Returns whether it has."""
        playing = self._playing[episode]
        if not playing.outcome.done():
            return False
        outcome = playing.outcome.result()
        if isinstance(outcome, FailedEpisode):
            outcome = outcome.episode
        elif isinstance(outcome, Failure):
            if not outcome.outage and playing.attempts < 2:  # its process was lost, perhaps by chance
                playing.attempts = 2
                self._start([playing])
                return False
            outcome = playing.failed(outcome)
        self._close(playing)
        vars(episode).update(vars(outcome), prompt=episode.prompt)
        return True

    def give_up(self) -> None:
        """End all episodes that are under way."""
        self._pool.cancel_waiting()
        for playing in list(self._playing.values()):
            self._close(playing)

    def _start(self, begun: Sequence[_Playing]) -> None:
        def report(number: int, _: Future) -> None:
            self._inbox.put(number)

        outcomes = self._pool.submit([(0, each.task) for each in begun])
        for playing, outcome in zip(begun, outcomes, strict=True):
            self._playing[playing.episode] = self._by_task[playing.task.number] = playing
            playing.outcome = outcome
            outcome.add_done_callback(partial(report, playing.task.number))

    def _close(self, playing: _Playing) -> None:
        del self._playing[playing.episode], self._by_task[playing.task.number]
        for request in playing.waiting.values():
            request.reply(None)


def _key(turn: Turn) -> tuple[int, ...]:
    """What tells a call from its episode's others. The seed follows from the context and the stop strings."""
    return turn.seed, turn.max_tokens, turn.known_tokens


def _drained[Item](items: queue.SimpleQueue[Item], wait_s: float) -> Iterator[Item]:
    with suppress(queue.Empty):
        yield items.get(timeout=wait_s)
        while True:
            yield items.get_nowait()
