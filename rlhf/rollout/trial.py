"""Trying the reward functions before any worker starts."""

from collections.abc import Sequence

import numpy as np

from models.errors import UserError
from rlhf.config.reward import RewardSettings
from rlhf.episode import Episode
from rlhf.job import Job
from rlhf.rewards.scoring import groups_of
from rlhf.rewards.summary import failures_of

_TRIAL_ROWS = 4


def try_rewards(job: Job) -> list[Episode]:
    """Call the reward functions on a few rows, with the row's answer and then its prompt as the response."""
    rewards, data = job.rewards, job.prompts
    if job.agents or not rewards.functions:  # an agent's rewards expect a conversation
        return []
    firsts = list(data.sources.values()) if rewards.settings.sources else []
    episodes, limit = [], job.sampling.max_tokens
    for prompt in (data[index] for index in sorted({*range(min(_TRIAL_ROWS, len(data))), *firsts})):
        answer = "" if prompt.answer is None else str(prompt.answer)
        for ids in filter(None, (job.policy.tokenizer.encode(answer, add_special_tokens=False), prompt.ids)):
            episodes.append(Episode(prompt, has_ended=True, ids=np.array(ids[-limit:], np.int32)))
    rewards.score(groups_of(episodes, [id(each.prompt) for each in episodes]), None)
    require_a_score(episodes, rewards.settings)
    for source in data.sources if firsts else ():
        own = [each for each in episodes if each.prompt.source == source]
        require_a_score(own, rewards.settings, f" of {source!r}")
    return episodes


def require_a_score(episodes: Sequence[Episode], settings: RewardSettings, whose: str = "") -> None:
    # Beside a reward model, which is not loaded yet, a function may rightly apply to none of these rows.
    if (
        len(failures := failures_of(episodes)) == len(episodes)
        and settings.max_failed < 1
        and not settings.model
    ):
        raise UserError(
            f"reward.fn failed on all of {len(episodes)} trial responses{whose}. If it only scores real "
            f"ones, set reward.max_failed=1. The first failure: {failures[0].text}"
        )
