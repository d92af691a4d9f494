"""Ray actors, one for each device: their placement, calls to all of them, and their failures."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from models.errors import RunError, UserError
from workers.cluster.connection import Cluster

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # it needs to see its peers' GPUs
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_MEMORY_ADVICE = (
    "Out of memory. In training, lower batch.micro_tokens, set parallel.recompute=true or "
    "parallel.offload=all, or raise parallel.tp, parallel.pp or parallel.cp. In the engine, change "
    "rollout.engine.gpu_memory_utilization or raise rollout.tp."
)
_SETTLE_S = 2  # how long a death may take to be reported after its peers have failed


class WorkerError(RunError):
    """A worker raised an exception."""


class WorkerLost(WorkerError):
    """A worker died or stopped answering, so a new group may well succeed."""


def _host() -> Any:
    # A local class travels by value. One that Ray had to import could come from a user's own `workers`.
    class Host:
        def __init__(self, environment: dict[str, str], first_import: str) -> None:
            import importlib
            import os

            os.environ.update(environment)
            os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
            importlib.import_module(first_import)

        def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
            return function(*arguments)

    # Ray's head would otherwise remember every call, and grow for thousands of steps.
    return ray.remote(enable_task_events=False)(Host)


class Actors:
    def __init__(self, cluster: Cluster, together: int, first_import: str) -> None:
        """Each run of `together` ranks shares a node. `first_import` makes these packages importable."""
        self._timeout_s = cluster.settings.timeout_s
        self._actors: list[Any] = []
        each = {"CPU": 1, "GPU": 1} if cluster.on_gpus else {"CPU": 1}
        bundles = [dict.fromkeys(each, together)] * (cluster.workers // together)
        self._placement = ray.util.placement_group(bundles, strategy="PACK")
        # Even free resources take a moment to be granted.
        if not self._placement.wait(max(cluster.settings.wait_s, 5)):
            self.close()
            raise UserError(_shortage(cluster, list(each), together))
        nodes = ray.util.placement_group_table(self._placement)["bundles_to_node_id"]
        environment = _ENVIRONMENT | cluster.environment
        if together > 1:  # the overlap of tensor parallelism needs kernels to start in order
            environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        if not cluster.on_gpus:
            environment["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM takes "" to mean that a GPU comes later
        host = _host().options
        for bundle in sorted(nodes, key=nodes.get):
            where = PlacementGroupSchedulingStrategy(self._placement, bundle)
            placed = host(num_cpus=1, num_gpus=each.get("GPU", 0), scheduling_strategy=where)
            self._actors += [placed.remote(environment, first_import) for _ in range(together)]

    def run(self, function: Callable[..., Any], arguments: Iterable[tuple]) -> list[Any]:
        """Call on rank 0, 1, ... for as many as there are arguments. One failure ends every actor."""
        calls = [
            actor.run.remote(function, *own) for actor, own in zip(self._actors, arguments, strict=False)
        ]
        deadline = time.monotonic() + self._timeout_s
        results, pending = {}, calls
        try:
            while pending:
                done, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
                if not done:
                    ranks = sorted(map(calls.index, pending))
                    raise WorkerLost(f"ranks {ranks} did not answer in cluster.timeout_s={self._timeout_s:g}")
                try:
                    results[done[0]] = ray.get(done[0])
                except RayError as error:
                    raise self._diagnose(calls.index(done[0]), error) from None
        except Exception:
            self.close()
            raise
        return [results[call] for call in calls]

    def _diagnose(self, rank: int, error: RayError) -> Exception:
        if not isinstance(error, RayTaskError):
            return _lost(rank, error)
        if isinstance(error.cause, UserError):
            return UserError(str(error.cause))
        # A death shows on the others as a broken connection, sometimes before Ray reports it.
        time.sleep(_SETTLE_S)
        probes = [actor.run.remote(int) for actor in self._actors]
        for probe in ray.wait(probes, num_returns=len(probes), timeout=_SETTLE_S)[0]:
            try:
                ray.get(probe)
            except RayError as death:
                return _lost(probes.index(probe), death)
        summary = f"{type(error.cause).__name__}: {error.cause}"
        advice = f"\n{_MEMORY_ADVICE}" if _out_of_memory(summary) else ""
        # Ray takes longer to notice a node that has vanished than its peers' sockets do.
        broken = any(
            sign in summary for sign in ("Connection closed by peer", "Connection reset", "ncclRemote")
        )
        return (WorkerLost if broken else WorkerError)(f"rank {rank}: {summary}{advice}\n\n{_plain(error)}")

    def close(self) -> None:
        actors, self._actors = self._actors, []
        with suppress(RayError):
            for actor in actors:
                ray.kill(actor)
            ray.util.remove_placement_group(self._placement)


def _lost(rank: int, error: RayError) -> WorkerError:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return WorkerError(f"rank {rank} was killed because its node ran out of memory.\n{_MEMORY_ADVICE}")
    return WorkerLost(f"rank {rank} died.\n\n{error}")


def _plain(error: RayError) -> str:
    """The worker's traceback, which Ray colours even off a terminal."""
    return re.sub(r"\x1b\[\d+m", "", str(error))


def _out_of_memory(text: str) -> bool:
    return any(
        sign in text.lower() for sign in ("out of memory", "allocate memory", "memoryerror", "memory utiliz")
    )


def _shortage(cluster: Cluster, kinds: list[str], together: int) -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    amounts = "; ".join(
        f"{kind}s: {cluster.workers} needed, {free.get(kind, 0):g} free of {total.get(kind, 0):g}"
        for kind in kinds
    )
    grouping = (
        f" They are needed {together} to a node, for parallel.tp and rollout.tp." if together > 1 else ""
    )
    return (
        f"The cluster cannot place {cluster.workers} workers ({amounts}).{grouping}\n"
        f"Lower cluster.workers, or raise cluster.wait_s (now {cluster.settings.wait_s:g}) to wait for more."
    )
