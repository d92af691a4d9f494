"""The benchmark's arithmetic. No time is judged here."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS
from tests.tiny import read_jsonl


def test_flops_are_those_that_torch_counts():
    workload = WORKLOADS["tiny"]
    model = AutoModelForCausalLM.from_config(workload.config)
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 12, dtype=torch.long), logits_to_keep=5)
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert workload.flops(prompt_tokens=7 * workload.samples, response_tokens=5) == counted


@pytest.mark.slow
def test_a_step_is_read_back_with_its_true_tokens(cluster, tmp_path):
    workload, system = WORKLOADS["tiny"], SYSTEMS["rlhf"]
    workload.write(tmp_path)
    command, _ = system.launch("tiny", tmp_path, 1)
    cluster.run(*command[3:], "cluster.address=null")
    step = system.read(json.loads((tmp_path / system.log).read_text()), workload)
    samples = read_jsonl(tmp_path / "run/samples/step_1.jsonl")
    assert len(samples) == workload.prompts * workload.samples
    for part in "prompt", "response":
        assert step[f"{part}_tokens"] == pytest.approx(sum(len(row[f"{part}_ids"]) for row in samples))
