"""The one start-up sequence: run folder, plugins, cluster, workers. `train`, `eval` and `Workers` use it."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config.loading import format_override
from rlhf.head_start import worker_processes
from rlhf.runs.base_job import BaseJob
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.checkpoints import to_resume
from rlhf.runs.files import read_settings
from rlhf.runs.folder import RunFolder
from rlhf.runs.run import Run
from rlhf.runs.saving import Saver
from rlhf.runs.tracking import require_clients
from rlhf.secrets import redacting_errors
from rlhf.signals import on_signals
from workers.cluster.actors import ClusterLost, WorkerLost
from workers.cluster.connection import address_of
from workers.launch import Deployment
from workers.layout import count_workers
from workers.memory.resolve import MemorySettings


@contextmanager
def session(
    job: BaseJob, folder: RunFolder, command: bool = True, trial: Callable[[], Any] = lambda: None
) -> Iterator[None]:
    """Lock the run folder and start the plugins, which a `trial` tries.

    A `command` shows its progress, and takes over signals and standard error. A script does not.
    """
    count_workers(job.spec, job.config.cluster)  # refuses a layout before anything is made
    is_new = folder.path == folder.home and not folder.path.exists()
    with redacting_errors(), storage.client_errors_as_os_errors(), ExitStack() as stack:
        if command:
            stack.enter_context(on_signals(patient=False))
        stack.enter_context(folder.locked())
        if command:
            stack.enter_context(console.noise_to(folder.logs / "controller.log"))
        try:
            stack.enter_context(job.running(folder.logs))
            trial()
        except UserError:
            if is_new:
                shutil.rmtree(folder.path, ignore_errors=True)
            raise
        yield


@contextmanager
def new_workers(job: BaseJob, folder: RunFolder, command: bool = True) -> Iterator[Deployment]:
    """Start the workers within a `session`, on a new connection to Ray."""
    working: Callable[[str], AbstractContextManager] = console.working if command else nullcontext
    with ExitStack() as stack:
        with working("Starting Ray"):
            actors = stack.enter_context(worker_processes(job.config))
        if command:
            stack.enter_context(on_signals(patient=False))  # Ray has put in a handler of its own
        with working(
            f"Loading the models on {actors.size} {'GPU' if actors.cluster.on_gpus else 'CPU'} worker(s)"
        ):
            workers = Deployment(job.spec, actors, folder.logs, shared=not storage.is_remote(folder.home))
        yield workers


def run_to_end(
    job: BaseJob, loop: Callable[[Run, Deployment], None], trial: Callable[[], Any] = lambda: None
) -> Path:
    """Run a loop, again from the last checkpoint whenever a worker is lost. Returns the run folder."""
    config = job.config
    callbacks, folder = Callbacks(config), RunFolder(config.run)
    require_runnable(job)
    restarts: Counter[int] = Counter()  # for each checkpoint, how often the run went back to it
    with session(job, folder, trial=trial):
        saver = open_run(job, folder)
        while True:
            try:
                with new_workers(job, folder) as workers:
                    _show_memory(workers.memory)
                    with (run := Run(job, callbacks, saver, workers)).running():
                        loop(run, workers)
                break
            except WorkerLost as error:
                if isinstance(error, ClusterLost) and address_of(config.cluster):
                    raise ClusterLost(
                        f"{error} Once the cluster is up again, repeat the command with "
                        f"run.dir={folder.home}. It resumes after step {folder.saved_step}."
                    ) from None
                restarts[folder.saved_step] += 1
                count, limit = restarts[folder.saved_step], config.run.max_restarts
                if count > limit:
                    raise WorkerLost(f"{error}\nGiving up after run.max_restarts={limit} restarts.") from None
                console.warn(f"{str(error).splitlines()[0]} Restart {count} of {limit}.")
    console.say(f"The model is in {folder.home / 'model'}")
    return folder.home


def require_runnable(job: BaseJob) -> None:
    settings = job.config.run
    if (settings.profile or 0) > job.steps:
        raise UserError(f"run.profile is {settings.profile}, but the run has {job.steps} steps")
    require_clients(settings)


def open_run(job: BaseJob, folder: RunFolder) -> Saver:
    """Record the settings in a locked folder, unless it holds another run."""
    checkpoint = to_resume(job.config.run)
    earlier = read_settings(checkpoint.run) if checkpoint and checkpoint.run else {}
    saver = Saver(folder, job.config, job.policy, job.identity(earlier))
    folder.write_config(job.config)
    console.say(f"Run folder: {folder.home}")
    if job.prompts.dropped:
        console.warn(f"{job.prompts.dropped} rows of data.train are too long, and are left out")
    return saver


def _show_memory(memory: MemorySettings) -> None:
    estimate = f"an estimated {memory.peak / 2**30:.1f} of {memory.capacity / 2**30:.1f} GiB"
    if memory.chosen:
        chosen = " ".join(format_override(key, value) for key, value in memory.chosen.items())
        console.say(f"Memory settings chosen: {chosen}" + (f", for {estimate}" if memory.capacity else ""))
    if not memory.fits:
        console.warn(f"this layout may not fit: it needs {estimate}. rlhf plan lists those that do")
