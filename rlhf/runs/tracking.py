"""Sending a run's metrics to trackers. Each has a thread of its own, so none can stop or stall the run."""

import json
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from models.errors import UserError
from rlhf import console
from rlhf.config.run import RunSettings
from rlhf.config.schemas import BaseConfig
from rlhf.runs.files import json_line, read_metrics, write_atomically
from rlhf.runs.trackers import CLIENTS, NO_TELEMETRY, PATIENCE_S, Client

RETRY_S = 600.0


def require_clients(settings: RunSettings) -> None:
    for name in settings.trackers:
        if find_spec(name) is None:
            raise UserError(f"run.trackers: {name} is not installed. In a clone, pip install '.[{name}]'")


class Tracking(AbstractContextManager):
    """To be made once the run folder has been rewound."""

    def __init__(self, config: BaseConfig, folder: Path) -> None:
        self._trackers = [_Tracker(name, config, folder) for name in dict.fromkeys(config.run.trackers)]
        for tracker in self._trackers:
            os.environ.update(NO_TELEMETRY)
            tracker.start()

    def log(self, row: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.rows.put(json.loads(json_line(row)))  # as metrics.jsonl has it

    def __exit__(self, error: object, *_: object) -> None:
        deadline = time.monotonic() + PATIENCE_S
        for tracker in self._trackers:
            tracker.outcome.set_result(error is None)
            tracker.rows.put(None)
        for tracker in self._trackers:
            tracker.join(max(0, deadline - time.monotonic()))
            if tracker.is_alive():
                tracker.warn(f"did not finish within {PATIENCE_S:g} s")


class _Tracker(threading.Thread):
    """It begins with the steps in the run folder that its tracker has missed."""

    def __init__(self, name: str, config: BaseConfig, folder: Path) -> None:
        super().__init__(name=name, daemon=True)
        self._config, self._folder, self._bookmark = config, folder, folder / "logs" / f"{name}.json"
        self._client: Client | None = None
        self.outcome: Future[bool] = Future()  # once the run has ended, whether it has succeeded
        if not (history := read_metrics(folder)):  # the run starts over
            self._bookmark.unlink(missing_ok=True)
        self._earlier = json.loads(self._bookmark.read_bytes()) if self._bookmark.exists() else {}
        self.rows: SimpleQueue[dict[str, Any] | None] = SimpleQueue()  # None follows the last
        for row in history:
            if row["step"] > self._earlier.get("step", -1):
                self.rows.put(row)

    def run(self) -> None:
        row = self.rows.get()
        while True:
            try:
                while row is not None:
                    self._send(row)
                    row = self.rows.get()
                if self._client:
                    self._client.finish(self.outcome.result())
                return
            except (Exception, SystemExit) as error:
                again = "" if self.outcome.done() else f", and is tried again in {RETRY_S / 60:g} minutes"
                self.warn(f"failed{again}: {error!r:.500}")
                if wait([self.outcome], RETRY_S).done:
                    return

    def _send(self, row: dict[str, Any]) -> None:
        step, id = row["step"], self._earlier.get("id")
        self._client = self._client or CLIENTS[self.name](self._config, self._folder, id, step)
        self._client.log(step, {name: x for name, x in row.items() if name != "step" and x is not None})
        write_atomically(self._bookmark, json.dumps({"id": self._client.id, "step": step}))

    def warn(self, what: str) -> None:
        console.warn(f"the tracker {self.name} {what}. metrics.jsonl has every step")
