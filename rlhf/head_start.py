"""Starting Ray and the workers' processes, which a command does before it loads its own libraries.

A worker takes longer to import Megatron and vLLM than the controller takes to check a small run's data.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from rlhf import console
from rlhf.config.schemas import BaseConfig, Config
from rlhf.signals import on_signals
from workers.cluster.actors import Actors
from workers.cluster.connection import address_of, connect
from workers.processes import Processes

_started: list[tuple[ExitStack, Actors]] = []  # by `head_start`, until a session takes them


@contextmanager
def worker_processes(config: BaseConfig) -> Iterator[Actors]:
    """Processes without models, on a connection to Ray of their own. A private Ray lives as long as they."""
    if _started:
        stack, actors = _started.pop()
        with stack:
            yield actors
        return
    processes = _processes_of(config)
    with (
        connect(config.cluster, processes.count(config.cluster), console.warn) as cluster,
        closing(processes.start(cluster, first_import="rlhf")) as actors,
    ):
        yield actors


@contextmanager
def head_start(config: BaseConfig) -> Iterator[None]:
    """Start now the processes that the block will ask for, if they take nothing from anyone else.

    They do on a shared cluster, whose devices they would hold idle, or where they outnumber the cores.
    """
    processes = _processes_of(config)
    workers = 0 if address_of(config.cluster) else processes.count(config.cluster)
    with on_signals(patient=False), ExitStack() as stack:
        if processes.divide(workers) and workers <= len(os.sched_getaffinity(0)):
            _started.append((stack, stack.enter_context(worker_processes(config))))
        with on_signals(patient=False):  # Ray has put in a handler of its own
            yield


def _processes_of(config: BaseConfig) -> Processes:
    return Processes(config.layouts(), config.rollout if isinstance(config, Config) else None)
