"""What a step's samples were like, as metrics."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rlhf.algorithms.algorithm import informative
from rlhf.rollout.episode import Episode
from workers.batch import Batch

_ALWAYS_SHOWN = ("turns", "tool_calls", "tool_errors", "tool_timeouts", "malformed_calls", "unknown_tools")


def response_metrics(batch: Batch) -> dict[str, float]:
    if len(batch) > len(batch.prompt_lengths):
        equal_groups = 1 - informative(batch).float().mean().item()
    else:  # lone samples are only compared across the step
        rewards = batch["unshaped_reward"]
        equal_groups = float(len(rewards[rewards.isfinite()].unique()) < 2)
    sampled = int(batch["mask"].sum()) if "mask" in batch else len(batch.response_ids)
    return {
        "response/mean_tokens": sampled / len(batch),
        "response/truncated": batch["truncated"].float().mean().item(),
        "reward/equal_groups": equal_groups,
    }


def staleness_metrics(episodes: Sequence[Episode], step: int) -> dict[str, float]:
    """By how many steps the weights that sampled a token are behind those that this step begins with."""
    versions = np.concatenate([np.empty(0, np.int32), *(each.versions for each in episodes)])
    if not len(versions):
        return {}
    newest = step - 1
    return {
        "rollout/staleness": newest - float(versions.mean()),
        "rollout/max_staleness": newest - int(versions.min()),
    }


def agent_metrics(episodes: Sequence[Episode], batch: Batch) -> dict[str, float]:
    """Means for an episode, and a tool's seconds for one call. None without an agent."""
    if not (played := [each.played for each in episodes if each.played]):
        return {}
    sums: Counter[str] = Counter(dict.fromkeys(_ALWAYS_SHOWN, 0))
    for each in played:
        sums.update(each.counts)
    apart, computed = sums.pop("tokens_apart", 0), len(batch.prompt_ids) + len(batch.response_ids)
    finished = sum(each.tree is not None for each in played)
    failed = sum(bool(each.failures) for each in episodes)
    means = {
        name: total
        / (sums[name.removesuffix("seconds") + "calls"] if name.endswith("/seconds") else max(finished, 1))
        for name, total in sums.items()
    }
    means |= {"failed": failed, "tokens_saved": max(1 - computed / max(apart, 1), 0)}
    return {f"agent/{name}": value for name, value in means.items()}
