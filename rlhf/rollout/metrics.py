"""What a step's episodes were like, as metrics."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rlhf.episode import Episode, Group, episodes_of
from rlhf.job import Job
from rlhf.rewards.summary import reward_metrics, source_metrics
from rlhf.rollout.batching import shared_context

_ALWAYS_SHOWN = ("turns", "tool_calls", "tool_errors", "tool_timeouts", "malformed_calls", "unknown_tools")


def step_metrics(job: Job, groups: Sequence[Group]) -> dict[str, float]:
    """Those of a step's scored episodes. A job without rewards has none about rewards."""
    episodes = episodes_of(groups)
    metrics = response_metrics(episodes) | agent_metrics(groups)
    metrics |= source_metrics(episodes, not job.rewards.absent) if len(job.prompts.sources) > 1 else {}
    if job.rewards.absent:
        return metrics
    # Lone samples are only compared across the step.
    compared = [each.episodes for each in groups] if len(episodes) > len(groups) else [episodes]
    equal_groups = sum(not is_informative(each) for each in compared) / len(compared)
    return reward_metrics(episodes) | metrics | {"reward/equal_groups": equal_groups}


def is_informative(episodes: Sequence[Episode]) -> bool:
    """Whether those that are scored differ in their rewards before any shaping."""
    return len({x.score.unshaped for x in episodes if x.score and math.isfinite(x.score.unshaped)}) > 1


def response_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    sampled = sum(len(each.ids) if each.mask is None else int(each.mask.sum()) for each in episodes)
    return {
        "response/mean_tokens": sampled / len(episodes),
        "response/truncated": sum(each.truncated for each in episodes) / len(episodes),
    }


def staleness_metrics(episodes: Sequence[Episode], step: int) -> dict[str, float]:
    """By how many steps the weights that sampled a token are behind those that this step begins with."""
    columns = (x.columns["versions"] if x.mask is None else x.columns["versions"][x.mask] for x in episodes)
    if not len(versions := np.concatenate([np.empty(0, np.int32), *columns])):
        return {}
    newest = step - 1
    return {
        "rollout/staleness": newest - float(versions.mean()),
        "rollout/max_staleness": newest - int(versions.min()),
    }


def agent_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means for an episode, and a tool's seconds for one call. There are none without an agent."""
    if not (episodes := [each for each in episodes_of(groups) if each.messages is not None]):
        return {}
    sums: Counter[str] = Counter(dict.fromkeys(_ALWAYS_SHOWN, 0))
    for each in episodes:
        sums.update(each.counts)
    finished = sum(len(each.context) > 0 for each in episodes)
    apart, computed = sums.pop("tokens_apart", 0), sum(map(_tokens_in_batch, groups))
    means = {
        name: total
        / (sums[name.removesuffix("seconds") + "calls"] if name.endswith("/seconds") else max(finished, 1))
        for name, total in sums.items()
    }
    means["failed"] = sum(bool(each.agent_failures) for each in episodes)
    means["tokens_saved"] = max(1 - computed / max(apart, 1), 0)
    return {f"agent/{name}": value for name, value in means.items()}


def _tokens_in_batch(group: Group) -> int:
    shared = len(shared_context(group.episodes))
    return shared + sum(max(len(each.context) - shared, 0) + len(each.ids) for each in group.episodes)
