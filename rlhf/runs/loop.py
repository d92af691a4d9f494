"""A run from start to end: steps, validation and saves, and new workers when one has died."""

import shutil
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path

from models.errors import RunStopped, UserError
from rlhf import console
from rlhf.config.loading import format_override
from rlhf.runs.files import read_metrics
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import identity_of
from rlhf.runs.method import Method
from rlhf.runs.saving import Saver, every
from rlhf.runs.signals import StopRequest, on_signals
from rlhf.runs.step import Progress, Step
from rlhf.runs.symptoms import Symptoms
from rlhf.runs.tracking import Tracking, require_clients
from workers.cluster.actors import WorkerLost
from workers.cluster.connection import Cluster, connect
from workers.group import WorkerGroup
from workers.layout import count_workers
from workers.memory.resolve import MemorySettings

MAX_SKIPPED = 3  # updates of one role in a row


def run_to_end(method: Method) -> Path:
    config = method.config
    workers = count_workers(method.spec, config.cluster)
    if (config.run.profile or 0) > method.steps:
        raise UserError(f"run.profile is {config.run.profile}, but the run has {method.steps} steps")
    require_clients(config.run)
    folder = RunFolder(config.run)
    is_new = not folder.path.exists()
    with ExitStack() as stack:
        stack.enter_context(on_signals(patient=False))
        stack.enter_context(folder.locked())
        try:
            saver = Saver(folder, config.run, method.policy, identity_of(config, method.contents()))
            stack.enter_context(console.noise_to(folder.logs / "controller.log"))
            stack.enter_context(method.running(folder.logs))
        except UserError:
            if is_new:
                shutil.rmtree(folder.path, ignore_errors=True)
            raise
        folder.write_config(config)
        console.say(f"Run folder: {folder.path}")
        if method.train_rows.dropped:
            console.warn(f"{method.train_rows.dropped} rows of data.train are too long, and are left out")
        with console.working("Starting Ray"):
            cluster = stack.enter_context(connect(config.cluster, workers))
        stack.enter_context(on_signals(patient=False))  # Ray has put in a handler of its own
        _Run(method, folder, saver).supervise(cluster)
    console.say(f"The model is in {folder.path / 'model'}")
    return folder.path


def _show_memory(memory: MemorySettings) -> None:
    estimate = f"an estimated {memory.peak / 2**30:.1f} of {memory.capacity / 2**30:.1f} GiB"
    if memory.chosen:
        chosen = " ".join(format_override(key, value) for key, value in memory.chosen.items())
        console.say(f"Memory settings chosen: {chosen}" + (f", for {estimate}" if memory.capacity else ""))
    if not memory.fits:
        console.warn(f"this layout may not fit: it needs {estimate}. rlhf plan lists those that do")


class _Run:
    def __init__(self, method: Method, folder: RunFolder, saver: Saver) -> None:
        self._method, self._folder, self._saver, self._settings = method, folder, saver, method.config.run
        self._skipped: Counter[str] = Counter()
        self._stop = StopRequest()

    def supervise(self, cluster: Cluster) -> None:
        restarts: Counter[int] = Counter()  # for each checkpoint, how often the run went back to it
        while True:
            try:
                device = "GPU" if cluster.on_gpus else "CPU"
                with console.working(f"Loading the models on {cluster.workers} {device} worker(s)"):
                    workers = WorkerGroup(self._method.spec, cluster, self._folder.logs, first_import="rlhf")
                with workers:
                    _show_memory(workers.memory)
                    progress = self._saver.restore(workers)
                    self._symptoms = Symptoms(read_metrics(self._folder.path))
                    with Tracking(self._method.config, self._folder.path) as self._tracking:
                        return self._train(workers, progress)
            except WorkerLost as error:
                self._stop.obey()
                restarts[self._saver.saved_step] += 1
                count, limit = restarts[self._saver.saved_step], self._settings.max_restarts
                if count > limit:
                    raise WorkerLost(f"{error}\nGiving up after run.max_restarts={limit} restarts.") from None
                console.warn(f"{str(error).splitlines()[0]} Restart {count} of {limit}.")

    def _train(self, workers: WorkerGroup, progress: Progress) -> None:
        method, saver = self._method, self._saver
        if progress.step == 0 and method.val_rows:
            self._record(0, self._validate(workers, 0), [])
        with on_signals(patient=True) as self._stop:
            try:
                while not method.is_finished(progress) and self._stop.number is None:
                    progress, applied = self._step(workers, progress)
                    self._require_finite(applied)
                    if saver.is_due(progress.step):
                        saver.save(workers, progress)
            except RunStopped:
                saver.save(workers, progress)
                raise
            saver.save(workers, progress)
            if not method.is_finished(progress):
                self._stop.obey()
            with console.working("Exporting the model", lasting=False):
                saver.export(workers, "model")

    def _step(self, workers: WorkerGroup, progress: Progress) -> tuple[Progress, list[tuple[str, bool]]]:
        method, settings, step = self._method, self._settings, Step(progress)
        trace = self._folder.path / f"trace_step_{step.number}.json"
        tracing = workers.profile(trace) if step.number == settings.profile else nullcontext()
        with console.working(f"Step {step.number} of {method.steps}", lasting=False), tracing:
            method.step(workers, step)
            progress = step.finish(workers)
        if method.val_rows and (every(settings.eval_every, step.number) or method.is_finished(progress)):
            with step.timed("validate"):
                step.metrics |= self._validate(workers, step.number)
        if every(settings.export_every, step.number):
            self._saver.export(workers, f"exports/step_{step.number}")
        self._record(step.number, step.metrics, step.samples)
        return progress, step.applied

    def _validate(self, workers: WorkerGroup, step: int) -> dict[str, float]:
        with console.working("Validating", lasting=False):
            metrics, score = self._method.validate(workers, step)
        if self._settings.keep_best and score is not None:
            self._saver.export_if_best(workers, step, score)
        return metrics

    def _record(self, step: int, metrics: dict[str, float], samples: list[dict]) -> None:
        self._folder.record(step, metrics, samples)
        console.show_step(step, self._method.steps, metrics)
        self._tracking.log(row := {"step": step, **metrics})
        for warning in self._symptoms.after(row):
            console.warn(warning)

    def _require_finite(self, applied: list[tuple[str, bool]]) -> None:
        for role, finite in applied:
            self._skipped[role] = 0 if finite else self._skipped[role] + 1
            if not finite:
                console.warn(f"the {role}'s gradient was not finite, so that update was skipped")
            if self._skipped[role] >= MAX_SKIPPED:
                raise RunStopped(
                    f"the {role}'s gradient was not finite {MAX_SKIPPED} times in a row. Look for huge "
                    f"rewards in samples/, or lower {role}.lr and resume with run.allow_changes."
                )
