"""The batches that a run keeps for `rlhf replay`, in a folder of bounded size."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from models.errors import UserError
from models.files import storage
from rlhf import console
from rlhf.config.run import RunSettings
from rlhf.runs import checkpoints, files
from rlhf.runs.stored_batch import batch_as_bytes, batch_from_bytes
from workers.batch import Batch

_SUFFIX = ".safetensors"


class StoredStep(NamedTuple):
    """What a step trains on, and all else that its updates depend on besides the settings and the weights."""

    batch: Batch
    origin: int | None  # the step of another run's checkpoint, if this launch has started from one
    context: int  # that of the workers
    with_images: bool  # whether the models have their towers


def stored_steps(run: Path) -> dict[int, Path]:
    return files.by_step(run / "batches", _SUFFIX)


def read_step(file: Path) -> StoredStep:
    try:
        batch, notes = batch_from_bytes(file.read_bytes())
        return StoredStep(batch, *notes)
    except FileNotFoundError:
        raise UserError(f"{file} has just been deleted by its run. Replay a copy of the folder") from None
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is no whole batch: {error!r}") from None


class BatchFolder:
    """A batch is written while its step trains. A failure costs a replay, and so does not end the run."""

    def __init__(self, run: Path, settings: RunSettings, step: int) -> None:
        """Deletes the batches after this step, which the run will make again."""
        self._run, self._settings = run, settings
        files.recover(run / "batches")
        self._files = files.StepFiles(run / "batches", _SUFFIX, step, files.write_atomically)
        self._writing: Future[None] | None = None
        self._has_warned = False

    def begin(self, number: int, step: StoredStep) -> None:
        self.wait()
        if self._settings.keep_batches != 0:
            thread = ThreadPoolExecutor(1)
            self._writing = thread.submit(self._write, number, step)
            thread.shutdown(wait=False)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing and (error := writing.exception()) and not self._has_warned:
            console.warn(f"rlhf replay will lack some steps, since not all batches could be kept: {error}")
            self._has_warned = True

    @storage.client_errors_as_os_errors()
    def _write(self, number: int, step: StoredStep) -> None:
        content, cap = batch_as_bytes(step.batch, step[1:]), self._settings.batches_mb * 2**20
        sizes, last_needless = self._files.sizes, self._last_needless(number)
        self._files.delete([each for each in sizes if each <= last_needless])
        is_full = sum(sizes.values()) + len(content) > cap
        if len(content) <= cap:
            while sum(sizes.values()) + len(content) > cap:
                self._files.delete([min(sizes)])
            self._files.add(number, content)
        if is_full:
            raise OSError(f"they would take more than run.batches_mb={self._settings.batches_mb:g}")

    def _last_needless(self, number: int) -> int:
        """Until a run has `run.keep` checkpoints, its start counts as the oldest one."""
        if self._settings.keep_batches:
            return number - self._settings.keep_batches
        saved = checkpoints.saved_in(self._run / "checkpoints")
        return int(saved[0].name.removeprefix("step_")) if len(saved) >= self._settings.keep else 0
