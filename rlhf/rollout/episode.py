"""One sample, and a batch of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rlhf.agents.episodes import Played
from rlhf.agents.tree import Tree
from rlhf.data.prompts import Prompt
from workers.batch import Batch, common_length

# In the batch, an episode that has failed has one token, which is not trained on.
_NO_TREE = Tree(
    np.zeros(1, np.int32), np.zeros(1, bool), np.full(1, -1, np.int32), np.zeros(1, np.float32), 0
)
_ALWAYS_SHOWN = ("turns", "tool_calls", "tool_errors", "tool_timeouts", "malformed_calls", "unknown_tools")


@dataclass(frozen=True, slots=True)
class Episode:
    """A response, or an agent's conversation, that has ended. It is scored while others still decode."""

    group: int  # which of the round's prompts it answers
    ids: np.ndarray
    logprobs: np.ndarray  # the sampler's
    truncated: bool
    version: int  # of the weights that sampled it
    played: Played | None = None  # an agent's, whose tree is trained on in place of `ids`

    @staticmethod
    def of_agent(group: int, played: Played, version: int) -> "Episode":
        ids = np.array(played.conversation.ids, np.int32)
        return Episode(group, ids, np.empty(0, np.float32), played.truncated, version, played)


def batch_of(prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> Batch:
    """The episodes in this order, with `sampler_logprobs` and `truncated`; agents' also with their trees."""
    groups = [each.group for each in episodes]
    if trees := [each.played.tree or _NO_TREE for each in episodes if each.played]:
        batch = batch_of_trees(trees, groups)
    else:
        batch = Batch.of([prompt.ids for prompt in prompts], [each.ids for each in episodes], groups)
        logprobs = np.concatenate([np.empty(0, np.float32), *(each.logprobs for each in episodes)])
        batch = batch.with_per_token(sampler_logprobs=torch.from_numpy(logprobs))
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
    return Batch.of(prompts, column("ids"), groups).with_per_token(**columns)


def agent_metrics(episodes: Sequence[Episode], batch: Batch) -> dict[str, float]:
    """Means for an episode, and a tool's seconds for one call. None without an agent."""
    if not (played := [each.played for each in episodes if each.played]):
        return {}
    sums: Counter[str] = Counter(dict.fromkeys(_ALWAYS_SHOWN, 0))
    for each in played:
        sums.update(each.counts)
    apart, computed = sums.pop("tokens_apart", 0), len(batch.prompt_ids) + len(batch.response_ids)
    finished = sum(each.tree is not None for each in played)
    means = {
        name: total
        / (sums[name.removesuffix("seconds") + "calls"] if name.endswith("/seconds") else max(finished, 1))
        for name, total in sums.items()
    }
    means |= {"failed": len(played) - finished, "tokens_saved": max(1 - computed / max(apart, 1), 0)}
    return {f"agent/{name}": value for name, value in means.items()}
