"""The commands, by name only, so that listing them imports nothing."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Command:
    help: str
    function: str  # called with the arguments, then with the settings if it takes any
    arguments: dict[str, str] = field(default_factory=dict)  # name -> help. A lone `NAME...` takes all
    takes_settings: bool = True
    has_workers: bool = False
    options: tuple[str, ...] = ()  # of `OPTIONS`


OPTIONS: dict[str, tuple[list[str], dict[str, Any]]] = {  # for argparse
    "resume": (
        ["--resume"],
        {"metavar": "RUN", "help": "go on with a run, or from one of its checkpoints, with its own settings"},
    ),
    "multirun": (
        ["--multirun", "-m"],
        {"action": "store_true", "help": "make a run in run.dir for each combination of key=a,b,c"},
    ),
    "step": (["--step"], {"metavar": "N", "type": int, "required": True, "help": "the step to explain"}),
    "trust": (["--trust"], {"action": "store_true", "help": "take a run's settings even if they run code"}),
}
_training = partial(Command, has_workers=True, options=("resume", "multirun", "trust"))

COMMANDS = {
    "train": _training("train a policy with PPO or a relative", "rlhf.ppo:train"),
    "check": Command(
        "check settings, data and rewards with no Ray, weights or GPU; also check sft, check rm, check dpo",
        "rlhf.cli.check:check",
    ),
    "plan": Command(
        "list the layouts that fit a cluster, from the model's config alone",
        "rlhf.cli.plan.printing:plan",
    ),
    "score": Command(
        "grade saved or handwritten responses, where breakpoint() works",
        "rlhf.cli.score:score",
        arguments={"FILE": "rows with a prompt and a response; a run's samples bring that run's settings"},
        options=("trust",),
    ),
    "eval": Command(
        "sample and score a model on data.val; rlhf eval RUN [CHECKPOINT] takes a run's settings and weights",
        "rlhf.cli.evaluate:evaluate",
        has_workers=True,
        options=("multirun", "trust"),
    ),
    "sft": _training("fine-tune a model on demonstrations", "rlhf.supervised.methods:sft"),
    "rm": _training("train a reward model on pairs", "rlhf.supervised.methods:rm"),
    "dpo": _training("train a policy on pairs with DPO", "rlhf.supervised.methods:dpo"),
    "report": Command(
        "print the best scores of runs, and write a page with their curves, times and samples",
        "rlhf.cli.report.page:report",
        arguments={"RUN_DIR...": "runs, or folders of runs; report.html is written into the first"},
        takes_settings=False,
    ),
    "replay": Command(
        "train a run's step again, and write a page of the samples and tokens that made its gradient",
        "rlhf.cli.replay.command:replay",
        arguments={
            "RUN": "a run folder, which stays as it is; key=value changes its layout or its algorithm"
        },
        options=("step", "trust"),
    ),
    "from-verl": Command(
        "print the command that equals verl's overrides",
        "rlhf.cli.from_verl.command:from_verl",
        arguments={"OVERRIDE...": "key=value, as given to verl, or its whole command"},
        takes_settings=False,
    ),
    "export": Command(
        "write a checkpoint's model in Hugging Face format",
        "rlhf.runs.checkpoints:export",
        arguments={"CHECKPOINT": "a checkpoint, or a run folder for its newest", "OUT": "a new folder"},
        takes_settings=False,
    ),
}
