"""The newest families as they are published, and with what a run adds."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from models.errors import UserError
from models.families import blueprint_of
from models.families.weights import unused_weights
from models.files import adapters
from models.files.export import add_transformers_4_names
from models.files.storage import write_files
from models.settings import LoraSettings, ModelSettings, SoftPromptSettings
from models.sizes import sizes_by_layer
from rlhf.roles.policy import Policy
from tests import oracle, updates
from tests.models.test_experts import sample_and_replay, with_lora
from tests.models.test_families import LAYOUTS, run_families, sample_from_families
from tests.models.test_llama import build
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, GEMMA4_SHAPES, MOE
from workers.layout import engine_sizes
from workers.settings import ParallelSettings, RolloutSettings
from workers.spec import WorkerSpec

CASES = {name: MOE[name] for name in ("glm4_moe_lite", "minimax_m2", "deepseek_v32", "glm_moe_dsa")}
CASES |= GEMMA4_SHAPES | {"gemma4-dense": FAMILIES["gemma4_unified_text"]}
MIXTURES = [name for name in CASES if name not in ("gemma4-small", "gemma4-dense")]


def opened(folder, **settings):
    return Policy.open(ModelSettings(path=str(folder), **settings))


def test_minimax_rotates_what_its_published_config_says_and_so_does_its_export(tiny, tmp_path):
    """transformers by itself overlooks `rotary_dim`, which the model's own code and vLLM follow."""
    policy = opened(tiny(**MOE["minimax_m2"] | {"partial_rotary_factor": ..., "rotary_dim": 8}))
    policy.describe(tmp_path, "float32")
    assert blueprint_of(policy.config).rotary_share == 8 / 32
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters["partial_rotary_factor"] == 8 / 32


def test_gemma_4s_export_has_its_heads_under_the_published_keys_too(tiny, tmp_path):
    policy = opened(tiny(**CASES["gemma4-moe"]))
    policy.describe(tmp_path, "float32")
    written = json.loads((tmp_path / "config.json").read_text())
    assert (written["global_head_dim"], written["num_global_key_value_heads"]) == (16, 1)
    read = AutoConfig.from_pretrained(tmp_path)
    assert [(x.kv_heads, x.head_dim) for x in sizes_by_layer(read)] == [(2, 8), (1, 16)]
    assert read.rope_parameters == policy.config.rope_parameters


def changed(source, folder, file, **keys):
    """A copy of a model's folder, with these keys in one of its JSON files."""
    path = shutil.copytree(source, folder) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return folder


def test_kimi_k2_opens_with_its_yarn_and_its_name_that_transformers_lacks(tiny, tmp_path):
    source = tiny(**MOE["deepseek_v3"])
    yarn = dict(AutoConfig.from_pretrained(source).rope_parameters)
    rope = {"rope_parameters": None, "rope_theta": yarn.pop("rope_theta"), "rope_scaling": yarn}
    policy = opened(changed(source, tmp_path / "kimi", "config.json", model_type="kimi_k2", **rope))
    assert blueprint_of(policy.config) == blueprint_of(opened(source).config)
    assert policy.tokenizer.encode("w7 w9") == [7, 9]


def test_a_tokenizer_that_is_only_tiktokens_ranks_is_refused(tiny, tmp_path):
    (shutil.copytree(tiny(), tmp_path / "model") / "tokenizer.json").rename(tmp_path / "model/tiktoken.model")
    with pytest.raises(UserError, match=r"model\.path.*only as tiktoken\.model"):
        opened(tmp_path / "model")


def test_an_export_opens_for_those_who_trust_its_sources_own_code(tiny, tmp_path):
    """As the cards of DeepSeek, MiniMax, Kimi and Nemotron tell them to. An export has none of that code."""
    code = {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}
    source, export = changed(tiny(), tmp_path / "half", "config.json", auto_map=code), tmp_path / "export"
    source = changed(source, tmp_path / "source", "tokenizer_config.json", auto_map=code)
    opened(source).describe(export, "float32")
    assert AutoConfig.from_pretrained(export, trust_remote_code=True).model_type == "llama"
    assert AutoTokenizer.from_pretrained(export, trust_remote_code=True).encode("w7 w9") == [7, 9]


