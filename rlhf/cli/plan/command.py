"""`rlhf plan`, most of whose time goes into importing Megatron."""

import gc
import os
import warnings
from pathlib import Path

from rlhf import console
from rlhf.config.schemas import PlanConfig


def plan(config: PlanConfig) -> None:
    gc.disable()  # the imports make a million objects, which each collection would visit
    try:
        with console.noise_to(Path(os.devnull)), warnings.catch_warnings(action="ignore"):
            from rlhf.cli.plan.printing import show_plan
        show_plan(config)
    finally:
        gc.freeze()
        gc.enable()
