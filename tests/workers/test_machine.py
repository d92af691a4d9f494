"""What a machine must have, and what a worker's process is given."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from models.errors import UserError
from tests import forks
from tests.ranks import on_ranks
from workers import machine
from workers.cluster import environment


def program(path, output=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {output}\n")
    path.chmod(0o755)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """An empty folder that is the whole PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return tmp_path


def test_a_gpu_that_torch_cannot_use_is_refused_with_the_driver(programs):
    assert "this machine has none" in machine.gpu_problems()[0]
    program(programs / "nvidia-smi", "550.54.15")
    with pytest.raises(UserError, match=r"(?s)driver 580 or later.* has 550\.54\.15.*cluster\.device=cpu"):
        machine.require_usable_gpu()


def test_each_missing_tool_is_named_until_it_is_there(programs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(machine.sysconfig, "get_paths", lambda _: {"include": programs})
    compiler, header = machine.gpu_problems()
    assert "C compiler" in compiler and f"{programs}/Python.h" in header

    program(programs / "clang")
    (programs / "Python.h").touch()
    assert machine.gpu_problems() == []
    monkeypatch.setenv("CC", "absent-cc")
    assert machine.gpu_problems() == [compiler]


def test_flashinfer_needs_its_tools_where_it_looks_for_them(programs, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    program(programs / "nvcc")  # FlashInfer looks only under CUDA_HOME, where that is set
    program(programs / "c++")
    with pytest.raises(UserError, match="nvcc and ninja"):
        machine.require_flashinfer_tools()
    (programs / "cuda").mkdir()
    program(programs / "cuda/bin/nvcc")
    program(programs / "ninja")
    machine.require_flashinfer_tools()


def output_as_json(text):
    return json.loads(text.splitlines()[-1])


ON_COUNTED_GPUS = """
import json, os, sys, torch
from pathlib import Path
from models.errors import UserError
from workers.cluster.actors import Actors
from workers.cluster.connection import connect
from workers.cluster.placement import Block
from workers.launch import Deployment
from workers.settings import ClusterSettings, ParallelSettings
from workers.spec import WorkerSpec

torch.cuda.device_count = lambda: 2  # as NVML would
with connect(ClusterSettings(), 2) as cluster:
    actors = Actors(cluster, [Block(cluster.workers)], "workers")
    seen = actors.run(os.getenv, [("CUDA_VISIBLE_DEVICES",)] * 2)
    try:
        Deployment(WorkerSpec({}, ParallelSettings(), "auto"), actors, Path(sys.argv[1]))
    except UserError as error:
        print(json.dumps([seen, str(error)]))
"""


@pytest.mark.slow
def test_ranks_get_a_gpu_each_and_refuse_one_that_only_ray_counts(tmp_path):
    """No machine has these two GPUs. A run without an engine is that of `sft`, `rm` or `dpo`."""
    given = {"CUDA_VISIBLE_DEVICES": "70,71", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    output = subprocess.check_output(
        [*forks.server().python, "-c", ON_COUNTED_GPUS, tmp_path],
        env=forks.server().environment | given,
        cwd=Path(__file__).parents[2],
        text=True,
    )
    seen, refusal = output_as_json(output)
    assert seen == ["70", "71"]
    assert "cannot train on its GPU" in refusal and "driver 580" in refusal


ON_AN_EXISTING_CLUSTER = """
import json, os, sys
from pathlib import Path
from workers.cluster.actors import Actors
from workers.cluster.connection import connect
from workers.cluster.placement import Block
from workers.settings import ClusterSettings

def look():
    import triton, vllm.envs
    return dict(os.environ), [vllm.envs.VLLM_CACHE_ROOT, triton.knobs.cache.dir]

with connect(ClusterSettings(), 1) as cluster:
    actors = Actors(cluster, [Block(cluster.workers)], "workers")
    variables, caches = actors.run(look, [()])[0]
    actors.close()
print(json.dumps([{name: variables.get(name) for name in [*sys.argv[2:], "HOME"]}, caches]))
"""


@pytest.mark.slow
def test_workers_get_the_controllers_network_and_token_and_cache_outside_the_home(
    cluster, tmp_path, monkeypatch
):
    given = {"NCCL_IB_HCA": "mlx5", "GLOO_LOG_LEVEL": "ERROR", "HF_TOKEN": "hf_made_up", "UNRELATED": "1"}
    monkeypatch.setattr(cluster, "environment", cluster.environment | given)
    (script := tmp_path / "look.py").write_text(ON_AN_EXISTING_CLUSTER)
    seen, caches = output_as_json(cluster.run(tmp_path, *given, script=script))
    home = seen.pop("HOME")
    assert seen == given | {"UNRELATED": None}
    assert [Path(each).is_relative_to(home) for each in caches] == [False, False]


def test_a_submitted_job_forwards_nothing_of_the_head_nodes(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "eth7"})
    assert environment.forwarded() == {"NCCL_SOCKET_IFNAME": "eth7"}
    os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = "{}"
    assert environment.forwarded() == {}


@pytest.mark.parametrize(
    "names", [("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"), ("XDG_CACHE_HOME", "TRITON_HOME")], ids=str
)
def test_caches_stay_where_the_user_has_put_them(names, monkeypatch):
    monkeypatch.setattr(os, "environ", dict.fromkeys(names, "/mine"))
    environment.use_local_caches()
    assert os.environ == dict.fromkeys(names, "/mine")


def cudnn_attends_after_joining():
    from megatron.core import parallel_state
    from torch.backends.cuda import cudnn_sdp_enabled, enable_cudnn_sdp

    from workers.settings import ParallelSettings
    from workers.training.process_groups import join_groups

    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()
    enable_cudnn_sdp(True)  # as in a process that has not imported vLLM
    join_groups(torch.distributed.HashStore(), 0, 1, ParallelSettings(), timeout_s=60)
    return cudnn_sdp_enabled()


@pytest.mark.slow
def test_a_rank_without_an_engine_has_cudnns_attention_off():
    assert on_ranks(1, {}, cudnn_attends_after_joining) == [False]
