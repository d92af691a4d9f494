"""One sample, a prompt's group of them, and a batch of groups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from rlhf.agents.episodes import Played
from rlhf.agents.tree import Tree
from rlhf.data.prompts import Prompt
from rlhf.plugins.runner import Failure
from workers.batch import Batch, common_length
from workers.rollout.group import sample_numbers
from workers.rollout.response import Response
from workers.spec import Sampling

# In the batch, an episode whose tokens are lost has one, which is not trained on.
_NO_TREE = Tree(
    np.zeros(1, np.int32), np.zeros(1, bool), np.full(1, -1, np.int32), np.zeros(1, np.float32), 0
)


@dataclass(frozen=True, slots=True)
class Episode(Response):
    """A response as far as it has come, or an agent's conversation once that has ended."""

    played: Played | None = None  # an agent's, whose tree is trained on in place of `ids`

    @property
    def failures(self) -> list[Failure]:
        """Those of the agent, and of the reward functions that ran beside it."""
        talk = self.played and self.played.conversation
        grades = (talk.grade, *talk.live_grades.values()) if talk else ()
        return [each for each in grades if isinstance(each, Failure)]

    @staticmethod
    def of_agent(played: Played) -> "Episode":
        ids = np.array(played.conversation.ids, np.int32)
        return Episode(
            ids, versions=played.versions, has_ended=True, truncated=played.truncated, played=played
        )


@dataclass(eq=False)
class Group:
    """The samples of one prompt. Sample i is drawn with `seed + i`."""

    prompt: Prompt
    sampling: Sampling
    seed: int
    step: int  # that it was admitted for
    rounds: int = 0  # that it has taken part in
    episodes: list[Episode] = field(init=False)
    numbers: list[int] = field(init=False)  # by which rewards and agents know the samples

    def __post_init__(self) -> None:
        self.episodes = [Episode()] * self.sampling.samples
        self.numbers = [next(sample_numbers) for _ in self.episodes]

    @property
    def unfinished(self) -> list[int]:
        return [at for at, episode in enumerate(self.episodes) if not episode.has_ended]

    @property
    def has_ended(self) -> bool:
        return not self.unfinished


def batch_of(groups: Sequence[Group]) -> Batch:
    """The samples in this order, with `sampler_logprobs` and `truncated`; agents' also with their trees."""
    episodes = [episode for group in groups for episode in group.episodes]
    indices = [index for index, group in enumerate(groups) for _ in group.episodes]
    if trees := [each.played.tree or _NO_TREE for each in episodes if each.played]:
        batch = batch_of_trees(trees, indices)
    else:
        batch = Batch.of([each.prompt.ids for each in groups], [each.ids for each in episodes], indices)
        logprobs = np.concatenate([np.empty(0, np.float32), *(each.logprobs for each in episodes)])
        batch = batch.with_per_token(sampler_logprobs=torch.from_numpy(logprobs))
        batch = _with_routes(batch, [each.routes for each in episodes])
    return batch.with_per_response(
        truncated=torch.tensor([each.truncated for each in episodes], dtype=torch.bool)
    )


def batch_of_trees(trees: Sequence[Tree], groups: Sequence[int]) -> Batch:
    """A group's prompt is what the first calls of its episodes have in common.

    The algorithm narrows `mask` to the tokens that count in the loss, and `sampled` stays.
    """
    firsts: dict[int, list[list[int]]] = defaultdict(list)
    for tree, group in zip(trees, groups, strict=True):
        if tree is not _NO_TREE:
            firsts[group].append(tree.ids[: tree.prompt_length].tolist())
    prompts = [
        firsts[group][0][: common_length(firsts[group])] if firsts[group] else []
        for group in range(max(groups) + 1)
    ]
    starts = [
        0 if tree is _NO_TREE else len(prompts[group]) for tree, group in zip(trees, groups, strict=True)
    ]

    def column(name: str) -> list[np.ndarray]:
        return [getattr(tree, name)[start:] for tree, start in zip(trees, starts, strict=True)]

    names = {"sampler_logprobs": "logprobs", "mask": "mask", "sampled": "mask", "after": "after"}
    columns = {key: torch.from_numpy(np.concatenate(column(name))) for key, name in names.items()}
    batch = Batch.of(prompts, column("ids"), groups).with_per_token(**columns)
    return _with_routes(batch, [tree.routes for tree in trees])


def _with_routes(batch: Batch, routes: Sequence[np.ndarray | None]) -> Batch:
    """`routes` begin with the prompt's, for which the trainer takes those of its first sample that has any.

    What is missing, as for a response's last token, changes no log-prob that counts.
    """
    like = next((each for each in routes if each is not None), None)
    if like is None:
        return batch
    of_prompts, of_responses = (
        torch.from_numpy(np.zeros_like(like, shape=(len(ids), *like.shape[1:])))
        for ids in (batch.prompt_ids, batch.response_ids)
    )
    prompts = of_prompts.split(batch.prompt_lengths.tolist())
    for own, group, response in reversed(
        [*zip(routes, batch.group.tolist(), batch.split(of_responses), strict=True)]
    ):
        if own is not None:
            start, rest = np.split(own, [len(prompts[group])])
            prompts[group].numpy()[:], response.numpy()[: len(rest)] = start, rest
    return replace(batch, per_prompt_token={"routes": of_prompts}).with_per_token(routes=of_responses)
