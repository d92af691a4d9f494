"""RLHF post-training on Ray, Megatron and vLLM. The public Python API is `__all__`, and nothing else."""

# ruff: noqa: F401

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from rlhf import packages

packages.prefer(ours=True)

if TYPE_CHECKING:
    from models.errors import RunError, UserError
    from rlhf.api import Workers
    from rlhf.cli.evaluate import evaluate
    from rlhf.config.loading import load_config
    from rlhf.plugins.outages import Outage
    from rlhf.ppo import train
    from rlhf.runs.checkpoints import export
    from rlhf.sandbox.box import Sandbox
    from rlhf.supervised.methods import dpo, rm, sft
    from workers.batch import Batch
    from workers.sharded import gathered, load_sharded

# Imported on first use, so that `rlhf --help` and a reward's process do not wait for torch.
_HOMES = {
    "models.errors": ("RunError", "UserError"),
    "rlhf.api": ("Workers",),
    "rlhf.config.loading": ("load_config",),
    "rlhf.cli.evaluate": ("evaluate",),
    "rlhf.plugins.outages": ("Outage",),
    "rlhf.ppo": ("train",),
    "rlhf.runs.checkpoints": ("export",),
    "rlhf.sandbox.box": ("Sandbox",),
    "rlhf.supervised.methods": ("dpo", "rm", "sft"),
    "workers.batch": ("Batch",),
    "workers.sharded": ("gathered", "load_sharded"),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return resolve_name(f"{module}:{name}")
    raise AttributeError(f"module 'rlhf' has no attribute {name!r}")
