"""Whole runs of the families with recurrent layers."""

import pytest
import torch
from safetensors.torch import load_file

from tests import oracle
from tests.runs import metrics
from tests.tiny import MOE, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def test_sft_moves_the_biases_by_default_and_resumes_under_another_layout(cluster, tiny, tmp_path):
    model, bias = tiny(**MOE["kimi_linear"]), "model.layers.1.block_sparse_moe.gate.e_score_correction_bias"
    rows = [{"prompt": f"w{6 + row} w7", "completion": f" w{20 + row} w{40 - row}"} for row in range(12)]
    keys = [f"model.path={model}", f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    keys += ["batch.prompts=4", "actor.adam_eps=1e-5"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    cluster.run("sft", *keys, f"run.dir={whole}", "run.steps=3", "cluster.workers=1")
    cluster.run("sft", *keys, f"run.dir={broken}", "run.steps=2", "cluster.workers=2", "parallel.ep=2")
    cluster.run("sft", *keys, f"run.dir={broken}", "run.steps=3", "cluster.workers=1")
    before, *after = (load_file(x / "model.safetensors") for x in (model, whole / "model", broken / "model"))
    oracle.assert_close(*after, 1e-5)
    steps = (after[0][bias] - before[bias]) / 0.001
    assert 1 <= steps.abs().max().round() <= 3 and torch.allclose(steps, steps.round(), atol=0.01)


def test_ppo_of_nemotron_h_samples_what_it_trains(cluster, task, tiny, tmp_path):
    keys = [
        f"model.path={tiny(**MOE['nemotron_h'])}",
        "rollout.replay_routes=true",
        "actor.balance_experts=0.1",
    ]
    cluster.run("train", *task, *keys, f"run.dir={tmp_path}/run", "run.steps=2")
    steps = [row for row in metrics(tmp_path / "run") if row["step"]]
    assert [(row["rollout/logprob_gap"] < 1e-4, row["actor/route_mismatch"]) for row in steps] == [
        (True, 0)
    ] * 2
