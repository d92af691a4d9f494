"""Callbacks, a script's own objects, and the examples that use them."""

import json
import math
import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch

import rlhf
from rlhf.agents.tree import episode_of
from rlhf.cli import main
from rlhf.config.loading import as_written
from rlhf.config.objects import with_objects
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.job import Job
from rlhf.rollout.batching import batch_of
from rlhf.rollout.trial import try_rewards
from rlhf.runs.callbacks import Callbacks
from rlhf.runs.step import Progress, Step
from tests.cluster import ROOT
from tests.episodes import group_of, turn_of
from tests.rlhf.algorithms import cases
from tests.runs import assert_same_steps, assert_same_weights, metrics
from tests.tiny import read_jsonl

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    "name", ["curriculum", "high_entropy", "early_stopping", "replay_buffer", "turn_rewards"]
)
def test_an_example_is_short(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 40


@pytest.mark.slow
def test_a_curriculum_and_a_replay_buffer_work_and_resume(cluster, task, tmp_path):
    callbacks = f"[{EXAMPLES}/curriculum.py:DropSolved,{EXAMPLES}/replay_buffer.py:ReplayBuffer]"
    keys = [*task, f"run.callbacks={callbacks}", "user.solved_at=0.3", "user.capacity=5", "user.replayed=1"]
    keys += ["run.save_every=3", "run.keep=20"]
    keys += [
        f"algorithm.loss={EXAMPLES}/high_entropy.py:loss",
        "user.share=0.5",
        "batch.prompts=2",
        "rollout.lag=1",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    output = cluster.run("train", *keys, f"run.dir={whole}", "run.steps=60")
    rows = metrics(whole)
    assert "leaves no prompt" in output and rows[-1]["curriculum/solved"] == 8 and 4 < len(rows) < 60
    assert all(0.5 <= row["high_entropy/share"] < 0.7 for row in rows)
    solved = set()
    for row in rows:
        samples = read_jsonl(whole / f"samples/step_{row['step']}.jsonl")
        assert not solved & {each["prompt"] for each in samples}
        groups = (samples[at : at + 3] for at in (0, 3))
        solved |= {group[0]["prompt"] for group in groups if min(each["reward"] for each in group) >= 0.3}
        assert len(solved) == row["curriculum/solved"]

    assert [row["replay/groups"] for row in rows[:3]] == [0, 1, 1] and rows[-1]["rollout/replay_gap"] > 1e-3

    shutil.copytree(whole / "checkpoints/step_3", broken / "checkpoints/step_3")
    shutil.copytree(whole / "samples", broken / "samples")
    shutil.copy(whole / "metrics.jsonl", broken)
    assert "after step 3" in cluster.run("train", *keys, f"run.dir={broken}", "run.steps=60")
    assert_same_steps(broken, whole, len(rows), fresh=False)


@pytest.mark.slow
def test_a_script_stops_early_with_its_own_reward_and_rows(cluster, task, tmp_path, capsys):
    """At a rate of 0 the validation never improves, so a patience of 2 ends the run at step 3."""
    keys = [task[0], "actor.lr=0", "cluster.workers=1", "reward.processes=1", f"run.dir={tmp_path}"]
    for _ in range(2):  # it stays stopped
        output = cluster.run(*keys, script=EXAMPLES / "early_stopping.py")
        assert "EarlyStopping has stopped the run after step 3" in output
        assert [row["step"] for row in metrics(tmp_path)] == [0, 1, 2, 3]
    samples = read_jsonl(tmp_path / "samples/step_1.jsonl")
    assert [each["reward"] for each in samples] == pytest.approx([-len(x["response"]) / 100 for x in samples])
    _, first, *_ = metrics(tmp_path)
    rewards = np.array([each["reward"] for each in samples])
    spread = [first[f"reward/{name}"] for name in ("std", "min", "max")]
    assert spread == pytest.approx([rewards.std(), rewards.min(), rewards.max()], abs=1e-6)
    assert 1 <= first["val/response/mean_tokens"] <= 16
    assert first["val/response/mean_tokens"] >= 16 * first["val/response/truncated"]
    assert "python:brevity" in (tmp_path / "config.yaml").read_text() and (tmp_path / "model").is_dir()
    score = ["score", str(tmp_path / "samples/step_1.jsonl")]
    assert main(score) == 2 and "reward.fn" in capsys.readouterr().err
    assert main([*score, "reward.fn=regex", "reward.kwargs.pattern=w"]) == 0


SIGNALLED = """
import os, signal
class Counting:
    ends = []
    def on_batch(self, step, prompts, batch):
        step.metrics["val/mine"] = 1  # which is no validation
        return batch.with_per_response(reward=0 * batch["reward"] + 1) if step.number == 3 else None
    def on_step_end(self, step):
        self.ends.append([step.number, "val/reward" in step.metrics])
        step.metrics["ends"] = len(self.ends)
    def keep_prompt(self, prompt):
        pass
    def state_dict(self):
        if not self.ends and hasattr(self, "loaded") and not os.path.exists(MARK):
            os.mkdir(MARK)
            os.kill(os.getpid(), signal.SIGTERM)  # between step 1's update and its validation
        return self.ends
    def load_state_dict(self, state):
        self.ends, self.loaded = state, True
"""


@pytest.mark.slow
def test_a_step_that_a_signal_cut_short_ends_after_the_resume(cluster, task, unbroken, tmp_path):
    (tmp_path / "counting.py").write_text(f"MARK = '{tmp_path}/mark'\n{SIGNALLED}")
    keys = [*task, task[1].replace("train", "val", 1), f"run.callbacks={tmp_path}/counting.py:Counting"]
    keys += ["run.eval_every=1", "run.steps=3", "run.export_every=1", f"run.dir={tmp_path}/run"]
    cluster.run("train", *keys, status=128 + signal.SIGTERM)
    assert "ends" not in metrics(tmp_path / "run")[-1]
    cluster.run("train", *keys)
    assert [row.get("ends") for row in metrics(tmp_path / "run")] == [None, 1, 2, 3]
    state = json.loads((tmp_path / "run/checkpoints/step_3/state.json").read_text())
    assert json.loads(state["progress"]["states"]["Counting"]) == [[1, True], [2, True], [3, True]]
    assert_same_weights(tmp_path / "run/exports/step_2", unbroken / "exports/step_2")
    with pytest.raises(AssertionError):  # in step 3 the callback has replaced the rewards
        assert_same_weights(tmp_path / "run/exports/step_3", unbroken / "exports/step_3")


FAULTY = """
import os
class Faulty:
    def on_batch(self, step, prompts, batch):
        if step.number == 2 and os.path.exists("shape"):
            os.remove("shape")
            return batch.with_per_response(reward=batch["reward"][:, None])
    def on_step_end(self, step):
        step.metrics["mine"] = step.number
        if step.number == 3 and os.path.exists("raise"):
            os.remove("raise")
            step.metrics["half done"] = object()
            raise SystemExit("at the last step")
"""


@pytest.mark.slow
def test_a_callbacks_error_is_named_and_loses_no_step(cluster, task, unbroken, tmp_path):
    for name in "faulty.py", "shape", "raise":
        (tmp_path / name).write_text(FAULTY)
    command, run = (
        ["train", *task, "run.callbacks=faulty.py:Faulty", "run.dir=run", "run.steps=3"],
        tmp_path / "run",
    )
    error = cluster.run(*command, cwd=tmp_path, status=2).splitlines()[-1]
    assert "Faulty.on_batch" in error and "reward" in error and "(12, 1)" in error
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_1"]
    error = cluster.run(*command, cwd=tmp_path, status=1).split("The run failed")[1]
    assert "Faulty.on_step_end" in error and "at the last step" in error
    assert "Resuming after step 3" in cluster.run(*command, cwd=tmp_path)
    assert [row["mine"] for row in metrics(run)] == [1, 2, 3]
    assert_same_steps(run, unbroken, 3)
    assert_same_weights(run / "model", unbroken / "exports/step_3")


@pytest.mark.slow
def test_an_error_in_a_loss_loses_no_step(cluster, task, unbroken, tmp_path):
    """In step 3 the critic has already been updated, so that step is saved, with the actor of step 2."""
    (tmp_path / "late.py").write_text(
        "import os\nfrom rlhf.algorithms.losses import ppo\n"
        "def loss(logprobs, old_logprobs, batch, settings):\n"
        f"    assert not os.path.exists('{tmp_path}/run/samples/step_2.jsonl'), 'too late'\n"
        "    return ppo(logprobs, old_logprobs, batch, settings)"
    )
    command = [
        "train",
        *task,
        "algorithm.loss=late.py:loss",
        "run.dir=run",
        "run.steps=6",
        "cluster.workers=2",
    ]
    error = cluster.run(*command, "parallel.pp=2", cwd=tmp_path, status=1).split("The run failed")[1]
    assert "late.py" in error and "too late" in error
    rlhf.export(tmp_path / "run/checkpoints/step_3", tmp_path / "out")
    assert_same_weights(tmp_path / "out", unbroken / "exports/step_2")


def callbacks_of(*objects, **settings):
    config = rlhf.load_config({"model.path": "m", "data.train": "d", **settings})
    return Callbacks(with_objects(config, callbacks=list(objects)))


def sampled(prompts, responses, group):
    episodes = tuple(Episode(Prompt(prompts[at], f"p{at}")) for at in group)
    return replace(rlhf.Batch.of(prompts, responses, group), episodes=episodes)


def test_a_callback_that_selects_responses_leaves_their_prompts():
    class LastTwo:
        def __init__(self, user):
            self.rows = user["rows"]

        def on_batch(self, step, prompts, batch):
            step.metrics["kept"] = torch.tensor(2.0)
            return batch.select(self.rows)

    batch, step, kept = sampled([[0], [1], [2]], [[5]] * 3, [0, 1, 2]), Step(Progress()), []
    second = SimpleNamespace(on_batch=lambda step, prompts, batch: kept.extend(prompts))
    batch = callbacks_of(LastTwo, second, user={"rows": [2, 1]}).on_batch(step, batch)
    assert [kept[group].text for group in batch.group] == ["p2", "p1"]
    assert step.metrics == {"kept": 2} and type(step.metrics["kept"]) is float


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, r"methods are keep_prompt\(prompt\)"),
        ({"on_step_end": lambda self, step: 0, "on_log": lambda self: 0}, "has on_log"),
        ({"on_step_end": lambda self, args, state: 0}, r"on_step_end must take \(step\)"),
        ({"state_dict": lambda self: 0}, "needs both"),
        ({"__init__": lambda self, patience: None}, "(?s)Mine.*patience"),
        ({"state_dict": lambda self: {1: 2}, "load_state_dict": lambda self, state: 0}, "come back changed"),
        ({"state_dict": lambda self: {1}, "load_state_dict": lambda self, state: 0}, "Mine.state_dict must"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_at_once(methods, message):
    with pytest.raises(rlhf.UserError, match=message):
        callbacks_of(type("Mine", (), methods))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda step, batch: batch.with_per_response(weight=torch.ones(1)), "makes the column weight itself"),
        (lambda step, batch: batch.with_per_token(mask=torch.ones(1)), "must have a boolean"),
        (lambda step, batch: step.metrics.update(step=7), "step is the run's own"),
        (lambda step, batch: step.metrics.update({1: 2}), "name"),
        (lambda step, batch: batch["reward"], "Batch"),
        (lambda step, batch: batch.bare(), "reward"),
        (lambda step, batch: batch.with_per_response(reward=[1.0]), "reward"),
        (lambda step, batch: batch.with_per_token(reward=torch.ones(1)), "reward"),
        (lambda step, batch: batch.with_per_response(mask=torch.ones(1).bool()), "mask"),
        (lambda step, batch: batch.with_per_token(mask=torch.ones(1, 1).bool()), "mask"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(change, message):
    callback = SimpleNamespace(on_batch=lambda step, prompts, batch: change(step, batch))
    batch = rlhf.Batch.of([[0]], [[5]], [0]).with_per_response(reward=torch.ones(1))
    with pytest.raises(rlhf.UserError, match=f"SimpleNamespace.on_batch.*{message}"):
        callbacks_of(callback).on_batch(Step(Progress()), batch)


def through(batch, *changes):
    callbacks = (
        SimpleNamespace(on_batch=lambda _, __, batch, change=each: change(batch)) for each in changes
    )
    return callbacks_of(*callbacks).on_batch(Step(Progress()), batch)


def test_an_agents_mask_and_every_callbacks_all_apply():
    def fill(batch):
        batch["mask"][:] = True

    batch = sampled([[0]], [[5, 6, 7], [8, 9, 10]], [0, 0]).with_per_response(reward=torch.ones(2))
    batch = through(
        batch.with_per_token(mask=batch.response_ids != 6),
        lambda batch: batch.select([1, 0]).with_per_token(mask=torch.arange(6) != 0),
        lambda batch: batch.with_per_token(mask=batch.response_ids != 7),
        fill,
    )
    assert batch.response_ids[batch["mask"]].tolist() == [9, 10, 5]


class Replay:
    """It brings back the latest batch."""

    def __init__(self):
        self.old = []

    def on_batch(self, step, prompts, batch):
        old, self.old = self.old, [batch]
        return rlhf.Batch.concatenate([batch, *old])

    def state_dict(self):
        return {"old": self.old}

    def load_state_dict(self, state):
        self.old = state["old"]


def test_a_replayed_episode_keeps_its_row_and_its_mask_and_is_weighted_as_stale():
    def agents(level, *episodes):
        prompt = Prompt([6], f"level {level}", columns={"level": level})
        batch = batch_of([group_of(*(episode_of(prompt, turns) for turns in episodes))])
        return batch.with_per_response(reward=torch.tensor([1.0, 0.0]))

    stale = turn_of([6], [7], sampler_logprobs=np.float32([-1])), turn_of([6, 7, 8], [9])
    shown = []
    last = SimpleNamespace(on_batch=lambda step, prompts, batch: shown.extend(prompts))
    earlier, resumed = callbacks_of(Replay), callbacks_of(Replay, last)
    earlier.on_batch(Step(Progress()), agents(1, stale, [turn_of([6], [10])]))
    resumed.restore(dict(earlier.states()))
    batch = resumed.on_batch(Step(Progress(1)), agents(2, [turn_of([6], [11])], [turn_of([6], [12])]))
    assert [each.columns for each in shown] == [{"level": 2}, {"level": 1}]
    assert batch["replayed"].tolist() == [False, False, True, True]
    assert batch.response_ids[batch["mask"]].tolist() == [11, 12, 7, 9, 10]

    # The KL is the present policy's: 0.5 for each token, where the sampler's log-probs would give others.
    ours = cases.algorithm("rloo", kl_coef=1, sampler_cap=5)
    assert [column for column, _, _ in ours.needs(batch, 2)] == ["ref_logprobs", "old_logprobs"]
    batch = batch.with_per_token(old_logprobs=torch.full([6], -0.5), ref_logprobs=torch.full([6], -1.0))
    batch = ours.with_advantages(batch, 1.0)
    cases.assert_close(batch["advantages"], [1, -1, 0.5, 0, 0.5, -0.5])
    gradient = cases.run(ours.policy_loss(batch.select([2]), 0.0), logprobs=[-0.5] * 3)["logprobs"]
    cases.assert_close(gradient, [-0.25 * math.exp(0.5), 0, -0.25 * math.exp(-0.5)])


def test_an_update_may_have_room_for_the_prompts_that_a_callback_adds():
    sizes = {"batch.prompts": 2, "batch.prompts_per_update": 3}
    assert "Replay" in callbacks_of(Replay, **sizes)
    with pytest.raises(rlhf.UserError, match=r"batch\.prompts_per_update"):
        callbacks_of(**sizes)


def test_batches_with_other_columns_are_not_joined():
    batch = rlhf.Batch.of([[0]], [[5]], [0])
    with pytest.raises(rlhf.UserError, match="level"):
        rlhf.Batch.concatenate([batch.with_per_response(level=torch.ones(1)), batch])


@pytest.mark.parametrize(
    ("change", "is_named"),
    [
        (lambda batch: batch.with_per_response(reward=batch["reward"] * torch.nan), True),
        (lambda batch: batch.with_per_token(mask=torch.zeros(2).bool()), True),
        (lambda batch: batch.select([]), True),
        (lambda batch: batch.with_per_response(reward=torch.tensor([torch.nan, 1])), False),
    ],
)
def test_a_callback_that_leaves_nothing_to_train_on_is_named(change, is_named, capsys):
    through(rlhf.Batch.of([[0]], [[5], [6]], [0, 0]).with_per_response(reward=torch.ones(2)), change)
    assert ("SimpleNamespace.on_batch" in capsys.readouterr().out) == is_named


def test_a_closure_scores_a_datasets_rows_with_the_users_keys(tiny, tmp_path, monkeypatch):
    (tmp_path / "scripts_helper.py").write_text("BONUS = 10")
    monkeypatch.syspath_prepend(tmp_path)
    import scripts_helper

    def by_level(completions, level, user):
        return [scripts_helper.BONUS + user["scale"] * each for each in level]

    rows = datasets.Dataset.from_dict({"prompt": ["w7", "w8 w9"], "level": [1, 2]})
    settings = {"model": {"path": tiny()}, "rollout.max_response_tokens": 4, "user.scale": 3, "val.shown": 1}
    config = rlhf.load_config(settings | {"reward": {"weights": [1, 2], "processes": 1}})
    config = with_objects(config, [by_level, lambda solution_str: 0.5], rows, rows)
    job = Job.of(config)
    with job.running(None):
        assert [each.score.reward for each in try_rewards(job)] == [14, 17]
    assert as_written(config)["reward"]["fn"] == ["python:by_level", "python:lambda"]


@pytest.mark.parametrize(
    ("settings", "objects", "message"),
    [
        ({}, {}, "data.train is required"),
        ({"data.train": "d"}, {"data": ["w7"]}, "both a setting and an argument"),
        ({}, {"data": iter(["w7"])}, "must be a list or a datasets.Dataset"),
        ({"run.eval_every": 2}, {"data": ["w7"]}, "run.eval_every would have no effect"),
        ({"reward.weights": [1, 2]}, {"data": ["w7"], "reward": len}, "has 2 entries and needs 1"),
        ({"reward.fn": len}, {}, "Give functions, rows and callbacks to rlhf.train"),
    ],
)
def test_a_scripts_mistake_is_named(settings, objects, message):
    with pytest.raises(rlhf.UserError, match=message):
        rlhf.train(rlhf.load_config({"model.path": "m"} | settings), **objects)


def test_a_mapping_gives_the_settings_that_overrides_do():
    text = 'Say: "a, b" = {prompt}\n[it\'s 1e-3]'
    nested = {"algorithm": "grpo", "algorithm.kl_coef": 0, "actor": {"lr": 1e-06}, "model.path": "123"}
    config = rlhf.load_config(nested | {"data": {"train": ["a b", "c"], "prompt_template": text}})
    typed = rlhf.load_config(
        ["algorithm=grpo", "algorithm.kl_coef=0", "model.path=m", "data.train=['a b',c]"]
    )
    assert (config.algorithm, config.actor, config.data.train) == (
        typed.algorithm,
        typed.actor,
        typed.data.train,
    )
    assert (config.data.prompt_template, config.model.path) == (text, "123")


def test_a_mappings_names_may_have_slashes_and_dots():
    weights = {"openai/gsm8k": 3, "aime-2024.1": 1}
    config = rlhf.load_config({"model.path": "m", "data": {"weights": weights}, "user.a": {"b.c": 2}})
    assert (config.data.weights, config.user) == (weights, {"a": {"b.c": 2}})
