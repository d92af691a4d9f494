"""The auxiliary loss against transformers', and the bias update against DeepSeek-V3's rule."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from models.errors import UserError
from models.families import balancing_of
from models.files.adapters import Lora
from rlhf.config.loading import load
from rlhf.config.supervised import DPOConfig, SFTConfig
from rlhf.roles.selection import require_balanceable
from rlhf.runs.identity import Identity, with_earlier_defaults
from tests import oracle, updates
from tests.models.test_experts import share_of, weights_of
from tests.ranks import on_ranks
from tests.tiny import MOE, tiny_config
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

WEIGHT, STEP = 0.5, 0.01
BIAS = "model.layers.{}.mlp.gate.e_score_correction_bias"
SOFTMAX, BIASED = MOE["qwen3_moe"], MOE["glm4_moe"] | {"first_k_dense_replace": 0}
# name: the workers, the layout, and the tokens of a micro-batch. With 24, a prompt is in several of them.
LAYOUTS = {
    "dp2-tp2-ep2": (4, {"tp": 2, "ep": 2, "sequence": False, "recompute": 1}, 24),
    "one": (1, {}, 1000),
    "pp2-cp2": (4, {"pp": 2, "cp": 2}, 24),
    "dp3": (3, {}, 40),
}


def balanced(folder, strength):
    return oracle.role_of(folder, optimizer=updates.ADAM.model_copy(update={"balance_experts": strength}))


def rank_of(role, layout=None, micro_tokens=1000, **more):
    from workers.training.rank import TrainerRank

    return TrainerRank(
        WorkerSpec({"actor": role}, ParallelSettings(**layout or {}), micro_tokens=micro_tokens, **more)
    )


def train(worker, loss=oracle.weighted_sum, lr=updates.LR):
    return updates.train(worker, "actor", share_of(worker, updates.BATCH), loss, lr, updates.TEMPERATURE)


def not_finite(outputs, batch):
    return outputs["logprobs"].sum() * torch.inf, {}


def one_update_of_each(softmax, biased, layout, micro_tokens, out):
    worker = rank_of(softmax, layout, micro_tokens)
    gradients, update = updates.keep_gradients(worker, "actor"), train(worker)
    record = {"blocks": gradients[0], "norm": update.grad_norm, "metrics": update.metrics}
    worker = rank_of(biased, layout, micro_tokens)
    train(worker, not_finite)  # which is skipped, and must leave no trace
    train(worker)
    updates.save(worker, "actor", out)
    resumed = rank_of(biased, layout, micro_tokens)
    resumed.load("actor", out)
    return record, weights_of(worker), weights_of(resumed)


def routers_outputs(model):
    """For each layer, what its router gives for all tokens of all sequences, each with its prompt."""
    seen = [[] for _ in model.model.layers]
    for own, layer in zip(seen, model.model.layers, strict=True):
        layer.mlp.gate.register_forward_hook(lambda _, __, outputs, own=own: own.append(outputs))
    outputs = oracle.outputs(model, updates.BATCH, updates.TEMPERATURE)
    return outputs, [[torch.cat(each) for each in zip(*own, strict=True)] for own in seen]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name if at < 2 else pytest.param(name, marks=pytest.mark.sweep) for at, name in enumerate(LAYOUTS)],
)
def test_both_methods_count_the_whole_mini_batch_as_transformers_routes_it(name, tiny, tmp_path):
    size, layout, micro_tokens = LAYOUTS[name]
    softmax, biased = balanced(tiny(**SOFTMAX), WEIGHT), balanced(tiny(**BIASED), STEP)
    ranks = on_ranks(size, layout, one_update_of_each, softmax, biased, layout, micro_tokens, tmp_path)

    model = oracle.load(softmax.folder)
    outputs, layers = routers_outputs(model)
    auxiliary = sum(load_balancing_loss_func((logits,), 7, 3) for logits, _, _ in layers) / len(layers)
    loss = oracle.weighted_sum(outputs, updates.BATCH)[0] + WEIGHT * auxiliary
    updates.check_gradients(oracle.gradients(model, loss), [record for record, _, _ in ranks])
    logged = sum(record["metrics"].get("actor/aux_loss", 0) for record, _, _ in ranks)
    assert logged == pytest.approx(auxiliary.item(), rel=1e-5)

    before = load_file(biased.folder / "model.safetensors")
    for layer, (_, _, chosen) in enumerate(routers_outputs(oracle.load(biased.folder))[1]):
        loads, bias = chosen.flatten().bincount(minlength=12).tolist(), BIAS.format(layer)
        mean = sum(loads) / 12
        moves = [-STEP if load > mean else STEP if load < mean else 0 for load in loads]
        for _, weights, resumed in ranks:
            oracle.assert_close(weights[bias], before[bias] + torch.tensor(moves), 1e-7)
            assert torch.equal(resumed[bias], weights[bias])


def nothing(outputs, batch):
    return outputs["logprobs"].sum() * 0, {}


def loads_over_time(roles):
    """Only the balancing changes the model. The biases are float32 in a model of bfloat16 too."""
    workers = [rank_of(role, dtype=dtype) for role, dtype in zip(roles, ("float32", "bfloat16"), strict=True)]
    return [
        [train(worker, nothing, 1e-3).metrics["actor/max_expert_load"] for _ in range(15)]
        for worker in workers
    ]


@pytest.mark.slow
def test_both_methods_balance_lopsided_routers(tiny, tmp_path):
    roles = []
    for name, config, strength in ("softmax", SOFTMAX, WEIGHT), ("biased", BIASED, 0.03):
        folder = tiny(**config)
        tiny_config(**config).save_pretrained(tmp_path / name)
        weights = load_file(folder / "model.safetensors")
        weights["model.embed_tokens.weight"] += 0.1  # tokens then look alike, and prefer the same experts
        save_file(weights, tmp_path / name / "model.safetensors")
        roles.append(balanced(tmp_path / name, strength))
    for loads in on_ranks(1, {}, loads_over_time, roles)[0]:
        assert sum(loads[-5:]) / 5 - 1 < (loads[0] - 1) / 2  # 1 is even


def test_auto_is_the_familys_own_strength():
    mixtral = tiny_config(**MOE["mixtral"], router_aux_loss_coef=0.02)
    found = [balancing_of(each, "auto", False) for each in (mixtral, tiny_config(**BIASED), tiny_config())]
    assert found == [0.02, 0.001, 0]
    assert (balancing_of(mixtral, "auto", adapted=True), balancing_of(mixtral, 0.1, adapted=True)) == (0, 0.1)


@pytest.mark.parametrize(("config", "adapter"), [({}, None), (BIASED, Lora(2, 2, 0))])
def test_balancing_that_could_not_work_is_refused(config, adapter, tiny):
    with pytest.raises(UserError, match=r"actor\.balance_experts"):
        require_balanceable({"actor": replace(balanced(tiny(**config), 0.1), adapter=adapter)})


def test_only_new_sft_runs_balance_by_default():
    sft, dpo = (load(kind, ["model.path=a", "data.train=b"]) for kind in (SFTConfig, DPOConfig))
    assert (sft.actor.balance_experts, dpo.actor.balance_experts) == ("auto", 0)
    stored = Identity(sft, {}).stored
    released = {key: value for key, value in stored.items() if key != "actor.balance_experts"}
    for before, strength in (stored, "auto"), (released, 0):
        resumed = with_earlier_defaults(sft, before)
        assert resumed.actor.balance_experts == strength and not Identity(resumed, {}).changes(before)
