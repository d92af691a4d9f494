"""`rlhf eval`: sample and score a model on a data set."""

from pathlib import Path

from models.errors import UserError
from rlhf import console
from rlhf.config.schemas import EvalConfig
from rlhf.job import Job
from rlhf.rollout import evaluation
from rlhf.rollout.batching import batch_of
from rlhf.runs.files import read_metrics
from rlhf.runs.folder import RunFolder
from rlhf.runs.samples import sample_rows
from rlhf.session import new_workers, session


def evaluate(config: EvalConfig) -> Path:
    """Returns a run folder whose step 0 has the metrics and every sample."""
    job = Job.of(config, training=False)
    prompts, folder = list(job.prompts), RunFolder(config.run)
    with session(job, folder):
        if read_metrics(folder.path) or folder.checkpoints.exists():
            raise UserError(f"run.dir: {folder.home} holds results already; choose another folder")
        with new_workers(job, folder) as workers, console.working(f"Answering {len(prompts):,} prompts"):
            groups, metrics = evaluation.evaluate(job, workers, prompts, 0)
        batch = batch_of(groups)
        folder.write_config(config)
        folder.rewind(0)
        folder.record(0, metrics, sample_rows(batch, job.policy.tokenizer, len(batch)))
    for name, value in metrics.items():
        console.say(f"{name}  {value:.4g}")
    console.say(f"The responses are in {folder.home / 'samples' / 'step_0.jsonl'}")
    job.rewards.check(batch.episodes, 0)
    return folder.home
