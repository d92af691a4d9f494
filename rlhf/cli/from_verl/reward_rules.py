"""From verl's reward settings to ours."""

from models.errors import UserError
from rlhf.cli.from_verl.rules import first_rows
from rlhf.cli.from_verl.translation import Translation
from rlhf.config.verl_keys import (
    FUNCTION,
    OVERLONG,
)
from rlhf.data.columns import find
from rlhf.rewards.graders import grader_for

_REWARD_MANAGERS = ("naive", "batch", "prime", "dapo", "gdpo")  # they call the function as we do
_CASES_OF_CODE = 10


def reward(verl: Translation) -> None:
    path, name = f"{FUNCTION}.path", f"{FUNCTION}.name"
    enabled, model = "reward.reward_model.enable", "reward.reward_model.model_path"
    if verl[path]:
        verl.put("reward.fn", f"{str(verl[path]).removeprefix('pkg://')}:{verl[name]}", path, name)
    if verl[enabled] and verl[path]:
        verl.unsupported("a reward function is not given a reward model's server", enabled, model)
    elif verl[enabled]:
        verl.put("reward.model", verl[model], enabled, model)
    elif not (verl[path] or verl["distillation.enabled"]):
        verl.notes.append(
            "Each row's data_source picks a grader, which gives 1 or 0; verl's for DAPO gives -1."
        )


def code(verl: Translation) -> None:
    """verl's grader for code gives the share that passes of a problem's first ten cases."""
    url, most, memory = (
        f"reward.sandbox_fusion.{name}" for name in ("url", "max_concurrent", "memory_limit_mb")
    )
    if verl.ours.keys() & {"reward.fn", "reward.model"} or verl["distillation.enabled"]:
        verl.not_needed("only verl's built-in grader for code uses the server", url, most, memory)
        return
    if verl[url]:
        verl.put("sandbox.backend", verl[url], url)
        verl.put("reward.concurrency", verl[most], most)
        verl.put("sandbox.concurrency", verl[most], most)
        verl.put("sandbox.memory_mb", verl[memory], memory)
        verl.notes.append("Without sandbox.backend, code runs in the built-in sandbox and needs no server.")
    if verl[url] or "code" in map(grader_for, _data_sources(verl)):
        verl.put("reward.kwargs.partial", True, url)
        verl.put("reward.kwargs.max_cases", _CASES_OF_CODE, url)
        verl.notes.append("Without reward.kwargs, code gets 1 only if all its cases pass.")


def _data_sources(verl: Translation) -> set[str]:
    return {str(find(row, "data_source", "")) for row in first_rows(verl)}


def overlong_penalty(verl: Translation) -> None:
    """DAPO's penalty grows by `penalty_factor` over the last `len` tokens before `max_resp_len`."""
    manager, end = "reward.reward_manager.name", "reward.reward_kwargs.max_resp_len"
    enabled, length, factor = (f"{OVERLONG}.{name}" for name in ("enable", "len", "penalty_factor"))
    if verl[manager] not in _REWARD_MANAGERS:
        verl.unsupported("a reward's contract follows from its parameters", manager)
    if verl[manager] != "dapo" or not verl[enabled]:
        return
    if not 0 < verl[length] <= verl[end]:
        raise UserError(f"{length} must be between 1 and {end}")
    limit = verl.ours["rollout.max_response_tokens"]
    if (buffer := limit - (verl[end] - verl[length])) > 0:
        penalty = verl[factor] * buffer / verl[length]
        if not verl.ours.keys() & {"reward.fn", "reward.model"}:
            penalty /= _reward_spread(verl)
        verl.put("reward.length_penalty", penalty, manager, enabled, factor)
        verl.put("reward.length_buffer", buffer / limit, length, end)


def _reward_spread(verl: Translation) -> int:
    """How far apart right and wrong are under verl's grader for the first rows. Ours are always 1 apart."""
    sources = _data_sources(verl)
    if sources and all(source.startswith(("math_dapo", "aime")) for source in sources):
        verl.notes.append("Right and wrong are 2 apart in verl and 1 here, so the length penalty is halved.")
        return 2
    verl.notes.append(
        "On math_dapo and aime rows, right and wrong are 2 apart in verl and 1 here. If the data has those, "
        "halve reward.length_penalty."
    )
    return 1
