"""Sweeps: which runs they make, and how they go on after a failure."""

import json
from functools import partial

import pytest

from rlhf import UserError
from rlhf.cli.multirun import planned_runs
from rlhf.config.loading import load
from rlhf.config.schemas import Config
from tests.runs import assert_same_steps, metrics


def planned(*overrides):
    return planned_runs(["model.path=m", "data.train=d", "run.dir=sweep", *overrides], partial(load, Config))


def test_each_combination_has_a_folder_whose_name_follows_from_its_values():
    home, runs = planned("run.seed=range(2)", "algorithm=glob(*grpo)", "rollout.stop=[a,b]")
    assert {name: (x.algorithm.advantage, x.run.seed, x.run.dir) for name, x in runs.items()} == {
        (name := f"algorithm-{preset}_run.seed-{seed}"): (preset, seed, str(home / name))
        for preset in ("dr_grpo", "grpo")
        for seed in (0, 1)
    }
    assert all(list(each.rollout.stop) == ["a", "b"] for each in runs.values())


def test_a_name_stays_in_the_folder_and_shows_no_secret():
    urls = ["http://me:sesame-123@a/../..", "http://me:sesame-123@a/../../"]
    home, runs = planned("user.url=" + ",".join(map(repr, urls)))
    assert [each.user["url"] for each in runs.values()] == urls
    assert all((home / name).parent == home and "sesame" not in name for name in runs)


@pytest.mark.parametrize(
    ("sweep", "named"),
    [
        ("actor.lr=1,-1", "actor.lr--1"),
        ("actor.lr=1,1", "actor.lr-1"),
        ("actor.lr=interval(0,1)", "actor.lr"),
        ("run.seed=range(1000000000000)", "1,000"),
        ("run.dir=a,b", "run.dir"),
    ],
)
def test_a_mistake_in_any_run_is_found_before_the_first(sweep, named):
    with pytest.raises(UserError, match=named):
        planned(sweep)


@pytest.mark.slow
def test_a_failed_run_loses_no_other_and_the_same_command_goes_on(cluster, task, unbroken, tmp_path):
    """The first run's metric exists only once the reward has been mended."""
    (reward := tmp_path / "parts.py").write_text("def parts(solution_str): return {'score': 0, 'b': 1}")
    given = dict(each.split("=") for each in task)
    command = ["train", "-m", *task, f"reward.fn=[{given['reward.fn']},parts.py:parts]", "run.steps=1"]
    command += [f"data.val={given['data.train']}", "run.keep_best=true", "run.best_mode=min", "run.dir=sweep"]
    command += ["run.best_metric=val/reward/parts/a,val/reward"]
    output = cluster.run(*command, cwd=tmp_path, status=1)
    assert "run.best_metric: " in output and "val/reward/parts/b" in output
    first, second = sorted(path for path in (tmp_path / "sweep").iterdir() if path.is_dir())
    failed, finished = (first, second) if (second / "model").exists() else (second, first)
    assert_same_steps(finished, unbroken, 1)
    lowest = min(row["val/reward"] for row in metrics(finished))
    assert json.loads((finished / "best/validation.json").read_text())["score"] == -lowest
    written = (finished / "config.yaml").stat().st_mtime_ns

    reward.write_text(reward.read_text().replace("'b'", "'a'"))
    table = [line.split() for line in cluster.run(*command, cwd=tmp_path).splitlines()[-3:-1]]
    assert [row[:3] for row in table] == [
        [finished.name, "val/reward", f"{lowest:.4g}"],
        [failed.name, "val/reward/parts/a", "1"],
    ]
    assert (finished / "config.yaml").stat().st_mtime_ns == written and (failed / "model").exists()
