"""What a resume makes of changed settings, data and code, and of a run that an earlier release began.

`format_2/run` was written by release b1b2f47, for the task in `format_1/`, and `after_step_4.safetensors` by
its unbroken run. Never write them anew: mend the reader.
"""

import hashlib
import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import rlhf
from models.files import hub as client
from rlhf.config.objects import with_objects
from rlhf.job import Job
from rlhf.runs.checkpoints import Checkpoint
from rlhf.runs.identity import Identity, with_earlier_defaults
from rlhf.runs.step import Progress
from rlhf.supervised.methods import SupervisedJob
from tests.models.test_hub import FIRST, NAME, SECOND, hub  # noqa: F401
from tests.oracle import assert_close
from tests.runs import metrics
from tests.tiny import read_jsonl, write_jsonl

FORMAT_1, FORMAT_2 = (Path(__file__).parent / name for name in ("format_1", "format_2"))
OF_THE_RELEASE = (FORMAT_2 / "overrides.txt").read_text().split()


def released_task(folder):
    shutil.copytree(FORMAT_1, folder, ignore=shutil.ignore_patterns("run"))
    return shutil.copytree(FORMAT_2, folder, dirs_exist_ok=True)


@pytest.mark.slow
def test_a_run_of_the_release_goes_on_as_it_would_have_with_the_same_command(cluster, tmp_path):
    task = released_task(tmp_path / "task")
    assert "reward.on_failure" in cluster.run(
        "train", *OF_THE_RELEASE, "run.dir=run", "run.steps=4", cwd=task
    )
    assert any(row["reward/failed"] for row in metrics(task / "run")[3:])
    expected = load_file(task / "after_step_4.safetensors")
    assert_close(load_file(task / "run/model/model.safetensors"), expected, 1e-5)
    assert not (task / "run/changes.jsonl").exists() and not (task / "run/exports").exists()
    with chdir(task):  # and so does the next resume
        assert Job.of(rlhf.load_config([*OF_THE_RELEASE, "run.dir=run"])).config.reward.on_failure is None


@pytest.mark.slow
def test_new_data_and_an_edited_reward_start_afresh_and_are_on_record(cluster, task, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from bonus import BONUS\ndef compute_score(solution_str): return BONUS + len(solution_str) / 100"
    )
    (tmp_path / "bonus.py").write_text("BONUS = 10")
    first = dict(each.split("=") for each in task)["data.train"]
    command = ["train", *task, "algorithm=grpo", "reward.fn=mine.py", f"data.val={first}", "run.dir=run"]
    command = [each for each in command if not each.startswith("critic.")]
    command += ["run.epochs=1", "run.save_every=1", "run.keep_best=true"]
    cluster.run(*command, "run.keep=3", cwd=tmp_path)
    run = tmp_path / "run"
    old_best = json.loads((run / "best/validation.json").read_text())

    (tmp_path / "bonus.py").write_text("BONUS = -10")
    prompts = [f"w{word}" for word in range(10, 18)]
    write_jsonl(tmp_path / "other.jsonl", [{"prompt": each} for each in prompts])
    output = cluster.run(*command, "data.train=other.jsonl", "run.allow_changes=[data.train]", cwd=tmp_path)

    assert "bonus.py" in output and "step 4/4" in output
    trained = [row["prompt"] for step in (3, 4) for row in read_jsonl(run / f"samples/step_{step}.jsonl")]
    assert sorted(trained) == sorted(prompts * 3)
    data, code = read_jsonl(run / "changes.jsonl")
    assert (data["step"], data["key"]) == (3, "data.train")
    assert data["before"].startswith(first) and data["after"].startswith("other.jsonl")
    assert (code["step"], code["key"], code["file"]) == (3, "reward.fn", "bonus.py")
    best = json.loads((run / "best/validation.json").read_text())
    assert (
        best == {"step": 4, "score": metrics(run)[4]["val/reward"]} and best["score"] < 0 < old_best["score"]
    )
    assert json.loads((run / f"exports/best_step_{old_best['step']}/validation.json").read_text()) == old_best
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step_2", "step_3", "step_4"]
    assert yaml.safe_load((run / "config.yaml").read_text())["run"]["keep"] == 3


