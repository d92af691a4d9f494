"""Top-k against sampled-token distillation: `python -m benchmarks.distillation kl|cost`.

SmolLM2-360M teaches 135M. `kl` trains with each method for three seeds, and `cost` times the two in turn.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import torch

import rlhf
from models.files import storage
from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.loading import BUNDLED
from rlhf.job import Job
from rlhf.ppo import learn
from rlhf.rollout.batching import batch_of
from rlhf.rollout.evaluation import generate
from rlhf.runs.folder import RunFolder
from rlhf.runs.step import Progress, Step
from rlhf.runs.trainers import Trainers
from rlhf.session import new_workers, session
from workers.batch import Batch
from workers.launch import Deployment

SETTINGS = [
    *("algorithm=distill", "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("teacher.path=HuggingFaceTB/SmolLM2-360M-Instruct", "data.as_chat=true"),
    *(f"data.train={BUNDLED}/demo/visitors.jsonl", f"data.val={BUNDLED}/demo/held_out_visitors.jsonl"),
    *("batch.prompts=4", "batch.samples_per_prompt=4", "rollout.max_response_tokens=12", "actor.lr=3e-5"),
]
SEEDS, HELD_OUT_PROMPTS, PAIRS = range(3), 8, 6
CHECKED_STEPS = {None: (3, 6, 12), 32: (3, 6)}  # by algorithm.teacher_top_k


def sampled(job: Job, workers: Deployment, step: int) -> Batch:
    prompts = job.prompts.take(
        (step - 1) * job.config.batch.prompts, job.config.batch.prompts, job.config.run.seed
    )
    batch = batch_of(generate(job, workers, prompts, step))
    return batch.with_per_response(reward=torch.zeros(len(batch)))


def train(job: Job, workers: Deployment, batch: Batch, top_k: int | None, number: int) -> None:
    step, algorithm = (
        Step(Progress(number - 1)),
        Algorithm(job.config.replaced({"algorithm.teacher_top_k": top_k})),
    )
    learn(job, algorithm, Trainers(workers.trainers, step), step, batch)
    workers.weights.publish(workers.weights.version + 1)


def compare_kl(job: Job, workers: Deployment, folder: Path) -> None:
    """The exact reverse KL, at the positions of the untrained student's answers to held-out questions."""
    trainers = workers.trainers
    held_out = batch_of(generate(job, workers, list(job.val_prompts or ())[:HELD_OUT_PROMPTS], 0))
    teacher = trainers.forward("teacher", held_out, top_k=job.policy.config.vocab_size).result()
    held_out = held_out.with_per_token(teacher_top_ids=teacher["top_ids"])

    def kl() -> float:
        own = trainers.forward("actor", held_out).result()["logprobs_at_teacher_top_ids"]
        return float((own.exp() * (own - teacher["top_logprobs"])).sum(1).mean())

    index = trainers.begin_save("actor", folder).result()
    trainers.saves_are_done(patient=True).result()
    storage.write_files(folder, index)
    print(f"before training: {kl():.3f}, over {len(held_out.response_ids)} positions", flush=True)
    for top_k, checked in CHECKED_STEPS.items():
        found: dict[int, list[float]] = {step: [] for step in checked}
        for seed in SEEDS:
            trainers.load("actor", folder).result()
            workers.weights.publish(workers.weights.version + 1)
            seeded = replace(job, config=job.config.replaced({"run.seed": seed}))
            for step in range(1, checked[-1] + 1):
                train(seeded, workers, sampled(seeded, workers, step), top_k, step)
                if step in found:
                    found[step].append(round(kl(), 3))
        for step, values in found.items():
            print(f"teacher_top_k={top_k}, step {step}: {fmean(values):.3f} of {values}", flush=True)


def compare_cost(job: Job, workers: Deployment, _: Path) -> None:
    ratios = []
    for step in range(1, PAIRS + 2):
        began = time.perf_counter()
        batch = sampled(job, workers, step)
        seconds = dict.fromkeys(CHECKED_STEPS, time.perf_counter() - began)
        for top_k in list(CHECKED_STEPS)[:: (-1) ** step]:
            began = time.perf_counter()
            train(job, workers, batch, top_k, step)
            seconds[top_k] += time.perf_counter() - began
        ratios.append(round(seconds[32] / seconds[None], 3))
    print(
        f"a step with k = 32 costs {median(ratios[1:]):.3f} times one without: {ratios[1:]}"
    )  # the first warms up


def main(which: str) -> None:
    compare = {"kl": compare_kl, "cost": compare_cost}[which]
    with tempfile.TemporaryDirectory() as temporary:
        config = rlhf.load_config([*SETTINGS, f"run.dir={temporary}/run"])
        job, folder = Job.of(config), RunFolder(config.run)
        with session(job, folder, command=False), new_workers(job, folder, command=False) as workers:
            compare(job, workers, Path(temporary, "start"))


if __name__ == "__main__":
    main(*sys.argv[1:])
