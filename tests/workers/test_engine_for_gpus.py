"""What the engine does for a GPU's sake, held against vLLM's own code on a CPU. One process runs it all."""

import re
from dataclasses import fields
from unittest.mock import patch

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.models.falcon.modeling_falcon import build_alibi_tensor

from models.errors import UserError
from tests.ranks import on_ranks
from workers.settings import RolloutSettings

pytestmark = pytest.mark.slow

HEADS, HEAD_DIM = 4, 32


def slopes_after_a_sleep(folder):
    from workers.rollout.engine import Engine

    engine = Engine(AutoConfig.from_pretrained(folder), RolloutSettings(), torch.float32, 16)
    (model,) = engine.llm.apply_model(lambda model: model)
    slopes = [layer.self_attention.attn.impl.alibi_slopes for layer in model.transformer.h]
    for each in slopes:  # as a GPU's sleep would
        each.data.fill_(torch.nan)
    engine.load([load_file(folder / "model.safetensors")])
    return [each.tolist() for each in slopes]


def arguments_on_a_gpu(config, **engine_keys):
    """What vLLM makes of the arguments of an engine at tp=2."""
    from vllm import EngineArgs

    from workers.rollout.arguments import engine_arguments

    with patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda: (9, 0)):
        settings = RolloutSettings(tp=2, engine=engine_keys)
        return EngineArgs(**engine_arguments(config, settings, torch.bfloat16, 16, prefix=0))


def experiments(falcon):
    from vllm import EngineArgs

    config, results = AutoConfig.from_pretrained(falcon), {"slopes": slopes_after_a_sleep(falcon)}
    users = {"cudagraph_capture_sizes": [1, 2], "pass_config": {"fuse_norm_quant": False}}
    merged = arguments_on_a_gpu(config, compilation_config=users).compilation_config
    passes = merged.pass_config
    results["merged"] = merged.cudagraph_capture_sizes, passes.fuse_norm_quant, passes.fuse_allreduce_rms
    with pytest.raises(UserError) as refusal:
        arguments_on_a_gpu(config, compilation_config=3)
    speculating = [each.name for each in fields(EngineArgs) if re.match("spec(_|ulative)", each.name)]
    return results | {"level": str(refusal.value), "speculating": speculating}


@pytest.fixture(scope="module")
def results(tiny):
    absent = dict.fromkeys(("head_dim", "num_key_value_heads", "intermediate_size"), ...)
    falcon = tiny(model_type="falcon", alibi=True, hidden_size=HEADS * HEAD_DIM, **absent)
    return on_ranks(1, {}, experiments, falcon)[0]


def test_tensors_that_no_sync_carries_outlast_a_sleep(results):
    at_distance_1 = build_alibi_tensor(torch.ones(1, 2), HEADS, torch.float32)[:, 0, 1] / HEAD_DIM**0.5
    assert results["slopes"] == [pytest.approx(at_distance_1.tolist())] * 2


def test_a_users_compilation_config_joins_ours(results):
    assert results["merged"] == ([1, 2], False, False)
    assert "rollout.engine.compilation_config must be a mapping" in results["level"]


def test_every_argument_that_makes_vllm_speculate_is_refused(results):
    assert {"speculative_config", "spec_method"} <= set(results["speculating"])
    for name in results["speculating"]:
        with pytest.raises(ValidationError, match=f"rollout.engine.{name} is set by the trainer"):
            RolloutSettings(engine={name: 1})
