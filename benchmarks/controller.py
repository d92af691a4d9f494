"""The controller's own work in a step of samples of 2,000 tokens: `python -m benchmarks.controller`.

The real step runs over Ray, against eight workers that hold no model and answer at once. Rank 0 packs its
share as a real rank does; the others would do so at the same time, on cores of their own.
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch

import rlhf
from benchmarks.workloads import WORKLOADS
from rlhf import ppo
from rlhf.algorithms.algorithm import Algorithm
from rlhf.episode import Group, Score, episodes_of
from rlhf.job import Job
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.folder import RunFolder
from rlhf.runs.step import Progress, Step
from workers import launch, processes, weight_sync
from workers.balance import micro_batches
from workers.batch import Batch
from workers.cluster.connection import connect
from workers.completion import Completion, Completions
from workers.spec import Request, Update

WORKERS, PROMPT_TOKENS, RESPONSE_TOKENS = 8, 200, 1800


def start_without_models(spec: Any, rank: int, *_: Any) -> dict[str, int]:
    torch.set_num_threads(1)
    if rank == 0:
        from models.parallel import packing

        alone = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
        groups = {
            "get_context_parallel_group": lambda: alone,
            "get_tensor_model_parallel_world_size": lambda: 1,
        }
        packing.parallel_state = SimpleNamespace(**groups)

    @cache
    def constant(length: int, value: float) -> torch.Tensor:
        """What a model would compute is made once, so that it costs the step nothing."""
        return torch.full((length,), value, dtype=torch.int32 if isinstance(value, int) else torch.float32)

    def advance(requests: list[Request], steps: int) -> Completions:
        ids, logprobs = constant(RESPONSE_TOKENS, 5).numpy(), constant(RESPONSE_TOKENS, -1.0).numpy()
        numbers = [each.number + index for each in requests for index in range(each.sampling.samples)]
        return Completions(
            dict.fromkeys(numbers, Completion(ids, {"sampler_logprobs": logprobs}, True)), version=0
        )

    def pack_all(batch: Batch) -> None:
        for part in map(batch.select, micro_batches(batch, 16384)) if rank == 0 else ():
            packing.pack(part.prompts(), part.split(part.response_ids), part.group.tolist())

    def forward(role: str, batch: Batch, *_: Any) -> Batch:
        pack_all(batch)
        names = ["values"] if role == "critic" else ["logprobs", "entropy"]
        return batch.with_per_token(**{name: constant(len(batch.response_ids), -1.1) for name in names})

    def forward_backward(role: str, batch: Batch, *_: Any) -> dict[str, float]:
        pack_all(batch)
        return {}

    held = sys.modules["workers.cluster.process"].held
    held["trainer"] = SimpleNamespace(
        forward=forward, forward_backward=forward_backward, optim_step=lambda *_: Update({}, 1.0), usage=dict
    )
    held["engine"] = SimpleNamespace(advance=advance)
    return dict.fromkeys(spec.roles, rank)


def no_sync(version: int) -> None:
    """There are no weights."""


def score_at_random(groups: Sequence[Group], classify: Any) -> None:
    for episode in episodes_of(groups):
        episode.score = Score(reward := random.random(), reward)


def seconds(job: Job, workers: launch.Deployment) -> float:
    folder, times, done = RunFolder(job.config.run), [], []

    def steps(validate: Any) -> Iterator[Step]:
        for number in range(6):
            start, step = time.perf_counter(), Step(Progress(number))
            yield step
            step.finish(workers)
            folder.record(step.number, step.metrics, step.samples)
            times.append(time.perf_counter() - start)
            done.append(step)

    with folder.locked(), job.running(folder.logs):
        folder.rewind(0)
        with patch.multiple(job.rewards, begin=lambda ended: None, finish=score_at_random):
            run: Any = SimpleNamespace(steps=steps, keep=lambda *_: None, callbacks=Callbacks(job.config))
            ppo.loop(job, Algorithm(job.config), run, workers)
    step = done[-1]
    print(
        "   ",
        "  ".join(f"{key[5:]} {value:.2f}" for key, value in step.metrics.items() if key.startswith("time/")),
    )
    return median(times[1:])


def main() -> None:
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    workload = replace(WORKLOADS["tiny"], prompt_tokens=(PROMPT_TOKENS,) * 2, response_tokens=RESPONSE_TOKENS)
    met = True
    with (
        tempfile.TemporaryDirectory() as place,
        patch.object(processes, "_import_libraries", lambda *_: None),
        patch.object(launch, "_start", start_without_models),
        patch.object(weight_sync, "_load_own_engine", no_sync),
    ):
        folder = Path(place)
        workload.write(folder)
        given = [
            *workload.overrides(folder),
            f"run.dir={folder}/run",
            "cluster.address=local",
            "cluster.device=cpu",
        ]
        first = Job.of(rlhf.load_config([*given, "algorithm=ppo"]))  # which has every role
        with (
            connect(first.config.cluster, WORKERS) as cluster,
            closing(processes.Processes([first.spec.parallel], first.spec.rollout).start(cluster)) as actors,
        ):
            workers = launch.Deployment(first.spec, actors, folder)
            for algorithm in "grpo", "ppo":
                for samples in 2048, 4096, 8192:
                    job = Job.of(
                        rlhf.load_config([*given, f"algorithm={algorithm}", f"batch.prompts={samples // 8}"])
                    )
                    workers.trainers.spec = job.spec
                    took = seconds(job, workers)
                    print(f"{algorithm}, {samples:,} samples: {took:.2f} s")
                met &= took < 2
    sys.exit(not met)


if __name__ == "__main__":
    main()
