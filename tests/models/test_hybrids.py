"""What Qwen3-Next, Kimi Linear and Nemotron-H need beyond the tests that every family gets."""

import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from models.errors import UserError
from models.families import blueprint_of, require_supported
from models.families.engines import require_exact_drafts
from models.families.weights import unused_weights
from models.files import adapters
from models.files.language_model import language_weights
from models.files.source import read_config
from tests import oracle, updates
from tests.models.test_experts import rank_of, resumed, sample_and_replay, two_updates, with_lora
from tests.ranks import on_ranks
from tests.tiny import MOE, tiny_config
from tests.workers.test_engine import SAMPLING, awake, two_turns
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

HYBRIDS = ["qwen3_next", "kimi_linear", "nemotron_h"]
# As Nemotron-H 8B and Nemotron Nano 2, with the other choice of each bias.
DENSE = MOE["nemotron_h"] | {"hybrid_override_pattern": "M-*M", "use_bias": False, "mlp_bias": True}
DENSE |= {"use_conv_bias": False}


def train_and_sample(role):
    return updates.update(rank_of({"actor": role}, {}), "actor"), two_turns(awake(role.folder))


@pytest.mark.slow
def test_mamba_has_no_floor_under_its_time_steps_and_finds_cached_prefixes(tiny, tmp_path):
    """transformers 5.17 has one, unlike vLLM and the code that is published with the models."""
    weights = load_file(tiny(**DENSE) / "model.safetensors")
    weights["backbone.layers.0.mixer.dt_bias"] -= 3
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    tiny_config(**DENSE, time_step_min=0.09, architectures=["NemotronHForCausalLM"]).save_pretrained(tmp_path)
    ((record, turns),) = on_ranks(1, {}, train_and_sample, oracle.role_of(tmp_path, optimizer=updates.ADAM))

    model = oracle.load(tmp_path)
    with pytest.raises(AssertionError):
        updates.check_outputs(model, [record])
    for layer in model.model.layers:
        layer.mixer.time_step_limit = model.config.time_step_limit
    updates.check_update(model, [record])
    check_turns(model, turns)


def check_turns(model, turns):
    for batch, computed in turns:
        with torch.no_grad():
            exact = oracle.outputs(model, batch, SAMPLING.temperature)["logprobs"]
        oracle.assert_close(batch["sampler_logprobs"], exact)
        assert computed < batch.prompt_lengths[batch.group].sum() + len(batch.response_ids) - 300


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", HYBRIDS)
def test_the_engine_goes_on_from_cached_states(family, tiny):
    folder = tiny(**MOE[family])
    check_turns(oracle.load(folder), on_ranks(1, {}, lambda: two_turns(awake(folder)))[0])


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_checkpoint_resumes_under_another_layout(family, tiny, tmp_path):
    role, layout = oracle.role_of(tiny(**MOE[family]), optimizer=updates.ADAM), {"tp": 2, "cp": 2, "ep": 2}
    ranks = on_ranks(4, layout, two_updates, role, layout, tmp_path, check_devices=True)
    updates.check_update(oracle.load(role.folder), [record for record, _, _ in ranks])
    (((_, weights),),) = on_ranks(1, {}, resumed, [role], [tmp_path])
    oracle.assert_close(weights, ranks[0][2], 2e-5)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", HYBRIDS)
def test_lora_has_the_gradients_of_its_merged_model(family, tiny, tmp_path):
    lora, out = adapters.Lora(3, 6, 0), tmp_path / family
    role = replace(oracle.role_of(tiny(**MOE[family]), optimizer=updates.ADAM), adapter=lora)
    role.config.save_pretrained(out)
    adapters.describe(out, lora, str(role.folder), False)
    records = [rank[family] for rank in on_ranks(2, {"tp": 2, "ep": 2}, with_lora, {family: role}, tmp_path)]
    merged, factors = oracle.load(out), load_file(out / "adapter/adapter_model.safetensors")
    updates.check_outputs(merged, records)
    loss, _ = oracle.weighted_sum(oracle.outputs(merged, updates.BATCH, updates.TEMPERATURE), updates.BATCH)
    expected = {}
    for weight, gradient in oracle.gradients(merged, loss).items():
        a, b = adapters.lora_names(weight)
        if a in factors:  # by the chain rule, from W + 2 B A
            expected |= {a: 2 * factors[b].T @ gradient, b: 2 * gradient @ factors[a].T}
    assert expected.keys() == factors.keys()
    updates.check_gradients(expected, records)
    if family == "qwen3_next":  # PEFT 0.22 cannot load the others
        updates.check_outputs(PeftModel.from_pretrained(oracle.load(role.folder), out / "adapter"), records)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", HYBRIDS)
