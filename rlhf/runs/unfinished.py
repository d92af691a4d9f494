"""A checkpoint while it is being written. The ranks write their files, and a thread here makes it whole."""

import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from models.files import storage
from rlhf.runs import files
from rlhf.runs.checkpoints import CARRIED, DESCRIPTION, STATE, Checkpoint
from rlhf.runs.folder import RunFolder
from workers.launch import Deployment
from workers.training.checkpoint_files import checksum_file, data_file

_LOOK_EVERY_S = {"disk": 0.05, "url": 0.5}
_SEALING_S = 600  # the longest wait for the thread, once every rank has written


class UnfinishedCheckpoint:
    def __init__(
        self, workers: Deployment, run: RunFolder, planned: Checkpoint, description: dict[str, bytes]
    ) -> None:
        """Returns once the ranks have begun. `planned` is the checkpoint to be, without its checksums."""
        self.target, self._trainers, self._given_up = planned.path, workers.trainers, threading.Event()
        roles = workers.trainers.saved_roles
        contents = {f"{DESCRIPTION}/{name}": each for name, each in description.items()}
        contents |= {CARRIED: planned.progress.carried()} if planned.progress.carried else {}
        with storage.client_errors_as_os_errors(), ExitStack() as stack:
            run.lock.confirm()
            if storage.is_remote(self.target):  # an earlier attempt's checksums would pass for this one's
                storage.delete(self.target, first=STATE)
            folder = stack.enter_context(files.publishing(self.target))
            for role in roles:
                index = workers.trainers.begin_save(role, folder / role).result()
                contents |= {f"{role}/{name}": each for name, each in index.items()}
            publishing = stack.pop_all()

        def finish() -> None:
            with storage.client_errors_as_os_errors():
                with publishing:
                    storage.write_files(folder, contents)
                    checksums = {name: [len(each), zlib.crc32(each)] for name, each in contents.items()}
                    for role in roles:
                        for rank in range(workers.trainers.size):
                            checksum = self._wait_for(folder / role / checksum_file(rank))
                            checksums[f"{role}/{data_file(rank)}"] = checksum
                    run.push()  # a checkpoint's step must be on record
                    run.lock.confirm()
                    replace(planned, path=folder, checksums=checksums).seal()
                run.rotate(planned.progress.step)

        thread = ThreadPoolExecutor(1)
        self._finished = thread.submit(finish)
        thread.shutdown(wait=False)

    def _wait_for(self, checksum: Path) -> list[int]:
        while True:
            last_look = self._given_up.is_set()
            with suppress(FileNotFoundError, ValueError):  # not there yet, or only a part of it
                return json.loads(checksum.read_bytes())
            if last_look:
                raise OSError(f"{checksum} was never written")
            self._given_up.wait(_LOOK_EVERY_S["url" if storage.is_remote(checksum) else "disk"])

    def is_whole(self, patient: bool) -> bool:
        """Raises `OSError` if it never will be. By then nothing writes to it any more."""
        try:
            self._trainers.saves_are_done(patient).result()
            if patient and not wait([self._finished], _SEALING_S).done:
                raise OSError(f"{self.target} was not whole {_SEALING_S} s after the ranks had written")
            return self._finished.done() and self._finished.result() is None
        except OSError:
            with suppress(OSError):
                self._trainers.saves_are_done(patient=True).result()
            self.give_up()
            raise

    def give_up(self) -> None:
        """Stop waiting for the ranks. If all have written, the checkpoint still becomes whole."""
        self._given_up.set()
        wait([self._finished], _SEALING_S)
