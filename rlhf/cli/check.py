"""What can be found wrong with a run before any worker starts."""

from itertools import groupby
from math import ceil

import numpy as np
import torch

from models.errors import UserError
from models.trees import runs_of
from rlhf import console
from rlhf.agents.episodes import Task
from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.schemas import Config
from rlhf.data.prompts import Prompts
from rlhf.episode import Group
from rlhf.job import Job
from rlhf.plugins.runner import Failure
from rlhf.rewards.summary import show_scores
from rlhf.rollout.batching import batch_of
from rlhf.rollout.trial import require_a_score, try_rewards
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.folder import RunFolder
from rlhf.runs.tracking import require_clients
from workers.balance import micro_batches, rank_shares
from workers.batch import Batch
from workers.layout import check_layout, count_workers


def check(config: Config) -> None:
    """`rlhf check`: what `train` checks first, shown in words, with no Ray, weights or GPU."""
    Algorithm.of(config)
    Callbacks(config)
    job = Job.of(config, weights=False)
    workers = config.cluster.workers or count_workers(job.spec, config.cluster)
    check_layout(job.spec, workers)
    RunFolder(config.run)
    require_clients(config.run)

    for key, prompts in ("data.train", job.prompts), ("data.val", job.val_prompts):
        if prompts:
            console.say(f"{key}: {_lengths(prompts)}")
    first = job.prompts[0]
    console.say(f"\nThe prompt of {first.where}, as the model reads it:", "bold")
    console.say(first.text if len(first.text) <= 2000 else f"{first.text[:1000]}\n...\n{first.text[-1000:]}")
    if first.answer is not None:
        console.say(f"Its answer: {first.answer!r:.300}")

    with job.running(None, config.run.steps or 0):
        trial = try_rewards(job)
        if job.agents:
            _show_an_episode(job)
    if trial:
        console.say("\nRewards, with a row's answer and then its prompt as the response:", "bold")
        show_scores([each.prompt.where for each in trial], trial)
    if config.reward.model:
        console.say("\nreward.model has been read, but not run.")
    console.say(f"\n{_step_in_words(job, workers)}\n\nNothing is wrong with the settings.")


def _show_an_episode(job: Job) -> None:
    assert job.agents
    prompt, tokenizer = job.prompts[0], job.policy.tokenizer
    episode = job.agents.rehearse(Task(0, prompt, 0, 0))
    if isinstance(episode.grade, Failure):
        raise UserError(f"the agent fails on {prompt.where}: {episode.grade.text}")
    console.say(
        "\nAn episode with a script as the model, which calls the first tool and gives the row's answer.",
        "bold",
    )
    console.say("Its tokens, with those that would be trained on in \u27e6brackets\u27e7:", "bold")
    group = Group(prompt, job.sampling, 0, 0)
    group.episodes = [episode]
    batch, start = batch_of([group]), len(episode.context)
    ids, mask = [*episode.context, *episode.ids], [False] * start + batch["mask"].tolist()
    pieces: list[str] = []
    for ancestors, run in runs_of(0, len(ids), np.append(np.arange(-1, start - 1), batch["after"])):
        pieces.append(f"\n[a branch after token {len(ancestors)}]\n" if pieces else "")
        for trained, indices in groupby(run, mask.__getitem__):
            text = tokenizer.decode([int(ids[at]) for at in indices])
            pieces.append(f"\u27e6{text}\u27e7" if trained else text)
    console.say("".join(pieces))
    if not (job.rewards.functions or episode.grade):
        if job.config.reward.model:
            return
        raise UserError("the episode has no reward. Let the agent give one, or set reward.fn")
    job.rewards.score([group], None)
    require_a_score([episode], job.config.reward)
    show_scores([prompt.where], [episode])


def _lengths(prompts: Prompts) -> str:
    marks = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
    tokens = np.percentile(prompts.lengths, list(marks.values()), method="higher")
    dropped = f", and {prompts.dropped:,} more that are too long and left out" if prompts.dropped else ""
    spread = ", ".join(f"{name} {count}" for name, count in zip(marks, tokens, strict=True))
    return f"{len(prompts):,} prompts{dropped}. Tokens: {spread}."


def _step_in_words(job: Job, workers: int) -> str:
    """How a step splits into updates, replicas and micro-batches, and how long the run is."""
    config, sizes, limit = job.config, job.config.batch, job.sampling.max_tokens
    per_update, replicas = sizes.mini_batch_prompts, workers // config.parallel.replica_size
    prompts = [prompt.ids for prompt in job.prompts.take(0, per_update, config.run.seed)]
    group = np.arange(per_update).repeat(sizes.samples_per_prompt)
    longest = Batch.of(prompts, [np.zeros(limit, np.int32)] * len(group), group)
    budget = job.spec.micro_tokens_on(torch.cuda.is_available() or config.cluster.device == "cuda")
    parts = max(len(micro_batches(longest.select(rows), budget)) for rows in rank_shares(longest, replicas))
    steps = config.run.length_in_steps(len(job.prompts), sizes.prompts)
    return (
        f"A step draws {sizes.prompts} prompts and samples {sizes.samples_per_prompt} responses of up to "
        f"{limit} tokens to each: {sizes.prompts * sizes.samples_per_prompt} samples, on "
        f"{workers // config.rollout.tp} engine(s).\n"
        f"It makes {ceil(sizes.prompts / per_update) * sizes.passes} update(s) in {sizes.passes} pass(es), "
        f"each from up to {len(group)} samples.\n"
        f"An update is shared by {replicas} data-parallel replica(s) of {config.parallel.replica_size} "
        f"worker(s). With responses at the limit, each runs {parts} micro-batch(es) "
        f"of up to {budget:,} tokens.\n"
        f"The workers hold: {', '.join(job.spec.roles)}. The run has {steps:,} step(s), "
        f"{steps * sizes.prompts / len(job.prompts):.2f} epochs of the data."
    )