def test_nemotron_hs_export_spells_its_layers_as_they_are_published(tiny, tmp_path):
    """vLLM's own class of config knows only that spelling."""
    from vllm.transformers_utils.configs.nemotron_h import NemotronHConfig

    policy = opened(tiny(**MOE["nemotron_h"], mtp_hybrid_override_pattern="*-"))
    policy.describe(tmp_path, "float32")
    add_transformers_4_names(tmp_path)  # again, as `rlhf export` does
    theirs = NemotronHConfig(**json.loads((tmp_path / "config.json").read_text()))
    assert theirs.layers_block_type == ["mamba", "moe", "attention", "mlp"]
    assert (theirs.mtp_hybrid_override_pattern, theirs.time_step_limit) == ("*-", (0, math.inf))
    assert blueprint_of(AutoConfig.from_pretrained(tmp_path)) == blueprint_of(policy.config)


def test_an_engine_must_divide_the_heads_of_both_kinds_of_layer(tiny):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "num_global_key_value_heads": 3}
    role = oracle.role_of(tiny(**CASES["gemma4-dense"] | heads))
    assert engine_sizes(WorkerSpec({"actor": role}, rollout=RolloutSettings()), 4) == [1]


def test_per_layer_embeddings_take_no_soft_prompt(tiny):
    with pytest.raises(UserError, match=r"model\.soft_prompt"):
        opened(tiny(**CASES["gemma4-small"]), soft_prompt=SoftPromptSettings(tokens=2))


@pytest.mark.parametrize("name", CASES)
def test_every_stored_weight_has_its_place(name, tiny):
    policy = opened(tiny(**CASES[name]))
    assert unused_weights(policy.config, policy.folder, "language") == []


def padded_logits(role):
    return build(role, False).logits(torch.arange(3, 15)[None]).detach()


@pytest.mark.slow
def test_a_padded_batchs_logits_are_capped(tiny):
    role = oracle.role_of(tiny(**CASES["gemma4-dense"]))
    expected = oracle.load(role.folder)(torch.arange(3, 15)[None]).logits
    oracle.assert_close(on_ranks(1, {}, padded_logits, role)[0], expected)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYOUTS)
def test_gemma_4s_other_shapes_equal_transformers(name, tiny, tmp_path):
    size, layout, _ = LAYOUTS[name]
    roles = {x: {"actor": oracle.role_of(tiny(**CASES[x]), optimizer=updates.ADAM)} for x in GEMMA4_SHAPES}
    ranks = on_ranks(size, layout, run_families, roles, layout, tmp_path)
    for shape, own in roles.items():
        folder = own["actor"].folder
        updates.check_update(oracle.load(folder), [rank[shape]["actor"] for rank in ranks])
        oracle.assert_close(
            *(load_file(each / "model.safetensors") for each in (tmp_path / shape, folder)), 0
        )


@pytest.mark.slow
@pytest.mark.sweep
def test_the_sampler_follows_gemma_4s_other_shapes(tiny):
    roles = {x: oracle.role_of(tiny(**CASES[x]), optimizer=updates.ADAM) for x in GEMMA4_SHAPES}
    roles = {"gemma4_text": roles.pop("gemma4-moe"), **roles}  # under a name that is known to have experts
    for gaps in on_ranks(2, {"tp": 2}, sample_from_families, roles)[0].values():
        assert max(gaps["fresh"], gaps["one token"]) < 1e-4 and gaps["stale"] > 0.1


