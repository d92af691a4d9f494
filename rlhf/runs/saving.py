"""When and how a run's state and weights go to its folder, and come back."""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config.loading import as_written
from rlhf.config.schemas import BaseConfig, Config
from rlhf.roles.policy import Policy
from rlhf.runs import checkpoints, files
from rlhf.runs.best import Criterion, usual_metric
from rlhf.runs.checkpoints import STATE, Checkpoint, Damaged
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import Change, Identity
from rlhf.runs.step import Progress
from rlhf.runs.unfinished import UnfinishedCheckpoint
from workers.launch import Deployment

_RETRY_S = 2
_SCORED_BY = "scored_by.json"  # in `best/`: the run's identity and its criterion when its score was taken
# A change to one of these makes earlier validation scores incomparable.
_OF_THE_SCORE = (
    *("reward", "agent", "teacher", "dpo", "model", "user", "val", "data.val"),
    *("rollout.max_response_tokens", "rollout.stop"),
)


class CannotSave(OSError):
    """Writing a checkpoint has failed for good."""


class Saver:
    def __init__(self, folder: RunFolder, config: BaseConfig, policy: Policy, identity: Identity) -> None:
        """Refuses to resume a run that has changed."""
        self.folder, self._policy, self._identity = folder, policy, identity
        self._settings = settings = config.run
        self._stall_s = config.cluster.stall_s
        self._only_distills = isinstance(config, Config) and config.only_distills
        self._usual = Criterion.of(usual_metric(config))
        self._criterion = Criterion.of(settings.best_metric or self._usual.metric, settings.best_mode)
        self.origin: int | None = None  # the step of another run's checkpoint, if one has been restored
        self._saved_at = time.monotonic()
        self._failing_since: float | None = None
        self._unfinished: UnfinishedCheckpoint | None = None
        newest, _ = self._newest_whole(lambda _: None)
        if newest is None and (folder.home / "model").exists():
            raise UserError(
                f"run.dir: {folder.home} has a finished model and no checkpoint, so a new run would "
                "replace it. Choose another run.dir"
            )
        self._resume_from: Checkpoint | None = None  # for use while this folder has none of its own
        began_with = files.read_settings(folder.path).get("run.resume_from")
        if settings.resume_from and newest is None:
            newest = self._resume_from = checkpoints.find(settings.resume_from, "run.resume_from")
            identity.require_same(newest.identity, settings.allow_changes)
        elif settings.resume_from and began_with != as_written(config)["run"]["resume_from"]:
            raise UserError(
                f"run.resume_from: {folder.home} has checkpoints, and did not begin with that one. "
                "Choose a new run.dir, so that nothing is lost"
            )
        if newest and settings.steps and newest.progress.step > settings.steps:
            raise UserError(
                f"run.steps is {settings.steps}, but the run has done {newest.progress.step}. "
                "Raise it, or choose another run.dir"
            )
        self._fork = None
        if newest is None and settings.fork_from:
            self._fork = checkpoints.find(settings.fork_from, "run.fork_from")

    def restore(self, workers: Deployment) -> Progress:
        """Load the newest whole checkpoint, else that of another run, and rewind the folder to match."""
        self._description = self._policy.description(workers.trainers.dtype)
        checkpoint, damaged = self._newest_whole(lambda each: each.verify(workers.map))
        for path, reason in damaged.items():
            files.move(path, path.with_name(aside := f"{path.name}.damaged-{int(time.time())}"), STATE)
            console.warn(f"{reason}. It is now {aside}, and an earlier checkpoint is used")
        if not checkpoint and (checkpoint := self._resume_from):
            checkpoint.verify(workers.map)
            if checkpoint.run:
                self.folder.copy_history(checkpoint.run, checkpoint.progress.step)
        progress, changes = Progress(), self._identity.changes(checkpoint.identity) if checkpoint else []
        if checkpoint:
            progress = self._resumed(checkpoint, changes)
        elif checkpoint := self._fork:
            checkpoint.verify(workers.map)
            console.say(f"Starting from {checkpoint.path}")
        if checkpoint:
            load_roles(checkpoint, workers)
        is_anothers = checkpoint is self._resume_from or checkpoint is self._fork
        self.origin = checkpoint.progress.step if checkpoint and is_anothers else None
        self.folder.rewind(progress.step, changes)
        self._saved_at = time.monotonic()
        return progress

    def _resumed(self, checkpoint: Checkpoint, changes: list[Change]) -> Progress:
        progress = checkpoint.progress
        console.say(f"Resuming after step {progress.step}")
        for change in changes:
            console.warn(f"from step {progress.step + 1} on, {change}")
        if changes and progress.step == self._settings.steps:
            console.warn(f"run.steps is {progress.step}, so no step is trained with these changes")
        if self.has_export("best") and not (scored_by := self.folder.home / "best" / _SCORED_BY).exists():
            # Release 0.1 wrote none, and took val/teacher_kl otherwise.
            files.write_atomically(scored_by, json.dumps({} if self._only_distills else checkpoint.identity))
        if any(change.key == "data.train" and change.cause == "settings" for change in changes):
            console.say("The new data starts at its beginning")
            return replace(progress, cursor=0, carried=None)
        return progress

    def _newest_whole(
        self, verify: Callable[[Checkpoint], None]
    ) -> tuple[Checkpoint | None, dict[Path, Damaged]]:
        damaged: dict[Path, Damaged] = {}
        for path in reversed(checkpoints.saved_in(self.folder.checkpoints)):
            try:
                checkpoint = Checkpoint.read(path)
                self._identity.require_same(checkpoint.identity, self._settings.allow_changes)
                verify(checkpoint)
                return checkpoint, damaged
            except Damaged as error:
                damaged[path] = error
        if damaged:
            reasons = "\n".join(map(str, damaged.values()))
            raise UserError(
                f"{reasons}\nNo checkpoint is left to resume from. Restore one, or choose another run.dir."
            )
        return None, damaged

    def after_step(self, workers: Deployment, progress: Progress) -> None:
        """Begin a checkpoint if one is due. Training goes on while it is written, one at a time."""
        self._look_at_unfinished(patient=False)
        minutes = (time.monotonic() - self._saved_at) / 60
        is_due = every(self._settings.save_every, progress.step) or minutes >= self._settings.save_minutes
        if is_due or (self._failing_since and not self._unfinished):
            self.wait()
            self._begin(workers, progress)

    def save(self, workers: Deployment, progress: Progress, is_finished: bool = False) -> None:
        """Returns once this step's checkpoint is whole.

        A run that `is_finished` needs one in its own folder, even if it has taken no step beyond another's.
        """
        self.wait()
        if is_finished and self._resume_from and progress.step == self.origin:
            self.folder.saved_step = 0  # the other run's checkpoint does not count
        while self.folder.saved_step != progress.step:
            time.sleep(_RETRY_S if self._failing_since else 0)
            self._begin(workers, progress)
            self.wait()

    def wait(self) -> None:
        """Wait for the checkpoint that is being written, if there is one."""
        if self._unfinished:
            with console.working(f"Saving {self._unfinished.target.name}", lasting=False):
                self._look_at_unfinished(patient=True)

    def give_up(self) -> None:
        """The workers are about to end."""
        if unfinished := self._unfinished:
            self._unfinished = None
            unfinished.give_up()

    def _begin(self, workers: Deployment, progress: Progress) -> None:
        target, self._saved_at = self.folder.checkpoints / f"step_{progress.step}", time.monotonic()
        planned = Checkpoint(target, progress, self._identity.stored, {}, self._policy.started)
        try:
            self._unfinished = UnfinishedCheckpoint(workers, self.folder, planned, self._description)
        except OSError as error:
            self._failed(target, error)

    def _look_at_unfinished(self, patient: bool) -> None:
        if unfinished := self._unfinished:
            try:
                if unfinished.is_whole(patient):
                    self._unfinished = self._failing_since = None
            except OSError as error:
                self._unfinished = None
                self._failed(unfinished.target, error)

    def _failed(self, target: Path, error: OSError) -> None:
        """Object storage may well come back. A disk that has failed ends the run."""
        files.recover(target.parent)
        self._failing_since = self._failing_since or time.monotonic()
        if not storage.is_remote(target):
            raise CannotSave(f"cannot save {target}: {error}") from error
        if time.monotonic() - self._failing_since > self._stall_s:
            raise CannotSave(
                f"cannot save {target}, after trying for cluster.stall_s={self._stall_s:g}: {error}"
            )
        console.warn(f"cannot save {target}, and will try again: {error}")

    def export(self, workers: Deployment, name: str, notes: Mapping[str, bytes] = {}) -> None:
        """Write the actor, with the files in `notes`. The run waits for object storage that is away."""
        target = self.folder.home / name

        def write() -> None:
            with files.publishing(target) as folder:
                workers.trainers.export("actor", {**self._description, **notes}, folder).result()

        self._until_stored(target, write)

    def _until_stored[Result](self, target: Path, write: Callable[[], Result]) -> Result:
        @storage.client_errors_as_os_errors()
        def attempt() -> Result:
            self.folder.lock.confirm()
            return write()

        retrying = Retrying(
            retry=retry_if_exception_type(OSError),
            stop=stop_after_delay(self._stall_s if storage.is_remote(target) else 0),
            wait=wait_fixed(_RETRY_S),
            before_sleep=lambda _: console.warn(f"cannot save {target}, and will try again"),
            reraise=True,
        )
        return retrying(attempt)

    def has_export(self, name: str) -> bool:
        return (self.folder.home / name / storage.WHOLE_MODEL).exists()

    def export_if_best(self, workers: Deployment, step: int, validation: Mapping[str, float]) -> None:
        metric, sign = self._criterion
        if metric not in validation:
            self._report_missing(metric, validation)
            return
        score, scored_by = sign * validation[metric], self._identity.stored | {"criterion": self._criterion}
        notes = {"validation.json": {"step": step, "score": score}, _SCORED_BY: scored_by}
        if score > self._until_stored(self.folder.home / "best", self._score_to_beat):
            self.export(workers, "best", {name: json.dumps(each).encode() for name, each in notes.items()})

    def _report_missing(self, metric: str, validation: Mapping[str, float]) -> None:
        """Failed samples can take a metric away, and some, such as a tool's, come and go."""
        if validation.get("val/failed") or any(metric in row for row in files.read_metrics(self.folder.path)):
            console.warn(f"this validation has no {metric}, so best/ stays as it is")
        else:
            raise UserError(
                f"run.best_metric: validation gives no {metric}. It gives {', '.join(validation)}"
            )

    def _score_to_beat(self) -> float:
        """A best model that was scored otherwise than this launch scores is moved to `exports/`."""
        best = self.folder.home / "best"
        if not self.has_export("best"):
            return -math.inf
        result = json.loads((best / "validation.json").read_bytes())
        scored_by = json.loads((best / _SCORED_BY).read_bytes()) if (best / _SCORED_BY).exists() else {}
        is_same = Criterion(*scored_by.pop("criterion", self._usual)) == self._criterion
        if is_same and not any(each.touches(_OF_THE_SCORE) for each in self._identity.changes(scored_by)):
            return result["score"]
        name = f"exports/best_step_{result['step']}"
        files.move(best, self.folder.home / name, storage.WHOLE_MODEL)
        console.say(f"Validation scores otherwise now, so best/ starts again. Its model is kept as {name}")
        return -math.inf


def load_roles(checkpoint: Checkpoint, workers: Deployment) -> None:
    for role in workers.trainers.saved_roles:
        if checkpoint.has(role):
            workers.trainers.load(role, checkpoint.path / role).result()
        else:
            console.warn(f"{checkpoint.path} has no {role}, so the {role} starts afresh")


def every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0
