"""GRPO steps of TRL 1.20: `python -m benchmarks.peer_trl WORKLOAD FOLDER STEPS [KEY=VALUE ...]`."""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import yaml
from datasets import Dataset, Image
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.reward import compute_score
from benchmarks.workloads import WORKLOADS


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main(name: str, place: str, steps: str, *changes: str) -> None:
    workload, folder, step = WORKLOADS[name], Path(place), Counter[str]()
    samples = workload.prompts * workload.samples

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [compute_score(each[0]["content"] if workload.tower else each) for each in completions]

    class Timed(GRPOTrainer):
        def _generate(self, *arguments: Any, **options: Any) -> Any:
            step["generate"] -= now()
            result = super()._generate(*arguments, **options)
            step["generate"] += now()
            step["prompt_tokens"] += sum(map(len, result[0]))
            step["response_tokens"] += sum(map(len, result[1]))
            return result

        def _generate_and_score_completions(self, *arguments: Any, **options: Any) -> Any:
            step["forward"] -= now()
            result = super()._generate_and_score_completions(*arguments, **options)
            step["forward"] += now() - step["generate"]
            return result

    class Record(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            step.clear()
            step["step"] = -now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            step["step"] += now()
            step["train"] = step["step"] - step["generate"] - step["forward"]
            with (folder / "trl.jsonl").open("a") as file:
                print(json.dumps(step), file=file)

    context = workload.prompt_tokens[1] + workload.response_tokens
    if torch.cuda.is_available():
        best = {"bf16": True, "use_liger_kernel": True, "use_vllm": True, "vllm_mode": "colocate"}
        best |= {"vllm_gpu_memory_utilization": 0.25, "vllm_max_model_length": context}
        best |= {"per_device_train_batch_size": 8 if context <= 2048 else 2}
    else:
        best = {"use_cpu": True, "bf16": False, "per_device_train_batch_size": samples}
    best |= {key: yaml.safe_load(value) for key, _, value in (change.partition("=") for change in changes)}
    settings = GRPOConfig(
        str(folder / "trl"),
        model_init_kwargs={"dtype": "float32"},  # the master weights
        gradient_accumulation_steps=samples // best["per_device_train_batch_size"],
        gradient_checkpointing=False,
        num_generations=workload.samples,
        max_completion_length=workload.response_tokens,
        beta=workload.kl_coef,
        learning_rate=workload.lr,
        max_steps=int(steps),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **best,
    )
    rows = Dataset.from_list(list(map(json.loads, (folder / "prompts.jsonl").read_text().splitlines())))
    if workload.tower:
        rows = rows.map(lambda row: {"image": str(folder / row["image"])}).cast_column("image", Image())
    trainer = Timed(str(folder / "model"), reward, settings, train_dataset=rows, callbacks=[Record()])
    if workload.tower:
        trainer.model.model.vision_model.requires_grad_(False)
        trainer.model.model.connector.requires_grad_(False)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
