"""Taking a command's settings from a run folder."""

import re
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import storage
from rlhf.cli.trust import REFERENCE, require_trust
from rlhf.config.loading import ALL_KEYS, flatten, keys_of, unflatten, within
from rlhf.config.python_object import PREFIX
from rlhf.config.schemas import EvalConfig
from rlhf.runs.files import by_step, read_settings
from rlhf.runs.lock import is_run_folder
from rlhf.secrets import masked

_FOR_SCORING = ("model.path", "rollout.max_response_tokens", "data", "reward", "sandbox", "user")
_ONLY_FOR_TRAINING = (
    *("model.path", "model.lora", "data.train", "data.weights", "run"),
    *("algorithm", "actor", "critic", "reference", "teacher"),
)
_MASKED = re.compile(r"(?<![\w*])\*\*\*(?![\w*])")


def run_holding(file: str) -> Path | None:
    """The run among whose samples this file lies."""
    samples = storage.path_of(file, "FILE").parent
    return samples.parent if samples.name == "samples" and is_run_folder(samples.parent) else None


def to_score(run: Path, trusted: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The run's settings that `rlhf score` puts beneath the `given` ones."""
    stored = {key: value for key, value in stored_settings(run).items() if within(key, *_FOR_SCORING)}
    if "reward.fn" not in stored:
        raise UserError(f"{run / 'config.yaml'} holds no settings of an RL run")
    stored |= {key: None for key in ("data.train", "data.val") if _is_python_object(stored.get(key))}
    return as_tree(inherited_settings(stored, given, run, trusted))


def to_resume(
    place: str, command: str, has_preset: bool, trusted: bool, given: dict[str, Any]
) -> dict[str, Any]:
    """The settings beneath the `given` ones for `--resume`, whose `place` is a run or a checkpoint in one."""
    run, inside = _run_around(place, "--resume")
    stored, named = stored_settings(run), flatten(given)
    if (its_own := command_of(stored)) != command:
        raise UserError(f"--resume: {run} is a run of rlhf {its_own}, and not of rlhf {command}")
    left_out = ["run.dir", "run.allow_changes", *["algorithm"] * has_preset]
    left_out += ["run.steps", "run.epochs"] if named.get("run.steps") or named.get("run.epochs") else []
    places = {"run.dir": str(run)}
    if inside or storage.path_of(named.get("run.dir") or run, "run.dir") != run:  # the run stays as it is
        if inside and inside.parent.name != "checkpoints":
            raise UserError(f"--resume: {inside} is no checkpoint, and has no optimizer state")
        left_out += ["run.fork_from", "run.resume_from"]
        places = {"run.resume_from": str(inside or run)}
        places |= {"run.dir": f"{run}-from-{inside.name}"} if inside else {}
    stored = {key: value for key, value in stored.items() if not within(key, *left_out)}
    return as_tree(inherited_settings(stored, given, run, trusted) | places)


def to_evaluate(places: list[str], trusted: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The settings beneath the `given` ones for `rlhf eval RUN [CHECKPOINT]`."""
    from rlhf.runs import checkpoints

    run, weights = _run_around(places[0], "RUN")
    stored, keys = stored_settings(run), keys_of(EvalConfig)
    if command_of(stored) == "rm" or stored.get("model.soft_prompt.tokens"):
        raise UserError(
            f"RUN: {run} has trained a reward model or a soft prompt, which rlhf eval cannot load"
        )
    stored = {
        key: value
        for key, value in stored.items()
        if key in keys and (key == "run.seed" or not within(key, *_ONLY_FOR_TRAINING))
    }
    settings = inherited_settings(stored, given, run, trusted)
    if newest := checkpoints.newest_of(run):  # for the run's date, and its models' commits
        settings["run.resume_from"] = str(newest.path)
    if places[1:]:
        weights = _weights_called(places[1], run)
    if "model.path" not in flatten(given):
        settings["model.path"] = str(
            checkpoints.as_model(weights or (newest.path if newest else run / "model"))
        )
    elif weights:
        raise UserError(f"both model.path and {weights} name the model; leave one out")
    return as_tree(settings)


def _weights_called(name: str, run: Path) -> Path:
    """The checkpoint or export with this step, this name in the run folder, or this path."""
    step = f"step_{name.removeprefix('step_')}"
    is_relative = storage.is_inside(name.rstrip("/")) and not storage.is_url(name)
    inside = [f"checkpoints/{step}", f"exports/{step}", name] if is_relative else []
    for folder in (*(run / each for each in inside), storage.path_of(name, "CHECKPOINT")):
        if (folder / "state.json").exists() or (folder / storage.WHOLE_MODEL).exists():
            return folder
    steps = sorted({*by_step(run / "checkpoints"), *by_step(run / "exports")})
    names = [*map(str, steps), *(each for each in ("best", "model") if (run / each).exists())]
    raise UserError(f"CHECKPOINT: {run} has no {name}. It has {', '.join(names) or 'no weights yet'}")


def _run_around(place: str, label: str) -> tuple[Path, Path | None]:
    """The run folder, and the place itself if that is a checkpoint or an export in it."""
    path = storage.path_of(place, label)
    if (path / "config.yaml").exists():
        return path, None
    run = path.parent.parent if path.parent.name in ("checkpoints", "exports") else path.parent
    if not (run / "config.yaml").exists():
        raise UserError(f"{label}: {path} is no run folder, since it has no config.yaml")
    return run, _weights_called(str(path), run)


def command_of(stored: dict[str, Any]) -> str:
    marks = {"algorithm.loss": "train", "data.completion_key": "sft", "dpo.beta": "dpo"}
    return next((command for key, command in marks.items() if key in stored), "rm")


def stored_settings(run: Path) -> dict[str, Any]:
    stored = {key: x for key, x in read_settings(run).items() if x != {} and not within(key, "versions")}
    for key in stored.keys() - ALL_KEYS.keys():
        raise UserError(f"{run / 'config.yaml'} has {key}, which is not a key of this release")
    return stored


def inherited_settings(
    stored: dict[str, Any], given: dict[str, Any], run: Path, trusted: bool
) -> dict[str, Any]:
    """The `stored` settings that the `given` ones leave in force. They must be whole, and safe or trusted."""
    named = flatten(given)
    replaced = [key for key in stored if within(key, *named)]
    # Entries are added to a mapping, but take the place of anything else.
    replaced += [key for key in stored for x in named if within(x, key) and not isinstance(stored[key], dict)]
    functions = stored.get("reward.fn")
    if masked(named.get("reward.fn", functions)) != masked(functions) and not _is_python_object(functions):
        replaced += ["reward.kwargs", "reward.weights", "reward.sources", "reward.headers"]
    kept = {key: value for key, value in stored.items() if key not in replaced}
    inherited = {key: value for key, value in flatten(kept).items() if not within(key, *named)}
    _require_recorded(inherited, run)
    if not trusted:
        require_trust(inherited, run)
    return kept


def as_tree(settings: dict[str, Any]) -> dict[str, Any]:
    return _escaped(unflatten(settings))


def _require_recorded(settings: dict[str, Any], run: Path) -> None:
    if keys := [key for key, value in settings.items() if _is_python_object(value)]:
        raise UserError(
            f"{run} got {', '.join(keys)} from a script, as Python objects. Run that script again, or give "
            "each: rows as a file, and code as file.py:name, which a resume needs in run.allow_changes too"
        )
    if keys := [key for key, value in settings.items() if _MASKED.search(str(value))]:
        raise UserError(f"a run folder keeps no secrets, so give {', '.join(keys)} on the command line")


def _is_python_object(value: Any) -> bool:
    return any(str(each).startswith(PREFIX) for each in (value if isinstance(value, list) else [value]))


def _escaped(value: Any) -> Any:
    """The value, with each `${` that is only text hidden from OmegaConf."""
    if isinstance(value, dict):
        return {name: _escaped(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    is_text = isinstance(value, str) and not REFERENCE.search(value)
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if is_text else value
