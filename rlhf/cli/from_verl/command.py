"""Running the rules, and printing the result as a shell script: the command, and comments."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby

from models.errors import UserError
from rlhf import console
from rlhf.cli.from_verl import algorithm_rules, reward_rules, rules
from rlhf.cli.from_verl.layout import plan
from rlhf.cli.from_verl.length import length
from rlhf.cli.from_verl.translation import Translation, Verdict
from rlhf.config import verl_keys
from rlhf.config.loading import SCHEMAS, flatten, format_override, load, within
from rlhf.config.schemas import BaseConfig, Config

_RULES = {  # in the order in which they run, each with the commands that it serves
    rules.renamed: ("train", "sft", "eval"),
    rules.fully_async_batch: ("train",),
    rules.lora: ("train", "sft"),
    rules.critic: ("train",),
    rules.data: ("train",),
    rules.row_limits: ("train", "sft"),
    rules.images: ("train", "sft", "eval"),
    reward_rules.reward: ("train", "eval"),
    reward_rules.code: ("train",),
    reward_rules.overlong_penalty: ("train",),
    rules.agent: ("train",),
    algorithm_rules.advantage: ("train",),
    algorithm_rules.loss: ("train",),
    algorithm_rules.correction: ("train",),
    algorithm_rules.kl: ("train",),
    length: ("train", "sft"),
    rules.optimizers: ("train", "sft"),
    rules.sampling: ("train",),
    rules.speculation: ("train",),
    rules.validation: ("train", "eval"),
    rules.memory: ("train", "sft", "eval"),
    rules.layouts: ("train",),
    rules.experts: ("train", "sft"),
    rules.asynchronous: ("train",),
    algorithm_rules.distillation: ("train",),
    rules.records: ("train", "sft"),
    rules.supervised: ("sft",),
    rules.generation: ("eval",),
}
_NAMES = (
    "model.path",
    "data.train",
    "data.val",
    "reward.fn",
    "reward.model",
    "agent.tools",
    "reference.path",
    "teacher.path",
)
# The command begins with what is trained on, goes on with RL's own sections, and ends with the shared ones.
_RL_SECTIONS = [name for name in Config.model_fields if name not in BaseConfig.model_fields]
_ORDER = ["model", "data", *_RL_SECTIONS, *BaseConfig.model_fields]


def from_verl(arguments: Sequence[str]) -> None:
    verl = Translation(arguments)
    for rule, commands in _RULES.items():
        if verl.command in commands:
            rule(verl)
    overrides = _needed(verl)
    if verl.command != "eval" and verl.ours.get("cluster.workers", 1) > 1:
        plan(verl, overrides)
        overrides = _needed(verl)
    by_section = groupby(overrides.items(), lambda item: item[0].partition(".")[0])
    lines = [shlex.join(override for _, override in section) for _, section in by_section]
    print(
        console.printable(" \\\n    ".join([f"rlhf {verl.command}", *lines]))
    )  # rich would turn tabs into spaces

    topics: dict[str, list[str]] = {"Translated": [], "Not needed here": [], "Unsupported": []}
    for key, spelling in verl.spelling.items():
        kind, text = _verdict(verl, key)
        topics[kind.capitalize()].append(spelling + text)
    topics["From verl's defaults"] = [
        override for key, override in overrides.items() if not verl.given.keys() & set(verl.sources[key])
    ]
    topics["Notes"] = list(dict.fromkeys(verl.notes))
    for title, entries in topics.items():
        if entries:
            console.say(f"\n# {title}:")
        for entry in entries:
            console.say(f"#   {' '.join(entry.split())}")
    if unsupported := topics["Unsupported"]:
        console.say(f"\n# The command is not equivalent: {len(unsupported)} unsupported.", "yellow")


def _needed(verl: Translation) -> dict[str, str]:
    """Our overrides, without those that would be refused as idle or that only repeat a default of ours."""
    schema = SCHEMAS[verl.command]
    overrides = {key: format_override(key, value) for key, value in verl.ours.items()}
    # `${oc.env:...}` is for the run's environment, so the check gives it a stand-in or leaves it out.
    names = [f"{key}=_" for key in _NAMES if key in overrides]
    checked = names + [each for each in overrides.values() if "${" not in each]
    try:
        config = load(schema, checked, complete=False)
        if not (isinstance(config, Config) and config.only_distills):  # whose rule names a missing reward
            config.require_inputs()
    except UserError as error:
        raise UserError("\n".join(_in_verls_words(verl, str(error)))) from None
    for section, reason in config.idle_keys().items():
        verl.drop(reason, *(key for key in verl.ours if within(key, section)))
    least = names + [overrides[key] for key in verl.ours.keys() & {"algorithm"}]
    defaults = flatten(load(schema, least, complete=False).model_dump())
    kept = [key for key, value in verl.ours.items() if key not in defaults or value != defaults[key]]
    kept.sort(key=lambda key: (_ORDER.index(key.partition(".")[0]), "." in key))
    return {key: overrides[key] for key in kept}


def _in_verls_words(verl: Translation, message: str) -> Iterator[str]:
    yield "the translated settings are refused:"
    for line in message.splitlines():
        words = dict.fromkeys(line.replace(":", " ").split())
        theirs = [each for word in words for each in verl.sources.get(word, ())]
        yield f"  {line}" + (f" (from {', '.join(theirs)})" if theirs else "")


def _verdict(verl: Translation, key: str) -> tuple[Verdict, str]:
    """What became of one of verl's keys, and the text that follows the key in the printed comment."""
    if key in verl.verdicts:
        kind, reason = verl.verdicts[key]
    elif targets := verl.targets(key):
        return "translated", " -> " + " ".join(format_override(ours, verl.ours[ours]) for ours in targets)
    elif key not in verl_keys.KNOWN and (entry := verl_keys.missing(key)):
        unused = verl.given[key] in entry[1]
        kind, reason = (
            ("not needed here", "this is how it works here") if unused else ("unsupported", entry[0])
        )
    elif unneeded := verl_keys.why_not_needed(key):
        kind, reason = "not needed here", unneeded
    elif key in verl_keys.KNOWN:
        kind, reason = "not needed here", "it changes nothing, given the other keys"
    else:
        kind, reason = "unsupported", "it has no counterpart, or is no key of verl's"
    return kind, f": {reason}"