@pytest.mark.parametrize(
    ("setting", "edited"),
    [
        ("reward.fn=[gsm8k,mine/main.py:f]", "mine/main.py"),
        ("reward.fn=mine/main.py", "mine/deep/inner.py"),
        ("reward.fn=mine.deep.inner:f", "mine/deep/relative.py"),
        ("run.callbacks=mine/main.py:Callback", "mine/deep/relative.py"),
        ("algorithm.loss=mine/main.py:f", "mine/main.py"),
        ("agent.fn=mine/main.py:play", "mine/main.py"),
        ("agent.env=mine/main.py:Env", "mine/main.py"),
        ("agent.tools=[servers.json,mine/main.py]", "servers.json"),
    ],
)
def test_an_edit_is_noticed_in_any_file_that_the_code_imports(setting, edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine/deep").mkdir(parents=True)
    sources = {"mine/main.py": "import json\ndef f():\n    from deep import inner", "servers.json": "{}"}
    sources |= {
        "mine/deep/inner.py": "from . import relative",
        "mine/deep/relative.py": "",
        "mine/idle.py": "",
    }
    for name, source in sources.items():
        Path(name).write_text(source)
    config = rlhf.load_config(["model.path=m", "data.train=d", setting])
    stored = json.loads(json.dumps(Identity(config, {}).stored))
    Path("mine/idle.py").write_text("# nothing imports this")
    assert Identity(config, {}).changes(stored) == []
    Path(edited).write_text(sources[edited] + "\n")
    (change,) = Identity(config, {}).changes(stored)
    assert (change.key, change.file, change.cause) == (setting.partition("=")[0], edited, "edit")


def test_an_edit_of_a_scripts_function_is_noticed():
    def identity(function):
        return Identity(with_objects(rlhf.load_config(["model.path=m", "data.train=d"]), function), {})

    def reward(solution_str):
        return 1

    stored = identity(reward).stored
    assert identity(reward).changes(stored) == []

    def reward(solution_str):
        return 2

    assert [(each.key, each.file) for each in identity(reward).changes(stored)] == [("reward.fn", "reward")]


def test_a_default_that_has_changed_is_a_change_like_any_other():
    def config(*overrides):
        return rlhf.load_config(["model.path=m", "data.train=d", *overrides])

    of_the_release, of_today = {"model.path": "m", "data.train": "d"}, Identity(config(), {}).stored
    assert with_earlier_defaults(config(), of_today).reward.on_failure == "lowest"
    for value, stored in ("lowest", of_the_release), ("null", of_today):
        with pytest.raises(rlhf.UserError, match=r"reward\.on_failure"):
            Identity(with_earlier_defaults(config(f"reward.on_failure={value}"), stored), {}).require_same(
                stored, []
            )


@pytest.mark.parametrize(
    ("command", "kind", "key", "own"),
    [
        ("train", Job, "reward.on_failure", ["reward.fn=gsm8k", "rollout.max_response_tokens=4"]),
        ("sft", SupervisedJob, "actor.balance_experts", []),
    ],
)
def test_every_kind_of_run_keeps_the_defaults_that_it_began_with(command, kind, key, own, tiny, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "w7", "completion": " w8"}])
    given = [f"model.path={tiny()}", f"data.train={rows}", f"run.dir={tmp_path}/run", *own]
    config = rlhf.load_config(given, command=command)
    new = kind.of(config)
    of_the_release = {name: each for name, each in new.identity({}).stored.items() if name != key}
    assert [each.key for each in new.identity({}).changes(of_the_release)] == [key]
    (checkpoint := tmp_path / "run/checkpoints/step_1").mkdir(parents=True)
    Checkpoint(checkpoint, Progress(1), of_the_release, {}, new.policy.started).seal()
    assert kind.of(config).identity({}).changes(of_the_release) == []


def job_of(model, rows, folder, *overrides):
    given = [
        f"model.path={model}",
        f"data.train={write_jsonl(folder / 'rows.jsonl', rows)}",
        "reward.fn=gsm8k",
    ]
    return Job.of(rlhf.load_config([*given, "rollout.max_response_tokens=4", *overrides]))


def test_a_resume_has_the_runs_commit_after_the_branch_has_moved(hub, tmp_path):  # noqa: F811
    first = job_of(NAME, [{"prompt": "w7"}], tmp_path)
    (checkpoint := tmp_path / "run/checkpoints/step_1").mkdir(parents=True)
    Checkpoint(checkpoint, Progress(1), first.identity({}).stored, {}, first.policy.started).seal()
    hub.branches["main"] = SECOND
    for overrides, commit in ([], SECOND), ([f"run.dir={tmp_path}/run"], FIRST):
        client.COMMITS.clear()  # as in a new process
        assert job_of(NAME, [{"prompt": "w7"}], tmp_path, *overrides).policy.folder.name == commit


@pytest.mark.parametrize(
    ("prompt", "path", "overrides", "cause"),
    [
        ([{"role": "developer", "content": "w7"}], "rows.jsonl", [], "release"),
        ([{"role": "developer", "content": "w7"}], "rows.jsonl", ["run.allow_changes=[data]"], "settings"),
        ([{"role": "developer", "content": "w7"}], "other.jsonl", [], "settings"),
        ("w7", "rows.jsonl", [], "settings"),
    ],
)
def test_fingerprints_that_the_release_took_otherwise_do_not_stop_its_run(
    prompt, path, overrides, cause, tiny, tmp_path
):
    identity = job_of(tiny(), [{"prompt": prompt}], tmp_path, *overrides).identity(
        {"data.train": str(tmp_path / path)}
    )
    of_config = hashlib.sha256((tiny() / "config.json").read_bytes()).hexdigest()
    differing = {"model.path": f"sha256:{of_config}", "data.train": "sha256:0"}
    of_the_release = {key: x for key, x in identity.stored.items() if "." in key} | differing
    assert [(each.key, each.cause) for each in identity.changes(of_the_release)] == [("data.train", cause)]
    assert [each.cause for each in identity.changes(identity.stored | differing)] == ["settings"] * 2
