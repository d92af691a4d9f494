"""Ray actors, one for each device: their start, calls to all of them, and their failures."""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from models.errors import RunError, UserError
from workers.cluster import environment, heartbeat, placement
from workers.cluster.connection import Cluster

_MEMORY_ADVICE = (
    "Out of memory. In training, lower batch.micro_tokens, set parallel.recompute=true, "
    "parallel.offload=all or parallel.keep_optimizer=false, or raise parallel.tp, parallel.pp or "
    "parallel.cp, for all models or as in teacher.parallel.tp for one. In the engine, change "
    "rollout.engine.gpu_memory_utilization or raise rollout.tp."
)
_HEAD_SILENT_S = 25  # after a minute without its head, Ray ends the controller without a word
_SILENT_S = 30
_SETTLE_S = 2  # how long a death may take to be reported after its peers have failed


class WorkerError(RunError):
    """A worker raised an exception."""


class WorkerLost(WorkerError):
    """A worker died or stopped answering, so a new group may well succeed."""


class ClusterLost(WorkerLost):
    """Ray's own processes have died."""


@dataclass(frozen=True)
class Pending[Result]:
    """A call that has been started on some ranks."""

    ranks: dict[ray.ObjectRef, int]  # by each rank's part of the call
    phase: str  # for messages
    result: Callable[[], Result]  # waits for it

    def then[Other](self, convert: Callable[[Result], Other]) -> "Pending[Other]":
        return Pending(self.ranks, self.phase, lambda: convert(self.result()))


def _worker_class() -> Any:
    # A local class travels by value. One that Ray had to import could come from a user's own `workers`.
    class Worker:
        def __init__(self, variables: dict[str, str], first_import: str) -> None:
            import gc
            import importlib
            import os

            gc.disable()  # the imports make a million objects that live on; building the models ends this
            os.environ.update(variables)
            os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
            os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # its buffers come with the communicator
            os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
            if gpus := ray.get_gpu_ids():  # Ray does this too, unless a RAY_EXPERIMENTAL_NOSET_* is set
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
            importlib.import_module(first_import)

        def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
            return function(*arguments)

    # Ray's head would otherwise remember every call, and grow for thousands of steps.
    return ray.remote(enable_task_events=False)(Worker)


