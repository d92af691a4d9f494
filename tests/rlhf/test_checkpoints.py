"""Resuming, forking and exporting."""

import json
import os
import re
import shutil

import pytest
import yaml

import rlhf
from rlhf.runs import files, lock
from tests.runs import assert_same_steps, assert_same_weights, metrics
from tests.tiny import read_jsonl, write_jsonl


@pytest.fixture(scope="module")
def saved(cluster, task, tmp_path_factory):
    """Four steps, of which the last three have checkpoints."""
    run = tmp_path_factory.mktemp("saved")
    cluster.run("train", *task, f"run.dir={run}", "run.steps=4", "run.save_every=1", "run.keep=3")
    return run


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
def test_damaged_checkpoints_are_reported_and_an_earlier_one_used(cluster, task, saved, unbroken, tmp_path):
    run = shutil.copytree(saved, tmp_path / "run")
    assert list(files.by_step(run / "checkpoints")) == [2, 3, 4]
    flip_a_bit(next((run / "checkpoints/step_4/critic").glob("*.bin")))
    (run / "checkpoints/step_3/state.json").write_text("{")
    (run / "checkpoints/.step_5.partial").mkdir()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "half a li')
    output = cluster.run("train", "--resume", run, "--trust", "run.steps=6")
    assert "step_4 is damaged: critic/" in output
    assert "step_3 is no whole checkpoint" in output
    assert "Resuming after step 2" in output
    assert not (run / "checkpoints/.step_5.partial").exists()
    assert_same_steps(run, unbroken, 6)
    assert_same_weights(run / "model", unbroken / "model")


@pytest.mark.slow
def test_going_back_continues_as_the_unbroken_run_and_changes_nothing(cluster, saved, unbroken, tmp_path):
    def contents():
        results = (path for path in saved.rglob("*.*") if not re.search("logs/|run.lock", str(path)))
        return {path: path.read_bytes() for path in results}

    before, back = contents(), ["train", "--resume", f"{saved}/checkpoints/step_2", "--trust"]
    cluster.run(*back, f"run.dir={tmp_path}", "run.steps=2")  # it has no step to take, and can be extended
    assert "Resuming after step 2" in cluster.run(*back, f"run.dir={tmp_path}", "run.steps=3")
    assert_same_steps(tmp_path, unbroken, 3)
    assert_same_weights(tmp_path / "model", unbroken / "exports/step_3")
    assert "run.resume_from" in cluster.run(*back, f"run.dir={saved}", status=2)
    assert contents() == before


