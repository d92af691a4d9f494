"""Expert parallelism beside every other kind, with LoRA, resumed, sampled from, and with replayed routes."""

import threading
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from models.errors import UserError
from models.families.engines import require_cpu_kernels
from models.files import adapters
from models.files.adapters import Lora
from models.files.language_model import language_weights
from models.files.storage import write_files
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import MOE
from workers.balance import rank_shares
from workers.batch import Batch
from workers.layout import check_layout
from workers.settings import ParallelSettings, RolloutSettings
from workers.spec import Sampling, WorkerSpec
from workers.training.checkpoint_files import index_files

QWEN, GLM = MOE["qwen3_moe"] | {"num_hidden_layers": 4}, MOE["glm4_moe"]
SMALL_BUCKETS = {"bucket_mb": 0.02}
# With GLM, the first pipeline stage has no experts.
LAYOUTS = {
    "ep2-tp2-dp2-without-sp": ({"ep": 2, "tp": 2, "sequence": False, **SMALL_BUCKETS}, GLM),
    "ep4-tp2-cp2": ({"ep": 4, "tp": 2, "cp": 2, "offload": "all"}, MOE["qwen3_5_moe_text"]),
    "ep2-pp2-interleaved": ({"ep": 2, "pp": 2, "vpp": 2, **SMALL_BUCKETS}, QWEN),
}


def rank_of(roles, layout, **more):
    from workers.training.rank import TrainerRank

    return TrainerRank(WorkerSpec(roles, ParallelSettings(**layout), micro_tokens=24, **more))


def share_of(worker, batch):
    from megatron.core import parallel_state

    return batch.select(rank_shares(batch, parallel_state.get_data_parallel_world_size())[worker.replica()])


def train(worker, batch, loss=oracle.weighted_sum):
    return updates.train(worker, "actor", share_of(worker, batch), loss, updates.LR, updates.TEMPERATURE)


SINGLES = [oracle.random_batch((0,), seed=seed) for seed in (2, 3)]


def weights_of(worker):
    with worker.colocation.held_by("actor"):
        return {name: x.clone() for bucket in worker.whole_tensors("actor") for name, x in bucket.items()}


def two_updates(role, layout, folder):
    """The second has two passes, with a checkpoint between. Each leaves a replica and some experts idle."""
    worker = rank_of({"actor": role}, layout)
    record = updates.update(worker, "actor")
    worker.forward_backward("actor", share_of(worker, SINGLES[0]), oracle.weighted_sum, updates.TEMPERATURE)
    updates.save(worker, "actor", folder)
    return record, train(worker, SINGLES[1]).metrics, weights_of(worker)


def resumed(roles, folders):
    results = []
    for role, folder in zip(roles, folders, strict=True):
        worker = rank_of({"actor": role}, {})
        worker.load("actor", folder)
        results.append((train(worker, Batch.concatenate(SINGLES)).metrics, weights_of(worker)))
    return results


@pytest.mark.slow
def test_layouts_equal_transformers_and_resume_on_one_rank(tiny, tmp_path):
    roles = [oracle.role_of(tiny(**config), optimizer=updates.ADAM) for _, config in LAYOUTS.values()]
    folders, first_ranks = [tmp_path / name for name in LAYOUTS], []
    for (layout, _), role, folder in zip(LAYOUTS.values(), roles, folders, strict=True):
        ranks = on_ranks(4, layout, two_updates, role, layout, folder, check_devices=True)
        updates.check_update(oracle.load(role.folder), [record for record, _, _ in ranks])
        for _, _, weights in ranks:
            oracle.assert_close(weights, ranks[0][2], 0)
        first_ranks.append(ranks[0])
    (alone,) = on_ranks(1, {}, resumed, roles, folders)
    for (_, divided, divided_weights), (metrics, weights) in zip(first_ranks, alone, strict=True):
        oracle.assert_close(weights, divided_weights, 1e-5)
        for name in "actor/max_expert_load", "actor/idle_experts":
            assert metrics[name] == pytest.approx(divided[name])
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(alone[0][1][bias], load_file(roles[0].folder / "model.safetensors")[bias])


def with_lora(roles, out):
    records = {}
    for name, role in roles.items():
        worker = rank_of({"actor": role}, {"tp": 2, "ep": 2})
        train(worker, updates.BATCH)  # so that B is not zero
        worker.export("actor", out / name)
        records[name] = updates.update(worker, "actor")
    return records


