"""All that happens around a loop's steps: resuming, validation, logging, checkpoints and the export."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from models.errors import RunStopped
from rlhf import console
from rlhf.runs.base_job import BaseJob
from rlhf.runs.batches import BatchFolder, StoredStep
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.files import read_metrics
from rlhf.runs.lock import LockLost
from rlhf.runs.saving import CannotSave, Saver, every
from rlhf.runs.step import Step
from rlhf.runs.symptoms import Symptoms
from rlhf.runs.tracking import Tracking
from rlhf.signals import StopRequested, on_signals, stop_if_asked
from workers.batch import Batch
from workers.cluster.actors import WorkerError, WorkerLost
from workers.launch import Deployment

MAX_SKIPPED = 3  # updates of one role in a row
# Every validation gives one of these. Other names under val/ may be a user's.
_OF_VALIDATIONS = {"val/failed", "val/teacher_kl", "val/loss"}

type Validate = Callable[[int], dict[str, float]]  # from a step's number to the `val/` metrics


class Run:
    """A job on one set of workers. It resumes, and hands a loop the steps that are left."""

    def __init__(self, job: BaseJob, callbacks: Callbacks, saver: Saver, workers: Deployment) -> None:
        self.callbacks, self._job, self._settings = callbacks, job, job.config.run
        self._saver, self._folder, self._workers = saver, saver.folder, workers
        self.start = self._progress = saver.restore(workers)  # `start` is where this launch began
        self._batches = BatchFolder(self._folder.home, self._folder.settings, self.start.step)
        workers.weights.publish(self.start.step)
        callbacks.restore(self.start.states)
        self.length = self._length()  # in steps
        job.announce_length(self.length)
        self.is_cut_short = False  # makes the step under way the last
        self._step: Step | None = None  # the one under way
        self._skipped: Counter[str] = Counter()
        self._history = read_metrics(self._folder.path)
        self._symptoms = Symptoms(self._history, self._settings.silence)

    def _length(self) -> int:
        """New data starts at its beginning, so a length in epochs is counted from the rows that are left."""
        start, per_step = self.start, self._job.config.batch.prompts
        if self._settings.steps or start.cursor >= start.step * per_step:
            return self._job.steps
        return start.step + math.ceil(self._rows_left() / per_step)

    def _rows_left(self) -> int:
        return max(self._settings.rows_to_draw(len(self._job.prompts)) - self._progress.cursor, 0)

    def _is_finished(self) -> bool:
        is_stopped = self.is_cut_short or self._progress.stopped_by in self.callbacks
        is_done = self._progress.step >= self.length if self._settings.steps else not self._rows_left()
        return is_stopped or is_done or not any(map(self.callbacks.keeps, self._job.prompts))

    @contextmanager
    def running(self) -> Iterator[None]:
        """A loop over `steps` lies within this block. Leaving it saves and exports the model."""
        with Tracking(self._job.config, self._folder.path) as self._tracking, on_signals(patient=True):
            try:
                with self._saving_at_the_end():
                    yield
                with console.working("Exporting the model", lasting=False):
                    self._saver.export(self._workers, "model")
            except WorkerLost:
                stop_if_asked()  # and do not restart
                raise
            finally:
                self._saver.give_up()
                self._batches.wait()

    @contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        """No error loses a finished step, as long as the workers live and the folder can be written."""
        try:
            yield
        except (WorkerError, CannotSave, LockLost):
            raise
        except StopRequested:
            self._save_what_is_done()
            raise
        except (Exception, SystemExit):
            try:
                self._save_what_is_done()
            except (WorkerError, OSError) as error:
                console.warn(f"the steps after step {self._folder.saved_step} could not be saved: {error}")
            raise
        self._saver.save(self._workers, self._progress, is_finished=True)

    def _save_what_is_done(self) -> None:
        """An update cannot be undone, so saving the finished steps may mean saving a part of the next."""
        self._saver.wait()
        step, is_unsaved = self._step, self._folder.saved_step < self._progress.step
        if step and step.has_changed_weights and is_unsaved:
            console.warn(
                f"step {step.number} had begun to update, so it is saved as it stands, and not repeated"
            )
            self._progress = replace(step.finish(self._workers), carried=None)
            self._record(step)
        elif step:
            self._folder.record_samples(step.number, step.samples)  # they may show why it has failed
        self._saver.save(self._workers, self._progress)
        if is_unsaved:
            console.say(f"Saved a checkpoint after step {self._progress.step}")

    def steps(self, validate: Validate) -> Iterator[Step]:
        """The steps that are left. Each is validated, logged and saved when the loop asks for the next."""
        self._make_up_for_an_ending(validate)
        while not self._is_finished():
            stop_if_asked()
            step = self._step = Step(self._progress)
            trace = self._folder.home / f"trace_step_{step.number}.json"
            tracing = self._workers.profile(trace) if step.number == self._settings.profile else nullcontext()
            with console.working(f"Step {step.number} of {self.length}", lasting=False), tracing:
                reset_if_due(self._workers, self._progress.step)
                yield step
                self._progress, self._step = step.finish(self._workers), None
            try:
                self._note_callbacks(step, is_reported=False)
                self._end(step, validate)
                self._export_if_due()
            finally:  # whatever ends the run here, this step is saved
                self._record(step)
            self._require_finite(step.applied)
            self._saver.after_step(self._workers, self._progress)
        if self._progress.stopped_by in self.callbacks:
            console.say(f"{self._progress.stopped_by} has stopped the run after step {self._progress.step}")
        if not any(map(self.callbacks.keeps, self._job.prompts)):
            console.say("keep_prompt leaves no prompt to train on, so the run ends")

    def keep(self, step: Step, batch: Batch) -> None:
        """Store the batch that the step is about to train on."""
        stored = StoredStep(batch, self._saver.origin, self._job.spec.context, bool(self._job.policy.vision))
        self._folder.lock.raise_if_lost()
        self._batches.begin(step.number, stored)

    def _end(self, step: Step, validate: Validate) -> None:
        """A step's validation and its callbacks, as far as those are still to come."""
        self._validate_if_due(step, validate)
        if not self._progress.is_reported:
            self.callbacks.on_step_end(step)
            self._note_callbacks(step, is_reported=True)
            self._validate_if_due(step, validate)  # it may have become the last

    def _note_callbacks(self, step: Step, is_reported: bool) -> None:
        self._progress = replace(self._progress, stopped_by=step.stopped_by, is_reported=is_reported)
        for name, state in self.callbacks.states():  # a callback whose state_dict fails keeps its last state
            self._progress = replace(self._progress, states=self._progress.states | {name: state})

    def _make_up_for_an_ending(self, validate: Validate) -> None:
        """A signal puts the checkpoint before a step's validation and export. Step 0 has a validation too."""
        step, recorded = Step(self._progress), self._history[-1] if self._history else {}
        step.number, step.stopped_by = self._progress.step, self._progress.stopped_by
        step.metrics = {
            name: value for name, value in recorded.items() if name != "step" and value is not None
        }
        self._end(step, validate)
        if added := {name: x for name, x in step.metrics.items() if name not in (*recorded, "time/validate")}:
            self._folder.amend(step.number, added)
            self._show(added)
        if step.number and not self._saver.has_export(f"exports/step_{step.number}"):
            self._export_if_due()

    def _validate_if_due(self, step: Step, validate: Validate) -> None:
        is_due = step.number == 0 or every(self._settings.eval_every, step.number) or self._is_finished()
        if not is_due or self._job.val_prompts is None or _OF_VALIDATIONS & step.metrics.keys():
            return
        stop_if_asked()
        with step.timed("validate"):
            with console.working("Validating", lasting=False):
                metrics = validate(step.number)
            if self._settings.keep_best:
                stop_if_asked()
                self._saver.export_if_best(self._workers, step.number, metrics)
            step.metrics |= metrics

    def _export_if_due(self) -> None:
        if every(self._settings.export_every, self._progress.step):
            stop_if_asked()
            self._saver.export(self._workers, f"exports/step_{self._progress.step}")

    def _record(self, step: Step) -> None:
        self._batches.wait()
        self._folder.record(step.number, step.metrics, step.samples)
        self._show(step.metrics)

    def _show(self, metrics: dict[str, float]) -> None:
        console.show_step(self._progress.step, self.length, metrics)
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


def reset_if_due(workers: Deployment, steps_done: int) -> None:
    """Reset the reference before the next step. A step's validation and checkpoint still have its own."""
    for name, role in workers.trainers.spec.roles.items():
        if steps_done and every(role.reset_every, steps_done):
            workers.trainers.reset(name).result()
