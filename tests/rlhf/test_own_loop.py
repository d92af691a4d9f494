"""`rlhf.Workers`: accumulated gradients, and the stream of `rlhf.train`."""

import json
import math

import pytest
import torch

from tests import oracle
from tests.cluster import ROOT
from tests.rlhf import own_loops
from tests.runs import assert_same_weights, metrics
from tests.tiny import read_jsonl

pytestmark = pytest.mark.slow


def test_gradients_add_up_over_batches_and_losses_under_dp_and_pp(cluster, task, tmp_path):
    keys = [each for each in task if not each.startswith(("critic", "algorithm"))]
    keys += ["algorithm=grpo", "cluster.workers=4", "parallel.pp=2", "parallel.offload=all", "run.steps=3"]
    cluster.run("accumulate", *keys, "run.dir=run", script=own_loops.__file__, cwd=tmp_path)
    parts, summed, grad_norm = json.loads((tmp_path / "seen.json").read_text())

    model = oracle.load(task[0].partition("=")[2])
    losses = [
        loss(oracle.outputs(model, batch, 0.8), batch)[0]
        for loss, batch in ((own_loops.likelihood, own_loops.FIRST), (own_loops.entropy, own_loops.SECOND))
    ]
    sum(losses).backward()
    assert [each["loss"] for each in parts] == pytest.approx([each.item() for each in losses], abs=1e-4)
    assert summed["loss"] == pytest.approx(sum(losses).item(), abs=1e-4)
    assert grad_norm == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4)
    torch.optim.AdamW(model.parameters(), lr=own_loops.LR, eps=1e-5, weight_decay=0).step()
    oracle.assert_close(oracle.load(tmp_path / "run/model").state_dict(), model.state_dict(), 1e-5)


def test_an_own_loop_gets_the_built_in_loops_stale_samples_and_resumes_with_them(cluster, task, tmp_path):
    keys = [each for each in task if not each.startswith(("critic", "algorithm"))]
    keys += ["algorithm=dr_grpo", "algorithm.sampler_cap=null", "rollout.lag=1", "rollout.segments=2"]
    keys += [f"run.callbacks={ROOT}/examples/curriculum.py:DropSolved", "user.solved_at=0.45"]
    cluster.run("train", *keys, "run.steps=4", "run.dir=theirs", cwd=tmp_path)
    for more in ["run.steps=2"], ["run.steps=4", "cluster.workers=2", "rollout.workers=1"]:
        cluster.run("dr_grpo", *keys, *more, "run.dir=ours", script=own_loops.__file__, cwd=tmp_path)

    ours, theirs = (metrics(tmp_path / each) for each in ("ours", "theirs"))
    assert len(ours) == 4 and ours[-1]["rollout/staleness"] > 0 and ours[-1]["curriculum/solved"] > 0
    for own, other in zip(ours, theirs, strict=True):
        for name in "actor/grad_norm", "reward/mean", "rollout/staleness", "curriculum/solved":
            assert own[name] == pytest.approx(other[name], rel=1e-4)
        first, second = (
            read_jsonl(tmp_path / x / f"samples/step_{own['step']}.jsonl") for x in ("ours", "theirs")
        )
        assert [each["response_ids"] for each in first] == [each["response_ids"] for each in second]
    assert_same_weights(tmp_path / "ours/model", tmp_path / "theirs/model")


def test_dpo_takes_a_scripts_objects_and_a_reference_that_is_reset(cluster, task, tmp_path):
    """A policy that equals its reference has the loss log 2."""
    keys = [task[0], "batch.prompts=4", "actor.lr=1e-3", "reference.reset_every=2", "cluster.workers=1"]
    cluster.run("dpo", *keys, "run.steps=3", f"run.dir={tmp_path}", script=own_loops.__file__)
    _, *rows = metrics(tmp_path)
    assert [row["dpo/loss"] == pytest.approx(math.log(2), abs=1e-5) for row in rows] == [True, False, True]
    assert [row["counted"] for row in rows] == [1, 2, 3] and rows[-1]["val/loss"] < math.log(2)
