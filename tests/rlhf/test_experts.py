"""Whole runs of a mixture of experts, and the way of its routes from the sampler to a batch."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlhf import UserError, export, load_config
from rlhf.job import Job
from tests.episodes import batch_of_turns, turn_of
from tests.runs import assert_same_steps
from tests.tiny import MOE, read_jsonl, write_multimodal_model


@pytest.mark.slow
def test_a_run_saved_at_ep_2_resumes_at_ep_1_with_replayed_routes(cluster, task, tmp_path):
    """Its model is multimodal and has linear attention, and its samples carry over between steps."""
    model = write_multimodal_model(tmp_path / "model", "qwen3_5_moe")
    keys = [*task, f"model.path={model}", "rollout.replay_routes=true", "rollout.segments=2"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    cluster.run("train", *keys, f"run.dir={whole}", "run.steps=3")
    cluster.run("train", *keys, f"run.dir={broken}", "run.steps=2", "cluster.workers=2", "parallel.ep=2")
    cluster.run("train", *keys, f"run.dir={broken}", "run.steps=3")
    assert_same_steps(broken, whole, 3, fresh=False)
    first = next(row for row in read_jsonl(broken / "metrics.jsonl") if row["step"] == 1)
    assert first["actor/route_mismatch"] == 0 and first["actor/max_expert_load"] > 1
    assert first["rollout/logprob_gap"] < 1e-4

    export(broken, tmp_path / "export")
    exports = (load_file(each / "model.safetensors") for each in (tmp_path / "export", broken / "model"))
    torch.testing.assert_close(*exports, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gemma4", "glm_moe_dsa"])
def test_a_run_whose_layers_share_across_stages_resumes_on_one_worker(family, cluster, task, tiny, tmp_path):
    model = tiny(**MOE[family]) if family in MOE else write_multimodal_model(tmp_path / "model", family)
    keys = [*task, f"model.path={model}", "rollout.replay_routes=true"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    cluster.run("train", *keys, f"run.dir={whole}", "run.steps=2")
    cluster.run("train", *keys, f"run.dir={broken}", "run.steps=1", "cluster.workers=2", "parallel.pp=2")
    cluster.run("train", *keys, f"run.dir={broken}", "run.steps=2")
    assert_same_steps(broken, whole, 2)

    export(broken, tmp_path / "export")
    first, *exports = (
        load_file(x / "model.safetensors") for x in (model, tmp_path / "export", broken / "model")
    )
    torch.testing.assert_close(*exports, atol=0, rtol=0)
    assert exports[0].keys() == first.keys()


def test_replay_needs_experts(task):
    with pytest.raises(UserError, match=r"rollout\.replay_routes"):
        Job.of(load_config([*task, "rollout.replay_routes=true"]))


def test_a_trees_token_has_the_routes_of_the_first_call_that_read_it():
    def turn(context, sampled, *routes):
        return turn_of(context, sampled, routes=np.array([*routes, 0], np.uint8)[:, None, None])

    # The second call extends the first, and was given only new routes. The third branches after token 1.
    turns = [turn([7, 8], [9, 10], 1, 2, 3), turn([7, 8, 9, 10, 11], [12], 4, 5), turn([7, 20], [21], 91, 6)]
    batch = batch_of_turns([turns, [turn([7, 8], [30, 31], 92, 93, 7)]])
    assert batch.per_prompt_token["routes"].flatten().tolist() == [1, 2]
    assert batch.response_ids.tolist() == [9, 10, 11, 12, 20, 21, 30, 31]
    assert batch["routes"].flatten().tolist() == [3, 4, 5, 0, 6, 0, 7, 0]
