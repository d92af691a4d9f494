"""A replay's settings: those of the run that its updates depend on, beneath the user's."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import storage
from rlhf.cli.stored import as_tree, command_of, inherited_settings, stored_settings
from rlhf.config.loading import SCHEMAS, flatten, load, require_effect, within
from rlhf.config.schemas import BaseConfig
from rlhf.runs.files import CHANGES, read_lines
from rlhf.runs.identity import DEFAULT
from rlhf.secrets import MASK

_OF_TRAINING = (
    *("algorithm", "actor", "critic", "reference", "teacher", "dpo", "user", "parallel", "cluster"),
    *("batch.micro_tokens", "batch.prompts_per_update", "batch.passes", "model.dtype", "model.path"),
    *("run.fork_from", "run.resume_from"),
)
# The stored batches have come of these, or the stored weights.
_OF_THE_PAST = (
    *("model", "batch", "data.chat_template_kwargs", "run.seed"),
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.replay_truncation"),
    *("rollout.top_logprobs", "rollout.max_response_tokens"),
)
_NO_EFFECT = "would have no effect: a replay trains on the run's stored samples"


def to_replay(options: Namespace) -> BaseConfig:
    run, overrides = storage.path_of(options.RUN, "RUN"), options.overrides
    if not (run / "config.yaml").exists():
        raise UserError(f"RUN: {run} is no run folder, since it has no config.yaml")
    if options.step < 1:
        raise UserError(f"--step is {options.step}, and steps count from 1")
    stored = stored_settings(run)
    schema, stored = SCHEMAS[command_of(stored)], _at_step(stored, run, options.step)
    if all(isinstance(stored.get(f"{each}.workers"), int) for each in ("cluster", "rollout")):
        stored["cluster.workers"] -= stored["rollout.workers"]  # a replay needs no engines
    left_out = ["algorithm"] * any(each.lstrip("+").startswith("algorithm=") for each in overrides)
    stored = {
        key: x
        for key, x in stored.items()
        if within(key, *_OF_TRAINING, *_OF_THE_PAST) and not within(key, *left_out)
    }

    def beneath(given: dict[str, Any]) -> dict[str, Any]:
        for key, value in flatten(given).items():
            if not within(key, "run.dir", *_OF_TRAINING) and (key, value) not in stored.items():
                raise UserError(f"{key} {_NO_EFFECT}")
        return as_tree(inherited_settings(stored, given, run, options.trust))

    config = load(schema, overrides, options.config_name, options.config_dir, beneath, complete=False)
    if "algorithm.resample" in config._typed:
        raise UserError(f"algorithm.resample {_NO_EFFECT}")
    require_effect(config)
    return config


def changes_of_training(run: Path) -> list[dict[str, Any]]:
    """Those of the resumes' changes that a replay depends on, oldest first."""
    changes = read_lines(run / CHANGES)
    return [x for x in changes if "file" not in x and within(x["key"], *_OF_TRAINING, *_OF_THE_PAST)]


def _at_step(stored: dict[str, Any], run: Path, step: int) -> dict[str, Any]:
    """The settings without what later resumes have changed."""
    for change in reversed([each for each in changes_of_training(run) if each["step"] > step]):
        before = change["before"]
        # A digest stands after a model's path, and in the place of a value from the environment.
        if isinstance(before, str) and "sha256:" in before:
            before = before.rpartition(" (sha256:")[0] or MASK
        stored = _with(stored, change["key"], before)
    return stored


def _with(settings: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """The key may lead into a setting that is a mapping, such as `user`."""
    for name, inner in settings.items():
        if isinstance(inner, dict) and key.startswith(f"{name}."):
            return settings | {name: _with(inner, key.removeprefix(f"{name}."), value)}
    others = {name: each for name, each in settings.items() if name != key}
    return others if value == DEFAULT else others | {key: value}