class Actors:
    """Two threads may call different ranks at once."""

    def __init__(self, cluster: Cluster, blocks: Sequence[placement.Block], first_import: str) -> None:
        """`first_import` makes these packages importable."""
        self.size, self._timeout_s = cluster.workers, cluster.settings.timeout_s
        self.cluster = cluster
        self.stacks_log = Path(os.devnull)  # for a hang; the run names it once it has a folder
        self.seats: list[placement.Seat] = []
        self._listener: heartbeat.Listener | None = None
        self._silent: set[int] = set()  # the ranks whose silence has been reported
        self._head_heard = time.monotonic()
        self._failure: Exception | None = None  # the first, of either thread
        self._lock = threading.Lock()
        self._placement, bundles = placement.reserve(cluster, blocks)
        variables = environment.FIXED | cluster.environment
        if any(block.tp > 1 for block in blocks):  # its overlap needs kernels to start in order
            variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        if not cluster.on_gpus:
            variables["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM takes "" to mean that a GPU comes later
        worker = partial(_worker_class().options, num_cpus=1, num_gpus=int(cluster.on_gpus))
        places = [PlacementGroupSchedulingStrategy(self._placement, bundle) for bundle in bundles]
        self._actors = [worker(scheduling_strategy=each).remote(variables, first_import) for each in places]
        seats = self.run(placement.Seat.here, [()] * self.size)
        order = placement.in_order(seats, blocks)
        self._actors, self.seats = [self._actors[at] for at in order], [seats[at] for at in order]
        self.run(environment.use_local_caches, [()] * self.size)
        self.run(environment.use_interface_of, [(seat.address,) for seat in self.seats])
        group, stall_s = secrets.token_hex(8), cluster.settings.stall_s
        keys = [f"{group}/{rank}" for rank in range(self.size)]
        self.run(heartbeat.start_beating, [(key, stall_s, cluster.on_gpus) for key in keys])
        self._listener = heartbeat.Listener(keys)

    def start(
        self,
        function: Callable[..., Any],
        arguments: Iterable[tuple],
        phase: str = "loading",
        ranks: Iterable[int] | None = None,
    ) -> Pending[list[Any]]:
        """Start a call on these ranks, by default on rank 0, 1, ... for as many as there are arguments."""
        if not (actors := self._actors):
            kind = type(self._failure) if isinstance(self._failure, WorkerLost) else WorkerError
            raise kind(f"the workers have ended, after an earlier failure: {self._failure}")
        self._require_own_ray()
        parts = {
            actors[rank].run.remote(function, *own): rank
            for rank, own in zip(ranks or range(self.size), arguments, strict=False)
        }

        def result() -> list[Any]:
            self.first_done([call])
            return ray.get(list(parts))

        call = Pending(parts, phase, result)
        return call

    def run(self, function: Callable[..., Any], arguments: Iterable[tuple]) -> list[Any]:
        return self.start(function, arguments).result()

    def first_done(self, calls: Sequence[Pending]) -> int:
        """Wait until one of these calls has ended on all its ranks. Returns its index.

        One rank's failure ends every actor, since the others would wait for it in a collective.
        """
        unanswered = {part: rank for call in calls for part, rank in call.ranks.items()}
        started = self._head_heard = time.monotonic()
        try:
            while True:
                for index, call in enumerate(calls):
                    if unanswered.keys().isdisjoint(call.ranks):
                        return index
                done, _ = ray.wait(list(unanswered), timeout=heartbeat.beat_s(self.cluster.settings.stall_s))
                self._require_own_ray()
                if not done:
                    self._require_progress(sorted(unanswered.values()), calls[0].phase, started)
                    continue
                rank = unanswered.pop(done[0])
                try:
                    ray.get(done[0])
                except RayError as error:
                    raise self._diagnose(rank, error) from None
        except Exception as error:
            with self._lock:
                self._failure = self._failure or error
                self.close(ray_is_gone=isinstance(error, ClusterLost))
            raise self._failure from None

    def _require_own_ray(self) -> None:
        if dead := self.cluster.dead_parts():
            raise ClusterLost(f"Ray's {dead[0]} died.")

    def _require_progress(self, ranks: list[int], phase: str, started: float) -> None:
        waited_s, fault = time.monotonic() - started, None
        if self._listener and self._hears_head(self._listener):
            self._report_silence(set(self._listener.silent_for(_SILENT_S)))
            if waited_s > self.cluster.settings.stall_s:
                fault = self._hang(self._listener, ranks)
        if waited_s > self._timeout_s:
            fault = f"{self._named(ranks)} did not answer in cluster.timeout_s={self._timeout_s:g}"
        if fault:
            with suppress(OSError), self.stacks_log.open("a") as log:
                log.write(f"{time.ctime()}: {phase}: {fault}\n{self._listener and self._listener.stacks()}\n")
            raise WorkerLost(f"{phase}: {fault}. Every rank's stack is in {self.stacks_log}.")

    def _report_silence(self, ranks: set[int]) -> None:
        """Ray takes about a minute to give up a node, which may also come back before that."""
        if new := ranks - self._silent:
            self.cluster.warn(f"no word from {self._named(new)} for {_SILENT_S} s. The run is waiting.")
        self._silent = ranks

    def _hang(self, listener: heartbeat.Listener, ranks: list[int]) -> str | None:
        """In words, which ranks hang: those that have stopped beating, or these if none of them works."""
        limit = f"cluster.stall_s={(stall_s := self.cluster.settings.stall_s):g}"
        if frozen := listener.silent_for(stall_s):
            return f"{self._named(frozen)} gave no sign of life for {limit}"
        if listener.are_idle_for(stall_s, ranks):
            return f"{self._named(ranks)} did nothing for {limit}"
        return None

    def _named(self, ranks: Iterable[int]) -> str:
        """Such as `rank 1 on a (10.0.0.1) and ranks 2, 3 on b (10.0.0.2)`."""
        by_host: dict[str, list[str]] = {}
        for rank in sorted(set(ranks)):
            by_host.setdefault(f" on {self.seats[rank]}" if self.seats else "", []).append(str(rank))
        return " and ".join(
            f"rank{'s' * (len(own) > 1)} {', '.join(own)}{host}" for host, own in by_host.items()
        )

    def share_done(self) -> float:
        """Of the trainers' present call, as of their last heartbeat."""
        return self._listener.share_done() if self._listener else 0

    def _hears_head(self, listener: heartbeat.Listener) -> bool:
        try:
            listener.listen()
        except RayError:
            if time.monotonic() - self._head_heard > _HEAD_SILENT_S:
                raise ClusterLost("Ray's head does not answer.") from None
            return False
        self._head_heard = time.monotonic()
        return True

    def _diagnose(self, rank: int, error: RayError) -> Exception:
        if not isinstance(error, RayTaskError):
            return _lost(self._named([rank]), error)
        if isinstance(error.cause, UserError):
            return UserError(str(error.cause))
        # A death shows on the others as a broken connection, sometimes before Ray reports it.
        time.sleep(_SETTLE_S)
        probes = [actor.run.remote(int) for actor in self._actors]
        for probe in ray.wait(probes, num_returns=len(probes), timeout=_SETTLE_S)[0]:
            try:
                ray.get(probe)
            except RayError as death:
                return _lost(self._named([probes.index(probe)]), death)
        summary = f"{type(error.cause).__name__}: {error.cause}"
        advice = f"\n{_MEMORY_ADVICE}" if is_out_of_memory(summary) else ""
        # Ray takes longer to notice a node that has vanished than its peers' sockets do.
        broken = any(
            sign in summary for sign in ("Connection closed by peer", "Connection reset", "ncclRemote")
        )
        if broken and (silent := self._fallen_silent()):
            return _lost(self._named(silent), error)
        kind = WorkerLost if broken else WorkerError
        return kind(f"{self._named([rank])}: {summary}{advice}\n\n{_plain(error)}")

    def _fallen_silent(self) -> list[int]:
        """Waits for two heartbeats, and returns the ranks that send neither."""
        if not self._listener or not self._hears_head(self._listener):
            return []
        time.sleep(seconds := 2 * heartbeat.beat_s(self.cluster.settings.stall_s))
        return self._listener.silent_for(seconds) if self._hears_head(self._listener) else []

    def close(self, ray_is_gone: bool = False) -> None:
        placed, actors, self._actors = self._placement, self._actors, []
        self._placement = None
        if placed is None or ray_is_gone or self.cluster.dead_parts():  # each call would wait for its head
            return
        with suppress(RayError):
            if self._listener:
                self._listener.close()
            for actor in actors:
                ray.kill(actor)
            ray.util.remove_placement_group(placed)


def _lost(rank: str, error: RayError) -> WorkerError:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return WorkerError(f"{rank} was killed because its node ran out of memory.\n{_MEMORY_ADVICE}")
    return WorkerLost(f"{rank} died.\n\n{error}")


def _plain(error: RayError) -> str:
    """The worker's traceback, which Ray colours even off a terminal."""
    return re.sub(r"\x1b\[\d+m", "", str(error))


def is_out_of_memory(text: str) -> bool:
    return any(
        sign in text.lower() for sign in ("out of memory", "allocate memory", "memoryerror", "memory utiliz")
    )
