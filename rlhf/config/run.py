"""The `run.*` keys."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from models.settings import Settings
from rlhf.config.data import Entry, Name

NEED_VALIDATION = ("val", "run.eval_every", "run.keep_best", "run.best_metric", "run.best_mode")


class RunSettings(Settings):
    dir: str | None = Field(None, min_length=1)
    """The run folder, a path or a URL such as `s3://bucket/run`. The same command with the same folder
    resumes. By default a new one in `runs/`."""
    steps: PositiveInt | None = None
    """The run's length in steps. A larger number continues a finished run."""
    epochs: PositiveFloat | None = None
    """The run's length in passes over the data, in place of `run.steps`. With neither, one epoch."""
    seed: NonNegativeInt = 0
    """Decides the order of the data and every sample."""
    save_every: NonNegativeInt = 0
    """Save a checkpoint every so many steps; 0 is never. The last step is always saved."""
    save_minutes: PositiveFloat = 30
    """Save a checkpoint when the last one is this old."""
    keep: PositiveInt = 2
    """How many checkpoints are kept."""
    eval_every: NonNegativeInt = 0
    """Validate every so many steps. Before the first step and after the last, validation always runs."""
    export_every: NonNegativeInt = 0
    """Keep the weights of every so many steps in `exports/`; 0 is never."""
    keep_best: bool = False
    """Keep the weights with the best validation result in `best/`."""
    best_metric: str | None = Field(None, pattern="^val/")
    """The metric of validation that ranks steps, for `best/` and the report. By default `val/reward`;
    `val/loss` in `sft`, `val/accuracy` in `rm` and `dpo`, and `val/teacher_kl` in pure distillation."""
    best_mode: Literal["max", "min"] | None = None
    """Which end of that metric is best. By default `min` if its name ends in `loss` or `kl`, else `max`."""
    logged_samples: NonNegativeInt = 32
    """How many samples of each step are written to `samples/`."""
    samples_mb: PositiveFloat = 256
    """The cap on `samples/` in MiB. Beyond it the oldest steps go, except the first."""
    keep_batches: NonNegativeInt | None = None
    """How many of the last steps' batches `batches/` keeps for `rlhf replay`; 0 is none. By default those
    since the oldest checkpoint."""
    batches_mb: PositiveFloat = 4096
    """The cap on `batches/` in MiB. Beyond it the oldest go."""
    callbacks: Name | list[Entry] = []
    """`file.py:Name` or `package.module:Name` of a callback's class, or a list of them."""
    allow_changes: list[str] = []
    """Keys, or sections, that may differ from the checkpoint's when the run resumes."""
    fork_from: str | None = None
    """A checkpoint whose weights and optimizer state start this new run, at step 1."""
    resume_from: str | None = None
    """A checkpoint of another run that this one goes on from, at the checkpoint's own step."""
    max_restarts: NonNegativeInt = 3
    """How often the workers are rebuilt after one has died, without a new checkpoint in between."""
    profile: PositiveInt | None = None
    """A step to trace on rank 0, into `trace_step_N.json` for Perfetto."""
    silence: list[Literal["equal_rewards", "truncated", "sampler_gap", "entropy"]] = []
    """Warnings not to give, because the run shows that symptom on purpose."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Where the metrics go besides `metrics.jsonl`. Each needs the extra of its name."""
    project: str = Field("rlhf", min_length=1)
    """The project in Weights & Biases, and the experiment in MLflow. A run is named after its folder."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("run.steps and run.epochs both give the length; set one of them to null")
        if self.fork_from and self.resume_from:
            raise ValueError("run.fork_from and run.resume_from exclude each other; set one of them to null")
        return self

    @property
    def callback_entries(self) -> list[Entry]:
        return [self.callbacks] if isinstance(self.callbacks, str) else self.callbacks

    def rows_to_draw(self, rows: int) -> int:
        """Of a data set of so many rows, for a run whose length is in epochs."""
        return math.ceil((self.epochs or 1) * rows)

    def idle_keys(self) -> dict[str, str]:
        used = {"wandb", "mlflow"} & set(self.trackers)
        idle = {} if used else {"project": "run.trackers has neither wandb nor mlflow"}
        return idle | ({"batches_mb": "run.keep_batches is 0"} if self.keep_batches == 0 else {})
