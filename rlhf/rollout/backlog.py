"""The groups that have been begun, and not yet trained on. They go into checkpoints."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from models.errors import UserError
from rlhf import console
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Group, episodes_of, seed_of
from rlhf.job import Job
from rlhf.rollout.stored import as_json, from_json, restore_group, stored_group
from rlhf.runs.stored_images import restored_images
from rlhf.secrets import masked


class Backlog:
    """Which prompts a step trains on follows from the settings and the tokens alone.

    A segment is run only while fewer than `batch.prompts` groups are ready, and a group ends within
    `rollout.segments` of them. So no more than so many segments' groups wait, which bounds the staleness.
    """

    def __init__(self, job: Job, keeps: Callable[[Prompt], bool]) -> None:
        self._config, self._prompts, self._keeps = job.config, job.prompts, keeps
        greedy = [replace(job.sampling, samples=1, temperature=0)] * job.config.algorithm.needs_greedy
        self._samplings = [job.sampling, *greedy]
        self._admitted: list[Group] = []  # oldest first
        self._latest_segment = (0, 0)  # the step that it was run for, and its number among that step's

    @property
    def groups(self) -> list[Group]:
        """All that wait, with ReMax's baselines."""
        return _with_baselines(self._admitted)

    @property
    def is_ready(self) -> bool:
        return len(list(self._ready())) >= self._config.batch.prompts

    def admit(self, step: int, cursor: int) -> None:
        """Add the groups of `batch.prompts` new prompts. `cursor` counts the rows that have been taken."""
        latest_step, number = self._latest_segment
        self._latest_segment = (step, number + 1 if step == latest_step else 0)
        position, size = cursor + sum(each.rows for each in self._admitted), self._config.batch.prompts
        for at in range(size):
            kept, prompt = self._next_kept(position)
            seed = seed_of(self._config.run.seed, *self._latest_segment, at)
            self._admitted.append(self._new(prompt, kept, seed, step, rows=kept + 1 - position))
            position = kept + 1

    def take(self) -> list[Group]:
        """Remove the `batch.prompts` oldest groups that are ready."""
        taken = dict.fromkeys(list(self._ready())[: self._config.batch.prompts])
        self._admitted = [each for each in self._admitted if each not in taken]
        return list(taken)

    def snapshot(self) -> Callable[[], bytes] | None:
        """A function that gives the present state as JSON, however the backlog changes later."""
        if not self._admitted:
            return None
        prompts = [
            {"position": each.position, "rows": each.rows, "seed": each.seed, "step": each.step}
            | {"groups": list(map(stored_group, _with_baselines([each])))}
            for each in self._admitted
        ]
        state = {"source": self._source(), "round": self._latest_segment, "prompts": prompts}
        return partial(as_json, state, {x for each in self._admitted for x in each.prompt.message_images})

    def restore(self, snapshot: bytes) -> None:
        state = from_json(snapshot)
        self._latest_segment = tuple(state["round"])
        self._admitted = [
            self._new(self._at(x["position"]), x["position"], x["seed"], x["step"], x.get("rows", 1))
            for x in state["prompts"]
        ]
        if state["source"] != self._source():
            console.warn("the data or the sampling has changed, so the carried prompts are sampled afresh")
            return
        stored_groups = (group for each in state["prompts"] for group in each["groups"])
        images = restored_images(state.get("images", ()))
        images |= {x.hash: x for each in self._admitted for x in each.prompt.message_images}
        for group, stored in zip(self.groups, stored_groups, strict=True):
            restore_group(group, stored, self._config.rollout.segment_tokens, images)
        self._forget_failures()

    def _forget_failures(self) -> None:
        """What has stopped the run must not stop its resume too, so such episodes are played again.

        A few that the agent itself has failed stay, since an unbroken run trains on them.
        """
        ended = [bool(each.agent_failures) for each in episodes_of(self.groups) if each.has_ended]
        too_many = sum(ended) > self._config.reward.max_failed * len(ended)
        for group in self.groups:
            group.episodes = [
                Episode(group.prompt) if any(too_many or x.outage for x in each.agent_failures) else each
                for each in group.episodes
            ]

    def _at(self, position: int) -> Prompt:
        return self._prompts.take(position, 1, self._config.run.seed)[0]

    def _next_kept(self, start: int) -> tuple[int, Prompt]:
        for position in range(start, start + self._prompts.period):
            if self._keeps(prompt := self._at(position)):
                return position, prompt
        raise UserError(
            "keep_prompt has refused every row. It must give the same answer until on_batch is called"
        )

    def _new(self, prompt: Prompt, position: int, seed: int, step: int, rows: int) -> Group:
        sampling, *greedy = self._samplings
        baseline = Group(prompt, greedy[0], seed, step) if greedy else None
        return Group(prompt, sampling, seed, step, position, rows, baseline)

    def _ready(self) -> Iterator[Group]:
        """None overtakes a prompt of an earlier epoch, so a run of whole epochs leaves no row out."""
        waiting_epoch = None
        for group in self._admitted:
            epoch = group.position // len(self._prompts)
            if waiting_epoch not in (None, epoch):
                return
            if any(each.unfinished for each in _with_baselines([group])):
                waiting_epoch = epoch
            else:
                yield group

    def _source(self) -> str:
        """A digest of all that a stored sample's meaning depends on. Checkpoints hold it, so it must stay."""
        config = self._config
        parts = (
            self._prompts.fingerprint,
            config.run.seed,
            config.data.shuffle,
            config.data.weights,
            self._samplings,
            config.rollout.replay_routes,
            # An agent's episode holds grades.
            config.agent.is_set and masked([config.agent.fn, config.agent.env, config.reward.functions]),
        )
        columns = (config.rollout.top_logprobs, config.rollout.replay_truncation)
        return hashlib.sha256(repr((*parts, columns) if any(columns) else parts).encode()).hexdigest()


def _with_baselines(groups: Sequence[Group]) -> list[Group]:
    return [each for group in groups for each in (group, group.greedy) if each]
