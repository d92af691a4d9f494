"""What can be found wrong with a run before any worker starts."""

import re
import sys
from collections.abc import Iterable
from itertools import groupby
from math import ceil
from typing import Any

import numpy as np
import torch

from models.errors import UserError
from models.images import ImageSpan
from models.trees import runs_of
from rlhf import console
from rlhf.algorithms.algorithm import Algorithm
from rlhf.chat.decoding import continuation
from rlhf.config.schemas import Config
from rlhf.config.supervised import SupervisedConfig
from rlhf.data.prompts import Prompts
from rlhf.job import Job
from rlhf.plugins.runner import Failure
from rlhf.rewards.scoring import groups_of
from rlhf.rewards.summary import show_scores
from rlhf.rollout.trial import require_a_score, try_rewards
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.folder import RunFolder
from rlhf.session import require_runnable
from rlhf.supervised.examples import sequences_of
from rlhf.supervised.methods import SupervisedJob
from workers.balance import micro_batches, rank_shares
from workers.batch import Batch
from workers.layout import check_layout, count_workers
from workers.spec import WorkerSpec

_SHOWN_IMAGES = 4
_REPEATED = re.compile(r"(<[^<>\s]+>)\1{7,}")  # as an image's placeholders are


def check(config: Config | SupervisedConfig) -> None:
    """`rlhf check`: what training checks first, shown in words, with no Ray, weights or GPU."""
    Callbacks(config)
    if isinstance(config, Config):
        Algorithm(config)
        job: Job | SupervisedJob = Job.of(config, weights=False)
    else:
        job = SupervisedJob.of(config, weights=False)
    workers = config.cluster.workers or count_workers(job.spec, config.cluster)
    check_layout(job.spec, workers)
    RunFolder(config.run)
    require_runnable(job)

    for key, prompts in ("data.train", job.prompts), ("data.val", job.val_prompts):
        if prompts:
            dropped = f", and {prompts.dropped:,} more that are too long and left out" * bool(prompts.dropped)
            noun = "prompts" if isinstance(job, Job) else "rows"
            tokens = f"Tokens: {_spread(prompts.lengths)}" if isinstance(job, Job) else _counts(prompts)
            console.say(f"{key}: {len(prompts):,} {noun}{dropped}. {tokens}.")
            if prompts.with_images:
                console.say(f"{key}: {prompts.with_images:,} of them have images, whose tokens are counted.")
    if isinstance(job, Job):
        _show_prompt_and_rewards(job)
        console.say(f"\n{_step_in_words(job, workers)}")
    else:
        _show_example(job)
        console.say(f"\nA step is one update on {config.batch.prompts} rows.")
    epochs = job.steps * config.batch.prompts / len(job.prompts)
    console.say(f"The run has {job.steps:,} step(s), {epochs:.2f} epochs of the data.")
    console.say("\nNothing is wrong with the settings.")


def _show_prompt_and_rewards(job: Job) -> None:
    first = job.prompts[0]
    console.say(f"\nThe prompt of {first.where}, as the model reads it:", "bold")
    console.say(console.shortened(first.text, 2000))
    _show_images(first.images)
    if first.answer is not None:
        console.say(f"Its answer: {first.answer!r:.300}")

    with job.running(None):
        trial = try_rewards(job)
        if job.agents:
            _show_an_episode(job)
    if trial:
        console.say("\nRewards, with a row's answer and then its prompt as the response:", "bold")
        show_scores([each.prompt.where for each in trial], trial)
    if job.config.reward.model:
        console.say("\nreward.model has been read, but not run.")


def _show_images(spans: Iterable[ImageSpan]) -> None:
    """The first few, each as the model is given it."""
    for image, length in list({span.image: span.length for span in spans}.items())[:_SHOWN_IMAGES]:
        console.say(f"An image of {image.width:,} x {image.height:,} pixels, in {length:,} tokens")
        console.picture(image.open())


def _show_an_episode(job: Job) -> None:
    assert job.agents
    prompt, tokenizer = job.prompts[0], job.policy.tokenizer
    episode = job.agents.rehearse(prompt)
    if isinstance(episode, Failure):
        raise UserError(f"the agent fails on {prompt.where}: {episode.text}")
    console.say(
        "\nAn episode with a script as the model, which calls the first tool and gives the row's answer.",
        "bold",
    )
    console.say("Its tokens, with those that would be trained on in \u27e6brackets\u27e7:", "bold")
    assert episode.mask is not None and episode.after is not None
    ids, mask = [*episode.context, *episode.ids], [False] * len(episode.context) + episode.mask.tolist()
    after = np.append(np.arange(-1, len(episode.context) - 1), episode.after)
    for number, (ancestors, run) in enumerate(runs_of(0, len(ids), after)):
        if number:
            console.say(f"[a branch after token {len(ancestors)}]")
        console.say(
            _bracketed([int(ids[at]) for at in run], [mask[at] for at in run], tokenizer, sys.maxsize)
        )
    _show_images(span for span in episode.images if span not in prompt.images)
    if not (job.rewards.functions or episode.grade):
        if job.config.reward.model:
            return
        raise UserError("the episode has no reward. Let the agent give one, or set reward.fn")
    job.rewards.score(groups_of([episode], [0]), None)
    require_a_score([episode], job.config.reward)
    show_scores([prompt.where], [episode])


