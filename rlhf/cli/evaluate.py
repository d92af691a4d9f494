"""`rlhf eval`: sample and score a model on a data set."""

from contextlib import ExitStack
from pathlib import Path

from models.errors import UserError
from rlhf import console
from rlhf.config.schemas import EvalConfig
from rlhf.runs.files import read_metrics
from rlhf.runs.folder import RunFolder
from rlhf.runs.samples import sample_rows
from rlhf.runs.signals import on_signals
from rlhf.task import Task
from workers.cluster.connection import connect
from workers.group import WorkerGroup
from workers.layout import count_workers


def evaluate(config: EvalConfig) -> Path:
    """Returns a run folder whose step 0 has the metrics and every sample."""
    task, folder = Task(config, training=False), RunFolder(config.run)
    count, prompts = count_workers(task.spec, config.cluster), list(task.prompts)
    if read_metrics(folder.path) or folder.checkpoints.exists():
        raise UserError(f"run.dir: {folder.path} holds results already; choose another folder")
    with ExitStack() as stack:
        stack.enter_context(folder.locked())
        stack.enter_context(console.noise_to(folder.logs / "controller.log"))
        rewards = stack.enter_context(task.rewards(folder.logs / "rewards.log"))
        with console.working(f"Loading the model on {count} worker(s)"):
            cluster = stack.enter_context(connect(config.cluster, count))
            stack.enter_context(on_signals(patient=False))
            workers = stack.enter_context(WorkerGroup(task.spec, cluster, folder.logs, first_import="rlhf"))
        with console.working(f"Answering {len(prompts):,} prompts"):
            batch, scores, metrics = task.evaluate(workers, rewards, prompts, 0)
        batch = batch.with_per_response(raw_reward=scores.reward)
        folder.write_config(config)
        folder.rewind(0)
        folder.record(0, metrics, sample_rows(prompts, batch, task.policy.tokenizer, len(batch)))
    for name, value in metrics.items():
        console.say(f"{name}  {value:.4g}")
    console.say(f"The responses are in {folder.path / 'samples' / 'step_0.jsonl'}")
    rewards.check(scores, 0)
    return folder.path
