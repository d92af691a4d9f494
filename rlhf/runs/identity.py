"""What makes a run the same run, so that a resume notices when it no longer is."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from models.errors import UserError
from models.files import hub
from rlhf import console
from rlhf.config.loading import as_written, flatten, format_override, keys_of, within
from rlhf.config.migrations import EARLIER_DEFAULTS, migrated
from rlhf.config.schemas import BaseConfig
from rlhf.runs import user_code
from rlhf.secrets import MASK, masked

# Layout, memory, logging, length and patience: none changes a result.
_FREE = (
    *("parallel", "cluster", "batch.micro_tokens", "rollout.tp", "rollout.engine", "run", "val.shown"),
    *("critic.parallel", "reference.parallel", "teacher.parallel"),
    *("reward.processes", "reward.concurrency", "reward.timeout_s", "reward.max_failed", "reward.headers"),
    *("reward.retry_s", "reward.judge.url", "sandbox.backend", "sandbox.concurrency"),
    *("reward.python", "reward.resources", "agent.python", "agent.resources"),
    *("rollout.workers", "agent.processes", "agent.concurrency", "agent.timeout_s"),
)
CODE, PATHS, COMMITS = "code", "paths", "commits"  # stored beside the settings; release 0.1 had none
DEFAULT = "the default"


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any
    cause: Literal["settings", "edit", "release"] = "settings"  # only the first needs `run.allow_changes`
    file: str | None = None  # that was edited

    def touches(self, sections: Iterable[str]) -> bool:
        return within(self.key, *sections)

    def __str__(self) -> str:
        if self.cause == "edit":
            return f"{self.key}: {self.file} has been edited"
        if self.cause == "release":
            return f"{self.key} has other tokens, as this release renders its conversations"
        if "sha256:" in f"{self.before}{self.after}":
            return f"{self.key} has other content"
        before, after = (each if each == DEFAULT else repr(each) for each in (self.before, self.after))
        return f"{self.key} was {before}, and is now {after}"


class Identity:
    def __init__(
        self,
        config: BaseConfig,
        contents: Mapping[str, str],
        earlier_contents: Mapping[str, str | None] = {},
    ) -> None:
        """`contents` has fingerprints, which stand in for the paths of models and data.

        `earlier_contents` has those that release 0.1 may have taken instead, or None for one that is unknown.

        Defaults are left out, so a key that a later release adds makes no difference. So are credentials.
        """
        settings = {
            key: value
            for key, value in flatten(config.model_dump(mode="json", exclude_defaults=True)).items()
            if value != {} and (key in ("run.seed", "run.callbacks") or not within(key, *_FREE))
        }
        fields = keys_of(type(config))
        self._new_defaults = {
            key: fields[key].default
            for key, earlier in EARLIER_DEFAULTS.items()
            if key in fields and fields[key].default != earlier
        }
        settings = self._new_defaults | settings  # these are stored even at their default

        def digested(values: dict[str, Any]) -> dict[str, Any]:
            """What came from the environment is stored as a digest."""
            hidden = [key for key in values if within(key, *config._written)]
            digests = {key: hashlib.sha256(repr(values[key]).encode()).hexdigest() for key in hidden}
            return values | {key: f"sha256:{each}" for key, each in {**digests, **contents}.items()}

        self._settings = digested(_without_credentials(settings))
        self._in_format_1 = digested(settings)  # which kept credentials
        self._earlier_contents = earlier_contents
        written = flatten(as_written(config))
        self.stored: dict[str, Any] = self._settings | {
            CODE: user_code.digests(config),
            PATHS: {key: written[key] for key in contents if key in written},
            COMMITS: hub_commits(config),
        }

    def changes(self, stored: Mapping[str, Any]) -> list[Change]:
        """How this launch differs from the one that has stored its identity."""
        settings = {key: EARLIER_DEFAULTS[key] for key in self._new_defaults}
        settings |= {
            key: value for key, value in migrated(stored).items() if key not in (CODE, PATHS, COMMITS)
        }
        earlier = {} if PATHS in stored else self._earlier_contents
        unchanged = {key for key, value in self._in_format_1.items() if settings.get(key, MASK) == value}
        unchanged |= {key for key, digest in earlier.items() if settings.get(key) == f"sha256:{digest}"}
        before, now = (
            _without_credentials({key: value for key, value in each.items() if key not in unchanged})
            for each in (settings, self._settings)
        )
        retokenised = {key for key, digest in earlier.items() if digest is None}
        changes = [
            Change(
                key,
                _with_path(key, before, stored),
                _with_path(key, now, self.stored),
                "release" if key in retokenised else "settings",
            )
            for key in sorted({*before, *now})
            if before.get(key, DEFAULT) != now.get(key, DEFAULT)
        ]
        return changes + [
            Change(key, digest, self.stored[CODE][key][file], "edit", file)
            for key, files in stored.get(CODE, {}).items()
            for file, digest in files.items()
            if self.stored[CODE].get(key, {}).get(file, digest) != digest
        ]

    def require_same(self, stored: Mapping[str, Any], allowed: list[str]) -> None:
        if refused := [
            each for each in self.changes(stored) if each.cause == "settings" and not each.touches(allowed)
        ]:
            keys = ",".join([*allowed, *(each.key for each in refused)])
            raise UserError(
                "\n  ".join(["the checkpoint was saved with other settings:", *map(str, refused)])
                + f"\nTo go on with the change, add 'run.allow_changes=[{keys}]'. "
                "For a new run, choose another run.dir, if you like with run.fork_from."
            )


def with_earlier_defaults[Config: BaseConfig](config: Config, stored: Mapping[str, Any]) -> Config:
    """A run keeps the defaults that it began with, so that the same command gives the same results."""
    for key, value in EARLIER_DEFAULTS.items():
        name, _, field = key.partition(".")
        section = getattr(config, name, None)
        if not section or field in section.model_fields_set:
            continue
        if stored.get(key, value) == value != getattr(section, field):
            config = config.replaced({key: value})
            console.warn(
                f"this run keeps {format_override(key, value)}, as it began. For today's default, add "
                f"{format_override(key, getattr(section, field))} 'run.allow_changes=[{key}]'"
            )
    return config


def hub_commits(config: BaseConfig) -> dict[str, str]:
    """The commit of each model on the hub that the settings name."""
    values = flatten(config.model_dump(mode="json")).values()
    return {name: commit for name, commit in hub.COMMITS.items() if name in values}


def _without_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in masked(settings).items() if value != MASK}


def _with_path(key: str, settings: Mapping[str, Any], identity: Mapping[str, Any]) -> Any:
    """The key's value. A fingerprint comes with the path that it was taken of."""
    path = identity.get(PATHS, {}).get(key)
    return f"{path} ({settings[key]})" if path and key in settings else settings.get(key, DEFAULT)
