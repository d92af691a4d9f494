"""The run folder."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config.loading import as_written
from rlhf.config.run import RunSettings
from rlhf.config.schemas import BaseConfig
from rlhf.runs import checkpoints, files
from rlhf.runs.identity import Change, hub_commits
from rlhf.runs.lock import Lock, is_run_folder
from rlhf.runs.mirror import Mirror
from rlhf.secrets import scrub
from workers.cluster.connection import is_temporary

_WRITTEN = ("config.yaml", "metrics.jsonl", "samples", "batches", "checkpoints", "exports", "model", "best")
_RETENTION = {
    "keep",
    "samples_mb",
    "keep_batches",
    "batches_mb",
}  # the keys of `run` by which files are deleted
_PACKAGES = ("rlhf", "torch", "megatron-core", "vllm", "ray", "transformers", "hydra-core")


class RunFolder:
    """`home` is what `run.dir` names. `path` is the same, or for a URL a local copy of its small files."""

    def __init__(self, settings: RunSettings) -> None:
        self.path = self.home = storage.path_of(settings.dir or files.new_run_dir(), "run.dir")
        self._mirror = None
        if storage.is_remote(self.home):
            self._mirror = Mirror(self.home, self._before_push)
            self.path = self._mirror.local
        self.lock = Lock(self.home)
        self.logs, self.checkpoints = self.path / "logs", self.home / "checkpoints"
        self.saved_step = 0  # of the newest whole checkpoint, which may be another run's
        self._metrics, self.settings = self.path / "metrics.jsonl", settings
        self._scrubbed: dict[Path, int] = {}  # how far each log has been searched for secrets
        if not self._mirror and is_temporary(self.path):
            raise UserError(
                "run.dir would lie in Ray's temporary copy of the working directory, and be lost with it. "
                "Give a URL, or an absolute path on storage that every node sees."
            )
        with files.refusing(f"run.dir: cannot write to {self.home}"):
            taken = [name for name in _WRITTEN if (self.home / name).exists()]
            ours = is_run_folder(self.home) or any(self.checkpoints.glob("step_*/state.json"))
        if taken and not ours:
            raise UserError(
                f"run.dir: {self.home} is no run's folder, and its {taken[0]} would be overwritten"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            with files.refusing(f"run.dir: cannot write to {self.home}"):
                storage.make_folder(self.home)
                stack.enter_context(self.lock.held())
                if self._mirror:
                    stack.enter_context(self._mirror.kept())
                self.logs.mkdir(exist_ok=True)
            stack.callback(self._scrub_logs)
            yield

    def push(self) -> None:
        """Bring the folder at a URL up to date."""
        if self._mirror:
            self._mirror.push()

    def _before_push(self) -> None:
        self.lock.confirm()
        self._scrub_logs()

    def _scrub_logs(self) -> None:
        """Plugins and libraries print what they like, their credentials too."""
        for log in self.logs.glob("*.log*"):
            with suppress(OSError):
                self._scrubbed[log] = scrub(log, self._scrubbed.get(log, 0))

    def write_config(self, config: BaseConfig) -> None:
        config = config.model_copy(update={"run": self._with_earlier_retention(config.run)})
        self.settings, versions = config.run, {name: _version(name) for name in _PACKAGES}
        text = yaml.safe_dump(
            as_written(config) | {"versions": versions | hub_commits(config)},
            sort_keys=False,
            allow_unicode=True,
        )
        files.write_atomically(file := self.path / "config.yaml", text)
        if not self._mirror:  # a copy of the file has another, which its sender cannot foresee
            files.write_atomically(self.path / files.INODE, str(file.stat().st_ino))

    def copy_history(self, other: Path, step: int) -> None:
        """Take over another run's metrics, changes and samples. `rewind` cuts them off after the step."""
        samples = files.by_step(other / "samples", ".jsonl")
        names = [f"samples/{path.name}" for number, path in samples.items() if number <= step]
        for name in (self._metrics.name, files.CHANGES, *names):
            with suppress(FileNotFoundError):  # a live run deletes its oldest samples
                storage.copy_file(other / name, self.path / name)

    def _with_earlier_retention(self, settings: RunSettings) -> RunSettings:
        """A resume that leaves out `run.keep` must not delete what the run was told to keep."""
        earlier, left_out = files.read_settings(self.path), _RETENTION - settings.model_fields_set
        told = {name: earlier[f"run.{name}"] for name in left_out if f"run.{name}" in earlier}
        for name, value in told.items():
            if isinstance(value, str):  # a reference to the environment
                raise UserError(f"run.{name} was {value}, whose value the run has not kept; give it again")
        kept = RunSettings(**told).model_dump(exclude_defaults=True)
        for name, value in kept.items():
            console.say(f"run.{name} stays {value:g}, as the run had it")
        return settings.model_copy(update=kept)

    def rewind(self, step: int, changes: Iterable[Change] = ()) -> None:
        """Forget what was written after this step, since it will be written again. 0 forgets all.

        The next step is the first under the `changes`.
        """
        self.saved_step = step
        self._record_changes(step + 1, changes)
        for folder in (self.path, self.checkpoints, self.home / "exports"):
            files.recover(folder)
        kept = [row for row in files.read_metrics(self.path) if step and row["step"] <= step]
        files.write_lines(self._metrics, kept)
        self._samples = files.StepFiles(self.path / "samples", ".jsonl", step, Path.write_bytes)

    def _record_changes(self, step: int, changes: Iterable[Change]) -> None:
        path = self.path / files.CHANGES
        rows = [row for row in files.read_lines(path) if row["step"] < step]
        for each in changes:
            file = {"file": each.file} if each.file else {}
            rows.append({"step": step, "key": each.key, **file, "before": each.before, "after": each.after})
        if rows or path.exists():
            files.write_lines(path, rows)

    def rotate(self, step: int) -> None:
        """Note that this step's checkpoint is whole. Older checkpoints go only now."""
        self.saved_step = step
        kept = checkpoints.saved_in(self.checkpoints)[-self.settings.keep :]
        for path in files.by_step(self.checkpoints).values():
            if path not in kept:
                files.remove(path, checkpoints.STATE)

    def record_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self.lock.raise_if_lost() if self._mirror else self.lock.confirm()  # the copy is this launch's own
        if samples:
            self._samples.add(step, "".join(map(files.json_line, samples)).encode())
            sizes, cap = self._samples.sizes, self.settings.samples_mb * 2**20
            while sum(sizes.values()) > cap and len(sizes) > 2:
                self._samples.delete([sorted(sizes)[1]])  # the first and the newest stay

    def record(self, step: int, metrics: Mapping[str, float], samples: list[dict[str, Any]]) -> None:
        self.record_samples(step, samples)
        with self._metrics.open("a") as file:
            file.write(files.json_line({"step": step, **dict(sorted(metrics.items()))}))
        files.flush(self._metrics)  # a checkpoint may follow, and its step must be on record
        self._scrub_logs()

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add metrics to the newest step's, or record them as the first."""
        rows = files.read_metrics(self.path)
        known = rows.pop() if rows and rows[-1]["step"] == step else {}
        rows.append({"step": step, **dict(sorted({**known, **metrics}.items()))})
        files.write_lines(self._metrics, rows)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
