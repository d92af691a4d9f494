"""verl's overrides, and what has become of each while the rules run."""

import re
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from models.errors import UserError
from rlhf.config.loading import flatten, parse_override
from rlhf.config.verl_keys import AUTOMODEL_DEFAULTS, KNOWN, SFT_DEFAULTS, current_spelling

type Verdict = Literal["translated", "not needed here", "unsupported"]

_COMMANDS = {  # ours, for each of verl's scripts
    "train": r"(verl\.|recipe\.(fully_async|one_step_off))[\w.]*main(_ppo\w*)?",
    "sft": r"verl\.trainer\.sft_trainer(_ray)?",
    "eval": r"verl\.trainer\.main_generation_server",
}
_SCRIPT = re.compile("|".join(_COMMANDS.values()))
_LAUNCHER = re.compile(rf"(.*/)?python[\d.]*|-[mu]|{_SCRIPT.pattern}|[A-Z][A-Z\d_]*=.*|\s*")
_TORCHRUN = {"trainer.nnodes": "--nnodes", "trainer.n_gpus_per_node": "--nproc[-_]per[-_]node"}
_CONFIGS = re.compile(r"(fully_async_|one_step_off_)?ppo_(megatron_)?trainer(\.yaml)?")
_RECIPES = {"fully_async": "async_training.partial_rollout=True", "one_step_off": "rollout.nnodes=1"}
_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool, "True or False"),
    int: (int | float, "a number"),
    float: (int | float, "a number"),
}


class Translation:
    def __init__(self, arguments: Sequence[str]) -> None:
        scripts = (name for name in _COMMANDS for each in arguments if re.fullmatch(_COMMANDS[name], each))
        self.command = next(scripts, "train")
        sft = self.command == "sft"
        self.given: dict[str, Any] = {}
        self.spelling: dict[str, str] = {}  # as the user had each key
        for override in map(parse_override, _overrides(_without_launcher(arguments))):
            for key, each in flatten({override.key_or_group: override.value()}).items():
                self.given[current_spelling(key, sft)], self.spelling[current_spelling(key, sft)] = each, key
        self.defaults = {key: default for key, (_, default) in KNOWN.items()} | (SFT_DEFAULTS if sft else {})
        if sft and self.given.get("optim") == "automodel":
            self.defaults |= AUTOMODEL_DEFAULTS
        self.ours: dict[str, Any] = {}
        self.sources: dict[str, tuple[str, ...]] = {}  # for each of ours, the keys that decided it
        self.verdicts: dict[str, tuple[Verdict, str]] = {}  # of keys that decide none of ours
        self.notes: list[str] = []
        self.epoch_steps: int | None = None  # known once the rows are counted

    def __getitem__(self, key: str) -> Any:
        """The value that verl would use."""
        default = self.defaults.get(key)
        value = self._resolved(self.given.get(key, default), (key,))
        if value is None:
            return None if isinstance(default, str) else default
        kind, words = _KINDS.get(int if key.endswith("_steps") else type(default), (object, ""))
        if not isinstance(value, kind):
            raise UserError(f"{key} must be {words}, not {value!r}")
        return value

    def _resolved(self, value: Any, through: tuple[str, ...]) -> Any:
        """`${another.key}` is looked up, and `${oc.env:NAME}` is left for the run."""

        def lookup(match: re.Match[str]) -> Any:
            key = current_spelling(match[1], self.command == "sft")
            if key in through or (key not in self.given and key not in self.defaults):
                raise UserError(f"{through[0]}: cannot resolve {match[0]}; write the value itself")
            return self._resolved((self.defaults | self.given)[key], (*through, key))

        if not isinstance(value, str):
            return [self._resolved(each, through) for each in value] if isinstance(value, list) else value
        reference = re.compile(r"\$\{([\w.]+)\}")
        whole = reference.fullmatch(value)
        return lookup(whole) if whole else reference.sub(lambda match: str(lookup(match)), value)

    def put(self, key: str, value: Any, *sources: str) -> None:
        self.ours[key], self.sources[key] = value, sources

    def drop(self, reason: str, *keys: str) -> None:
        """Take these of ours back. The keys that decided nothing else are not needed, for this reason."""
        for key in keys:
            self.ours.pop(key, None)
            for source in self.sources.pop(key, ()):
                if not self.targets(source):
                    self.verdicts.setdefault(source, ("not needed here", reason))

    def targets(self, key: str) -> list[str]:
        """Ours that a key of verl's decided."""
        return [ours for ours, sources in self.sources.items() if key in sources]

    def choose(self, key: str, source: str, choices: Mapping[Any, Any]) -> None:
        """A value without a counterpart is unsupported, and verl's default takes its place."""
        if str(self[source]) not in choices:
            self.unsupported(f"there is no {self[source]} here, only {', '.join(choices)}", source)
        self.put(key, choices.get(str(self[source]), choices[self.defaults[source]]), source)

    def not_needed(self, reason: str, *keys: str) -> None:
        self.verdicts |= dict.fromkeys(keys, ("not needed here", reason))

    def unsupported(self, reason: str, *keys: str) -> None:
        self.verdicts |= dict.fromkeys(keys, ("unsupported", reason))


def _without_launcher(arguments: Sequence[str]) -> list[str]:
    """Leave out what starts verl's script, such as `uv run` or `torchrun`, but keep torchrun's GPU count."""
    start = next((at for at, each in enumerate(arguments) if _SCRIPT.fullmatch(each)), 0)
    if not start and "-m" in arguments[:-1]:
        module = arguments[arguments.index("-m") + 1]
        raise UserError(f"the script {module} is unsupported. To translate its overrides, give them alone")
    launcher = " ".join(arguments[:start])
    counts = {key: re.search(rf"{option}[= ](\d+)( |$)", launcher) for key, option in _TORCHRUN.items()}
    overrides = [each for each in arguments[:start] if re.match(r"\+*\w+\.[\w.]+=", each)]
    return [*overrides, *arguments[start:], *(f"{key}={count[1]}" for key, count in counts.items() if count)]


def _overrides(arguments: Sequence[str]) -> list[str]:
    """A whole pasted command will do, as long as it starts from one of verl's own configs."""
    parser = ArgumentParser("rlhf from-verl", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-name", "-cn", default="ppo_trainer")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd")
    options, rest = parser.parse_known_args(arguments)
    if not _CONFIGS.fullmatch(options.config_name):
        raise UserError(f"--config-name: {options.config_name} is not read; give its settings as overrides")
    # A recipe's script or config shows in one of its defaults, which the user's own keys replace.
    names = " ".join([options.config_name, *filter(_SCRIPT.fullmatch, rest)])
    defaults = [default for recipe, default in _RECIPES.items() if recipe in names]
    return defaults + [each.strip() for each in rest if not _LAUNCHER.fullmatch(each)]
