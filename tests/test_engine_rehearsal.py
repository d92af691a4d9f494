"""vLLM's GPU code with our arguments, on a stand-in for each card. One process forks for every scene."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.rehearsal.engine.scenes import Scene

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for NVIDIA's driver needs a C compiler"),
]

# Every card, feature and model runner, and each kind of attention and of feed-forward block.
SCENES = {
    "eagle": Scene("h100", "llama", ("eagle", "tp")),
    "hybrid": Scene("h100", "qwen3_5_text", ("fp8",), cache_mib=256),
    "latent": Scene("h100", "deepseek_v3", ("fp8", "routes", "mtp")),
    "sparse": Scene("h100", "glm_moe_dsa", has_nvcc=True),
    "ada": Scene("l40s", "gemma3_text", ("fp8", "lora", "tp", "images")),
    "ampere": Scene("a100", "qwen3_moe", ("medusa", "tp")),
    "blackwell": Scene("b200", "smollm3", ("soft_prompt",), has_nvcc=True),
    "images": Scene("h100", "qwen3_vl_text", ("images",)),
}
REFUSED = {
    "nvcc": Scene("a100", "llama", ("fp8",)),
    "sparse attention": Scene("a100", "deepseek_v32", has_nvcc=True),
    "rollout.fp8": Scene("a100", "mixtral", ("fp8",), has_nvcc=True),
    "rollout.speculate": Scene("h100", "qwen3_5_text", ("ngram",)),
}


def planted_faults():
    """What each must be reported as, with its scene and what takes its fix out."""
    from vllm.v1.worker.gpu_worker import Worker

    from workers.rollout import arguments, gpu_worker, loader

    def without(owner, name, plain=lambda *_: None):
        return lambda: setattr(owner, name, plain)

    vllms_cache = without(gpu_worker.GpuWorker, "initialize_from_config", Worker.initialize_from_config)
    return {
        "the draft head has no values": (SCENES["eagle"], without(arguments, "LOAD_FORMAT", "dummy")),
        "exceeds available Mamba cache blocks": (SCENES["hybrid"], vllms_cache),
        "'list' object has no attribute 'zero_'": (Scene("h100", "qwen3_5_text", ("fp8",)), vllms_cache),
        "there is no nvcc": (REFUSED["nvcc"], without(gpu_worker, "require_flashinfer_tools")),
        "min_latency_fused_qkv_a_proj": (SCENES["latent"], without(loader, "mend_layers")),
    }


def play_everything(file):
    from benchmarks.rehearsal.engine.play import Rehearsal

    rehearsal = Rehearsal("h100")
    outcomes = {name: rehearsal.play(scene) for name, scene in (SCENES | REFUSED).items()}
    planted = {sign: rehearsal.play(*each).findings for sign, each in planted_faults().items()}
    Path(file).write_bytes(pickle.dumps(({name: vars(each) for name, each in outcomes.items()}, planted)))


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    file = tmp_path_factory.mktemp("rehearsal") / "outcomes"
    command = [sys.executable, "-m", "tests.test_engine_rehearsal", file]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=600)
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize("name", SCENES)
def test_the_engine_starts_loads_samples_and_sleeps(played, name):
    outcome = played[0][name]
    assert (outcome["findings"], outcome["refusal"]) == ([], None)
    assert outcome["chosen"]["head"] == torch.float32
    assert "triton._gumbel_sample_kernel" in outcome["kernels"]  # under either runner
    assert ("tower" in outcome["kernels"]) == ("images" in SCENES[name].features)


def test_what_vllm_chooses(played):
    chosen = {name: played[0][name]["chosen"] for name in SCENES}
    assert {name: (each["runner"], each["attention"]) for name, each in chosen.items()} == {
        "eagle": (2, "FLASH_ATTN"),
        "hybrid": (1, "FLASH_ATTN+GDN_ATTN"),
        "latent": (1, "FLASHMLA"),
        "sparse": (1, "DEEPSEEK_V32_INDEXER+FLASH_ATTN_MLA_SPARSE"),
        "ada": (2, "TRITON_ATTN"),
        "ampere": (1, "FLASH_ATTN"),
        "blackwell": (1, "FLASHINFER"),
        "images": (2, "FLASH_ATTN"),
    }
    assert (
        chosen["hybrid"]["prefix cache"] and chosen["hybrid"]["sequences"] == chosen["hybrid"]["blocks"] < 512
    )


def test_vllms_own_all_reduce_runs_only_over_nvlink(played):
    runs = {name: "custom all-reduce" in played[0][name]["kernels"] for name in ("eagle", "ampere", "ada")}
    assert runs == {"eagle": True, "ampere": True, "ada": False}


@pytest.mark.parametrize("named", REFUSED)
def test_what_cannot_work_is_refused_by_name(played, named):
    assert named in played[0][named]["refusal"] and played[0][named]["findings"] == []


def test_each_planted_fault_is_found(played):
    assert {sign: found for sign, found in played[1].items() if not any(sign in x for x in found)} == {}


if __name__ == "__main__":
    play_everything(sys.argv[1])
