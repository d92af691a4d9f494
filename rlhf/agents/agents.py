"""The controller's side of agents: it hands episodes to their processes, and their calls to the engines."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlhf.agents.channel import Answer, Caller, Switchboard
from rlhf.agents.episodes import Played, Setup, Task
from rlhf.agents.player import load_player
from rlhf.plugins.loading import file_of
from rlhf.plugins.pool import Pool
from rlhf.plugins.runner import Failure, Source
from rlhf.rewards.contracts import Conversation
from rlhf.signals import stop_if_asked
from workers.rollout.group import EngineGroup, sample_numbers
from workers.spec import Request, Sampling

# Fewer than for single responses, since a call that comes in waits for the engine's next turn.
_DECODE_STEPS = 4
_EPISODE_LIMIT_S = 86_400  # the players keep `agent.timeout_s` themselves


class Agents:
    def __init__(self, setup: Setup, log: Path | None) -> None:
        settings, self._switchboard = setup.settings, Switchboard()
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

    def play(
        self, tasks: Sequence[tuple[Task, Sampling]], engines: EngineGroup
    ) -> Iterator[dict[int, Played]]:
        """Whenever some episodes have ended, those by their places in `tasks`."""
        inbox, place_of = self._switchboard.inbox, {task.number: at for at, (task, _) in enumerate(tasks)}
        ended: queue.SimpleQueue[tuple[int, Future]] = queue.SimpleQueue()

        def report(place: int, future: Future) -> None:
            ended.put((place, future))
            inbox.put(None)

        self._pool.begin_step()
        for place, future in enumerate(self._pool.submit([(0, task) for task, _ in tasks])):
            future.add_done_callback(partial(report, place))
        callers: dict[int, Caller] = {}  # by the number of the sample that each waits for
        unfinished = len(tasks)
        try:
            while unfinished or engines.busy:
                stop_if_asked()
                for caller, ask in filter(None, _drained(inbox, wait_s=0 if engines.busy else 0.5)):
                    if ask.episode not in place_of:  # of a step that was given up
                        caller.answer(None)
                        continue
                    place = place_of[ask.episode]
                    callers[number := next(sample_numbers)] = caller
                    sampling = replace(tasks[place][1], samples=1, max_tokens=ask.max_tokens, stop=ask.stop)
                    engines.submit_at(place / len(tasks), Request(number, ask.context, ask.seed, sampling))
                for completion in engines.advance(_DECODE_STEPS) if engines.busy else ():
                    if completion.number in callers:
                        callers.pop(completion.number).answer(Answer(*completion[1:]))
                played = {place: _as_played(future.result()) for place, future in _drained(ended, wait_s=0)}
                unfinished -= len(played)
                yield played
        finally:
            self._pool.cancel_waiting()
            for caller in callers.values():
                caller.answer(None)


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