@pytest.mark.slow
def test_a_change_is_refused_by_name_until_it_is_allowed(cluster, task, saved, tiny, tmp_path):
    run = shutil.copytree(saved, tmp_path / "run")
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "w7"}])
    changes = [
        f"data.train={other}",
        f"model.path={tiny(num_hidden_layers=4, tie_word_embeddings=True, seed=1)}",
    ]
    changes += ["actor.lr=2e-3", "run.seed=1"]
    bare = shutil.copytree(saved, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for mistakes in changes, ["run.steps=3"], [f"run.dir={bare}"]:
        with pytest.raises(rlhf.UserError) as refusal:
            rlhf.train(rlhf.load_config([*task, f"run.dir={run}", "run.steps=5", *mistakes]))
        assert all(each.partition("=")[0] in str(refusal.value) for each in mistakes)
    assert (run / "config.yaml").read_text() == (saved / "config.yaml").read_text()

    given = dict(each.split("=") for each in task)
    moved = [f"model.path={shutil.copytree(given['model.path'], tmp_path / 'model')}"]
    moved += [f"data.train={shutil.copy(given['data.train'], tmp_path / 'moved.jsonl')}"]
    allowed = ["actor.lr=2e-3", "run.allow_changes=[actor.lr]", "batch.micro_tokens=99"]
    cluster.run("train", *task, *moved, *allowed, f"run.dir={run}", "run.steps=5")
    assert [row["actor/lr"] for row in metrics(run)] == pytest.approx([2.5e-4, 5e-4, 7.5e-4, 1e-3, 2e-3])


@pytest.mark.slow
def test_a_fork_starts_from_the_checkpoint_and_the_best_weights_are_kept(
    cluster, task, saved, unbroken, tmp_path
):
    prompts = dict(each.split("=") for each in task)["data.train"]
    fork = [f"run.fork_from={saved}/checkpoints/step_2", "actor.lr=0.03", "actor.warmup_steps=0"]
    keep = [f"data.val={prompts}", "run.eval_every=1", "run.keep_best=true", "run.export_every=1"]
    cluster.run("train", *task, *fork, *keep, f"run.dir={tmp_path}", "run.steps=4", "run.keep=1")
    scores = [row["val/reward"] for row in metrics(tmp_path)]
    best = scores.index(max(scores))
    assert len(set(scores)) > 2
    assert json.loads((tmp_path / "best/validation.json").read_text()) == {"step": best, "score": max(scores)}
    assert_same_weights(
        tmp_path / "best", tmp_path / f"exports/step_{best}" if best else unbroken / "exports/step_2"
    )
    assert abs(metrics(tmp_path)[1]["actor/ref_kl"]) > 1e-4  # a fresh start would equal its reference
    assert any(read_jsonl(tmp_path / "samples/step_1.jsonl")[0]["values"])  # and have a zero critic

    shutil.rmtree(tmp_path / "exports")
    cluster.run("eval", tmp_path, "--trust", f"run.dir={tmp_path}/eval")
    assert metrics(tmp_path / "eval")[0]["val/reward"] == pytest.approx(scores[-1])
    assert_same_weights(tmp_path / "exports/step_4", tmp_path / "model", 0)


@pytest.mark.slow
def test_export_needs_no_cluster_and_refuses_damage_and_a_full_folder(saved, unbroken, tmp_path):
    rlhf.export(saved / "checkpoints/step_3", tmp_path / "out")
    assert_same_weights(tmp_path / "out", unbroken / "exports/step_3", 0)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        path.name for path in (saved / "model").iterdir()
    }
    with pytest.raises(rlhf.UserError, match="is not an empty folder"):
        rlhf.export(saved, tmp_path / "out")
    damaged = shutil.copytree(saved / "checkpoints/step_3", tmp_path / "damaged")
    flip_a_bit(next((damaged / "actor").glob("*.bin")))
    with pytest.raises(rlhf.UserError, match="is damaged: actor/"):
        rlhf.export(damaged, tmp_path / "second")
    assert not (tmp_path / "second").exists()


@pytest.mark.slow
def test_the_run_folder(unbroken):
    config = yaml.safe_load((unbroken / "config.yaml").read_text())
    assert (config["actor"]["lr"], config["versions"]["vllm"]) == (1e-3, "0.26.0")
    sample = read_jsonl(unbroken / "samples/step_2.jsonl")[0]
    assert {len(sample[name]) for name in ("logprobs", "advantages", "values")} == {
        len(sample["response_ids"])
    }
    names = {
        event.get("name") for event in json.loads((unbroken / "trace_step_2.json").read_text())["traceEvents"]
    }
    assert {
        "generate",
        "forward_backward actor",
        "optim_step critic",
        "forward reference",
        "aten::mm",
    } <= names


def test_a_second_run_is_refused_and_one_whose_lock_was_deleted_stops(tmp_path):
    first = lock.Lock(tmp_path)
    with first.held():
        with pytest.raises(rlhf.UserError, match=f"process {os.getpid()}"), lock.Lock(tmp_path).held():
            pass
        first.confirm()
        (tmp_path / "run.lock").unlink()
        with lock.Lock(tmp_path).held(), pytest.raises(lock.LockLost):
            first.confirm()
    with lock.Lock(tmp_path).held():
        assert lock.is_run_folder(tmp_path)


def test_a_replacement_that_was_killed_halfway_gives_the_old_folder_back(tmp_path):
    (tmp_path / ".best.replaced").mkdir()
    (tmp_path / ".best.replaced/weights").write_text("old")
    (tmp_path / ".best.partial").mkdir()
    files.recover(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["best"]
    assert (tmp_path / "best/weights").read_text() == "old"


@pytest.mark.slow
def test_checkpoints_and_exports_have_the_mode_of_any_new_file(unbroken, tmp_path):
    (tmp_path / "new").touch()
    written = [path for name in ("checkpoints", "model") for path in (unbroken / name).rglob("*")]
    assert {path.stat().st_mode for path in written if path.is_file()} == {(tmp_path / "new").stat().st_mode}
