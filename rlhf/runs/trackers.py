"""The trackers' own clients, behind one interface. None takes the place of a script's own tracked run."""

import os
import re
import secrets
import time
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from rlhf.config.loading import as_written, flatten
from rlhf.config.schemas import BaseConfig

PATIENCE_S = 60.0  # for all trackers together, at the end of a run
# The clients' reports to their makers. They read these on import.
NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


class Client(Protocol):
    id: str  # by which a later launch goes on with the same tracked run

    def __init__(self, config: BaseConfig, folder: Path, id: str | None, first_step: int) -> None: ...
    def log(self, step: int, metrics: dict[str, float]) -> None: ...
    def finish(self, succeeded: bool) -> None: ...


class TensorBoard:
    def __init__(self, config: BaseConfig, folder: Path, id: str | None, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Readers now forget what an earlier launch wrote from that step on.
        self._writer = SummaryWriter(folder / "tensorboard", purge_step=first_step)
        self.id = "events"

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def finish(self, succeeded: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, config: BaseConfig, folder: Path, id: str | None, first_step: int) -> None:
        import wandb

        self.id = id or secrets.token_hex(8)
        private = wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True)
        private.init_timeout = private.finish_timeout = PATIENCE_S  # Python's exit waits for both
        self._run = wandb.init(
            project=config.run.project,
            name=os.environ.get("WANDB_NAME") or folder.name,
            id=self.id,
            resume="allow",
            reinit="create_new",
            dir=folder,
            config=flatten(as_written(config)),
            settings=private,
        )
        # Its own counter cannot go back, as a run does to its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


class MLflow:
    def __init__(self, config: BaseConfig, folder: Path, id: str | None, first_step: int) -> None:
        # mlflow-skinny 3.18 has no database, and refuses its store of plain files unless told.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        from mlflow import MlflowClient, entities

        uri = os.environ.get("MLFLOW_TRACKING_URI") or (folder / "mlflow").as_uri()
        self._client, self._metric = (client := MlflowClient(uri)), entities.Metric
        self._is_file_store = urlsplit(uri).scheme in ("", "file")
        if id is None:  # a parameter can never change
            known = client.get_experiment_by_name(config.run.project)
            experiment = known.experiment_id if known else client.create_experiment(config.run.project)
            id = client.create_run(experiment, run_name=folder.name).info.run_id
            settings = flatten(as_written(config)).items()
            client.log_batch(
                id, params=[entities.Param(self._allowed(x), str(y)[:6000]) for x, y in settings]
            )
        client.update_run(id, "RUNNING")
        self.id, self._files = id, set(client.get_run(id).data.metrics)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        named = {self._allowed(name): value for name, value in sorted(metrics.items())}
        if self._is_file_store:
            named = {self._file_for(name): value for name, value in named.items()}
        now = int(time.time() * 1000)
        self._client.log_batch(self.id, [self._metric(name, x, now, step) for name, x in named.items()])

    def finish(self, succeeded: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if succeeded else "FAILED")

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
