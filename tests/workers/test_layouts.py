"""Every layout gives transformers' outputs, gradients and updated weights."""

import sys

import pytest
import torch

from tests import oracle
from tests.ranks import on_ranks
from tests.updates import keep_gradients
from workers.balance import rank_shares
from workers.settings import AdamSettings, ParallelSettings
from workers.spec import WorkerSpec

pytestmark = pytest.mark.slow

TEMPERATURE, LR = 0.7, 1e-3
ADAM = AdamSettings(adam_eps=1e-5, max_grad_norm=0.5, weight_decay=0.1)
ODD = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 75, "attention_bias": True}
ODD |= {"mlp_bias": True}
SMALL_BUCKETS = {"bucket_mb": 0.02}

# name: workers, layout, the model's config, and the roles that are trained
LAYOUTS = {
    "one": (1, {}, {}, "untied critic"),
    "dp2-offload": (2, {"offload": "all", **SMALL_BUCKETS}, {}, "tied critic"),
    "pp2-recompute": (2, {"pp": 2, "recompute": True}, {"num_hidden_layers": 3}, "untied critic"),
    "pp2-interleaved-dp2": (4, {"pp": 2, "vpp": 2, **SMALL_BUCKETS}, {"num_hidden_layers": 5}, "tied"),
    "tp2-cp2-recompute": (4, {"tp": 2, "cp": 2, "recompute": 1}, ODD, "untied"),
    "tp4-three-kv-heads": (
        4,
        {"tp": 4, "sequence": False, "offload": "optimizer", "keep_optimizer": True},
        ODD,
        "untied",
    ),
    "uneven-tp2-pp2-dp2": (8, {"tp": 2, "pp": 2, **SMALL_BUCKETS}, ODD, "tied critic"),
}
# `make sweep` trains all three roles under those, and under these, whose parts they all contain.
PARTS = {
    "tp2": (2, {"tp": 2, "sequence": False}, {}),
    "tp2-sp": (2, {"tp": 2}, {}),
    "pp2": (2, {"pp": 2}, {"num_hidden_layers": 3}),
    "pp2-dp2": (4, {"pp": 2}, {}),
    "pp2-interleaved-recompute": (2, {"pp": 2, "vpp": 2, "recompute": True}, {"num_hidden_layers": 5}),
    "cp2": (2, {"cp": 2}, ODD),
    "uneven-tp2-dp2": (4, {"tp": 2, **SMALL_BUCKETS}, ODD),
    "tp4-two-kv-heads": (4, {"tp": 4}, {}),
}
CASES = [pytest.param(*case[:3], case[3].split(), id=name) for name, case in LAYOUTS.items()]
CASES += [
    pytest.param(*case[:3], ["untied", "tied", "critic"], id=f"{name}-all", marks=pytest.mark.sweep)
    for name, case in (LAYOUTS | PARTS).items()
]
# The second has no shared prompt; the third leaves data-parallel ranks without work.
BATCHES = [oracle.random_batch(), oracle.random_batch((0, 1, 2), seed=1), oracle.random_batch((0,), seed=2)]


def free_frames_late(stage):
    """A forward-only pass's frames live on into the next update, as under a profiler or a kept traceback."""
    frames = []
    stage.register_forward_pre_hook(
        lambda *_: frames.clear() if torch.is_grad_enabled() else frames.append(sys._getframe())
    )


def three_updates(roles, trained, layout):
    """For each role and step: this rank's outputs, gradient blocks, norm and loss; then the weights."""
    from megatron.core import parallel_state

    from workers.training.rank import TrainerRank

    worker = TrainerRank(WorkerSpec(roles, ParallelSettings(**layout), micro_tokens=24))
    record = {name: [] for name in trained}
    for name, steps in record.items():
        gradients = keep_gradients(worker, name)
        free_frames_late(worker.models[name].stages[0])
        for batch, passes in zip(BATCHES, (3, 1, 1), strict=True):
            rows = rank_shares(batch, parallel_state.get_data_parallel_world_size())[worker.replica(name)]
            share = batch.select(rows)
            # The first update accumulates, with forward passes before its last part and before its step.
            *early, last = (share.select(range(at, len(share), passes)) for at in range(passes))
            for part in early:
                worker.forward_backward(name, part, oracle.weighted_sum, TEMPERATURE)
            steps.append({"rows": rows, "outputs": worker.forward(name, share, TEMPERATURE)})
            worker.forward_backward(name, last, oracle.weighted_sum, TEMPERATURE)
            if early:
                worker.forward("critic", last, TEMPERATURE)
            steps[-1]["update"] = worker.optim_step(name, LR)
            steps[-1]["blocks"] = gradients[-1]
        with worker.colocation.held_by(name):
            steps.append(
                {key: x.clone() for bucket in worker.whole_tensors(name) for key, x in bucket.items()}
            )
    return record


def check_against_transformers(model, ranks):
    decayed = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": decayed, "weight_decay": ADAM.weight_decay}, {"params": others, "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, lr=LR, eps=ADAM.adam_eps)
    for step, batch in enumerate(BATCHES):
        loss, _ = oracle.weighted_sum(oracle.outputs(model, batch, TEMPERATURE), batch)
        expected = oracle.gradients(model, loss)
        unseen = {name: torch.ones_like(gradient, dtype=torch.bool) for name, gradient in expected.items()}
        answered = []
        for record in (rank[step] for rank in ranks):
            if record["outputs"] is not None:
                answered += record["rows"]
                for name, column in oracle.outputs(model, batch.select(record["rows"]), TEMPERATURE).items():
                    oracle.assert_close(record["outputs"][name], column)
            for name, origin, values in record["blocks"]:
                where = tuple(slice(at, at + size) for at, size in zip(origin, values.shape, strict=True))
                oracle.assert_close(values, expected[name][where])
                unseen[name][where] = False
        assert sorted(answered) == list(range(len(batch)))
        assert not any(mask.any() for mask in unseen.values())
        updates = [rank[step]["update"] for rank in ranks]
        assert sum(update.metrics.get("loss", 0) for update in updates) == pytest.approx(
            loss.item(), abs=1e-4
        )
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), ADAM.max_grad_norm).item()
        assert norm > ADAM.max_grad_norm
        assert [update.grad_norm for update in updates] == pytest.approx([norm] * len(ranks), rel=1e-4)
        adam.step()
    for rank in ranks:
        oracle.assert_close(rank[-1], dict(model.named_parameters()), 1e-5)


@pytest.mark.parametrize(("workers", "layout", "config", "trained"), CASES)
def test_a_layout_equals_transformers(workers, layout, config, trained, tiny):
    folders = {
        name: tiny(**config, tie_word_embeddings=name == "tied") for name in trained if name != "critic"
    }
    roles = {name: oracle.role_of(folder, "language", ADAM) for name, folder in folders.items()}
    roles["critic"] = oracle.role_of(tiny("value", **config), "value", ADAM)
    results = on_ranks(workers, layout, three_updates, roles, trained, layout, check_devices=True)
    for key in trained:
        role = roles[key]
        check_against_transformers(oracle.load(role.folder, role.head), [result[key] for result in results])
