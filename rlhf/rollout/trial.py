"""Trying the reward functions before any worker starts."""

from dataclasses import replace

import torch

from models.errors import UserError
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import Prompt
from rlhf.job import Job
from rlhf.rewards.scores import Scores
from workers.batch import Batch

_TRIAL_ROWS = 4


def try_rewards(job: Job) -> tuple[list[Prompt], Batch, Scores] | None:
    """Call the reward functions on a few rows, with the row's answer and then its prompt as the response."""
    rewards = job.rewards
    if job.agents or not rewards.functions:  # an agent's rewards expect a conversation
        return None
    data = job.prompts
    firsts = list(data.first_rows.values()) if rewards.settings.sources else []
    prompts = [data[index] for index in sorted({*range(min(_TRIAL_ROWS, len(data))), *firsts})]
    responses, group, limit = [], [], job.sampling.max_tokens
    for index, prompt in enumerate(prompts):
        answer = "" if prompt.answer is None else str(prompt.answer)
        for ids in filter(None, (job.policy.tokenizer.encode(answer, add_special_tokens=False), prompt.ids)):
            responses.append(ids[-limit:])
            group.append(index)
    batch = Batch.of([prompt.ids for prompt in prompts], responses, group)
    batch = batch.with_per_response(truncated=torch.zeros(len(batch), dtype=torch.bool))
    scores = rewards.score(prompts, batch, 0, None)
    require_a_score(scores, rewards.settings)
    for source in data.first_rows if firsts else ():
        own = [x for x, index in zip(scores.failures, group, strict=True) if prompts[index].source == source]
        require_a_score(replace(scores, failures=own), rewards.settings, f" of {source!r}")
    return prompts, batch, scores


def require_a_score(scores: Scores, settings: RewardSettings, whose: str = "") -> None:
    # Beside a reward model, which is not loaded yet, a function may rightly apply to none of these rows.
    if scores.failed.all() and settings.max_failed < 1 and not settings.model:
        raise UserError(
            f"reward.fn failed on all of {len(scores.failed)} trial responses{whose}. If it only scores real "
            f"ones, set reward.max_failed=1. The first failure: {scores.first_error}"
        )
