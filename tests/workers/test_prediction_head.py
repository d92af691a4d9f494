"""`rollout.speculate=mtp` on a real engine: the model's own head, read from files in FP8."""

import shutil

import pytest
import torch

from models.errors import UserError
from tests import oracle, sampling
from tests.quantised import write_fp8
from tests.ranks import on_ranks
from tests.tiny import MOE
from workers.rollout.speculation import speculative_config
from workers.settings import RolloutSettings

FURTHER = ["glm4_moe", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["deepseek_v3", *(pytest.param(x, marks=pytest.mark.sweep) for x in FURTHER)]
)
def test_its_drafts_save_steps_and_keep_the_distribution_across_sleeps_and_syncs(family, tmp_path):
    first, second = (
        sampling.write_sticky_model(tmp_path / str(seed), seed, **MOE[family]) for seed in range(2)
    )
    with_head = sampling.add_prediction_head(shutil.copytree(first, tmp_path / "head"))
    base, folders = write_fp8(with_head, tmp_path / "base", [16, 16]), [second, first]
    arguments = oracle.role_of(base).config, folders, torch.float32, {"speculate": "mtp"}, base
    (results,) = on_ranks(1, {}, sampling.after_each_sync, *arguments)
    for folder, (batch, _, _) in zip(folders, results, strict=True):
        assert sampling.surprise(folder, batch) < 4
        assert sampling.gaps(folder, batch).abs().max() < 1e-4
    assert results[1][1] == 11  # of 40 tokens, each step but the first gives its own and three drafted ones


@pytest.mark.parametrize(("family", "named"), [({}, "llama"), (MOE["glm4_moe"], None)])
def test_a_model_without_a_head_is_refused(family, named, tiny):
    folder = tiny(**family)
    with pytest.raises(UserError, match=f"rollout.speculate=mtp.*{named or folder}"):
        speculative_config(RolloutSettings(speculate="mtp"), oracle.role_of(folder).config, folder)
