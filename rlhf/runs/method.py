"""What a kind of training gives the loop, which brings layouts, checkpoints and the run folder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from models.files.weights import fingerprint
from rlhf.config.loading import as_written, flatten, within
from rlhf.config.schemas import BaseConfig
from rlhf.roles.policy import Policy
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.checkpoints import config_fingerprint
from rlhf.runs.identity import Identity
from rlhf.runs.step import Progress, Step
from workers.launch import Deployment
from workers.spec import WorkerSpec

type Validate = Callable[[int], dict[str, float]]  # from a step's number to the `val/` metrics
type Steps = Callable[[Validate], Iterator[Step]]


class Rows(Protocol):
    dropped: int
    fingerprint: str
    has_messages: bool

    def __len__(self) -> int: ...


class Method(ABC):
    """The role called `actor` is the one that is exported, with `policy`'s config and tokenizer."""

    def __init__(
        self,
        config: BaseConfig,
        policy: Policy,
        spec: WorkerSpec,
        train: Rows,
        val: Rows | None,
        per_step: int,
    ) -> None:
        self.config, self.policy, self.spec, self.train_rows, self.val_rows = config, policy, spec, train, val
        self.callbacks, self.is_cut_short = Callbacks(config), False
        self._rows_to_draw, self._per_step = config.run.rows_to_draw(len(train)), per_step
        self.start = Progress()  # where this launch began
        self.steps = config.run.length_in_steps(len(train), per_step)

    @abstractmethod
    def loop(self, workers: Deployment, steps: Steps) -> None:
        """For each of `steps(validate)`: draw rows with `step.advance`, and update with `step.train`."""

    @abstractmethod
    def score_of(self, validation: dict[str, float]) -> float | None:
        """Of these `val/` metrics, the one whose highest `run.keep_best` keeps."""

    @contextmanager
    def running(self, logs: Path) -> Iterator[None]:
        """Holds whatever the method needs besides the workers. It is entered before they start."""
        yield

    def resume_at(self, progress: Progress) -> None:
        """New data starts at its beginning, so a length in epochs is counted from the rows that are left."""
        self.start = progress
        self.callbacks.restore(progress.states)
        if not self.config.run.steps and progress.cursor < progress.step * self._per_step:
            self.steps = progress.step + math.ceil(
                max(self._rows_to_draw - progress.cursor, 0) / self._per_step
            )

    def is_finished(self, progress: Progress) -> bool:
        if self.is_cut_short or progress.stopped_by in self.callbacks:
            return True
        return progress.step >= self.steps if self.config.run.steps else progress.cursor >= self._rows_to_draw

    def identity(self, earlier: Mapping[str, Any]) -> Identity:
        """`earlier` has the settings of the run folder's last launch, by dotted key."""
        written, allowed = flatten(as_written(self.config)), self.config.run.allow_changes
        of_release: dict[str, str | None] = {
            x.key: config_fingerprint(x.folder) for x in self.spec.roles.values()
        }
        for key, rows in ("data.train", self.train_rows), ("data.val", self.val_rows):
            # Release 0.1 tokenised some conversations otherwise, so for its runs an unchanged path has to do.
            is_same = earlier.get(key) == written[key] and not any(within(key, each) for each in allowed)
            of_release |= {key: None} if rows and rows.has_messages and is_same else {}
        return Identity(self.config, self.contents(), of_release)

    def contents(self) -> dict[str, str]:
        """A fingerprint for each key that names a model or data."""
        folders = {role.key: role.folder for role in self.spec.roles.values()}
        data = {"data.train": self.train_rows, "data.val": self.val_rows}
        models = {key: fingerprint(folder) for key, folder in folders.items()}
        return models | {key: rows.fingerprint for key, rows in data.items() if rows}
