"""Records what the installed version makes of every key: `python record_keys.py > keys.jsonl`.

Each line has a command, overrides, and the settings that they give. A command's first line has all its
defaults, and the others what differs from those. Each paragraph of `overrides.txt` is one command line.
"""

import json
from pathlib import Path

import rlhf

COMMANDS = ("train", "check", "plan", "score", "eval", "sft", "rm", "dpo")
PRESETS = ("ppo", "grpo", "dr_grpo", "dapo", "rloo", "reinforce_pp", "remax", "gspo", "cispo")


def settings(command, overrides):
    def flat(tree, prefix):
        for name, value in tree.items():
            is_section = isinstance(value, dict) and value
            yield from flat(value, f"{prefix}{name}.") if is_section else [(prefix + name, value)]

    return dict(flat(rlhf.load_config(overrides, command=command).model_dump(mode="json"), ""))


def accepted(command, overrides):
    """The overrides without those that the command refuses by name."""
    try:
        settings(command, overrides)
    except rlhf.UserError as error:
        refused = {line.split()[0].rstrip(":") for line in str(error).splitlines()}
        rest = [each for each in overrides if each.partition("=")[0] not in refused]
        if rest == overrides:
            raise
        return accepted(command, rest)
    return overrides


if __name__ == "__main__":
    paragraphs = Path(__file__).with_name("overrides.txt").read_text().split("\n\n")
    for command in COMMANDS:
        required = ["model.path=m", "data.val=v" if command == "eval" else "data.train=a"]
        defaults = settings(command, required)
        print(json.dumps([command, required, defaults]))
        lines = [accepted(command, paragraph.split()) for paragraph in paragraphs]
        lines += [[*required, f"algorithm={name}"] for name in PRESETS if command == "train"]
        for line in lines:
            changed = {
                key: value for key, value in settings(command, line).items() if value != defaults.get(key)
            }
            print(json.dumps([command, line, changed]))
