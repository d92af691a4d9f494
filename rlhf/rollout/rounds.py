"""One round of generation: every unfinished sample gets more tokens, and is scored as soon as it ends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlhf import console
from rlhf.agents.agents import Agents, Stint
from rlhf.agents.episodes import Task
from rlhf.job import Job
from rlhf.rewards.scoring import Grading
from rlhf.rollout.episode import Episode, Group
from rlhf.signals import stop_if_asked
from workers.rollout.group import EngineGroup, sample_numbers
from workers.spec import Request

type Place = tuple[Group, int]  # of a sample


def play_round(job: Job, engines: EngineGroup, groups: Sequence[Group], tokens: int) -> Iterator[list[Place]]:
    """Give each unfinished sample at most so many more tokens. Yields the samples as they end."""
    engines.forget()  # what an interrupted call has left
    unfinished = [group for group in groups if not group.has_ended]
    if job.agents:
        endings = _agents_round(job, job.agents, engines, unfinished, tokens)
    else:
        endings = _responses_round(engines, unfinished, tokens)
    total = sum(len(group.unfinished) for group in unfinished)
    with console.progress(
        f"Generating {total:,} samples", lambda: 1 - sum(len(x.unfinished) for x in unfinished) / total
    ):
        yield from endings
    for group in unfinished:
        group.rounds += 1


def grade(grading: Grading, places: Sequence[Place]) -> None:
    """Start the reward functions on these samples, which have ended."""
    episodes = {group.numbers[at]: group.episodes[at] for group, at in places}
    talks = {number: each.played.conversation for number, each in episodes.items() if each.played}
    grading.add({number: each.ids for number, each in episodes.items()}, conversations=talks)


def _responses_round(engines: EngineGroup, groups: Sequence[Group], tokens: int) -> Iterator[list[Place]]:
    requests: list[Request] = []
    places: dict[int, Place] = {}  # by the number that the engines know
    for group in groups:
        numbers = {next(sample_numbers): at for at in group.unfinished}
        places |= {number: (group, at) for number, at in numbers.items()}
        prompt, sampling = group.prompt.ids, group.sampling
        if group.rounds:
            for number, at in numbers.items():
                requests.append(group.episodes[at].request(number, prompt, group.seed + at, sampling, tokens))
        else:  # as one request, whose samples share the prompt's prefill
            first_segment = replace(sampling, max_tokens=min(tokens, sampling.max_tokens))
            requests.append(Request(min(numbers), prompt, group.seed, first_segment))
    engines.submit(requests)
    while engines.busy:
        stop_if_asked()
        segments, ended = engines.advance(), []
        for segment in (each for each in segments if each.number in places):
            group, at = places[segment.number]
            group.episodes[at] = group.episodes[at].extended(
                segment, segments.version, group.sampling.max_tokens
            )
            ended += [(group, at)] if group.episodes[at].has_ended else []
        yield ended


def _agents_round(
    job: Job, agents: Agents, engines: EngineGroup, groups: Sequence[Group], tokens: int
) -> Iterator[list[Place]]:
    places = {group.numbers[at]: (group, at) for group in groups for at in group.unfinished}
    stints = []
    for number, (group, at) in places.items():
        state = job.rewards.trainer_state(group.step)
        task = Task(number, group.prompt, group.seed + at, group.seed, state)
        stints.append(Stint(task, group.sampling, allowance=(group.rounds + 1) * tokens))
    for ended in agents.play(stints, engines):
        for number, played in ended.items():
            group, at = places[number]
            group.episodes[at] = Episode.of_agent(played)
        yield [places[number] for number in ended]
