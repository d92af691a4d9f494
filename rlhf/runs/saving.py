"""When and how a run's state and weights go to its folder, and come back."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config.schemas import BaseConfig
from rlhf.roles.policy import Policy
from rlhf.runs import checkpoints, files
from rlhf.runs.checkpoints import STATE, Checkpoint, Checksums, Damaged
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import Identity
from rlhf.runs.step import Progress
from rlhf.runs.unfinished import UnfinishedCheckpoint
from workers.launch import Deployment

_RETRY_S = 2


class Saver:
    def __init__(self, folder: RunFolder, config: BaseConfig, policy: Policy, identity: Identity) -> None:
        """Refuses to resume a run that has changed."""
        self._folder, self._policy, self._identity = folder, policy, identity
        self._settings = settings = config.run
        self._stall_s = config.cluster.stall_s
        self.saved_step = 0  # of the newest whole checkpoint
        self._saved_at = time.monotonic()
        self._failing_since: float | None = None
        self._unfinished: UnfinishedCheckpoint | None = None
        newest, _ = self._newest_whole(lambda _: None)
        if newest is None and (folder.home / "model").exists():
            raise UserError(
                f"run.dir: {folder.home} has a finished model and no checkpoint, so a new run would "
                "replace it. Choose another run.dir"
            )
        if newest and settings.steps and newest.progress.step > settings.steps:
            raise UserError(
                f"run.steps is {settings.steps}, but the run in run.dir has done {newest.progress.step}. "
                "Raise it, or choose another run.dir"
            )
        self._fork = None
        if newest is None and settings.fork_from:
            self._fork = checkpoints.find(settings.fork_from, "run.fork_from")

    def restore(self, workers: Deployment) -> Progress:
        """Load the newest whole checkpoint, else the one to fork from, and rewind the folder to match."""
        self._description = self._policy.description(workers.trainers.dtype)
        checkpoint, damaged = self._newest_whole(lambda each: each.verify(workers.map))
        for path, reason in damaged.items():
            files.set_aside(path, aside := f"{path.name}.damaged-{int(time.time())}")
            console.warn(f"{reason}. It is now {aside}, and an earlier checkpoint is used")
        progress = checkpoint.progress if checkpoint else Progress()
        if checkpoint:
            console.say(f"Resuming after step {progress.step}")
        elif checkpoint := self._fork:
            checkpoint.verify(workers.map)
            console.say(f"Starting from {checkpoint.path}")
        for role in workers.trainers.trained_roles:
            if checkpoint and checkpoint.has(role):
                workers.trainers.load(role, checkpoint.path / role).result()
            elif checkpoint:
                console.warn(f"{checkpoint.path} has no {role}, so the {role} starts afresh")
        self._folder.rewind(progress.step)
        self.saved_step, self._saved_at = progress.step, time.monotonic()
        return progress

    def _newest_whole(
        self, verify: Callable[[Checkpoint], None]
    ) -> tuple[Checkpoint | None, dict[Path, Damaged]]:
        damaged: dict[Path, Damaged] = {}
        for path in reversed(checkpoints.saved_in(self._folder.checkpoints)):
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

    def save(self, workers: Deployment, progress: Progress) -> None:
        """Returns once this step's checkpoint is whole."""
        self.wait()
        while self.saved_step != progress.step:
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
        target, self._saved_at = self._folder.checkpoints / f"step_{progress.step}", time.monotonic()
        seal, rotate = partial(self._seal, progress), partial(self._rotate, progress.step)
        contents = {f"{checkpoints.DESCRIPTION}/{name}": each for name, each in self._description.items()}
        contents |= {checkpoints.CARRIED: progress.carried()} if progress.carried else {}
        try:
            with storage.client_errors_as_os_errors():
                self._unfinished = UnfinishedCheckpoint(workers, target, contents, seal, rotate)
        except OSError as error:
            self._failed(target, error)

    def _seal(self, progress: Progress, folder: Path, checksums: Checksums) -> None:
        self._folder.push()  # a checkpoint's step must be on record
        checkpoints.seal(folder, progress, self._identity.stored, self._policy.started, checksums)

    def _rotate(self, step: int) -> None:
        """Older checkpoints go only once the new one is whole."""
        self.saved_step = step
        kept = checkpoints.saved_in(self._folder.checkpoints)[-self._settings.keep :]
        for path in files.by_step(self._folder.checkpoints).values():
            if path not in kept:
                files.remove(path, STATE)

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
            raise OSError(f"cannot save {target}: {error}") from error
        if time.monotonic() - self._failing_since > self._stall_s:
            raise OSError(
                f"cannot save {target}, after trying for cluster.stall_s={self._stall_s:g}: {error}"
            )
        console.warn(f"cannot save {target}, and will try again: {error}")

    def export(self, workers: Deployment, name: str, **notes: float) -> None:
        contents = self._description | ({"validation.json": json.dumps(notes).encode()} if notes else {})
        with files.publishing(self._folder.home / name) as folder:
            workers.trainers.export("actor", contents, folder).result()

    def has_export(self, name: str) -> bool:
        return (self._folder.home / name / storage.WHOLE_MODEL).exists()

    def export_if_best(self, workers: Deployment, step: int, score: float) -> None:
        notes = self._folder.home / "best" / "validation.json"
        if not self.has_export("best") or score > json.loads(notes.read_bytes())["score"]:
            self.export(workers, "best", step=step, score=score)


def every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0
