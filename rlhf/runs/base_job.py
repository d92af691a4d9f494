"""What every kind of run is made of."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any

from models.files.weights import fingerprint
from rlhf.config.loading import as_written, flatten, within
from rlhf.config.schemas import Config
from rlhf.config.supervised import SupervisedConfig
from rlhf.data.prompts import Prompts
from rlhf.roles.policy import Policy
from rlhf.roles.teachers import Teachers
from rlhf.runs.checkpoints import config_fingerprint
from rlhf.runs.identity import Identity
from workers.spec import WorkerSpec


@dataclass(frozen=True)
class BaseJob:
    config: Config | SupervisedConfig
    policy: Policy  # its config and tokenizer are exported with the weights of the role `actor`
    prompts: Prompts
    val_prompts: Prompts | None
    spec: WorkerSpec  # the models that the workers hold
    teachers: Teachers | None = field(default=None, kw_only=True)  # of on-policy distillation

    @property
    def steps(self) -> int:
        """The length of a run that starts from the beginning. Dynamic sampling uses an epoch up sooner."""
        run = self.config.run
        return run.steps or ceil(run.rows_to_draw(len(self.prompts)) / self.config.batch.prompts)

    def learning_rate(self, role: str, step: int) -> float:
        return getattr(self.config, role).rate(step)

    def announce_length(self, steps: int) -> None:
        """Tell the user's code how many steps the run has, which a resume on new data can change."""

    @contextmanager
    def running(self, logs: Path | None) -> Iterator[None]:
        """Start whatever the job needs besides the workers, for this block."""
        yield

    def identity(self, earlier: Mapping[str, Any]) -> Identity:
        """`earlier` has the settings of the last launch of the run that is resumed, by dotted key."""
        written, allowed = flatten(as_written(self.config)), self.config.run.allow_changes
        folders = {role.key: role.folder for role in self.spec.roles.values()}
        contents = {key: fingerprint(folder) for key, folder in folders.items()}
        of_release: dict[str, str | None] = {key: config_fingerprint(each) for key, each in folders.items()}
        for key, rows in ("data.train", self.prompts), ("data.val", self.val_prompts):
            contents |= {key: rows.fingerprint} if rows else {}
            # Release 0.1 tokenised some conversations otherwise, so for its runs an unchanged path has to do.
            is_same = earlier.get(key) == written[key] and not any(within(key, each) for each in allowed)
            of_release |= {key: None} if rows and rows.has_messages and is_same else {}
        return Identity(self.config, contents, of_release)