@pytest.mark.slow
def test_lora_has_the_gradients_of_its_merged_model_and_peft_loads_it(tiny, tmp_path):
    lora, names = Lora(3, 6, 0), ("mixtral", "deepseek_v3", "qwen3_5_moe_text")
    roles = {x: replace(oracle.role_of(tiny(**MOE[x]), optimizer=updates.ADAM), adapter=lora) for x in names}
    for name, role in roles.items():
        role.config.save_pretrained(tmp_path / name)
        adapters.describe(tmp_path / name, lora, str(role.folder), False)
    ranks = on_ranks(2, {"tp": 2, "ep": 2}, with_lora, roles, tmp_path)
    for name in names:
        merged, factors = (
            oracle.load(tmp_path / name),
            load_file(tmp_path / name / "adapter/adapter_model.safetensors"),
        )
        updates.check_outputs(merged, [rank[name] for rank in ranks])
        loss, _ = oracle.weighted_sum(
            oracle.outputs(merged, updates.BATCH, updates.TEMPERATURE), updates.BATCH
        )
        expected = {}
        for weight, gradient in oracle.gradients(merged, loss).items():
            a, b = adapters.lora_names(weight)
            if a in factors:  # by the chain rule, from W + 2 B A
                expected |= {a: 2 * factors[b].T @ gradient, b: 2 * gradient @ factors[a].T}
        assert expected.keys() == factors.keys() and any(".experts.3." in each for each in expected)
        updates.check_gradients(expected, [rank[name] for rank in ranks])
        if name != "qwen3_5_moe_text":  # whose experts PEFT 0.22 does not convert
            adapted = PeftModel.from_pretrained(oracle.load(roles[name].folder), tmp_path / name / "adapter")
            updates.check_outputs(adapted, [rank[name] for rank in ranks])


def logprob_sum(outputs, batch):
    return (outputs["logprobs"] * batch["first"]).sum(), {}


def sample_and_replay(role):
    """With the engine's experts divided too. The second batch has routes that no router chose."""
    from rlhf.data.prompts import Prompt
    from rlhf.episode import Group, Turn, episodes_of
    from rlhf.rollout.batching import batch_of
    from rlhf.rollout.scheduler import request_for
    from workers.launch import build_rank
    from workers.weight_sync import load_engine

    rollout = RolloutSettings(tp=2, replay_routes=True, engine={"enable_expert_parallel": True})
    spec = WorkerSpec(
        {"actor": role}, ParallelSettings(tp=2, ep=2), micro_tokens=40, rollout=rollout, context=64
    )
    worker, engine = build_rank(spec)
    load_engine(worker, engine, 0)
    sampling = Sampling(2, 7, (), updates.TEMPERATURE)
    groups = [Group(Prompt(ids, ""), sampling, 10 * at, 1) for at, ids in enumerate(updates.PROMPTS)]
    turns = [Turn(x.prompt.ids, seed=x.seed + at, max_tokens=7) for x in groups for at in range(2)]
    for _ in range(2):  # segments
        requests = [request_for(turn, sampling, 4, at) for at, turn in enumerate(turns)]
        for at, completion in engine.advance(requests, steps=100):
            turns[at].completion = turns[at].completion.extended(completion)
    for episode, turn in zip(episodes_of(groups), turns, strict=True):
        episode.end_with(turn)
    sampled = batch_of(groups)
    sampled = sampled.with_per_token(first=torch.linspace(-1, 1, len(sampled.response_ids)) / 10)
    shifted = replace(sampled, per_prompt_token={"routes": (sampled.per_prompt_token["routes"] + 1) % 7})
    shifted = shifted.with_per_token(routes=(sampled["routes"] + 1) % 7)
    gradients, results = updates.keep_gradients(worker, "actor"), []
    for batch in sampled, shifted:
        outputs = worker.forward("actor", batch, updates.TEMPERATURE)
        update = updates.train(worker, "actor", batch, logprob_sum, 0, updates.TEMPERATURE)
        record = {"blocks": gradients[-1], "norm": update.grad_norm, "outputs": outputs}
        results.append((batch, update.metrics, record))
    return results


def under_routes(model, batch):
    """transformers' log-probs, with each router's choice replaced and weighted by its own scores."""
    logprobs, prompts = [], batch.prompts()
    of_prompts = batch.per_prompt_token["routes"].split(batch.prompt_lengths.tolist())
    for at, (group, own) in enumerate(zip(batch.group.tolist(), batch.split(batch["routes"]), strict=True)):
        routes = torch.cat([of_prompts[group], own]).long()

        def replayed(layer, routes=routes):
            def hook(router, inputs, outputs):
                weights = outputs[0].softmax(1).gather(1, routes[:, layer])
                return outputs[0], weights / weights.sum(1, keepdim=True), routes[:, layer]

            return hook

        hooks = [
            x.mlp.gate.register_forward_hook(replayed(layer)) for layer, x in enumerate(model.model.layers)
        ]
        assert len(routes) == len(prompts[group]) + len(own)
        logprobs.append(oracle.outputs(model, batch.select([at]), updates.TEMPERATURE)["logprobs"])
        for handle in hooks:
            handle.remove()
    return torch.cat(logprobs)