def _spread(lengths: np.ndarray) -> str:
    marks = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
    tokens = np.percentile(lengths, list(marks.values()), method="higher")
    return ", ".join(f"{name} {count}" for name, count in zip(marks, tokens, strict=True))


def _step_in_words(job: Job, workers: int) -> str:
    """How a step splits into updates, replicas and micro-batches."""
    config, sizes, limit = job.config, job.config.batch, job.sampling.max_tokens
    per_update, replicas = sizes.mini_batch_prompts, workers // config.parallel.replica_size
    prompts = [prompt.ids for prompt in job.prompts.take(0, per_update, config.run.seed)]
    group = np.arange(per_update).repeat(sizes.samples_per_prompt)
    longest = Batch.of(prompts, [np.zeros(limit, np.int32)] * len(group), group)
    budget = job.spec.micro_tokens_on(torch.cuda.is_available() or config.cluster.device == "cuda")
    parts = max(len(micro_batches(longest.select(rows), budget)) for rows in rank_shares(longest, replicas))
    return (
        f"A step draws {sizes.prompts} prompts and samples {sizes.samples_per_prompt} responses of up to "
        f"{limit} tokens to each: {sizes.prompts * sizes.samples_per_prompt} samples, on "
        f"{workers // config.rollout.tp} engine(s).\n"
        f"It makes {ceil(sizes.prompts / per_update) * sizes.passes} update(s) in {sizes.passes} pass(es), "
        f"each from up to {len(group)} samples.\n"
        f"An update is shared by {replicas} data-parallel replica(s) of {config.parallel.replica_size} "
        f"worker(s). With responses at the limit, each runs {parts} micro-batch(es) "
        f"of up to {budget:,} tokens.\n"
        f"The workers hold: {', '.join(_role_in_words(job.spec, name, workers) for name in job.spec.roles)}."
    )


def _role_in_words(spec: WorkerSpec, role: str, workers: int) -> str:
    size = spec.layout_of(role).replica_size
    own = f" ({workers // size} replica(s) of {size} worker(s))"
    return role + (own if size != spec.parallel.replica_size else "")


def _counts(examples: Prompts) -> str:
    longest, total, trained = np.zeros(len(examples), int), 0, 0
    for index, example in enumerate(examples):
        sequences = sequences_of(example.answer)
        lengths = [len(each.ids) for each in sequences]
        longest[index] = len(example.ids) + max(lengths)
        total += len(example.ids) + sum(lengths)
        trained += sum(sum(each.mask) for each in sequences)
    share = f", of which {trained:,} are trained" if trained else ""
    return f"{total:,} tokens{share}. Tokens in a sequence: {_spread(longest)}"


def _show_example(job: SupervisedJob) -> None:
    example, tokenizer = job.prompts[0], job.policy.tokenizer
    sequences = sequences_of(example.answer)
    is_masked = bool(sequences[0].mask)
    marked = "Trained tokens are" if is_masked else "The score is read at the token"
    console.say(f"\n{example.where}, as the model reads it. {marked} between ⟦ and ⟧.", "bold")
    for name, own in zip(("chosen", "rejected"), example.answer, strict=False):
        if len(example.answer) == 2:
            console.say(f"{name}:", "bold")
        for number, (ids, trained, _) in enumerate(own, 1):
            if len(own) > 1:
                console.say(f"sequence {number} of {len(own)}, as the template rewrites turns:", "bold")
            mask = trained or [False] * (len(ids) - 1) + [True]
            console.say(_bracketed(example.ids + ids, [False] * len(example.ids) + mask, tokenizer, 1000))
    _show_images([*example.images, *(span for each in sequences for span in each.images)])
    if is_masked:
        stops = ", ".join(tokenizer.convert_ids_to_tokens(list(job.policy.stop_ids)))
        console.say(f"\nThe exported model stops at: {stops}")


def _bracketed(ids: list[int], mask: list[bool], tokenizer: Any, limit: int) -> str:
    """The text, with what is trained between brackets. A stretch shows at most `limit` characters."""
    pieces, stop = [], 0
    for trained, stretch in groupby(mask):
        start, stop = stop, stop + len(list(stretch))
        text = continuation(tokenizer, ids[:start], ids[start:stop], special=True)
        piece = console.shortened(_REPEATED.sub(_counted, text), limit)
        pieces.append(f"⟦{piece}⟧" if trained else piece)
    return "".join(pieces)


def _counted(repeated: re.Match[str]) -> str:
    return f"[{len(repeated[0]) // len(repeated[1])} x {repeated[1]}]"
