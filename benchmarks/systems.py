"""How each system is started on a workload, and how its steps are read back.

A step has `prompt_tokens` and `response_tokens` over all samples, and the seconds of `step` and each phase.
"""

import json
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.workloads import EPOCH_STEPS, WORKLOADS, Workload
from workers.cluster.connection import private_environment

type Launch = tuple[list[str], dict[str, str]]  # a command, and what it adds to the environment
type Step = dict[str, float]

PHASES = ("sync", "generate", "reward", "forward", "train")


class CannotRun(Exception):
    """The system does not offer this workload on this machine."""


@dataclass(frozen=True)
class System:
    package: str
    launch: Callable[[str, Path, int], Launch]
    log: str  # within the workload's folder, with one JSON object for each step
    read: Callable[[dict, Workload], Step]


def _rlhf(name: str, folder: Path, steps: int) -> Launch:
    if WORKLOADS[name].tower and steps > EPOCH_STEPS:
        raise CannotRun(f"after {EPOCH_STEPS} steps the images would come from its cache; lower --steps")
    run = [f"run.dir='{folder}/run'", f"run.steps={steps}", "cluster.workers=1", "cluster.address=local"]
    return [sys.executable, "-m", "rlhf", "train", *WORKLOADS[name].overrides(folder), *run], {}


def _rlhf_step(row: dict, workload: Workload) -> Step:
    response_tokens = row["response/mean_tokens"] * workload.prompts * workload.samples
    prompt_tokens = row["perf/tokens_per_s"] * row["time/step"] - response_tokens
    seconds = {
        name: sum(row[key] for key in row if key.startswith(f"time/{name}")) for name in ("step", *PHASES)
    }
    seconds["sync"] += row["perf/sleep_s"]  # the first forward pass puts the engine to sleep
    seconds["forward"] -= row["perf/sleep_s"]
    sizes = {"prompt_tokens": prompt_tokens, "response_tokens": response_tokens}
    return seconds | sizes | {"worker_gib": row["perf/peak_memory_gib"], "gap": row["rollout/logprob_gap"]}


def _trl(name: str, folder: Path, steps: int) -> Launch:
    if WORKLOADS[name].algorithm != "grpo":
        raise CannotRun("TRL 1.20 has no PPO")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    rank = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    command = [sys.executable, "-m", "benchmarks.peer_trl", name, str(folder), str(steps)]
    return command, rank if torch.cuda.is_available() else {}


def _verl(name: str, folder: Path, steps: int) -> Launch:
    if not torch.cuda.is_available():
        raise CannotRun("verl needs a GPU")
    if WORKLOADS[name].tower:
        raise CannotRun("the workloads with images are written only for this system and TRL")
    rows = [
        {"prompt": [{"role": "user", "content": json.loads(line)["prompt"]}], "data_source": "words"}
        | {"reward_model": {"style": "rule", "ground_truth": "0"}, "extra_info": {"index": index}}
        for index, line in enumerate((folder / "prompts.jsonl").read_text().splitlines())
    ]
    (folder / "verl_prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (home := folder / "home").mkdir()
    paths = [
        _without_trl(Path(entry), folder)
        for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entry
    ]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "VERL_FILE_LOGGER_PATH": str(folder / "verl.jsonl")}
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *verl_overrides(WORKLOADS[name], folder, steps)]
    return command, private_environment(home) | environment


def verl_overrides(workload: Workload, folder: Path, steps: int) -> list[str]:
    """FSDP and vLLM, with remove-padding, dynamic batches and fused kernels."""
    context, ppo = workload.prompt_tokens[1] + workload.response_tokens, workload.algorithm == "ppo"
    model = {"path": folder / "model", "use_remove_padding": True, "enable_gradient_checkpointing": False}
    learner = {
        "ppo_mini_batch_size": workload.prompts,
        "use_dynamic_bsz": True,
        "ppo_max_token_len_per_gpu": 12288,
    }
    sections = {
        "algorithm": {"adv_estimator": "gae" if ppo else "grpo", "use_kl_in_reward": ppo},
        "data": dict.fromkeys(("train_files", "val_files"), folder / "verl_prompts.jsonl")
        | {"train_batch_size": workload.prompts, "dataloader_num_workers": 0}
        | {"max_prompt_length": workload.prompt_tokens[1], "max_response_length": workload.response_tokens},
        "actor_rollout_ref.model": model
        | {"use_fused_kernels": True, "fused_kernel_options.impl_backend": "torch", "use_liger": True},
        "actor_rollout_ref.actor": learner | {"use_kl_loss": not ppo, "optim.lr": workload.lr},
        "actor_rollout_ref.ref": {
            "log_prob_max_token_len_per_gpu": 24576,
            "fsdp_config.param_offload": False,
        },
        "actor_rollout_ref.rollout": {"name": "vllm", "n": workload.samples, "tensor_model_parallel_size": 1}
        | {"gpu_memory_utilization": 0.4, "max_num_batched_tokens": 16384, "max_model_len": context}
        | {"log_prob_max_token_len_per_gpu": 24576, "agent.num_workers": 2},
        "critic.model": model if ppo else {},
        "critic": learner if ppo else {},
        "reward": {"num_workers": 2, "custom_reward_function.path": folder / "reward.py"},
        "trainer": {"logger": "[console,file]", "n_gpus_per_node": 1, "val_before_train": False}
        | {"total_training_steps": steps, "default_local_dir": folder / "verl"},
        "+ray_kwargs.ray_init": {"include_dashboard": False},
    }
    return [f"{section}.{key}={value}" for section, keys in sections.items() for key, value in keys.items()]


def _without_trl(entry: Path, folder: Path) -> str:
    """verl 0.9.1 fails to import beside TRL 1.x."""
    if not (entry / "trl").is_dir():
        return str(entry)
    (view := folder / f"view_{entry.name}").mkdir()
    for item in entry.resolve().iterdir():
        if item.name.partition("-")[0] != "trl":
            (view / item.name).symlink_to(item)
    return str(view)


def _verl_step(row: dict, workload: Workload) -> Step:
    data, samples = row["data"], workload.prompts * workload.samples
    timers = {"step": ["step"], "sync": ["update_weights"], "generate": ["gen"], "reward": ["reward"]}
    timers |= {"forward": ["old_log_prob", "ref", "values"], "train": ["update_actor", "update_critic"]}
    seconds = {
        phase: sum(data.get(f"timing_s/{name}", 0) for name in names) for phase, names in timers.items()
    }
    return seconds | {
        f"{part}_tokens": data[f"{part}_length/mean"] * samples for part in ("prompt", "response")
    }


SYSTEMS = {
    "rlhf": System("rlhf", _rlhf, "run/metrics.jsonl", _rlhf_step),
    "trl": System("trl", _trl, "trl.jsonl", lambda row, _: row),
    "verl": System("verl", _verl, "verl.jsonl", _verl_step),
}
