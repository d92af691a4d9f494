"""The workers as one object with a few verbs. Each rank is sent only its share of a batch."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from math import lcm
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray

from workers.balance import rank_shares, spread_evenly
from workers.batch import Batch, Columns, Loss
from workers.cluster import process
from workers.cluster.actors import Actors
from workers.cluster.connection import Cluster
from workers.cluster.transfer import Answer, Share, answer, in_order
from workers.memory.resolve import MemorySettings, gpu_bytes
from workers.spec import Sampling, Update, WorkerSpec


class WorkerGroup:
    def __init__(self, spec: WorkerSpec, cluster: Cluster, logs: Path, first_import: str = "workers") -> None:
        self.size, self.dtype = cluster.workers, spec.dtype_on(cluster.on_gpus)
        self._engine_size = spec.rollout.tp if spec.rollout else 1
        self._actors = Actors(cluster, lcm(spec.parallel.tp, self._engine_size), first_import)
        ranks = range(self.size)
        with tempfile.NamedTemporaryFile(dir=logs) as marker:
            self._actors.run(process.open_log, [(Path(marker.name), rank) for rank in ranks])
        nodes = self._actors.run(process.node, [()] * self.size)
        self.memory = self._settle(spec, cluster)
        self.spec = spec = self.memory.spec
        (rendezvous,) = self._actors.run(process.listen, [()])
        timeout_s = cluster.settings.timeout_s
        self._replicas = self._actors.run(
            process.start,
            [(spec, rank, self.size, nodes.count(nodes[rank]), rendezvous, timeout_s) for rank in ranks],
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._actors.close()

    def sync(self) -> None:
        """Give the engines the actor's weights now. `generate` does so by itself if it must."""
        self._tell_all("sync")

    def generate(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> Batch:
        """Responses in the prompts' order, with `sampler_logprobs` and `truncated`.

        A prompt's samples go to one engine, which shares their prefill.
        """
        costs = [len(prompt) + sampling.samples * sampling.max_tokens for prompt in prompts]
        shares = spread_evenly(costs, self.size // self._engine_size)
        calls = [([prompts[i] for i in own], [seeds[i] for i in own], sampling) for own in shares]
        engines, count = [rank // self._engine_size for rank in range(self.size)], sampling.samples
        answers = self._actors.run(_generate, [calls[engine] for engine in engines])
        rows = [[prompt * count + sample for prompt in own for sample in range(count)] for own in shares]
        columns = in_order(zip([rows[engine] for engine in engines], answers, strict=True))
        batch = Batch.of(prompts, [], np.arange(len(prompts)).repeat(count))
        batch = replace(batch, response_ids=columns["ids"], response_lengths=columns["lengths"])
        return batch.with_per_token(sampler_logprobs=columns["sampler_logprobs"]).with_per_response(
            truncated=columns["truncated"]
        )

    def forward(self, role: str, batch: Batch, temperature: float = 1.0, only: str | None = None) -> Columns:
        """The model's outputs (see `Loss`) in the batch's order; a classifier's are `logits`."""
        tensor_groups = [rank // self.spec.parallel.tp for rank in range(self.size)]
        replicas = tensor_groups if self.spec.roles[role].head == "classifier" else self._replicas
        rows, shares = self._share(batch.bare(), replicas)
        answers = self._actors.run(_forward, ((role, share, temperature, only) for share in shares))
        return in_order(zip([rows[replica] for replica in replicas], answers, strict=True))

    def train(self, role: str, batch: Batch, loss: Loss, lr: float, temperature: float = 1.0) -> Update:
        """One optimizer step on the sum of the loss over the batch."""
        _, shares = self._share(batch, self._replicas)
        updates = self._actors.run(
            process.call, (("train", role, share, loss, lr, temperature) for share in shares)
        )
        metrics: Counter[str] = Counter()
        for update in updates:
            metrics.update(update.metrics)
        return Update(dict(metrics), updates[0].grad_norm)

    def save(self, role: str, folder: Path) -> None:
        """Master weights and optimizer state, which any layout can load."""
        self._tell_all("save", role, folder.resolve())

    def load(self, role: str, folder: Path) -> None:
        self._tell_all("load", role, folder.resolve())

    def export(self, role: str, folder: Path) -> None:
        """The weights as Hugging Face safetensors, into a folder that exists."""
        self._tell_all("export", role, folder.resolve())

    def usage(self) -> dict[str, float]:
        """The most that any worker has used since this was last asked."""
        ranks = self._tell_all("usage")
        return {name: max(rank[name] for rank in ranks) for name in ranks[0]}

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Spread plain work over the workers' processes."""
        shares = self._actors.run(_apply, [(function, items[rank :: self.size]) for rank in range(self.size)])
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    @contextmanager
    def profile(self, file: Path) -> Iterator[None]:
        """Trace rank 0 into a file in Chrome's trace format."""
        self._actors.run(process.start_profile, [()])
        yield
        self._actors.run(process.stop_profile, [(file.resolve(),)])

    def _settle(self, spec: WorkerSpec, cluster: Cluster) -> MemorySettings:
        """For the smallest GPU. Every rank works it out, and so imports Megatron at the same time."""
        smallest = min(self._actors.run(gpu_bytes, [()] * self.size))
        arguments = (spec, self.size, smallest, cluster.settings.gpu_bytes)
        return self._actors.run(process.settle_memory, [arguments] * self.size)[0]

    def _tell_all(self, verb: str, *arguments: Any) -> list[Any]:
        return self._actors.run(process.call, [(verb, *arguments)] * self.size)

    def _share(self, batch: Batch, replicas: list[int]) -> tuple[list[list[int]], Iterator[Any]]:
        """Each replica's rows, and each rank's share as it is asked for, so that the first starts early."""
        rows = rank_shares(batch, max(replicas) + 1)
        return rows, map(cache(lambda replica: ray.put(Share(batch, rows[replica]))), replicas)


def _generate(*arguments: Any) -> Answer:
    batch = process.call("generate", *arguments)
    if batch is None:
        return {}
    return answer(
        batch.with_per_token(ids=batch.response_ids).with_per_response(lengths=batch.response_lengths)
    )


def _forward(role: str, share: Batch, temperature: float, only: str | None) -> Answer:
    batch = process.call("forward", role, share, temperature)
    return {} if batch is None else answer(batch, only)


def _apply(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]
