"""Every check that needs a GPU: `make test-gpu`. Nothing is downloaded."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from models.files.storage import write_files
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from tests import oracle, sampling, updates
from tests.ranks import on_ranks
from tests.runs import metrics
from tests.tiny import MOE
from tests.tiny_vision import write_vision_model
from tests.vision_sampling import around_an_update
from workers.settings import AdamSettings, ParallelSettings
from workers.spec import Sampling, WorkerSpec

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
BATCH = oracle.random_batch()


def update_and_resume(roles, folder):
    from workers.training.rank import TrainerRank

    results = {}
    for dtype in "float32", "bfloat16":
        spec = WorkerSpec(roles, ParallelSettings(offload="all"), dtype, micro_tokens=40)
        worker, resumed = TrainerRank(spec), TrainerRank(spec)
        for role in roles:
            outputs = worker.forward(role, BATCH, 0.7)
            norm = updates.train(worker, role, BATCH, oracle.weighted_sum, 1e-3, 0.7).grad_norm
            updates.save(worker, role, folder / dtype / role)
            resumed.load(role, folder / dtype / role)
            for each in worker, resumed:
                updates.train(each, role, BATCH, oracle.weighted_sum, 1e-3, 0.7)
            results[dtype, role] = (
                outputs,
                norm,
                [each.forward(role, BATCH, 0.7).per_token for each in (worker, resumed)],
            )
    return results


def test_compiled_layers_offloading_and_checkpoints(tiny, tmp_path):
    adam = AdamSettings(adam_eps=1e-5)
    roles = {head: oracle.role_of(tiny(head), head, adam) for head in ("language", "value")}
    for (dtype, head), (outputs, norm, later) in on_ranks(
        1, {}, update_and_resume, roles, tmp_path, device=DEVICE
    )[0].items():
        model, tolerance = oracle.load(tiny(head), head), 1e-4 if dtype == "float32" else 0.15
        expected = oracle.outputs(model, BATCH, 0.7)
        gradients = oracle.gradients(model, oracle.weighted_sum(expected, BATCH)[0])
        oracle.assert_close({name: outputs[name] for name in expected}, expected, tolerance)
        assert norm == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=tolerance)
        oracle.assert_close(*later, tolerance)


@pytest.mark.parametrize("feature", ["ngram", "medusa", "eagle", "fp8"])
def test_cheaper_tokens_survive_sleep_and_sync(feature, tmp_path):
    models = [sampling.write_sticky_model(tmp_path / str(seed), seed) for seed in range(2)]
    drafts = {"ngram": "ngram"} | sampling.write_draft_heads(tmp_path, models[0])
    settings = {"speculate": drafts[feature]} if feature in drafts else {"fp8": True}
    folders = [*models, models[0]]
    config = oracle.role_of(models[0]).config
    results = on_ranks(
        1, {}, sampling.after_each_sync, config, folders, torch.bfloat16, settings, device=DEVICE
    )[0]
    for folder, (batch, _, _) in zip(folders, results, strict=True):
        assert sampling.gaps(folder, batch).abs().mean() < 0.05
        assert sampling.surprise(folder, batch) < 5
    assert (results[-1][1] < 20) == (feature in drafts)  # decode steps for 40 tokens


# At widths that vLLM's kernels take.
_WIDE = {"hidden_size": 256, "moe_intermediate_size": 128, "std": 0.03}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
_LATENT |= {"v_head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 128}
_LINEAR = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 128}
_KDA = MOE["kimi_linear"]["linear_attn_config"] | {"head_dim": 128, "short_conv_kernel_size": 4}
_MAMBA = {"mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 128, "moe_latent_size": 128}
_MAMBA |= {"moe_shared_expert_intermediate_size": 128, "intermediate_size": 128}
MIXTURES = {
    "qwen3_moe": {"head_dim": 64, "num_experts": 8},
    "deepseek_v3": {"n_routed_experts": 16, "n_group": 4, **_LATENT},
    "qwen3_5_moe_text": {"head_dim": 64, "num_experts": 8, **_LINEAR},
    "qwen3_next": {"head_dim": 64, "num_experts": 8, **_LINEAR},
    "kimi_linear": _LATENT | {"q_lora_rank": None, "num_experts": 8, "linear_attn_config": _KDA},
    "nemotron_h": {"head_dim": 64, "n_routed_experts": 16, "n_group": 4, **_MAMBA},
}


def train_and_sample(role):
    from workers.launch import build_rank
    from workers.weight_sync import load_engine

    trainer, engine = build_rank(WorkerSpec({"actor": role}, dtype="bfloat16", **updates.engine()))
    record = updates.update(trainer, "actor")
    load_engine(trainer, engine, 1)
    samples = updates.generate(engine, updates.PROMPTS, [0, 10, 20], Sampling(8, 12, (), updates.TEMPERATURE))
    gaps = trainer.forward("actor", samples, updates.TEMPERATURE)["logprobs"] - samples["sampler_logprobs"]
    return record["outputs"]["logprobs"], record["norm"], gaps.abs().mean().item()


@pytest.mark.parametrize("family", MIXTURES)
def test_grouped_matmuls_and_vllms_latent_and_linear_attention(family, tiny):
    role = oracle.role_of(tiny(**MOE[family] | _WIDE | MIXTURES[family]), optimizer=updates.ADAM)
    logprobs, norm, gap = on_ranks(1, {}, train_and_sample, role, device=DEVICE)[0]
    model = oracle.load(role.folder)
    expected = oracle.outputs(model, BATCH, updates.TEMPERATURE)
    gradients = oracle.gradients(model, oracle.weighted_sum(expected, BATCH)[0])
    assert (logprobs - expected["logprobs"]).abs().mean() < 0.05 and gap < 0.05
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=0.15)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_engine_follows_a_trained_tower(family, tmp_path):
    policy = Policy.open(ModelSettings(path=str(write_vision_model(tmp_path, family)), vision="train"))
    write_files(export := tmp_path / "export", policy.description("bfloat16"))
    roles = {"actor": policy.actor("language", updates.ADAM)}
    spec = WorkerSpec(roles, dtype="bfloat16", **updates.engine() | {"context": 128})
    ((batches, scored),) = on_ranks(1, {}, around_an_update, spec, policy.tokenizer, export, device=DEVICE)
    stale, fresh = (x["logprobs"] - y["sampler_logprobs"] for x, y in zip(scored, batches, strict=True))
    assert fresh.abs().mean() < 0.05 < stale.abs().mean()


@pytest.fixture(scope="module")
def yardstick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yardstick")
    WORKLOADS["yardstick"].write(folder)
    torch.cuda.empty_cache()
    return WORKLOADS["yardstick"].overrides(folder)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_engine_follows_the_trainer_on_the_yardstick(algorithm, yardstick, tmp_path):
    given = [
        f"algorithm={algorithm}",
        "actor.lr=1e-4",
        "run.steps=3",
        "cluster.workers=1",
        f"run.dir={tmp_path}",
    ]
    subprocess.run(
        [sys.executable, "-m", "rlhf", "train", *yardstick, *given, f"cluster.device={DEVICE}"], check=True
    )
    shutil.rmtree(tmp_path / "checkpoints")  # 15 GB for each trained model
    rows = metrics(tmp_path)
    assert [row["rollout/logprob_gap"] < 0.03 for row in rows] == [True] * 3
    assert rows[-1]["actor/ref_kl"] > 1e-4  # the weights have moved


def estimated_and_measured_gib(overrides, folder):
    """Of two steps with no memory setting given."""
    given = ["run.steps=2", "cluster.workers=1", f"cluster.device={DEVICE}", f"run.dir={folder}"]
    output = subprocess.check_output([sys.executable, "-m", "rlhf", "train", *overrides, *given], text=True)
    assert "may not fit" not in output
    estimated = float(re.search(r"an estimated ([\d.]+) of", output)[1])
    return estimated, max(row["perf/peak_memory_gib"] for row in metrics(folder))


def test_the_planned_peak_is_the_yardsticks(yardstick, tmp_path):
    estimated, measured = estimated_and_measured_gib(yardstick, tmp_path)
    assert estimated == pytest.approx(measured, rel=0.15)


def test_ppo_on_the_shape_of_llama_3b_needs_no_memory_setting(tmp_path):
    workload = WORKLOADS["3b-ppo"]
    workload.write(tmp_path)
    torch.cuda.empty_cache()
    estimated_and_measured_gib(workload.overrides(tmp_path), tmp_path / "run")
    assert len(metrics(tmp_path / "run")) == 2
