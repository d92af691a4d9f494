"""Muon in every layout, against torch.optim.Muon on the transformers model."""

from dataclasses import replace

import pytest
import torch

from models.errors import UserError
from models.files.adapters import Lora
from tests import oracle, updates
from tests.every_family import write_family
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE
from workers.balance import rank_shares
from workers.settings import AdamSettings, ParallelSettings
from workers.spec import WorkerSpec

MUON = AdamSettings(optimizer="muon", adam_eps=1e-5, weight_decay=0.1, muon_momentum=0.9, max_grad_norm=0.5)
LR = 1e-2
BATCHES = [oracle.random_batch(seed=seed) for seed in range(3)]
MODELS = {
    "dense": {"tie_word_embeddings": True},
    "experts": MOE["qwen2_moe"],
    "transposed": FAMILIES["gpt2"],
}


def as_stored(model, tensors):
    tensors = {
        name: each
        for name, each in tensors.items()
        if name != "lm_head.weight" or not model.config.tie_word_embeddings
    }
    return oracle.as_stored(tensors)


def three_steps(folder):
    """The weights after torch's Muon has trained each stored matrix of the layers, and AdamW the others."""
    model = oracle.load(folder)
    weights = as_stored(model, {name: each.detach() for name, each in model.named_parameters()})
    matrices = {
        name: x for name, x in weights.items() if x.dim() == 2 and (".layers." in name or ".h." in name)
    }
    others = [x for name, x in weights.items() if name not in matrices]
    decays = [
        {"params": [x for x in others if x.dim() == dim], "weight_decay": decay}
        for dim, decay in ((1, 0), (2, 0.1))
    ]
    optimizers = [
        torch.optim.Muon([*matrices.values()], LR, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(decays, LR, eps=1e-5),
    ]
    for batch in BATCHES:
        loss, _ = oracle.weighted_sum(oracle.outputs(model, batch, updates.TEMPERATURE), batch)
        for name, gradient in oracle.gradients(model, loss).items():
            weights[name].grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
    return weights


@pytest.fixture(scope="module")
def expected(tiny):
    """For each model: torch's result, and its result if it does not round to bfloat16."""
    results = {name: three_steps(tiny(**config)) for name, config in MODELS.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        return {name: (results[name], three_steps(tiny(**config))) for name, config in MODELS.items()}


def train(roles, layout, steps, load=None, save=None):
    from workers.training.rank import TrainerRank

    results = {}
    for name, role in roles.items():
        parallel = ParallelSettings(**layout, bucket_mb=0.02)
        worker = TrainerRank(WorkerSpec({"actor": role}, parallel, micro_tokens=24))
        if load:
            worker.load("actor", load / name)
        replicas = torch.distributed.get_world_size() // parallel.replica_size
        for batch in (BATCHES[step] for step in steps):
            share = batch.select(rank_shares(batch, replicas)[worker.replica("actor")])
            updates.train(worker, "actor", share, oracle.weighted_sum, LR, updates.TEMPERATURE)
        if save:
            updates.save(worker, "actor", save / name)
        results[name] = {key: x.clone() for each in worker.whole_tensors("actor") for key, x in each.items()}
    return results


def distance(first, second):
    return torch.nn.utils.get_total_norm([first[name] - second[name] for name in second]).item()


def check(results, expected):
    for name, weights in results.items():
        rounded, exact = expected[name]
        oracle.assert_close(weights, exact)
        assert distance(weights, rounded) < 1.05 * distance(exact, rounded)


def roles_of(tiny, names=MODELS, optimizer=MUON):
    return {name: oracle.role_of(tiny(**MODELS[name]), optimizer=optimizer) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (3, {"tp": 3}),
        pytest.param(2, {}, marks=pytest.mark.sweep),
        pytest.param(2, {"pp": 2}, marks=pytest.mark.sweep),
        pytest.param(2, {"ep": 2}, marks=pytest.mark.sweep),
        pytest.param(2, {"cp": 2}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_three_steps_equal_torchs(ranks, layout, tiny, expected):
    check(on_ranks(ranks, layout, train, roles_of(tiny), layout, [0, 1, 2])[0], expected)


@pytest.mark.slow
def test_fused_experts_are_matrices_of_their_own_and_their_biases_are_none(tmp_path, monkeypatch):
    """gpt-oss has no port, and stacks its experts' weights in three dimensions and their biases in two."""
    folder = write_family(tmp_path, "gpt_oss", num_hidden_layers=2)
    roles = {"fused": oracle.role_of(folder, optimizer=MUON.model_copy(update={"weight_decay": 0}))}
    ours = on_ranks(2, {"tp": 2}, train, roles, {"tp": 2}, [0])[0]["fused"]

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model = oracle.load(folder)
    oracle.weighted_sum(oracle.outputs(model, BATCHES[0], updates.TEMPERATURE), BATCHES[0])[0].backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    fused = {name: x for name, x in model.named_parameters() if ".experts." in name}
    matrices = {
        weight: gradient
        for x in fused.values()
        for weight, gradient in zip(x.detach(), x.grad, strict=True)
        if x.dim() == 3
    }
    for weight, gradient in matrices.items():
        weight.grad = gradient
    torch.optim.Muon([*matrices], LR, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw").step()
    torch.optim.AdamW([x for x in fused.values() if x.dim() == 2], LR, eps=1e-5, weight_decay=0).step()
    assert len(fused) == 8
    oracle.assert_close({name: ours[name] for name in fused}, {name: x.detach() for name, x in fused.items()})


@pytest.mark.slow
def test_a_checkpoint_resumes_under_another_layout(tiny, expected, tmp_path):
    first, second, roles = {"tp": 2, "ep": 2}, {"pp": 2}, roles_of(tiny, ["dense", "experts"])
    on_ranks(4, first, train, roles, first, [0, 1], None, tmp_path)
    check(on_ranks(2, second, train, roles, second, [2], tmp_path)[0], expected)
    with pytest.raises(AssertionError, match=f"{UserError.__name__}.*exp_avg"):
        on_ranks(1, {}, train, roles_of(tiny, ["dense"], updates.ADAM), {}, [], tmp_path)


@pytest.mark.slow
def test_loras_factors_get_the_same_updates_in_any_layout(tiny):
    (role,) = roles_of(tiny, ["experts"]).values()
    roles = {"experts": replace(role, adapter=Lora(rank=2, alpha=4.0, seed=0))}
    one, many = (on_ranks(n, x, train, roles, x, [0, 1, 2])[0] for n, x in ((1, {}), (2, {"tp": 2, "ep": 2})))
    oracle.assert_close(many, one)
    start = on_ranks(1, {}, train, roles, {}, [])[0]
    assert distance(one["experts"], start["experts"]) > 0.1
