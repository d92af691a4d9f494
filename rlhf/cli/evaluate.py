"""`rlhf eval`: sample and score a model on a data set."""

from pathlib import Path

from models.errors import UserError
from rlhf import console
from rlhf.config.schemas import EvalConfig
from rlhf.job import Job
from rlhf.rollout.stream import RolloutStream
from rlhf.runs.files import read_metrics
from rlhf.session import Session


def evaluate(config: EvalConfig) -> Path:
    """Returns a run folder whose step 0 has the metrics and every sample."""
    job = Job.of(config, training=False)
    prompts = list(job.prompts)
    with Session(job) as session:
        folder = session.folder
        if read_metrics(folder.path) or folder.checkpoints.exists():
            raise UserError(f"run.dir: {folder.home} holds results already; choose another folder")
        with session.workers() as workers, console.working(f"Answering {len(prompts):,} prompts"):
            rollouts = RolloutStream(job, workers)
            batch, scores, metrics = rollouts.evaluate(prompts, 0)
        batch = batch.with_per_response(raw_reward=scores.reward)
        folder.write_config(config)
        folder.rewind(0)
        folder.record(0, metrics, rollouts.rows(prompts, batch, len(batch)))
    for name, value in metrics.items():
        console.say(f"{name}  {value:.4g}")
    console.say(f"The responses are in {folder.home / 'samples' / 'step_0.jsonl'}")
    job.rewards.check(scores, 0)
    return folder.home
