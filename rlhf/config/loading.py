"""From Hydra's files and overrides to checked settings."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import product
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError

from models.errors import UserError
from models.settings import Settings
from rlhf.config import verl_keys
from rlhf.config.migrations import RENAMED
from rlhf.config.run import NEED_VALIDATION
from rlhf.config.schemas import BaseConfig, Config, EvalConfig, PlanConfig, ScoreConfig
from rlhf.config.supervised import DPOConfig, RMConfig, SFTConfig
from rlhf.packages import ROOT
from rlhf.secrets import learn, masked, redacting_errors, stands_for_a_credential

BUNDLED = ROOT / "configs"
SCHEMAS: dict[str, type[BaseConfig]] = {  # by command
    "train": Config,
    "check": Config,
    "plan": PlanConfig,
    "score": ScoreConfig,
    "eval": EvalConfig,
    "sft": SFTConfig,
    "rm": RMConfig,
    "dpo": DPOConfig,
}
_GROUP = "algorithm"
# Whether these have an effect shows only once a script has given its reward, validation rows and callbacks.
_AWAITING_OBJECTS = ("reward", "sandbox", "data.max_val_rows", *NEED_VALIDATION)
_PROSE_KEYS = ("data.prompt_template", "data.system_prompt", "teacher.prompt_template")
_LATEX_WITH_N = "ne|neq|neg|nu|ni|not|notin|nabla|nmid|nleq|ngeq|nexists|newline|nonumber|nsubseteq|norm"
_BACKSLASH_N = re.compile(rf"\\(?!({_LATEX_WITH_N})(?![A-Za-z]))n")
_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")  # an odd number of backslashes makes it text

OmegaConf.register_new_resolver("bundled", lambda name: str(BUNDLED / name), replace=True)


def load_config(
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    command: str = "train",
    name: str | None = None,
    folder: str | None = None,
) -> Any:
    """The settings of `rlhf COMMAND [--config-name NAME] [--config-dir FOLDER] OVERRIDES`.

    In a mapping of overrides, keys may be dotted or nested.
    """
    if command not in SCHEMAS:
        raise UserError(f"command must be one of {', '.join(SCHEMAS)}, not {command!r}")
    if isinstance(overrides, Mapping):
        overrides = list(_as_overrides(overrides, keys_of(SCHEMAS[command])))
    takes_objects = command in ("train", "sft", "rm", "dpo")
    config = load(SCHEMAS[command], overrides, name, folder, complete=not takes_objects)
    require_effect(config, but=_AWAITING_OBJECTS)
    return config


def _as_overrides(tree: Mapping[str, Any], keys: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """In a setting that is a mapping, a name such as `openai/gsm8k` can only be written within braces."""
    for name, value in tree.items():
        key, inner = f"{prefix}{name}", value if isinstance(value, Mapping) else {}
        if inner and (not within(key, *keys) or all(str(each).isidentifier() for each in inner)):
            yield from _as_overrides(inner, keys, f"{key}.")
        else:
            yield format_override(key, value)


@redacting_errors()
def load[Schema: BaseConfig](
    schema: type[Schema],
    overrides: Sequence[str],
    name: str | None = None,
    folder: str | None = None,
    beneath: Callable[[Any], Mapping[str, Any]] | None = None,
    complete: bool = True,
) -> Schema:
    """Compose and check the settings. If they are `complete`, nothing will be added to them later.

    `beneath` is given the user's settings, and returns others that lie beneath them.
    """
    typed = {parse_override(override).key_or_group: override for override in overrides}
    for key in typed:
        _require_known(key, schema)
    for key in typed.keys() & _PROSE_KEYS:
        if _BACKSLASH_N.search(typed[key]):
            raise UserError(
                f"{key}: on the command line \\n is a backslash and an n, not a line break. Type the line "
                f"break itself inside the quotes, or put the text in a file and give {key}=FILE"
            )
    try:
        tree: Any = _compose(overrides, name or "default", folder)
        if beneath:
            tree = OmegaConf.merge(beneath(OmegaConf.to_container(tree)), tree)
        written: Any = OmegaConf.to_container(tree)
        values: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is required, by the preset or the file of settings") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        reason = str(error.__cause__ or error).split("\nConfig search path")[0].strip()
        raise UserError(f"cannot compose the settings: {reason}") from None
    # An interpolation may also lead to the environment by way of another key.
    sources = flatten(written) if "oc.env" in str(written) else {}
    from_environment = {key: value for key, value in sources.items() if _INTERPOLATION.search(str(value))}
    learn(
        values,
        (each for key, each in flatten(values).items() if key in from_environment and within(key, "reward")),
    )
    for key, value in flatten(values).items():
        _require_known(key, schema)
        if stands_for_a_credential(key, value):
            raise UserError(f"{key} is masked. Give the secret itself, or '{key}=${{oc.env:NAME}}'")
    try:
        config = schema.model_validate({"model": {}, "data": {}} | values)
    except ValidationError as error:
        raise UserError("\n".join(dict(_explain(error, schema)).values())) from None

    config._written = from_environment
    config._typed = [key for key, override in typed.items() if not override.startswith("~")]
    if complete:
        require_complete(config)
    return config


def require_complete(config: BaseConfig) -> None:
    """The checks that must wait until a script has added its objects."""
    config.require_inputs()
    require_effect(config)


def require_effect(config: BaseConfig, but: tuple[str, ...] = ()) -> None:
    """Refuse the overrides that the other settings leave without effect."""
    refused = {
        key: f"{key} would have no effect: {reason}. Leave it out."
        for idle, reason in config.idle_keys().items()
        for key in config._typed
        if within(key, idle) and not within(key, *but)
    }
    if refused:
        raise UserError("\n".join(refused.values()))


def flatten(tree: Mapping[str, Any], prefix: str = "", whole: Container[str] = ()) -> dict[str, Any]:
    """The values by dotted key. A mapping under one of the keys in `whole` stays a mapping."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_nested = isinstance(value, Mapping) and value and key not in whole
        flat |= flatten(value, f"{key}.", whole) if is_nested else {key: value}
    return flat


def unflatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        parent = tree
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return tree


def within(key: str, *sections: str) -> bool:
    """Whether the key is one of these, or lies in one of them."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def as_written(config: BaseConfig) -> dict[str, Any]:
    """Every setting, with credentials masked and those from the environment left unresolved."""

    def unresolved(key: str, value: Any) -> Any:
        if key in config._written or not isinstance(value, dict):
            return config._written.get(key, value)
        return {name: unresolved(f"{key}.{name}", each) for name, each in value.items()}

    return masked({name: unresolved(name, each) for name, each in config.model_dump(mode="json").items()})


def keys_of(schema: type[Settings]) -> dict[str, Any]:
    """Each key's pydantic field."""
    keys: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            keys |= {f"{name}.{key}": inner for key, inner in keys_of(field.annotation).items()}
        else:
            keys[name] = field
    return keys


ALL_KEYS = {key: field for schema in SCHEMAS.values() for key, field in keys_of(schema).items()}


def format_override(key: str, value: Any) -> str:
    """As Hydra reads it back. The shell needs quotes of its own."""
    return f"{key}={_literal(value, key)}"


def _literal(value: Any, key: str) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_literal(each, key) for each in value)}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_literal(each, key)}" for name, each in value.items()) + "}"
    if isinstance(value, Real | None):
        return "null" if value is None else str(value).lower()
    if not isinstance(value, str | PathLike):
        raise UserError(
            f"{key}: a setting cannot be a {type(value).__name__}. Give functions, rows and callbacks to "
            "rlhf.train, as reward=, data= and callbacks="
        )
    value = fspath(value)
    is_plain = re.fullmatch(r"[\w/.:@+-]+", value, re.ASCII) and parse_override(f"_={value}").value() == value
    return value if is_plain else QuotedString(value, Quote.double).with_quotes()


@cache  # Hydra's parser takes a millisecond
def parse_override(override: str) -> Override:
    """An override that has one value."""
    if (parsed := parse_sweep(override)).is_sweep_override():
        raise UserError(
            f"{_shown(override)}: write a list as [a,b], and quote a text that holds commas. "
            "For a run with each value, add --multirun"
        )
    return parsed


def parse_sweep(override: str) -> Override:
    """An override that may have several values."""
    key, equals, _ = override.partition("=")
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        cure = f"quote the value for Hydra too, as in \"{key}='...'\"" if equals else "write key=value"
        if equals and "/" in key:
            section, _, name = key.rpartition(".")
            cure = f'put such a name in braces, as in "{section}={{{name}:...}}"'
        raise UserError(f"cannot read the override {_shown(override)!r}: {cure}") from None


