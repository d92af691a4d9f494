"""`rlhf plan`, without the warnings that Megatron prints on import."""

import os
import warnings
from pathlib import Path

from rlhf import console

with console.noise_to(Path(os.devnull)), warnings.catch_warnings(action="ignore"):
    from rlhf.cli.plan.printing import plan

__all__ = ["plan"]
