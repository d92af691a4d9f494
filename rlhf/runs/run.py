"""All that happens around a method's steps: resuming, validation, logging, checkpoints and the export."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from models.errors import RunStopped
from rlhf import console
from rlhf.runs.files import read_metrics
from rlhf.runs.folder import RunFolder
from rlhf.runs.method import Method, Validate
from rlhf.runs.saving import Saver, every
from rlhf.runs.step import Step
from rlhf.runs.symptoms import Symptoms
from rlhf.runs.tracking import Tracking
from rlhf.signals import StopRequested, on_signals, stop_if_asked
from workers.cluster.actors import WorkerLost
from workers.launch import Deployment

MAX_SKIPPED = 3  # updates of one role in a row


class Run:
    """One attempt at a run, on one set of workers."""

    def __init__(self, method: Method, folder: RunFolder, saver: Saver, workers: Deployment) -> None:
        self._method, self._folder, self._saver, self._settings = method, folder, saver, method.config.run
        self._workers = workers
        self._skipped: Counter[str] = Counter()
        self._progress = saver.restore(workers)
        workers.weights.publish(self._progress.step)
        self._history = read_metrics(folder.path)
        self._symptoms = Symptoms(self._history, self._settings.silence)

    def to_end(self) -> None:
        with Tracking(self._method.config, self._folder.path) as self._tracking, on_signals(patient=True):
            try:
                self._train_and_save()
                with console.working("Exporting the model", lasting=False):
                    self._saver.export(self._workers, "model")
            except WorkerLost:
                stop_if_asked()  # and do not restart
                raise
            except Exception:
                with suppress(Exception):  # if the workers still live, they finish the last checkpoint
                    self._saver.wait()
                raise
            finally:
                self._saver.give_up()

    def _train_and_save(self) -> None:
        try:
            self._method.loop(self._workers, self.steps)
        except (RunStopped, StopRequested):
            self._saver.save(self._workers, self._progress)
            raise
        self._saver.save(self._workers, self._progress)

    def steps(self, validate: Validate) -> Iterator[Step]:
        """The steps that are left. Each is validated, logged and saved when the loop asks for the next."""
        self._make_up_for_an_ending(validate)
        while not self._method.is_finished(self._progress):
            stop_if_asked()
            step = Step(self._progress)
            trace = self._folder.home / f"trace_step_{step.number}.json"
            tracing = self._workers.profile(trace) if step.number == self._settings.profile else nullcontext()
            with console.working(f"Step {step.number} of {self._method.steps}", lasting=False), tracing:
                yield step
                self._progress = step.finish(self._workers)
            try:
                if self._validation_is_due():
                    with step.timed("validate"):
                        step.metrics |= self._validate(validate)
                self._export_if_due()
            except StopRequested:
                self._record(step.metrics, step.samples)
                raise
            self._record(step.metrics, step.samples)
            self._require_finite(step.applied)
            self._saver.after_step(self._workers, self._progress)

    def _make_up_for_an_ending(self, validate: Validate) -> None:
        """A signal puts the checkpoint before a step's validation and export. Step 0 has a validation too."""
        last = self._history[-1] if self._history else {}
        if self._validation_is_due() and not any(name.startswith("val/") for name in last):
            metrics = self._validate(validate)
            self._folder.amend(self._progress.step, metrics)
            self._show(metrics)
        if self._progress.step and not self._saver.has_export(f"exports/step_{self._progress.step}"):
            self._export_if_due()

    def _validation_is_due(self) -> bool:
        step = self._progress.step
        due = step == 0 or every(self._settings.eval_every, step) or self._method.is_finished(self._progress)
        return due and self._method.val_rows is not None

    def _validate(self, validate: Validate) -> dict[str, float]:
        stop_if_asked()
        with console.working("Validating", lasting=False):
            metrics = validate(self._progress.step)
        if self._settings.keep_best and (score := self._method.score_of(metrics)) is not None:
            stop_if_asked()
            self._saver.export_if_best(self._workers, self._progress.step, score)
        return metrics

    def _export_if_due(self) -> None:
        if every(self._settings.export_every, self._progress.step):
            stop_if_asked()
            self._saver.export(self._workers, f"exports/step_{self._progress.step}")

    def _record(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        self._folder.record(self._progress.step, metrics, samples)
        self._show(metrics)

    def _show(self, metrics: dict[str, float]) -> None:
        console.show_step(self._progress.step, self._method.steps, metrics)
        self._tracking.log(row := {"step": self._progress.step, **metrics})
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
