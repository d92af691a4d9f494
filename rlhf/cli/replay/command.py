"""Training a run's steps again on their stored batches, from the checkpoint before them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from models.errors import UserError
from models.files import storage
from rlhf import console, ppo
from rlhf.algorithms.algorithm import Algorithm
from rlhf.cli.replay.attribution import AttributingTrainers
from rlhf.cli.replay.findings import Findings
from rlhf.cli.replay.page import page
from rlhf.cli.replay.settings import changes_of_training
from rlhf.config.loading import as_written, flatten, format_override, within
from rlhf.config.schemas import Config
from rlhf.config.supervised import SupervisedConfig
from rlhf.data.prompts import Prompts
from rlhf.roles.selection import worker_spec
from rlhf.roles.teachers import Teachers
from rlhf.runs import checkpoints, files
from rlhf.runs.base_job import BaseJob
from rlhf.runs.batches import StoredStep, read_step, stored_steps
from rlhf.runs.checkpoints import Checkpoint
from rlhf.runs.folder import RunFolder
from rlhf.runs.run import reset_if_due
from rlhf.runs.saving import load_roles
from rlhf.runs.step import Progress, Step
from rlhf.runs.trainers import Trainers
from rlhf.session import new_workers, session
from rlhf.supervised import methods
from workers.batch import Batch
from workers.launch import Deployment


def replay(place: str, number: int, config: Config | SupervisedConfig) -> Path:
    """Replay a run up to this step. Returns the new folder that holds `replay.html` and `replay.json`."""
    run = storage.path_of(place, "RUN")
    checkpoint, done = _start(run, number, config)
    stored = _batches(run, range(done + 1, number + 1))
    for change in (each for each in changes_of_training(run) if done + 1 < each["step"] <= number):
        raise UserError(
            f"--step: a resume has changed {change['key']} from step {change['step']} on, and the "
            "checkpoint that it resumed from is gone. See run.keep"
        )
    last = read_step(stored[number])
    if not len(last.batch):
        raise UserError(f"--step: step {number} has trained on no sample")
    job, folder = _job(config, checkpoint or checkpoints.newest_of(run), last), _folder(run, config)
    logged = {row["step"]: row for row in files.read_metrics(run)}
    start = str(checkpoint.path) if checkpoint else "the start"
    found: dict[str, Any] = {
        "run": console.printable(str(run)),
        "start": console.printable(start),
        "overrides": _overrides(run, config),
        "steps": [],
    }

    with session(job, folder), new_workers(job, folder) as workers:
        if checkpoint:
            checkpoint.verify(workers.map)
            load_roles(checkpoint, workers)
        progress = Progress(done, kl_scale=checkpoint.progress.kl_scale if checkpoint and done else 1.0)
        for at, file in stored.items():
            with console.working(f"Step {at} of {number}", lasting=False):
                kept = last if at == number else read_step(file)
                step = Step(progress)
                reset_if_due(workers, at - 1)
                if at == number:
                    found |= _explained(job, workers, step, kept.batch)
                elif len(kept.batch):
                    _learn(job, Trainers(workers.trainers, step, _temperature(job)), kept.batch)
                progress = step.finish(workers)
            found["steps"].append(_compared(step, logged.get(at, {})))
        files.write_atomically(folder.path / "replay.json", files.json_line(found))
        files.write_atomically(folder.path / "replay.html", page(found))
    _summarise(found)
    console.say(f"The page is {folder.home / 'replay.html'}")
    return folder.home


def _start(run: Path, number: int, config: Config | SupervisedConfig) -> tuple[Checkpoint | None, int]:
    """The nearest weights before this step, which without a checkpoint are the model's, and their step."""
    saved = files.by_step(run / "checkpoints")
    whole = checkpoints.saved_in(run / "checkpoints")
    if earlier := [step for step, path in saved.items() if step < number and path in whole]:
        return Checkpoint.read(saved[earlier[-1]]), earlier[-1]
    first = next(iter(stored_steps(run).values()), None)
    if not first or (origin := read_step(first).origin) is None:
        return None, 0
    if config.run.resume_from:
        return _origin(config.run.resume_from, "run.resume_from", origin), min(origin, number - 1)
    return _origin(config.run.fork_from, "run.fork_from", origin), 0


def _origin(place: str | None, key: str, step: int) -> Checkpoint:
    """Another run's checkpoint of this step. That run may have newer ones by now."""
    if place:
        path = storage.path_of(place, key)
        saved = files.by_step(path / "checkpoints") or files.by_step(path)
        if (checkpoint := checkpoints.find(saved.get(step, path), key)).progress.step == step:
            return checkpoint
    raise UserError(f"{key} must lead to another run's checkpoint of step {step}, which this run began with")


