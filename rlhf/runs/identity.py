"""What makes a run the same run, so that a resume notices when it no longer is."""

import hashlib
from collections.abc import Mapping
from typing import Any

from models.errors import UserError
from rlhf.config.loading import flatten, within
from rlhf.config.schemas import BaseConfig

# Layout, memory, logging, length and patience: none changes a result.
_FREE = (
    *("parallel", "cluster", "batch.micro_tokens", "rollout.tp", "rollout.engine", "run", "val.shown"),
    *("reward.processes", "reward.concurrency", "reward.timeout_s", "reward.max_failed", "reward.headers"),
)


def identity_of(config: BaseConfig, contents: Mapping[str, str]) -> dict[str, Any]:
    """`contents` has fingerprints, which stand in for the paths of models and data.

    Defaults are left out, so a key that a later release adds makes no difference.
    """
    identity = {}
    for key, value in flatten(config.model_dump(mode="json", exclude_defaults=True)).items():
        if value != {} and (key == "run.seed" or not any(within(key, free) for free in _FREE)):
            secret = any(within(key, written) for written in config._written)
            identity[key] = f"sha256:{hashlib.sha256(repr(value).encode()).hexdigest()}" if secret else value
    return identity | {key: f"sha256:{digest}" for key, digest in contents.items()}


def require_same(stored: Mapping[str, Any], current: Mapping[str, Any], allowed: list[str]) -> None:
    def shown(identity: Mapping[str, Any], key: str) -> str:
        return repr(identity[key]) if key in identity else "the default"

    changed = {key: (shown(stored, key), shown(current, key)) for key in sorted({*stored, *current})}
    changed = {key: pair for key, pair in changed.items() if pair[0] != pair[1]}
    refused = [key for key in changed if not any(within(key, section) for section in allowed)]
    if refused:
        lines = [
            f"  {key} has other content"
            if "sha256:" in str(changed[key])
            else "  {} was {}, and is now {}".format(key, *changed[key])
            for key in refused
        ]
        raise UserError(
            "\n".join(["run.dir holds a run with other settings:", *lines])
            + f"\nTo go on with the change, add 'run.allow_changes=[{','.join([*allowed, *refused])}]'. "
            "For a new run, choose another run.dir, if you like with run.fork_from."
        )
