"""Sending a run's metrics to trackers. Each has a process of its own, so none can stop or stall the run."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from models.errors import UserError
from rlhf import console
from rlhf.config.loading import as_written, flatten
from rlhf.config.run import RunSettings
from rlhf.config.schemas import BaseConfig
from rlhf.runs import trackers
from rlhf.runs.files import json_line, read_metrics

PATIENCE_S = 60.0  # for all trackers together, at the end of a run
RETRY_S = 600.0


def require_clients(settings: RunSettings) -> None:
    for name in settings.trackers:
        if find_spec(name) is None:
            raise UserError(f"run.trackers: {name} is not installed. In a clone, pip install '.[{name}]'")


class Tracking:
    """To be entered once the run folder has been rewound."""

    def __init__(self, config: BaseConfig, folder: Path) -> None:
        self._trackers = [_Tracker(name, config, folder) for name in dict.fromkeys(config.run.trackers)]

    def __enter__(self) -> Self:
        for tracker in self._trackers:
            tracker.start()
        return self

    def log(self, row: Mapping[str, Any]) -> None:
        """A row that is in `metrics.jsonl` already."""
        for tracker in self._trackers:
            tracker.log(row)

    def __exit__(self, error: object, *_: object) -> None:
        deadline = time.monotonic() + PATIENCE_S
        try:
            for tracker in self._trackers:
                tracker.end_input(succeeded=error is None)
            for tracker in self._trackers:
                tracker.wait(deadline)
        finally:
            for tracker in self._trackers:
                tracker.kill()


class _Tracker:
    def __init__(self, name: str, config: BaseConfig, folder: Path) -> None:
        self._name, self._config, self._folder = name, config, folder
        self._log = folder / "logs" / f"{name}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._writer = ThreadPoolExecutor(1)  # a full pipe blocks this thread, and not the run
        self._retry_at = 0.0

    def start(self) -> None:
        """The process is given every step so far, and sends those that its tracker has missed."""
        settings, history = flatten(as_written(self._config)), read_metrics(self._folder)
        launch = trackers.Launch(str(self._folder), self._config.run.project, settings, history, PATIENCE_S)
        # -P: a user's folder called wandb or mlflow must not pass for the client.
        command = [sys.executable, "-P", trackers.__file__, self._name]
        try:
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
                )
        except OSError as error:
            self._give_up(f"could not start: {error}")
        else:
            self._send(json.dumps(vars(launch)) + "\n")

    def log(self, row: Mapping[str, Any]) -> None:
        if self._process is None:
            if time.monotonic() >= self._retry_at:
                self.start()
        elif self._process.poll() is None:
            self._send(json_line(row))
        else:
            self._give_up(f"failed, and is tried again in {RETRY_S / 60:g} minutes")

    def end_input(self, succeeded: bool) -> None:
        if self._process and self._process.stdin:
            self._send("null\n" if succeeded else "")
            self._writer.submit(self._process.stdin.close)

    def wait(self, deadline: float) -> None:
        try:
            if self._process and self._process.wait(max(0, deadline - time.monotonic())):
                self._give_up("failed")
        except subprocess.TimeoutExpired:
            self._give_up(f"did not finish within {PATIENCE_S:g} s")

    def kill(self) -> None:
        if self._process:
            if self._process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _send(self, text: str) -> None:
        assert self._process and self._process.stdin
        self._writer.submit(self._process.stdin.write, text.encode())
        self._writer.submit(self._process.stdin.flush)

    def _give_up(self, what: str) -> None:
        self.kill()
        self._retry_at = time.monotonic() + RETRY_S
        console.warn(f"the tracker {self._name} {what}. metrics.jsonl has every step. See {self._log}")
