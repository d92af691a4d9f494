"""A layout for a script that has none. FSDP shards a model over all GPUs, which here takes TP, PP or EP."""

import io
import shlex
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING

from models.errors import UserError
from models.files.source import locate
from rlhf.cli.from_verl.translation import Translation
from rlhf.config.loading import load, within
from rlhf.config.schemas import PlanConfig
from rlhf.config.verl_keys import ACTOR

if TYPE_CHECKING:
    from workers.memory.choice import Choice

_GPU = "h100"
# verl's values for these suit FSDP's use of memory, so the plan decides them anew.
_LEFT_OPEN = (
    "parallel.cp",
    "parallel.recompute",
    "parallel.offload",
    "batch.micro_tokens",
    "rollout.tp",
    "rollout.engine.gpu_memory_utilization",
)
_DECIDE_MEMORY = (
    *("model", "algorithm", "batch", "rollout", "cluster"),
    *(
        "data.max_prompt_tokens",
        "reward.model",
        "critic.path",
        "teacher.path",
        "teacher.sources",
        "reference",
    ),
)
# The planner knows only RL, so SFT is planned as an RL run with one model, whose engine is then removed.
_ONLY_THE_ACTOR = ["algorithm=grpo", "algorithm.kl_coef=0", "rollout.max_response_tokens=1"]


def plan(verl: Translation, overrides: dict[str, str]) -> None:
    """Put the planner's layout in place of verl's memory settings, or note why there is none."""
    gpu, workers = verl.ours.get("cluster.gpu", _GPU), verl.ours["cluster.workers"]
    question = [
        override
        for key, override in ({"cluster.gpu": f"cluster.gpu={gpu}"} | overrides).items()
        if key not in _LEFT_OPEN and any(within(key, each) for each in _DECIDE_MEMORY)
    ]
    if verl.command == "sft":
        advice = "If the model does not fit, raise parallel.tp or parallel.pp."
    else:
        advice = f"To see what fits, run: {shlex.join(['rlhf', 'plan', *question])}"
    if any(key.startswith(f"{ACTOR}.megatron.") and key.endswith("parallel_size") for key in verl.given):
        verl.notes.append(f"The layout and the memory settings are verl's, and may not fit here. {advice}")
        return
    try:
        locate(str(verl.ours["model.path"]), "model.path", weights=False)  # before the slow imports
        # What the planner or its libraries print would become part of the script.
        with redirect_stdout(io.StringIO()):
            best = _best(verl, question)
    except UserError as error:
        verl.notes.append(f"No layout was planned ({str(error).splitlines()[0].rstrip('.')}). {advice}")
        return

    verl.drop("the layout is planned anew, and the run chooses its memory settings to fit", *_LEFT_OPEN)
    from rlhf.cli.plan.layouts import layout_keys

    for key, size in layout_keys(best.spec).items():
        if size > 1 or not within(key, "parallel", "rollout"):  # a role's own size of 1 is no default
            verl.put(key, size, *verl.sources["cluster.workers"])
    other = "For another GPU, give from-verl cluster.gpu=NAME or its GiB."
    if best.fits:
        verl.notes.append(f"The layout is planned for {workers} x {gpu}. {other}")
    else:
        peak = f"This is the smallest, at about {best.estimate.peak / 2**30:.0f} GiB."
        verl.notes.append(f"No layout fits {workers} x {gpu}. {peak} {other} {advice}")


def _best(verl: Translation, question: list[str]) -> "Choice":
    """The cheapest layout that fits, or else the smallest."""
    from rlhf.cli.plan.layouts import NODE_GPUS
    from rlhf.cli.plan.search import Search
    from rlhf.cli.plan.workload import planned_spec
    from workers.layout import trainer_layouts
    from workers.memory.choice import choose
    from workers.memory.state import ByteCounter

    config = load(PlanConfig, question + (_ONLY_THE_ACTOR if verl.command == "sft" else []))
    spec, _ = planned_spec(config)
    workers, capacity = verl.ours["cluster.workers"], config.cluster.gpu_bytes
    counter = ByteCounter(2)  # bfloat16
    if verl.command == "train":
        if not (ranked := Search(config, workers, capacity, counter).ranked(spec)):
            raise UserError("none suits both the model and the number of GPUs")
        return ranked[0]
    spec = replace(
        spec, rollout=None, context=verl.ours["data.max_tokens"], update_samples=config.batch.prompts
    )
    layouts = (
        each
        for each in trainer_layouts([spec.roles["actor"]], spec.parallel, workers)
        if each.tp <= NODE_GPUS
    )
    choices = (choose(replace(spec, parallel=each), workers, capacity, counter) for each in layouts)
    return min(choices, key=lambda each: (not each.fits, each.cost if each.fits else each.estimate.peak))