@pytest.mark.slow
@pytest.mark.sweep
def test_lora_has_the_gradients_of_the_merged_model(tiny, tmp_path):
    roles = {}
    for name, config in CASES.items():
        policy = opened(tiny(**config), lora=LoraSettings(rank=3, alpha=6))
        write_files(tmp_path / name, policy.description("float32"))
        roles[name] = policy.actor("language", updates.ADAM)
    ranks = on_ranks(2, {"tp": 2, "ep": 2}, with_lora, roles, tmp_path)
    for name in CASES:
        merged, records = oracle.load(tmp_path / name), [rank[name] for rank in ranks]
        factors = load_file(tmp_path / name / "adapter/adapter_model.safetensors")
        updates.check_outputs(merged, records)
        outputs, expected = oracle.outputs(merged, updates.BATCH, updates.TEMPERATURE), {}
        for weight, gradient in oracle.gradients(
            merged, oracle.weighted_sum(outputs, updates.BATCH)[0]
        ).items():
            a, b = adapters.lora_names(weight)
            if a in factors:  # by the chain rule, from W + 2 B A
                expected |= {a: 2 * factors[b].T @ gradient, b: 2 * gradient @ factors[a].T}
        assert expected.keys() == factors.keys()
        updates.check_gradients(expected, records)
        if name != "gemma4-moe":  # whose experts PEFT 0.22 does not convert
            adapted = PeftModel.from_pretrained(oracle.load(roles[name].folder), tmp_path / name / "adapter")
            updates.check_outputs(adapted, records)


def update_twice(roles, layout, folder, resumes):
    """The first update is made and saved, or else loaded."""
    from workers.training.rank import TrainerRank

    for name, role in roles.items():
        worker = TrainerRank(WorkerSpec({"actor": role}, ParallelSettings(**layout)))
        if resumes:
            worker.load("actor", folder / name / "saved")
        else:
            updates.update(worker, "actor")
            updates.save(worker, "actor", folder / name / "saved")
        updates.update(worker, "actor")
        (out := folder / name / f"resumes={resumes}").mkdir(exist_ok=True)
        worker.export("actor", out)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_checkpoint_resumes_under_another_layout_and_constants_stay(tiny, tmp_path):
    adam, layout = updates.ADAM.model_copy(update={"weight_decay": 0.5}), {"tp": 2, "pp": 2, "ep": 2}
    roles = {name: oracle.role_of(tiny(**config), optimizer=adam) for name, config in CASES.items()}
    on_ranks(4, layout, update_twice, roles, layout, tmp_path, False)
    others = {x: replace(role, folder=tiny(**CASES[x], seed=1)) for x, role in roles.items()}
    on_ranks(1, {}, update_twice, others, {}, tmp_path, True)
    for name, role in roles.items():
        folders = role.folder, tmp_path / name / "resumes=False", tmp_path / name / "resumes=True"
        first, unbroken, resumed = (load_file(each / "model.safetensors") for each in folders)
        oracle.assert_close(resumed, unbroken)
        same = {key for key in first if torch.equal(first[key], unbroken[key])}
        assert same == {
            x for x in first if any(map(x.__contains__, ("indexer", "scalar", "correction_bias")))
        }


def replay_each(roles):
    return {name: sample_and_replay(role) for name, role in roles.items()}


@pytest.mark.slow
@pytest.mark.sweep
def test_the_trainer_replays_the_samplers_routes(tiny):
    """That test shifts the routes among seven experts."""
    configs = {x: CASES[x] | ({"num_local_experts": 8} if x == "minimax_m2" else {}) for x in MIXTURES}
    roles = {x: oracle.role_of(tiny(**config), optimizer=updates.ADAM) for x, config in configs.items()}
    for name, results in on_ranks(2, {"tp": 2, "ep": 2}, replay_each, roles)[0].items():
        (sampled, metrics, record), (_, shifted_metrics, shifted_record) = results
        own = oracle.outputs(oracle.load(roles[name].folder), sampled, updates.TEMPERATURE)["logprobs"]
        oracle.assert_close(sampled["sampler_logprobs"], own)
        oracle.assert_close(record["outputs"]["logprobs"], own)
        assert metrics["actor/route_mismatch"] == 0 and shifted_metrics["actor/route_mismatch"] > 0.8
        assert (shifted_record["outputs"]["logprobs"] - own).abs().max() > 0.01
