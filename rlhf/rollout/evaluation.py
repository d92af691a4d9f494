"""Sampling prompts to their end under the newest weights: validation, `rlhf eval` and `Workers.generate`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rlhf import console
from rlhf.data.prompts import Prompt
from rlhf.episode import Group, episodes_of, seed_of
from rlhf.job import Job
from rlhf.rewards.model import logits_of
from rlhf.rewards.summary import failures_of, validation_metrics
from rlhf.roles.teachers import Teachers
from rlhf.rollout.batching import batch_of, shared_context
from rlhf.rollout.metrics import agent_metrics, response_metrics
from rlhf.rollout.scheduler import run_segment
from workers.batch import Batch, Columns
from workers.launch import Deployment


def generate(job: Job, workers: Deployment, prompts: Sequence[Prompt], step: int) -> list[Group]:
    """The groups that this step would draw for these prompts, unscored."""
    return _sample(job, workers, [Group(each, job.sampling, step=step) for each in prompts], (step, 0))


def evaluate(
    job: Job, workers: Deployment, prompts: Sequence[Prompt], step: int
) -> tuple[list[Group], dict[str, float]]:
    """Sample and score these prompts as `val.*` says. Also returns the `val/` metrics."""
    groups = [Group(each, job.val_sampling, step=step) for each in prompts]
    _sample(job, workers, groups, ("validation", step), score=True)
    job.rewards.finish(groups, partial(logits_of, workers))
    if failures := failures_of(episodes_of(groups)):
        console.warn(f"{len(failures)} validation samples failed. The first: {failures[0].text}")
    for group in groups[: job.config.val.shown]:
        first, text = group.episodes[0], group.prompt.text
        if job.agents:  # whose first call may hold more than the row's prompt
            text = job.policy.tokenizer.decode(shared_context(group.episodes))
        assert first.score
        console.say(f"  {first.score.reward:6.2f}  {text[-200:]!r} -> {first.text!r}", "dim")
    of_episodes = response_metrics(episodes_of(groups)) | agent_metrics(groups)
    metrics = {f"val/{name}": value for name, value in of_episodes.items()}
    if job.rewards.absent:
        return groups, metrics
    return groups, validation_metrics(groups) | metrics


def validate(job: Job, workers: Deployment, step: int) -> dict[str, float]:
    """The metrics of `data.val` after this step."""
    config, prompts = job.config, list(job.val_prompts or ())
    metrics: dict[str, float] = {}
    if not job.rewards.absent or config.val.shown or job.agents:
        groups, metrics = evaluate(job, workers, prompts, step)
        episodes, is_fixed = episodes_of(groups), isinstance(config.reward.on_failure, float)
        # `lowest` too is made from the samples that were scored.
        unknown = [each for each in failures_of(episodes) if each.outage or not is_fixed]
        if len(unknown) > config.reward.max_failed * len(episodes):
            metrics.pop("val/reward", None)  # or `run.keep_best` would go by a few rows
    if job.teachers:
        metrics["val/teacher_kl"] = _teacher_kl(job, job.teachers, workers, prompts, step)
    return metrics


def _teacher_kl(
    job: Job, teachers: Teachers, workers: Deployment, prompts: Sequence[Prompt], step: int
) -> float:
    """A mean log-ratio is a KL only over the policy's own samples, so these are never greedy or cut.

    Every validation has the same seeds, so that two steps differ by their weights rather than by luck.
    """
    temperature = job.sampling.temperature
    sampling = replace(job.val_sampling, temperature=temperature, top_p=1.0)
    batch = batch_of(_sample(job, workers, [Group(x, sampling, step=step) for x in prompts], ("teacher",)))

    def forward(role: str, part: Batch, *_: object) -> Columns:
        return workers.trainers.forward(role, part, temperature, ["logprobs"]).result()

    log_ratios = forward("actor", batch)["logprobs"] - teachers.grade(forward, batch)["teacher_logprobs"]
    return float(log_ratios[batch.per_token.get("mask", ...)].mean())


def _sample(
    job: Job, workers: Deployment, groups: list[Group], occasion: tuple, score: bool = False
) -> list[Group]:
    """The samples depend on the run's seed, the occasion and each prompt's place alone."""
    for place, group in enumerate(groups):
        group.seed = seed_of(job.config.run.seed, *occasion, place)
    workers.weights.deliver()
    run_segment(job, workers.engines, groups, job.sampling.max_tokens, score)
    return groups
