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

_OF_TRAINING = (
    *("algorithm", "actor", "critic", "reference", "teacher", "dpo", "user", "parallel", "cluster"),
    *("batch.micro_tokens", "batch.prompts_per_update", "batch.passes", "model.dtype", "model.path"),
)
# The stored batches have come of these, or the stored weights.
_OF_THE_PAST = (
    *("model", "batch", "data.chat_template_kwargs", "run.seed", "run.fork_from", "run.resume_from"),
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.replay_truncation"),
    *("rollout.top_logprobs", "rollout.max_response_tokens"),
)


def to_replay(options: Namespace) -> BaseConfig:
    run, overrides = storage.path_of(options.RUN, "RUN"), options.overrides
    if not (run / "config.yaml").exists():
        raise UserError(f"RUN: {run} is no run folder, since it has no config.yaml")
    if options.step < 1:
        raise UserError(f"--step is {options.step}, and steps count from 1")
    stored = stored_settings(run)
    schema, stored = SCHEMAS[command_of(stored)], _at_step(stored, run, options.step)
    if stored.get("rollout.workers") and stored["cluster.workers"]:  # a replay needs no engines
        stored["cluster.workers"] -= stored["rollout.workers"]
    left_out = ["algorithm"] * any(each.lstrip("+").startswith("algorithm=") for each in overrides)
    stored = {
        key: x
        for key, x in stored.items()
        if within(key, *_OF_TRAINING, *_OF_THE_PAST) and not within(key, *left_out)
    }

    def beneath(given: dict[str, Any]) -> dict[str, Any]:
        for key, value in flatten(given).items():
            if not within(key, "run.dir", *_OF_TRAINING) and (key, value) not in stored.items():
                raise UserError(f"{key} would have no effect: a replay trains on the run's stored samples")
        return as_tree(inherited_settings(stored, given, run, options.trust))

    config = load(schema, overrides, options.config_name, options.config_dir, beneath, complete=False)
    require_effect(config)
    return config


def _at_step(stored: dict[str, Any], run: Path, step: int) -> dict[str, Any]:
    """The settings without what later resumes have changed. A model is on record only by its fingerprint."""
    for change in reversed(read_lines(run / CHANGES)):
        if (
            change["step"] > step
            and "file" not in change
            and within(change["key"], *_OF_TRAINING, *_OF_THE_PAST)
        ):
            stored = {key: value for key, value in stored.items() if key != change["key"]}
            path, _, _ = str(change["before"]).rpartition(" (sha256:")
            stored |= {} if change["before"] == DEFAULT else {change["key"]: path or change["before"]}
    return stored
