"""One segment of generation: the turns of unfinished episodes go to the engines, within their allowances.

A single response is an episode whose one turn is made here. An agent's turns come from its process.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import inf
from statistics import fmean

import numpy as np

from rlhf import console
from rlhf.episode import Episode, Group, Turn, seed_of
from rlhf.job import Job
from rlhf.signals import stop_if_asked
from workers.rollout.group import DECODE_STEPS, EngineGroup
from workers.spec import Request, Sampling

_AGENTS_DECODE_STEPS = 4  # few, since a call that comes in waits for the engine's next pause
_numbers = count()  # of requests. None comes twice, since an engine may still answer one that was given up


def run_segment(
    job: Job, engines: EngineGroup, groups: Sequence[Group], tokens: int, score: bool = True
) -> None:
    """Give each unfinished episode at most so many more tokens. Rewards begin on each as soon as it ends."""
    engines.forget()  # what an interrupted segment has left
    for group in groups:
        group.allowance += tokens
    segment = _Segment(job, engines, groups)
    total, share = len(segment.places), lambda: fmean(each.has_ended for each in segment.places)
    with console.progress(f"Generating {total:,} samples", share):
        try:
            for ended in segment.run():
                # An agent's episode of the backlog may end during a validation. It is always scored.
                job.rewards.begin([each for each in ended if score or each[1] not in segment.places])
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
        return Request(number, turn.context, turn.seed, sampling, 0, turn.known_tokens, turn.images)
    # The first seed would bring back the noise that chose the first tokens, and so bias the rest.
    prompt, seed = turn.tokens, seed_of(turn.seed, sampled)
    return Request(number, prompt, seed, sampling, sampled, known_tokens=len(prompt) - 1, images=turn.images)


class _Segment:
    """It is over once every episode has ended, or waits in a turn because its allowance is used up."""

    def __init__(self, job: Job, engines: EngineGroup, groups: Sequence[Group]) -> None:
        self._job, self._agents, self._engines, self._groups = job, job.agents, engines, groups
        episodes, stripes = [x for group in groups for x in group.unfinished], job.config.rollout.segments
        # An episode's turns go to one engine, which has their start cached. Each gets old and new episodes.
        self.places = {episode: at * stripes / len(episodes) % 1 for at, episode in enumerate(episodes)}
        self._running = set(episodes)  # those that have not ended, and do not wait for a later segment
        self._decoding: dict[int, tuple[Group, Episode, Turn]] = {}  # by the request's number

    def run(self) -> Iterator[list[tuple[Group, Episode]]]:
        """Yields the episodes as they end."""
        agents, engines = self._agents, self._engines
        if agents:
            agents.begin(self._groups, self._job.rewards.steps)
            self._submit(agents.waiting())
        else:
            engines.submit([request for group in self._groups for request in self._responses(group)])
        while True:
            stop_if_asked()
            if agents and not engines.busy and agents.is_replaying:
                # After a crash, episodes are played again one by one. A pause would hold up the others.
                self._running = {each for each in self.places if not each.has_ended}
                self._submit(agents.waiting(), extra=inf)
            if not (engines.busy or self._running):
                return
            ended = self._advance() if engines.busy else []
            for group, episode, turn in agents.receive(wait=not engines.busy) if agents else ():
                if turn:
                    self._submit([(group, episode, turn)])
                else:
                    ended.append((group, episode))
            self._running.difference_update(episode for _, episode in ended)
            yield ended

    def _responses(self, group: Group) -> Iterator[Request]:
        """The requests for a group of single responses. New ones go as one, and share the prefill."""
        if any(episode.turns or episode.has_ended for episode in group.episodes):
            for episode in group.unfinished:
                (turn,) = episode.turns
                if request := self._request(group, episode, turn):
                    yield request
            return
        prompt, sampling = np.array(group.prompt.ids, np.int32), group.sampling
        numbers = [next(_numbers) for _ in group.episodes]
        for at, (number, episode) in enumerate(zip(numbers, group.episodes, strict=True)):
            turn = Turn(
                prompt,
                seed=group.seed + at,
                max_tokens=sampling.max_tokens,
                stop=sampling.stop,
                images=group.prompt.images,
            )
            episode.turns, self._decoding[number] = [turn], (group, episode, turn)
        first_segment = replace(sampling, max_tokens=min(group.allowance, sampling.max_tokens))
        # As a list, which is quicker to send than a small array.
        yield Request(numbers[0], group.prompt.ids, group.seed, first_segment, images=group.prompt.images)

    def _request(self, group: Group, episode: Episode, turn: Turn, extra: float = 0) -> Request | None:
        """The request for as much of a turn as the allowance has room for. Without any, the episode waits."""
        room = group.allowance + extra - turn.spent - len(turn.sampled)
        if room <= 0:
            self._running.discard(episode)
            return None
        self._decoding[number := next(_numbers)] = group, episode, turn
        return request_for(turn, group.sampling, room, number)

    def _submit(self, turns: Sequence[tuple[Group, Episode, Turn]], extra: float = 0) -> None:
        for group, episode, turn in turns:
            if request := self._request(group, episode, turn, extra):
                self._engines.submit_at(self.places.get(episode, 0), request)

    def _advance(self) -> list[tuple[Group, Episode]]:
        """Wait for an engine, and hand out what it has sampled. Returns the single responses that ended."""
        ended, steps = [], _AGENTS_DECODE_STEPS if self._agents else DECODE_STEPS
        for number, completion in self._engines.advance(steps):
            if number not in self._decoding:
                continue
            group, episode, turn = self._decoding.pop(number)
            if episode.has_ended:  # its agent has not waited for this turn
                continue
            turn.completion = turn.completion.extended(completion)
            if not turn.has_ended:
                self._submit([(group, episode, turn)])
            elif self._agents:
                self._agents.answer(turn)
            else:
                episode.end_with(turn)
                ended.append((group, episode))
        return ended
