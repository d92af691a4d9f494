"""When and how a run's state and weights go to its folder, and come back."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from models.errors import UserError
from rlhf import console
from rlhf.config.run import RunSettings
from rlhf.roles.policy import Policy
from rlhf.runs import checkpoints, files
from rlhf.runs.checkpoints import Checkpoint, Damaged
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import require_same
from rlhf.runs.step import Progress
from workers.launch import Deployment


class Saver:
    def __init__(
        self, folder: RunFolder, settings: RunSettings, policy: Policy, identity: dict[str, Any]
    ) -> None:
        """Refuses to resume a run that has changed."""
        self._folder, self._settings, self._policy, self._identity = folder, settings, policy, identity
        self.saved_step = 0
        self._saved_at = time.monotonic()
        newest, _ = self._newest_whole(lambda _: None)
        if newest is None and (folder.path / "model").exists():
            raise UserError(
                f"run.dir: {folder.path} has a finished model and no checkpoint, so a new run would "
                "replace it. Choose another run.dir"
            )
        if newest and settings.steps and newest.progress.step > settings.steps:
            raise UserError(
                f"run.steps is {settings.steps}, but the run in run.dir has done {newest.progress.step}. "
                "Raise it, or choose another run.dir"
            )
        self._fork = None
        if newest is None and settings.fork_from:
            self._fork = checkpoints.find(Path(settings.fork_from), "run.fork_from")

    def restore(self, workers: Deployment) -> Progress:
        """Load the newest whole checkpoint, else the one to fork from, and rewind the folder to match."""
        checkpoint, damaged = self._newest_whole(lambda each: each.verify(workers.map))
        for path, reason in damaged.items():
            aside = path.rename(path.with_name(f"{path.name}.damaged-{int(time.time())}"))
            console.warn(f"{reason}. It is now {aside.name}, and an earlier checkpoint is used")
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
        for path in reversed(files.by_step(self._folder.checkpoints).values()):
            try:
                checkpoint = Checkpoint.read(path)
                require_same(checkpoint.identity, self._identity, self._settings.allow_changes)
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

    def is_due(self, step: int) -> bool:
        minutes = (time.monotonic() - self._saved_at) / 60
        return every(self._settings.save_every, step) or minutes >= self._settings.save_minutes

    def save(self, workers: Deployment, progress: Progress) -> None:
        """Older checkpoints go only once the new one is whole."""
        if progress.step == self.saved_step:
            return
        target = self._folder.checkpoints / f"step_{progress.step}"
        with console.working(f"Saving {target.name}", lasting=False), files.publishing(target) as folder:
            for role in workers.trainers.trained_roles:
                workers.trainers.save(role, folder / role).result()
            self._policy.describe(folder / checkpoints.DESCRIPTION, workers.trainers.dtype)
            checkpoints.seal(folder, progress, self._identity, self._policy.started, workers.map)
        self.saved_step, self._saved_at = progress.step, time.monotonic()
        for old in list(files.by_step(self._folder.checkpoints).values())[: -self._settings.keep]:
            files.remove(old)

    def export(self, workers: Deployment, name: str, **notes: float) -> None:
        with files.publishing(self._folder.path / name) as folder:
            self._policy.describe(folder, workers.trainers.dtype)
            workers.trainers.export("actor", folder).result()
            if notes:
                (folder / "validation.json").write_text(json.dumps(notes))

    def has_export(self, name: str) -> bool:
        return (self._folder.path / name / "config.json").exists()

    def export_if_best(self, workers: Deployment, step: int, score: float) -> None:
        notes = self._folder.path / "best" / "validation.json"
        if not notes.exists() or score > json.loads(notes.read_bytes())["score"]:
            self.export(workers, "best", step=step, score=score)


def every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0