def _shown(override: str) -> str:
    """Text that cannot be parsed cannot be searched for credentials either."""
    key, equals, text = override.partition("=")
    return f"{key}=..." if equals and "reward" in key else f"{key}{equals}{masked(text, key)}"


def _require_known(key: str, schema: type[BaseConfig]) -> None:
    keys = keys_of(schema)
    if key in schema.model_fields or key in keys:
        return
    if any(within(key, known) and "dict" in str(field.annotation) for known, field in keys.items()):
        return
    if key in RENAMED:
        raise UserError(f"{key} is now called {RENAMED[key]}")
    if advice := verl_keys.answer(key):
        raise UserError(advice)
    same_word = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    near = get_close_matches(key, keys, 1, 0.8) or same_word[:3]
    guess = f" Did you mean {' or '.join(near)}?" if near else ""
    section = key.rpartition(".")[0]
    own = [known.removeprefix(f"{section}.") for known in keys if within(known, section)]
    listing = (
        f"{section} has {', '.join(own)}" if own else f"The sections are {', '.join(schema.model_fields)}"
    )
    raise UserError(f"{key} is not a key.{guess} {listing}. Keys of your own go under user.")


def _compose(overrides: Sequence[str], name: str, folder: str | None) -> DictConfig:
    folders = [BUNDLED]
    if folder is not None:
        if not Path(folder).is_dir():
            raise UserError(f"--config-dir: there is no folder {folder}")
        folders.insert(0, Path(folder).resolve())
    files = [name] if name.endswith((".yaml", ".yml")) else [f"{name}.yaml", f"{name}.yml"]
    for home, file in product(folders, files):
        if (home / file).is_file():
            return _compose_file(overrides, Path(file), home, folders)
    names = sorted({file.stem for each in folders for file in each.glob("*.y*ml")})
    raise UserError(f"--config-name: there is no {files[0]}. There are: {', '.join(names)}")


def _compose_file(overrides: Sequence[str], file: Path, home: Path, folders: list[Path]) -> DictConfig:
    # Its subfolder decides where Hydra puts a file's keys. A path that leads elsewhere has none.
    if file.is_absolute() or ".." in file.parts:
        home, file = (home / file).parent.resolve(), Path(file.name)
    stem = str(file.with_suffix(""))
    search = format_override("hydra.searchpath", [f"file://{x}" for x in dict.fromkeys([home, *folders])])

    # The schema, not the file, says which keys exist, so Hydra may add any.
    presets = [each for each in overrides if parse_override(each).key_or_group == _GROUP]
    choices = [each.lstrip("+") for each in presets]
    values = [
        each if each[0] == "~" else "++" + each.lstrip("+") for each in overrides if each not in presets
    ]
    with TemporaryDirectory() as links, initialize_config_dir(links, version_base="1.3"):
        link = Path(links, f"{stem}.yaml")  # Hydra 1.3 reads no other ending
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(home / file)
        if choices and not _chooses_a_preset(stem, search):
            choices.append(f"+{choices[-1]}")
        return compose(stem, [search, *choices[-1:], *values])


def _chooses_a_preset(stem: str, search: str) -> bool:
    """Whether the file's `defaults:` list has one. Hydra replaces and adds a choice by different syntax."""
    try:
        compose(stem, [search, f"{_GROUP}=ppo"])
    except ConfigCompositionException:
        return False
    return True


def _explain(error: ValidationError, schema: type[BaseConfig]) -> Iterator[tuple[str, str]]:
    """A key and its line for each fault. A union reports one for each of its members."""
    for fault in reversed(error.errors()):
        key = ".".join(map(str, fault["loc"][:3]))
        key = key if key in keys_of(schema) else ".".join(map(str, fault["loc"][:2]))
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing" and len(fault["loc"]) == 2:
            yield key, f"{key} is required. {keys_of(schema)[key].description}"
        elif fault["type"] == "model_type":
            cure = (
                "choose it in the file's `defaults:` list"
                if key == _GROUP
                else f"set keys as {key}.NAME=VALUE"
            )
            yield key, f"{key} is a section, not a value: {cure}"
        elif isinstance(fault["input"], dict) and fault["type"] == "value_error":  # it names its own keys
            yield key, f"{key}: {message}" if key else message
        else:
            yield key, f"{key}: {message}, not {masked(fault['input'], key)!r:.80}"
