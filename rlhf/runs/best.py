"""Which metric says that one step's weights are better than another's."""

from typing import NamedTuple, Self

from rlhf.config.schemas import BaseConfig, Config
from rlhf.config.supervised import SFTConfig


class Criterion(NamedTuple):
    metric: str
    sign: int  # of a change for the better

    @classmethod
    def of(cls, metric: str, mode: str | None = None) -> Self:
        """`mode` is that of `run.best_mode`."""
        is_lower_better = mode == "min" if mode else metric.endswith(("loss", "kl"))
        return cls(metric, -1 if is_lower_better else 1)


def usual_metric(config: BaseConfig) -> str:
    """The default of `run.best_metric`."""
    if isinstance(config, Config):
        return "val/teacher_kl" if config.only_distills else "val/reward"
    return "val/loss" if isinstance(config, SFTConfig) else "val/accuracy"
