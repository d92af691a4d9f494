"""What can be found wrong with a run before any worker starts."""

from math import ceil

import numpy as np
import torch

from models.errors import UserError
from rlhf import console
from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.schemas import Config
from rlhf.data.prompts import Prompt, Prompts
from rlhf.rewards.scoring import Rewards, Scores
from rlhf.runs.folder import RunFolder
from rlhf.runs.tracking import require_clients
from rlhf.task import Task
from workers.balance import micro_batches, rank_shares
from workers.batch import Batch
from workers.layout import check_layout, count_workers

_TRIAL_ROWS = 4


def check(config: Config) -> None:
    """`rlhf check`: what `train` checks first, shown in words, with no Ray, weights or GPU."""
    Algorithm(config.algorithm, config.rollout.max_response_tokens)
    task = Task(config, weights=False)
    workers = config.cluster.workers or count_workers(task.spec, config.cluster)
    check_layout(task.spec, workers)
    RunFolder(config.run)
    require_clients(config.run)

    for key, prompts in ("data.train", task.prompts), ("data.val", task.val_prompts):
        if prompts:
            console.say(f"{key}: {_lengths(prompts)}")
    first = task.prompts[0]
    console.say(f"\nThe prompt of {first.where}, as the model reads it:", "bold")
    console.say(first.text if len(first.text) <= 2000 else f"{first.text[:1000]}\n...\n{first.text[-1000:]}")
    if first.answer is not None:
        console.say(f"Its answer: {first.answer!r:.300}")

    with task.rewards(None, config.run.steps or 0) as rewards:
        trial = try_rewards(task, rewards)
    if trial:
        console.say("\nRewards, with a row's answer and then its prompt as the response:", "bold")
        console.show_scores([trial[0][index].where for index in trial[1].group], trial[2])
    if config.reward.model:
        console.say("\nreward.model has been read, but not run.")
    console.say(f"\n{_step_in_words(task, workers)}\n\nNothing is wrong with the settings.")


def _lengths(prompts: Prompts) -> str:
    marks = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
    tokens = np.percentile(prompts.lengths, list(marks.values()), method="higher")
    dropped = f", and {prompts.dropped:,} more that are too long and left out" if prompts.dropped else ""
    spread = ", ".join(f"{name} {count}" for name, count in zip(marks, tokens, strict=True))
    return f"{len(prompts):,} prompts{dropped}. Tokens: {spread}."


def _step_in_words(task: Task, workers: int) -> str:
    config, sizes, limit = task.config, task.config.batch, task.sampling.max_tokens
    per_update, replicas = sizes.prompts_per_update or sizes.prompts, workers // config.parallel.replica_size
    prompts = [prompt.ids for prompt in task.prompts.take(0, per_update, config.run.seed)]
    group = np.arange(per_update).repeat(sizes.samples_per_prompt)
    longest = Batch.of(prompts, [np.zeros(limit, np.int32)] * len(group), group)
    budget = task.spec.micro_tokens_on(torch.cuda.is_available() or config.cluster.device == "cuda")
    parts = max(len(micro_batches(longest.select(rows), budget)) for rows in rank_shares(longest, replicas))
    steps = config.run.steps or ceil((config.run.epochs or 1) * len(task.prompts) / sizes.prompts)
    return (
        f"A step draws {sizes.prompts} prompts and samples {sizes.samples_per_prompt} responses of up to "
        f"{limit} tokens to each: {sizes.prompts * sizes.samples_per_prompt} samples, on "
        f"{workers // config.rollout.tp} engine(s).\n"
        f"It makes {ceil(sizes.prompts / per_update) * sizes.passes} update(s) in {sizes.passes} pass(es), "
        f"each from up to {len(group)} samples.\n"
        f"An update is shared by {replicas} data-parallel replica(s) of {config.parallel.replica_size} "
        f"worker(s). With responses at the limit, each runs {parts} micro-batch(es) "
        f"of up to {budget:,} tokens.\n"
        f"The workers hold: {', '.join(task.spec.roles)}. The run has {steps:,} step(s), "
        f"{steps * sizes.prompts / len(task.prompts):.2f} epochs of the data."
    )


def try_rewards(task: Task, rewards: Rewards) -> tuple[list[Prompt], Batch, Scores] | None:
    """Call the reward functions on a few rows, with the row's answer and then its prompt as the response."""
    if rewards.settings.model and not rewards.settings.fn:
        return None
    prompts = [task.prompts[index] for index in range(min(_TRIAL_ROWS, len(task.prompts)))]
    responses, group, limit = [], [], task.sampling.max_tokens
    for index, prompt in enumerate(prompts):
        answer = "" if prompt.answer is None else str(prompt.answer)
        for ids in filter(None, (task.policy.tokenizer.encode(answer, add_special_tokens=False), prompt.ids)):
            responses.append(ids[-limit:])
            group.append(index)
    batch = Batch.of([prompt.ids for prompt in prompts], responses, group)
    batch = batch.with_per_response(truncated=torch.zeros(len(batch), dtype=torch.bool))
    scores = rewards.score(prompts, batch, 0, None)
    # Beside a reward model, which is not loaded yet, a function may rightly apply to none of these rows.
    if scores.failed.all() and rewards.settings.max_failed < 1 and not rewards.settings.model:
        raise UserError(
            f"reward.fn failed on all of {len(batch)} trial responses. If it only scores real ones, set "
            f"reward.max_failed=1. The first failure: {scores.first_error}"
        )
    return prompts, batch, scores