def test_the_trainer_replays_the_samplers_routes(family, tiny):
    more = {"num_experts": 7} if family == "kimi_linear" else {}  # the routes are shifted among seven
    role = oracle.role_of(tiny(**MOE[family] | more), optimizer=updates.ADAM)
    (batch, metrics, record), (_, shifted, other) = on_ranks(2, {"tp": 2, "ep": 2}, sample_and_replay, role)[
        0
    ]
    exact = oracle.outputs(oracle.load(role.folder), batch, updates.TEMPERATURE)["logprobs"]
    oracle.assert_close(batch["sampler_logprobs"], exact)
    oracle.assert_close(record["outputs"]["logprobs"], exact)
    assert metrics["actor/route_mismatch"] == 0 and shifted["actor/route_mismatch"] > 0.8
    assert (other["outputs"]["logprobs"] - exact).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", ["kimi_linear", "nemotron_h"])
def test_the_sampler_gets_the_moved_biases(family, tiny):
    """At this rate they change most tokens' experts."""
    optimizer = updates.ADAM.model_copy(update={"balance_experts": 0.3})
    roles = {"actor": oracle.role_of(tiny(**MOE[family]), optimizer=optimizer)}
    (gaps,) = on_ranks(1, {}, updates.sampler_gaps, WorkerSpec(roles, ParallelSettings(), **updates.engine()))
    assert gaps["fresh"] < 1e-4 < 0.1 < gaps["stale"]


def test_kimi_is_read_as_transformers_saves_it_and_keeps_the_published_keys(tiny, tmp_path):
    published = tiny(**MOE["kimi_linear"])
    oracle.load(published).save_pretrained(tmp_path)
    found = {name: stored[(slice(None),)] for name, stored in language_weights(tmp_path).items()}
    oracle.assert_close(found, load_file(published / "model.safetensors"), 0)
    saved = json.loads(read_config(published, {}, "model.path").to_json_string())
    for key in "linear_attn_config", "num_experts", "num_experts_per_token":  # the only spellings of vLLM
        assert saved[key] == MOE["kimi_linear"][key]


@pytest.mark.parametrize("config", [*map(MOE.get, HYBRIDS), DENSE])
def test_every_stored_weight_is_used(config, tiny):
    assert unused_weights(oracle.role_of(tiny(**config)).config, tiny(**config), "language") == []


def test_the_time_steps_limit_is_read_as_it_is_published(tmp_path):
    text = (
        '{"model_type": "nemotron_h", "hybrid_override_pattern": "M-*", "time_step_limit": [0.0, Infinity]}'
    )
    (tmp_path / "config.json").write_text(text)
    assert blueprint_of(read_config(tmp_path, {"vocab_size": 64}, "model.path")).experts is None


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_next", "tie_word_embeddings", True),
        ("kimi_linear", "q_lora_rank", 16),
        ("kimi_linear", "moe_router_activation_func", "softmax"),
        ("kimi_linear", "linear_attn_config", {"gate_lower_bound": -5.0}),
        ("nemotron_h", "time_step_limit", [0.001, 0.1]),
        ("nemotron_h", "n_shared_experts", 2),
        ("nemotron_h", "sliding_window", 8),
    ],
)
def test_an_option_is_refused_by_name(family, key, value):
    with pytest.raises(UserError, match=f"model.path: .*{key}"):
        require_supported(tiny_config(**MOE[family] | {key: value}), "model.path")


def test_drafts_for_kimi_are_refused():
    with pytest.raises(UserError, match=r"rollout\.speculate"):
        require_exact_drafts(tiny_config(**MOE["kimi_linear"]), "a/head")
