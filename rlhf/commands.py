"""The commands, by name only, so that listing them imports nothing."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    help: str
    function: str  # called with the arguments, then with the settings if there is a schema
    schema: str | None = None
    arguments: dict[str, str] = field(default_factory=dict)  # name -> help. A lone `NAME...` takes all


COMMANDS = {
    "train": Command("train a policy with PPO or a relative", "rlhf.ppo:train", "rlhf.settings:Config"),
    "check": Command(
        "check train's settings, data and rewards, with no Ray, weights or GPU",
        "rlhf.checks:check",
        "rlhf.settings:Config",
    ),
    "plan": Command(
        "list the layouts that fit a cluster, from the model's config alone",
        "rlhf.planning.command:plan",
        "rlhf.settings:PlanConfig",
    ),
    "score": Command(
        "grade saved or handwritten responses in this process",
        "rlhf.regrading:score",
        "rlhf.settings:ScoreConfig",
        {"FILE": "rows with a prompt and a response; a run's samples come with that run's settings"},
    ),
    "eval": Command(
        "sample and score a model on data.val", "rlhf.evaluation:evaluate", "rlhf.settings:EvalConfig"
    ),
    "sft": Command(
        "fine-tune a model on demonstrations", "rlhf.stages.methods:sft", "rlhf.stages.settings:SFTConfig"
    ),
    "rm": Command("train a reward model on pairs", "rlhf.stages.methods:rm", "rlhf.stages.settings:RMConfig"),
    "dpo": Command(
        "train a policy on pairs with DPO", "rlhf.stages.methods:dpo", "rlhf.stages.settings:DPOConfig"
    ),
    "report": Command(
        "write one page with the curves, times and samples of runs",
        "rlhf.report.page:report",
        arguments={"RUN_DIR...": "run folders, live or finished; report.html is written into the first"},
    ),
    "from-verl": Command(
        "print the train command that equals verl's overrides",
        "rlhf.from_verl.command:from_verl",
        arguments={"OVERRIDE...": "key=value, as given to verl.trainer.main_ppo"},
    ),
    "export": Command(
        "write a checkpoint's model in Hugging Face format",
        "rlhf.runs.checkpoints:export",
        arguments={"CHECKPOINT": "a checkpoint, or a run folder for its newest", "OUT": "a new folder"},
    ),
}