@pytest.mark.slow
def test_the_trainer_replays_the_samplers_routes(tiny):
    role = oracle.role_of(tiny(**QWEN), optimizer=updates.ADAM)
    ranks, model = on_ranks(2, {"tp": 2, "ep": 2}, sample_and_replay, role), oracle.load(role.folder)
    (sampled, metrics, record), (shifted, shifted_metrics, shifted_record) = ranks[0]
    own = oracle.outputs(model, sampled, updates.TEMPERATURE)["logprobs"]
    oracle.assert_close(sampled["sampler_logprobs"], own)
    oracle.assert_close(record["outputs"]["logprobs"], own)
    assert metrics["actor/route_mismatch"] == 0 and shifted_metrics["actor/route_mismatch"] > 0.8

    expected = under_routes(model, shifted)
    assert (expected - own).abs().max() > 0.1
    oracle.assert_close(shifted_record["outputs"]["logprobs"], expected)
    gradients = oracle.gradients(model, (expected * shifted["first"]).sum())
    updates.check_gradients(gradients, [rank[1][2] for rank in ranks])

    # The tokens that predict a response's: its prompt's last, and all its own but the last.
    ends = sampled.per_prompt_token["routes"][sampled.prompt_lengths.cumsum(0)[sampled.group] - 1]
    routes = torch.cat([ends, *(each[:-1] for each in sampled.split(sampled["routes"]))]).long()
    loads = torch.stack([layer.flatten().bincount(minlength=7) for layer in routes.unbind(1)]).double()
    assert metrics["actor/max_expert_load"] == pytest.approx(float((loads.amax(1) / loads.mean(1)).mean()))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_read_as_separate_ones_do(family, tiny, tmp_path):
    folder = tiny(**MOE[family])
    oracle.load(folder).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    found = {name: stored[(slice(None),)] for name, stored in language_weights(tmp_path).items()}
    oracle.assert_close(found, load_file(folder / "model.safetensors"), 0)


@pytest.mark.parametrize(
    ("config", "workers", "layout", "message"),
    [
        ({}, 2, {"ep": 2}, "parallel.ep would have no effect"),
        (QWEN, 4, {"ep": 4, "pp": 2}, r"workers of a pipeline stage \(2\)(?s:.*)parallel.ep 1, 2, 4"),
        (QWEN, 8, {"ep": 8}, "only 7 experts"),
        (MOE["qwen3_5_moe_text"] | {"linear_num_key_heads": 2}, 4, {"tp": 4}, "only 2 linear key heads"),
    ],
)
def test_an_impossible_layout_is_refused(config, workers, layout, message, tiny):
    with pytest.raises(UserError, match=message):
        check_layout(
            WorkerSpec({"actor": oracle.role_of(tiny(**config))}, ParallelSettings(**layout)), workers
        )


def save_while_offloaded(role, folder):
    from workers.training import checkpoint

    worker = rank_of(
        {"actor": role, "reference": replace(role, optimizer=None)}, {"offload": "all"}, dtype="bfloat16"
    )
    offloaded, write = threading.Event(), checkpoint.Writer._write
    with patch.object(
        checkpoint.Writer, "_write", lambda *arguments: offloaded.wait(60) and write(*arguments)
    ):
        manifest = worker.begin_save("actor", folder)
    updates.forward(worker, "reference")
    offloaded.set()
    assert worker.saves_are_done(patient=True) is True
    write_files(folder, index_files([manifest]))
    worker.load("actor", folder)
    return weights_of(worker)


@pytest.mark.slow
def test_the_routers_float32_bias_is_saved_while_bfloat16_weights_are_offloaded(tiny, tmp_path):
    role = oracle.role_of(tiny(**GLM), optimizer=updates.ADAM)
    (weights,) = on_ranks(1, {}, save_while_offloaded, role, tmp_path)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert weights[name].any() and torch.equal(weights[name], language_weights(role.folder)[name][:])


def test_what_a_cpu_cannot_sample_is_refused(tiny):
    config = oracle.role_of(tiny(**MOE["qwen3_5_moe_text"])).config
    for fp8, key in (True, "fp8"), (False, "speculate"):
        with pytest.raises(UserError, match=f"rollout.{key} needs a GPU"):
            require_cpu_kernels(config, fp8, not fp8)
