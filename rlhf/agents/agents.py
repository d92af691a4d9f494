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

from models.images import ImageSpans
from rlhf.agents.episodes import FailedEpisode, Setup, Task, TurnRequest
from rlhf.agents.player import load_player
from rlhf.agents.tree import episode_of
from rlhf.config.agent import is_url
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Group, Turn
from rlhf.plugins.placement import Placement
from rlhf.plugins.pool import Pool, Request
from rlhf.plugins.runner import Failure, Source
from rlhf.rewards.conventions.base import Reward
from rlhf.sandbox.plugins import with_sandbox
from workers.completion import NO_IDS, Completion
from workers.settings import ClusterSettings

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
    calls: list[tuple[TurnRequest, Turn]] = field(default_factory=list)  # of the last attempt that made any
    context: np.ndarray = field(default_factory=NO_IDS.copy)  # of the last of those
    images: ImageSpans = ()  # in that
    is_retried: bool = False  # after it was blamed for a lost process

    def turn_for(self, call: TurnRequest) -> Turn:
        """The recorded turn that this call asks for, or else a new one."""
        self.context, self.images = call.after(self.context, self.images)
        asked = Turn(self.context, Completion(), *call.options, images=self.images)
        if (turn := self.recorded.setdefault(_key(asked), asked)) is asked:
            self.episode.turns.append(turn)
        elif not turn.has_ended:
            turn.context, turn.images, turn.spent = asked.context, asked.images, asked.spent
        if call.is_first:
            self.calls = []
        self.calls.append((call, turn))
        return turn

    def failed(self, failure: Failure) -> Episode:
        """The episode as far as the engines have served it, since its process could not report it."""
        context, turns = NO_IDS, []
        images: ImageSpans = ()
        for call, turn in self.calls:
            context, images = call.after(context, images)
            turns += [replace(turn, context=context, images=images)] if turn.has_ended else []
        if failure.outage or not turns:
            return Episode.left_out(self.task.prompt, failure)
        turns.sort(key=lambda turn: (len(turn.context), turn.seed))  # so that no race shows
        ids = np.concatenate([turn.sampled for turn in turns]).tolist()
        return episode_of(self.task.prompt, turns, messages=[], transcript=ids, grade=failure, is_final=True)


class Agents:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._numbers = setup, count()
        self._playing: dict[int, _Playing] = {}  # by the number that their processes know
        self._waiting: dict[Turn, tuple[_Playing, Request]] = {}  # the calls that are not answered yet
        self._inbox: queue.SimpleQueue[Request | tuple[int, Future]] = queue.SimpleQueue()  # calls, outcomes

    @contextmanager
    def running(
        self, log: Path | None, live_rewards: dict[int, Reward], cluster: ClusterSettings | None
    ) -> Iterator[None]:
        """Start the agent's processes for this block. `agent.resources` places them on the `cluster`."""
        settings = self._setup.settings
        setup = replace(self._setup, live_rewards=live_rewards, server_schemas={})
        source = Source(partial(load_player, setup), _EPISODE_LIMIT_S, "a day", spread=True)
        most = 1 if is_url(settings.env or "") else 8  # one process can queue its episodes for a full server
        size = settings.processes or min(max(len(os.sched_getaffinity(0)) // 2, 1), most)
        entries = [*filter(None, (settings.fn, settings.env)), *settings.tool_entries]
        entries += [setup.reward.functions[at] for at in live_rewards]
        placement = Placement("agent", entries=entries).on(cluster, settings.resources)
        pool = Pool([with_sandbox(source)], size, settings.concurrency, log, self._inbox.put, placement)
        with closing(pool) as self._pool:
            setup.server_schemas.update(self._pool.descriptions[0])
            yield

    def rehearse(self, prompt: Prompt) -> Episode | Failure:
        """Play one episode with a script in the model's place."""
        return self._pool.submit(0, Task(0, prompt, 0, 0, scripted=True)).result()

    @property
    def is_replaying(self) -> bool:
        """Whether episodes that were lost with their process are still to be played again."""
        return self._pool.is_replaying

    def begin(self, groups: Sequence[Group], steps: int) -> None:
        """Start those unfinished episodes of the groups that are not being played yet."""
        begun = {each.episode for each in self._playing.values()}
        self._pool.begin_step()
        for group in groups:
            for at, episode in enumerate(group.episodes):
                if not episode.has_ended and episode not in begun:
                    number = next(self._numbers)
                    task = Task(number, group.prompt, group.seed + at, group.seed, group.step, steps)
                    self._playing[number] = _Playing(
                        group, episode, task, {_key(x): x for x in episode.turns}
                    )
                    self._start(task)

    def waiting(self) -> list[tuple[Group, Episode, Turn]]:
        """The turns that agents wait for."""
        return [(playing.group, playing.episode, turn) for turn, (playing, _) in self._waiting.items()]

    def receive(self, wait: bool) -> Iterator[tuple[Group, Episode, Turn | None]]:
        """The turns that agents have asked for since last time. None stands for an episode's end."""
        for event in _drained(self._inbox, _WAIT_S if wait else 0):
            if not isinstance(event, Request):
                if (playing := self._playing.get(event[0])) and self._end(playing, event[1].result()):
                    yield playing.group, playing.episode, None
            elif not (playing := self._playing.get(event.question.task)):  # it has ended, or was given up
                event.reply(None)
            elif (turn := playing.turn_for(event.question)).has_ended:
                event.reply(tuple(turn.completion))
            else:
                earlier, self._waiting[turn] = self._waiting.get(turn), (playing, event)
                if earlier:  # an earlier attempt has left it under way
                    earlier[1].reply(None)
                else:
                    yield playing.group, playing.episode, turn

    def answer(self, turn: Turn) -> None:
        """Give its agent a turn that has ended."""
        # Not as a `Completion`: over there, `workers` may be a package of the user's.
        self._waiting.pop(turn)[1].reply(tuple(turn.completion))
        turn.context, turn.images = NO_IDS, ()  # or memory would grow with the square of the turns

    def give_up(self) -> None:
        """End all episodes that are under way."""
        self._pool.cancel_waiting()
        self._playing.clear()
        while self._waiting:
            self._waiting.popitem()[1][1].reply(None)

    def _start(self, task: Task) -> None:
        self._pool.submit(0, task).add_done_callback(lambda outcome: self._inbox.put((task.number, outcome)))

    def _end(self, playing: _Playing, outcome: Episode | Failure) -> bool:
        """Fill the episode in, unless it gets another attempt. Returns whether it has ended."""
        if isinstance(outcome, FailedEpisode):
            outcome = outcome.episode
        elif isinstance(outcome, Failure):
            if not (outcome.outage or outcome.is_second_loss or playing.is_retried):
                playing.is_retried = True  # its process may have been lost by chance
                self._start(playing.task)
                return False
            outcome = playing.failed(outcome)
        del self._playing[playing.task.number]
        for turn in filter(self._waiting.__contains__, playing.episode.turns):
            self._waiting.pop(turn)[1].reply(None)
        vars(playing.episode).update(vars(outcome), prompt=playing.group.prompt)
        return True


def _key(turn: Turn) -> tuple[int, ...]:
    """What tells a call from its episode's others. The seed follows from the context and the stop strings."""
    return turn.seed, turn.max_tokens, turn.known_tokens


def _drained[Item](items: queue.SimpleQueue[Item], wait_s: float) -> Iterator[Item]:
    with suppress(queue.Empty):
        yield items.get(timeout=wait_s)
        while True:
            yield items.get_nowait()
