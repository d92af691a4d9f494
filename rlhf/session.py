"""The one start-up sequence: run folder, plugins, cluster, workers. `train`, `eval` and `Workers` use it."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config.loading import format_override
from rlhf.config.schemas import Config
from rlhf.head_start import worker_processes
from rlhf.runs.base_job import BaseJob
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.checkpoints import to_resume
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import with_earlier_defaults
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


class Session:
    """Entering locks the run folder and starts the plugins. `workers` then starts Ray and the models."""

    def __init__(
        self, job: BaseJob, steps: int = 0, command: bool = True, trial: Callable[[], Any] | None = None
    ) -> None:
        """A `command` shows its progress, and takes over signals and standard error. A script's does not.

        `steps` is the run's length, for the plugins. A `trial` tries those before any worker starts.
        """
        self._job, self._steps, self._command, self._trial = job, steps, command, trial
        self._size = count_workers(job.spec, job.config.cluster)
        self.folder = RunFolder(job.config.run)

    def __enter__(self) -> Self:
        folder = self.folder
        is_new = folder.path == folder.home and not folder.path.exists()
        with ExitStack() as stack:
            stack.enter_context(redacting_errors())
            stack.enter_context(storage.client_errors_as_os_errors())
            if self._command:
                stack.enter_context(on_signals(patient=False))
            stack.enter_context(folder.locked())
            if self._command:
                stack.enter_context(console.noise_to(folder.logs / "controller.log"))
            try:
                stack.enter_context(self._job.running(folder.logs, self._steps))
                if self._trial:
                    self._trial()
            except UserError:
                if is_new:
                    shutil.rmtree(folder.path, ignore_errors=True)
                raise
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @contextmanager
    def workers(self) -> Iterator[Deployment]:
        """New workers, on a new connection to Ray."""
        with ExitStack() as stack:
            with self._working("Starting Ray"):
                actors = stack.enter_context(worker_processes(self._job.config))
            if self._command:
                stack.enter_context(on_signals(patient=False))  # Ray has put in a handler of its own
            device = "GPU" if actors.cluster.on_gpus else "CPU"
            with self._working(f"Loading the models on {self._size} {device} worker(s)"):
                shared = not storage.is_remote(self.folder.home)
                workers = Deployment(self._job.spec, actors, self.folder.logs, shared)
            yield workers

    def _working(self, text: str) -> AbstractContextManager:
        return console.working(text) if self._command else nullcontext()


def run_to_end(
    job: BaseJob,
    callbacks: Callbacks,
    loop: Callable[[Run, Deployment], None],
    trial: Callable[[], Any] | None = None,
) -> Path:
    """Run a loop, again from the last checkpoint whenever a worker is lost. Returns the run folder."""
    config, settings = job.config, job.config.run
    require_runnable(job)
    restarts: Counter[int] = Counter()  # for each checkpoint, how often the run went back to it
    with Session(job, job.steps, trial=trial) as session:
        folder, saver = session.folder, open_run(job, session.folder)
        while True:
            try:
                with session.workers() as workers:
                    _show_memory(workers.memory)
                    with (run := Run(job, callbacks, saver, workers)).running():
                        loop(run, workers)
                break
            except WorkerLost as error:
                if isinstance(error, ClusterLost) and address_of(config.cluster):
                    raise ClusterLost(
                        f"{error} Once the cluster is up again, repeat the command with "
                        f"run.dir={folder.home}. It resumes after step {saver.saved_step}."
                    ) from None
                restarts[saver.saved_step] += 1
                count, limit = restarts[saver.saved_step], settings.max_restarts
                if count > limit:
                    raise WorkerLost(f"{error}\nGiving up after run.max_restarts={limit} restarts.") from None
                console.warn(f"{str(error).splitlines()[0]} Restart {count} of {limit}.")
    console.say(f"The model is in {folder.home / 'model'}")
    return folder.home


def as_begun(config: Config) -> Config:
    """The settings, with the defaults that the run in `run.dir` began with."""
    checkpoint = to_resume(config.run)
    return with_earlier_defaults(config, checkpoint.identity) if checkpoint else config


def require_runnable(job: BaseJob) -> None:
    settings = job.config.run
    if (settings.profile or 0) > job.steps:
        raise UserError(f"run.profile is {settings.profile}, but the run has {job.steps} steps")
    require_clients(settings)


def open_run(job: BaseJob, folder: RunFolder) -> Saver:
    """Record the settings in a locked folder, unless it holds another run."""
    saver = Saver(folder, job.config, job.policy, job.identity(folder.earlier_settings()))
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
