"""The trackers' own clients, and the process in which one of them runs.

Standard input brings lines of JSON: a `Launch`, each step's metrics, and `null` if the run has ended well.
"""

import json
import os
import queue
import re
import secrets
import signal
import sys
import threading
import time
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

# The clients' reports to their makers. They read these on import.
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


@dataclass(frozen=True)
class Launch:
    folder: str  # the run's
    project: str
    settings: dict[str, Any]  # by dotted key
    history: list[dict[str, Any]]  # the steps that the run folder holds
    patience_s: float  # for the client, once the run has ended


class Client(Protocol):
    id: str  # by which a later launch goes on with the same tracked run

    def __init__(self, launch: Launch, id: str | None) -> None: ...
    def log(self, step: int, metrics: dict[str, float]) -> None: ...
    def finish(self, succeeded: bool) -> None: ...


class TensorBoard:
    def __init__(self, launch: Launch, id: str | None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.id, self._event, self._started = "events", Event, False
        self._writer = EventFileWriter(f"{launch.folder}/tensorboard")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        stamp = {"step": step, "wall_time": time.time()}
        if not self._started:  # readers now forget what an earlier launch wrote from this step on
            self._writer.add_event(self._event(session_log={"status": "START"}, **stamp))
            self._started = True
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._writer.add_event(self._event(summary={"value": values}, **stamp))
        self._writer.flush()

    def finish(self, succeeded: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, launch: Launch, id: str | None) -> None:
        import wandb

        self.id = id or secrets.token_hex(8)
        self._run = wandb.init(
            project=launch.project,
            name=os.environ.get("WANDB_NAME") or Path(launch.folder).name,
            id=self.id,
            resume="allow",
            dir=launch.folder,
            config=launch.settings,
            settings=wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True),
        )
        # Its own counter cannot go back, as a run does to its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


class MLflow:
    def __init__(self, launch: Launch, id: str | None) -> None:
        # mlflow-skinny 3.18 has no database, and refuses its store of plain files unless told.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_TRACKING_URI", Path(launch.folder, "mlflow").as_uri())
        import mlflow

        self._mlflow = mlflow
        mlflow.set_experiment(launch.project)
        run = mlflow.start_run(id, run_name=Path(launch.folder).name)
        self.id, self._files = run.info.run_id, set(run.data.metrics)
        self._is_file_store = urlsplit(mlflow.get_tracking_uri()).scheme in ("", "file")
        if id is None:  # a parameter can never change
            for settings in batched(launch.settings.items(), 100):
                mlflow.log_params({self._allowed(key): str(value)[:6000] for key, value in settings})

    def log(self, step: int, metrics: dict[str, float]) -> None:
        named = {self._allowed(name): value for name, value in sorted(metrics.items())}
        if self._is_file_store:
            named = {self._file_for(name): value for name, value in named.items()}
        self._mlflow.log_metrics(named, step)

    def finish(self, succeeded: bool) -> None:
        self._mlflow.end_run("FINISHED" if succeeded else "FAILED")

    def _file_for(self, name: str) -> str:
        """In the file store a name is a path, so `val/reward/math` cannot lie beside `val/reward`.

        The later of two such names gives way: it becomes `val/reward.math`, or `val/reward_`.
        """
        path, *parts = name.split("/")
        for part in parts:
            path += f"{'.' if path in self._files else '/'}{part}"
        while path not in self._files and any(file.startswith(f"{path}/") for file in self._files):
            path += "_"
        self._files.add(path)
        return path

    @staticmethod
    def _allowed(name: str) -> str:
        """MLflow's names are plain relative paths of few kinds of character."""
        parts = re.sub(r"[^/\w.\- ]", "_", name.replace("@", "_at_")).split("/")
        return "/".join(part if part.strip(".") else "_" for part in parts)[:250]


# Each name is also the client's module and the extra that installs it.
CLIENTS: dict[str, type[Client]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


def serve(name: str) -> None:
    os.environ.update(_NO_TELEMETRY)
    lines = open(0, closefd=False)  # noqa: SIM115  # not sys.stdin, whose lock Python takes when it exits
    launch = Launch(**json.loads(lines.readline()))
    rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
    succeeded = threading.Event()

    def receive() -> None:
        try:
            for line in lines:
                succeeded.set() if line == "null\n" else rows.put(json.loads(line))
        finally:
            rows.put(None)
            signal.alarm(int(2 * launch.patience_s) + 1)  # for a run that was killed, and cannot end us

    threading.Thread(target=receive, daemon=True).start()
    bookmark = Path(launch.folder, "logs", f"{name}.json")
    if not launch.history:  # the run starts over
        bookmark.unlink(missing_ok=True)
    before = json.loads(bookmark.read_bytes()) if bookmark.exists() else {}
    client = CLIENTS[name](launch, before.get("id"))
    missed = [row for row in launch.history if row["step"] > before.get("step", -1)]
    for row in chain(missed, iter(rows.get, None)):
        step = row.pop("step")
        client.log(step, {metric: value for metric, value in row.items() if value is not None})
        (partial := bookmark.with_suffix(".partial")).write_text(json.dumps({"id": client.id, "step": step}))
        partial.replace(bookmark)
    client.finish(succeeded.is_set())


if __name__ == "__main__":
    serve(sys.argv[1])