def _overrides(run: Path, config: Config | SupervisedConfig) -> list[str]:
    """The user's keys, and what a preset or a mapping among them has changed."""
    before, typed = flatten(files.read_settings(run)), [key for key in config._typed if key != "run.dir"]
    return [
        format_override(key, value)
        for key, value in flatten(as_written(config)).items()
        if key in typed or (within(key, *typed) and value != before.get(key))
    ]


def _batches(run: Path, needed: range) -> dict[int, Path]:
    stored = stored_steps(run)
    if missing := [step for step in needed if step not in stored]:
        has = f"those of steps {min(stored)} to {max(stored)}" if stored else "none"
        raise UserError(
            f"--step: step {needed[-1]} needs the batches from step {needed[0]} on, and {run} lacks that of "
            f"step {missing[0]}. It has {has}. See run.keep, run.keep_batches and run.batches_mb"
        )
    return {step: stored[step] for step in needed}


def _job(config: Config | SupervisedConfig, checkpoint: Checkpoint | None, last: StoredStep) -> BaseJob:
    """The run's trained models and those that their losses need. There are no data, rewards or engines."""
    pinned = config.replaced({"run.dir": None, "run.resume_from": checkpoint and str(checkpoint.path)})
    _, policy = checkpoints.as_begun(pinned, weights=True)
    policy = policy if last.with_images else policy.without_images()
    if not isinstance(config, Config):
        return BaseJob(
            config, policy, Prompts([]), None, methods.worker_spec(config, policy, True, last.context)
        )
    Algorithm(config)  # which refuses a user's function before any worker starts
    if config.algorithm.needs_greedy and "greedy_reward" not in last.batch:
        raise UserError("algorithm.advantage needs greedy responses, which the run has not sampled")
    spec = replace(worker_spec(config, policy, True, last.context), rollout=None)
    teachers = Teachers(config, policy) if config.teacher.is_set else None
    return BaseJob(config, policy, Prompts([]), None, spec, teachers=teachers)


def _folder(run: Path, config: Config | SupervisedConfig) -> RunFolder:
    folder = RunFolder(config.run)
    if run in (folder.home, *folder.home.parents) or (folder.home / "config.yaml").exists():
        raise UserError(f"run.dir: a replay changes no run, so choose another folder than {folder.home}")
    return folder


def _temperature(job: BaseJob) -> float:
    return job.config.rollout.temperature if isinstance(job.config, Config) else 1.0


def _learn(job: BaseJob, trainers: Trainers, batch: Batch) -> Batch:
    if isinstance(job.config, Config):
        return ppo.learn(job, Algorithm(job.config), trainers, trainers.step, batch)
    methods.learn(job, trainers, trainers.step, batch)
    return batch


def _explained(job: BaseJob, workers: Deployment, step: Step, batch: Batch) -> dict[str, Any]:
    """Train the step, and say what has made each role's gradient and the sampler's gap."""
    trainers, gap = AttributingTrainers(workers.trainers, step, _temperature(job)), {}
    if "sampler_logprobs" in batch:
        gap["gap"] = trainers.forward("actor", batch, ["logprobs"])["logprobs"] - batch["sampler_logprobs"]
    findings = Findings(_learn(job, trainers, batch).with_per_token(**gap), job.policy.tokenizer)
    roles = sorted({each.role for each in trainers.found})
    gradients = {role: findings.of_gradient([x for x in trainers.found if x.role == role]) for role in roles}
    return {"gradients": gradients} | ({"gap": findings.of_gap()} if gap else {})


def _compared(step: Step, logged: dict[str, Any]) -> dict[str, Any]:
    """The step's metrics of training beside the run's."""
    names = sorted(name for name in step.metrics if not name.startswith(("time/", "perf/")))
    metrics = {name: {"logged": logged.get(name), "replayed": step.metrics[name]} for name in names}
    for name in (name for name in names if name.endswith("/grad_norm")):
        was = "none" if logged.get(name) is None else f"{logged[name]:.6g}"
        console.say(f"step {step.number}  {name} {step.metrics[name]:.6g}, logged {was}")
    for role in sorted({role for role, is_finite in step.applied if not is_finite}):
        console.say(f"step {step.number}  the {role}'s gradient was not finite, so that update was skipped")
    return {"step": step.number, "metrics": metrics}


def _summarise(found: dict[str, Any]) -> None:
    for role, gradient in found["gradients"].items():
        rows = [[f"{x['share']:.1%}", str(x["sample"]), x["row"]] for x in gradient["samples"][:5]]
        console.show_table([f"share of the {role}'s gradient", "sample", "row"], rows)
