"""The prompts that have been admitted, and not yet trained on. They go into checkpoints."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from models.errors import UserError
from rlhf import console
from rlhf.data.prompts import Prompt
from rlhf.job import Job
from rlhf.rollout.episode import Episode, Group
from rlhf.rollout.stored import episode_from, stored_episode
from rlhf.secrets import masked
from workers.rollout.response import seed_of


class Admitted(NamedTuple):
    position: int  # in the endless stream of epochs
    groups: list[Group]  # its samples and, for ReMax, its greedy response
    rows: int = 1  # itself, and those before it that a callback has refused

    @property
    def has_ended(self) -> bool:
        return all(group.has_ended for group in self.groups)


class Backlog:
    """Which prompts a step trains on follows from the settings and the tokens alone.

    A round is run only while fewer than `batch.prompts` are ready, and a prompt ends within as many
    rounds as there are segments. So no more than so many rounds' prompts wait, which bounds the staleness.
    """

    def __init__(self, job: Job, keeps: Callable[[Prompt], bool] = lambda _: True) -> None:
        self._keeps = keeps
        self._config, self._prompts, sampling = job.config, job.prompts, job.sampling
        greedy = [replace(sampling, samples=1, temperature=0)] if self._config.algorithm.needs_greedy else []
        self._samplings = [sampling, *greedy]
        self._admitted: list[Admitted] = []  # oldest first
        self._latest_round = (0, 0)  # the step that it was run for, and its number among that step's

    @property
    def groups(self) -> list[Group]:
        return [group for each in self._admitted for group in each.groups]

    @property
    def is_ready(self) -> bool:
        return len(list(self._ready())) >= self._config.batch.prompts

    def admit(self, step: int, cursor: int) -> list[Group]:
        """The groups of `batch.prompts` new prompts. `cursor` counts the prompts that have been taken."""
        latest_step, number = self._latest_round
        self._latest_round = (step, number + 1 if step == latest_step else 0)
        position, size = cursor + sum(each.rows for each in self._admitted), self._config.batch.prompts
        for at in range(size):
            kept = self._next_kept(position)
            seed = seed_of(self._config.run.seed, *self._latest_round, at)
            self._admitted.append(self._new(kept, seed, step, rows=kept + 1 - position))
            position = kept + 1
        return [group for each in self._admitted[-size:] for group in each.groups]

    def _next_kept(self, start: int) -> int:
        for position in range(start, start + self._prompts.period):
            if self._keeps(*self._prompts.take(position, 1, self._config.run.seed)):
                return position
        raise UserError(
            "keep_prompt has refused every row. It must give the same answer until on_batch is called"
        )

    def take(self) -> tuple[list[list[Group]], int]:
        """Remove the `batch.prompts` oldest that are ready.

        Returns a list for each kind of group, and how many rows of the data that has used up.
        """
        taken = list(self._ready())[: self._config.batch.prompts]
        positions = {each.position for each in taken}
        self._admitted = [each for each in self._admitted if each.position not in positions]
        kinds = [list(groups) for groups in zip(*(each.groups for each in taken), strict=True)]
        return kinds, sum(each.rows for each in taken)

    def snapshot(self) -> Callable[[], bytes] | None:
        """A function that gives the present state as JSON, however the backlog changes later."""
        if not self._admitted:
            return None
        prompts = [
            {
                "position": position,
                "rows": rows,
                "seed": groups[0].seed,
                "step": groups[0].step,
                "groups": [{"rounds": each.rounds, "episodes": list(each.episodes)} for each in groups],
            }
            for position, groups, rows in self._admitted
        ]
        return partial(_as_json, {"source": self._source(), "round": self._latest_round, "prompts": prompts})

    def restore(self, snapshot: bytes) -> None:
        state = json.loads(snapshot)
        self._latest_round = tuple(state["round"])
        self._admitted = [
            self._new(each["position"], each["seed"], each["step"], each.get("rows", 1))
            for each in state["prompts"]
        ]
        if state["source"] != self._source():
            console.warn("the data or the sampling has changed, so the carried prompts are sampled afresh")
            return
        stored_groups = (group for each in state["prompts"] for group in each["groups"])
        for group, stored in zip(self.groups, stored_groups, strict=True):
            group.rounds, group.episodes = stored["rounds"], list(map(episode_from, stored["episodes"]))
        self._forget_failures()

    def _forget_failures(self) -> None:
        """What has stopped the run must not stop its resume too, so such episodes are played again.

        A few that the agent itself has failed stay, since an unbroken run trains on them.
        """
        ended = [each for group in self.groups for each in group.episodes if each.has_ended]
        too_many = sum(bool(each.failures) for each in ended) > self._config.reward.max_failed * len(ended)
        for group in self.groups:
            group.episodes = [
                Episode() if any(too_many or failure.outage for failure in each.failures) else each
                for each in group.episodes
            ]

    def _new(self, position: int, seed: int, step: int, rows: int) -> Admitted:
        (prompt,) = self._prompts.take(position, 1, self._config.run.seed)
        return Admitted(position, [Group(prompt, sampling, seed, step) for sampling in self._samplings], rows)

    def _ready(self) -> Iterator[Admitted]:
        """None overtakes a prompt of an earlier epoch, so a run of whole epochs leaves no row out."""
        waiting_epoch = None
        for each in self._admitted:
            epoch = each.position // len(self._prompts)
            if waiting_epoch not in (None, epoch):
                return
            if each.has_ended:
                yield each
            else:
                waiting_epoch = epoch

    def _source(self) -> str:
        """A digest of all that a stored sample's meaning depends on."""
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
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _as_json(state: dict[str, Any]) -> bytes:
    return json.dumps(state, default=stored_episode).encode()
