"""What makes a run the same run, so that a resume notices when it no longer is."""

import hashlib
from collections.abc import Mapping
from typing import Any

from models.errors import UserError
from rlhf.config.loading import flatten, within
from rlhf.config.schemas import BaseConfig
from rlhf.secrets import MASK, masked

# Layout, memory, logging, length and patience: none changes a result.
_FREE = (
    *("parallel", "cluster", "batch.micro_tokens", "rollout.tp", "rollout.engine", "run", "val.shown"),
    *("reward.processes", "reward.concurrency", "reward.timeout_s", "reward.max_failed", "reward.headers"),
    "reward.judge.url",
    *("rollout.workers", "agent.processes", "agent.concurrency", "agent.timeout_s"),
)


class Identity:
    def __init__(self, config: BaseConfig, contents: Mapping[str, str]) -> None:
        """`contents` has fingerprints, which stand in for the paths of models and data.

        Defaults are left out, so a key that a later release adds makes no difference. So are credentials.
        """
        settings = {
            key: value
            for key, value in flatten(config.model_dump(mode="json", exclude_defaults=True)).items()
            if value != {}
            and (key in ("run.seed", "run.callbacks") or not any(within(key, free) for free in _FREE))
        }

        def digested(values: dict[str, Any]) -> dict[str, Any]:
            """What came from the environment is stored as a digest."""
            hidden = [key for key in values if any(within(key, each) for each in config._written)]
            digests = {key: hashlib.sha256(repr(values[key]).encode()).hexdigest() for key in hidden}
            return values | {key: f"sha256:{each}" for key, each in {**digests, **contents}.items()}

        self.stored = digested(_without_credentials(settings))
        self._in_format_1 = digested(settings)  # which kept credentials

    def require_same(self, stored: Mapping[str, Any], allowed: list[str]) -> None:
        unchanged = {key for key, value in self._in_format_1.items() if stored.get(key, MASK) == value}
        before, now = (
            _without_credentials({key: value for key, value in each.items() if key not in unchanged})
            for each in (stored, self.stored)
        )
        _require_same(before, now, allowed)


def _without_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in masked(settings).items() if value != MASK}


def _require_same(stored: Mapping[str, Any], current: Mapping[str, Any], allowed: list[str]) -> None:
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
