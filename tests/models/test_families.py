"""Every ported family against transformers and vLLM. One launch of a layout serves them all."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from models.errors import UserError
from models.families import FAMILIES as PORTS
from models.families import require_supported
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE, UNPORTED
from tests.tiny_vision import VISION
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

CASES = (
    FAMILIES
    | MOE
    | {
        "llama": {},
        "moonlight": MOE["deepseek_v3"]
        | {"q_lora_rank": None, "rope_parameters": ..., "n_group": 1, "topk_group": 1},
        "gpt_neox-sequential": FAMILIES["gpt_neox"]
        | {"use_parallel_residual": False, "attention_bias": False},
    }
)
MIXTURES = [*MOE, "moonlight"]
# name: the workers, the layout, and the families that `make test` runs under it. `make sweep` runs the rest.
LAYOUTS = {
    "tp2-pp2-ep2": (4, {"tp": 2, "pp": 2, "ep": 2}, list(CASES)),
    # Fused weights, norms over several heads, and each kind of attention.
    "uneven-tp3-without-sp": (
        3,
        {"tp": 3, "sequence": False, "bucket_mb": 0.02},
        ["gpt2", "gpt_neox", "olmo2", "qwen3_5_moe_text", "deepseek_v3"],
    ),
    # Whatever depends on a token's position or its neighbours.
    "cp2": (2, {"cp": 2}, ["gpt2", "ministral3", "gemma3_text", "qwen3_5_text", "deepseek_v3"]),
    "ep2": (2, {"ep": 2, "recompute": True}, ["qwen2_moe", "glm4_moe"]),
    "one": (1, {}, list(CASES)),
    "tp2-ep2": (2, {"tp": 2, "ep": 2}, []),
    "pp2": (2, {"pp": 2}, []),
}
ACTOR_ONLY = "tp2-pp2-ep2"  # the others have a critic and a reference too
PAIRS = [(layout, family) for layout in LAYOUTS for family in (MIXTURES if layout == "ep2" else CASES)]


def is_usual(layout, family):
    return family in LAYOUTS[layout][2]


def run_families(roles, layout, out):
    from workers.training.rank import TrainerRank

    records = {}
    for family, own in roles.items():
        worker = TrainerRank(WorkerSpec(own, ParallelSettings(**layout), micro_tokens=24))
        (out / family).mkdir(exist_ok=True)
        worker.export("actor", out / family)
        records[family] = {
            name: (updates.update if role.optimizer else updates.forward)(worker, name)
            for name, role in own.items()
        }
    return records


@pytest.fixture(scope="module")
def roles(tiny, tmp_path_factory):
    def of(language):
        critic = updates.with_value_head(language, tmp_path_factory.mktemp("critic"))
        return {
            "actor": oracle.role_of(language, "language", updates.ADAM),
            "critic": oracle.role_of(critic, "value", updates.ADAM),
            "reference": oracle.role_of(language),
        }

    return {family: of(tiny(**config)) for family, config in CASES.items()}


@pytest.fixture(scope="module")
def launched(roles, tmp_path_factory):
    @cache
    def launch(name, usual):
        (size, layout, _), out = LAYOUTS[name], tmp_path_factory.mktemp(name)
        own = {x: roles[x] for x in CASES if (name, x) in PAIRS and is_usual(name, x) == usual}
        if name == ACTOR_ONLY:
            own = {family: {"actor": each["actor"]} for family, each in own.items()}
        return on_ranks(size, layout, run_families, own, layout, out), out

    return launch


def test_every_port_has_a_case():
    configs = [*CASES.values(), *(text for text, _, _ in VISION.values())]
    assert {config.get("model_type", "llama") for config in configs} == PORTS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "family"), [pytest.param(*x, marks=() if is_usual(*x) else pytest.mark.sweep) for x in PAIRS]
)
def test_a_family_equals_transformers_and_exports_what_it_loaded(family, layout, roles, launched):
    ranks, out = launched(layout, is_usual(layout, family))
    folder, records = roles[family]["actor"].folder, [rank[family] for rank in ranks]
    model = oracle.load(folder)
    updates.check_update(model, [record["actor"] for record in records])
    oracle.assert_close(*(load_file(each / "model.safetensors") for each in (out / family, folder)), 0)
    if layout != ACTOR_ONLY:
        critic = updates.load_critic(folder, roles[family]["critic"].folder)
        updates.check_update(critic, [record["critic"] for record in records])
        updates.check_outputs(model, [record["reference"] for record in records])


def sample_from_families(roles):
    # vLLM makes its process groups once, and that of the experts only for a model that has some.
    experts_first = sorted(roles.items(), key=lambda each: each[0] not in MOE)
    return {
        family: updates.sampler_gaps(WorkerSpec({"actor": role}, ParallelSettings(tp=2), **updates.engine(2)))
        for family, role in experts_first
    }


@pytest.fixture(scope="module")
def gaps(roles, tiny):
    actors = {name: own["actor"] for name, own in roles.items()}
    actors["phi3"] = oracle.role_of(tiny(**UNPORTED["phi3"]), "language", updates.ADAM)
    return on_ranks(2, {"tp": 2}, sample_from_families, actors)[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", [*CASES, "phi3"])
def test_the_sampler_follows_an_update(family, gaps):
    assert gaps[family]["fresh"] < 1e-4
    assert gaps[family]["stale"] > 0.1
    assert gaps[family]["one token"] < 1e-4  # which vLLM takes for decoding, from another request's state


def resume_without_prefix(role, out):
    from workers.training.rank import TrainerRank

    first, second = (TrainerRank(WorkerSpec({"actor": role})) for _ in range(2))
    record = updates.update(first, "actor")
    updates.save(first, "actor", out)
    second.load("actor", out)
    return record, [
        updates.update(worker, "actor") and updates.forward(worker, "actor") for worker in (first, second)
    ]


@pytest.mark.slow
def test_gpt2_loads_without_its_prefix_and_resumes_its_transposed_weights(tiny, tmp_path):
    folder, bare = tiny(**FAMILIES["gpt2"]), tmp_path / "bare"
    AutoConfig.from_pretrained(folder).save_pretrained(bare)
    tensors = {
        name.removeprefix("transformer."): x for name, x in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}, bare / "model.safetensors")
    ranks = on_ranks(
        2, {}, resume_without_prefix, oracle.role_of(bare, "language", updates.ADAM), tmp_path / "saved"
    )
    updates.check_update(oracle.load(folder), [record for record, _ in ranks])
    for _, (unbroken, resumed) in ranks:
        oracle.assert_close(resumed["outputs"]["logprobs"], unbroken["outputs"]["logprobs"], 0)


YARN = FAMILIES["qwen3-yarn"]["rope_parameters"]


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}}, "attention_factor"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("granite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("nemotron", {"rope_parameters": YARN}, "rope_type 'yarn'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("minimax_m2", {"rotary_dim": 32, "partial_rotary_factor": 0.5}, "rotary_dim"),
        ("glm4_moe_lite", {"first_k_dense_replace": 3}, "first_k_dense_replace"),
        ("deepseek_v32", {"index_topk_freq": 4}, "index_topk_freq"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 27}, "num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {5: {"head_dim": 512}}}, "per_layer_config"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt_neox", {"hidden_act": "mish"}, "hidden_act 'mish'"),
    ],
)
def test_an_option_is_refused_by_name(model_type, settings, named):
    with pytest.raises(UserError, match=f"model.path: .*{named}"):
        require_supported(AutoConfig.for_model(model_type, **deepcopy(settings)), "model.path")
