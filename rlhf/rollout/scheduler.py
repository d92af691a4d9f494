"""One segment of generation: the turns of unfinished episodes go to the engines, within their allowances.

A single response is an episode whose one turn is made here. An agent's turns come from its process.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import inf

import numpy as np

from rlhf import console
from rlhf.episode import Episode, Group, Turn, seed_of
from rlhf.job import Job
from rlhf.signals import stop_if_asked
from workers.rollout.group import DECODE_STEPS, EngineGroup
from workers.spec import Request, Sampling

_AGENTS_DECODE_STEPS = 4  # few, since a call that comes in waits for the engine's next pause
_numbers = count()  # of requests. None comes twice, since an engine may still answer one that was given up

type Ended = list[tuple[Group, Episode]]


def run_segment(job: Job, engines: EngineGroup, groups: Sequence[Group], tokens: int) -> Iterator[Ended]:
    """Give each unfinished episode at most so many more tokens. Yields the episodes as they end."""
    engines.forget()  # what an interrupted segment has left
    groups = [group for group in groups if group.unfinished]
    for group in groups:
        group.allowance += tokens
    segment = _Segment(job, engines, groups)
    total = len(segment.unfinished)
    with console.progress(f"Generating {total:,} samples", lambda: 1 - len(segment.unfinished) / total):
        try:
            yield from segment.run()
        except BaseException:
            if job.agents:
                job.agents.give_up()
            raise


def request_for(turn: Turn, sampling: Sampling, tokens: float, number: int) -> Request:
    """The request for at most so many more tokens of a turn."""
    sampled = len(turn.sampled)
    most = int(min(tokens, turn.max_tokens - sampled))
    sampling = replace(sampling, samples=1, max_tokens=most, stop=turn.stop)
    if not sampled:
        return Request(number, turn.context, turn.seed, sampling, 0, turn.known_tokens)
    # The first seed would bring back the noise that chose the first tokens, and so bias the rest.
    prompt, seed = turn.tokens, seed_of(turn.seed, sampled)
    return Request(number, prompt, seed, sampling, sampled, known_tokens=len(prompt) - 1)


class _Segment:
    """It is over once every episode has ended, or waits in a turn because its allowance is used up."""

    def __init__(self, job: Job, engines: EngineGroup, groups: Sequence[Group]) -> None:
        self._job, self._agents, self._engines, self._groups = job, job.agents, engines, groups
        self.unfinished = {episode: group for group in groups for episode in group.unfinished}
        self._running = set(self.unfinished)  # those that do not wait for a later segment
        self._has_paused = False  # a turn, which may be of an episode that is not this segment's
        # All turns of an agent's episode go to one engine, which has their start cached.
        self._places = {episode: at / len(self.unfinished) for at, episode in enumerate(self.unfinished)}
        self._decoding: dict[int, tuple[Group, Episode, Turn]] = {}  # by the request's number

    def run(self) -> Iterator[Ended]:
        agents, engines = self._agents, self._engines
        if agents:
            agents.begin(self._groups, self._job.rewards.steps)
            self._submit_waiting()
        else:
            engines.submit([request for group in self._groups for request in self._responses(group)])
        yield self._take_ended(list(self.unfinished))  # an agent's may have ended between two segments
        while True:
            stop_if_asked()
            if agents and self._has_paused and not engines.busy and agents.is_replaying:
                # After a crash, episodes are played again one by one. A pause would hold up the others.
                self._submit_waiting(extra=inf)
            if not (engines.busy or self._running):
                return
            changed = self._advance() if engines.busy else []
            for group, episode, turn in agents.receive(wait=not engines.busy) if agents else ():
                if turn:
                    self._submit(group, episode, turn)
                else:
                    changed.append(episode)
            yield self._take_ended(changed)

    def _responses(self, group: Group) -> Iterator[Request]:
        """The requests for a group of single responses. New ones go as one, and share the prefill."""
        if any(episode.turns for episode in group.episodes):
            for episode in group.unfinished:
                (turn,) = episode.turns
                if request := self._request(group, episode, turn):
                    yield request
            return
        prompt, sampling = np.array(group.prompt.ids, np.int32), group.sampling
        numbers = [next(_numbers) for _ in group.episodes]
        for at, (number, episode) in enumerate(zip(numbers, group.episodes, strict=True)):
            turn = Turn(prompt, seed=group.seed + at, max_tokens=sampling.max_tokens, stop=sampling.stop)
            episode.turns, self._decoding[number] = [turn], (group, episode, turn)
        first_segment = replace(sampling, max_tokens=min(group.allowance, sampling.max_tokens))
        yield Request(numbers[0], prompt, group.seed, first_segment)

    def _request(self, group: Group, episode: Episode, turn: Turn, extra: float = 0) -> Request | None:
        """The request for as much of a turn as the allowance has room for. Without any, the episode waits."""
        room = group.allowance + extra - turn.spent - len(turn.sampled)
        if room <= 0:
            self._running.discard(episode)
            self._has_paused = True
            return None
        self._decoding[number := next(_numbers)] = group, episode, turn
        return request_for(turn, group.sampling, room, number)

    def _submit(self, group: Group, episode: Episode, turn: Turn, extra: float = 0) -> None:
        if request := self._request(group, episode, turn, extra):
            self._engines.submit_at(self._places.get(episode, 0), request)

    def _submit_waiting(self, extra: float = 0) -> None:
        """Go on with the turns in which agents wait."""
        assert self._agents
        self._running, self._has_paused = set(self.unfinished), False
        for group, episode, turn in self._agents.waiting():
            self._submit(group, episode, turn, extra)

    def _advance(self) -> list[Episode]:
        """Wait for an engine, and hand out what it has sampled. Returns the single responses that ended."""
        ended = []
        for number, completion in self._engines.advance(
            _AGENTS_DECODE_STEPS if self._agents else DECODE_STEPS
        ):
            if number not in self._decoding:
                continue
            group, episode, turn = self._decoding.pop(number)
            if episode.has_ended:  # its agent has not waited for this turn
                continue
            turn.completion = turn.completion.extended(completion)
            if not turn.has_ended:
                self._submit(group, episode, turn)
            elif self._agents:
                self._agents.answer(episode, turn)
            else:
                episode.end_with(turn)
                ended.append(episode)
        return ended

    def _take_ended(self, episodes: Sequence[Episode]) -> Ended:
        """Those of these episodes that belong to this segment and have ended."""
        ended = []
        for episode in filter(self.unfinished.__contains__, episodes):
            if episode.has_ended or (self._agents and self._agents.collect(episode)):
                self._running.discard(episode)
                ended.append((self.unfinished.pop(episode), episode))
        return ended
