"""Small batches and settings that these tests share."""

from pathlib import Path

import torch
import yaml

from rlhf.algorithms.algorithm import Algorithm
from rlhf.config.schemas import Config
from workers.batch import Batch

ROOT = Path(__file__).parents[3]
FILES = {file.stem: yaml.safe_load(file.read_text()) for file in (ROOT / "configs/algorithm").glob("*.yaml")}
PRESETS = {name: FILES[name].get("algorithm", FILES[name]) for name in sorted(FILES)}
PER_RESPONSE = ("reward", "unshaped_reward", "greedy_reward", "truncated")
NAN = float("nan")


def algorithm(preset="ppo", max_response_tokens=10, user=None, **keys):
    config = Config(
        model={"path": "m"},
        data={},
        algorithm=PRESETS[preset] | keys,
        rollout={"max_response_tokens": max_response_tokens, "top_logprobs": 2},
        user=user or {},
    )
    return Algorithm(config)


def batch_of(lengths, group=None, unit=1, **columns):
    group = [0] * len(lengths) if group is None else group
    batch = Batch.of([[1]] * (max(group) + 1), [[2] * length for length in lengths], group, unit)
    for name, values in columns.items():
        column = torch.as_tensor(values, dtype=torch.bool if name in ("mask", "truncated") else torch.float32)
        batch = (batch.with_per_response if name in PER_RESPONSE else batch.with_per_token)(**{name: column})
    return batch


def random_step(lengths, group=None, seed=0, unit=1, **columns):
    """A step with every column that any algorithm reads."""
    generator = torch.Generator().manual_seed(seed)
    names = ("sampler_logprobs", "old_logprobs", "ref_logprobs", "values")
    drawn = {name: 0.5 * torch.randn(sum(lengths), generator=generator) - 2 for name in names}
    drawn |= {name: torch.randn(len(lengths), generator=generator) for name in ("reward", "greedy_reward")}
    drawn["truncated"] = torch.rand(len(lengths), generator=generator) < 0.3
    drawn["sampler_top_logprobs"] = -1 - torch.rand(sum(lengths), 2, generator=generator)
    top_ids = torch.arange(2).repeat(sum(lengths), 1)
    return batch_of(lengths, group, unit, **drawn | columns).with_per_token(sampler_top_ids=top_ids)


def run(sent_and_loss, **outputs):
    """The metrics of one call, and the gradient for each output under that output's name."""
    batch, loss = sent_and_loss
    leaves = {name: torch.as_tensor(each).float().clone().requires_grad_() for name, each in outputs.items()}
    tokens = len(batch.response_ids)
    usual = {"entropy": torch.zeros(tokens), "logprobs_at_sampler_top_ids": torch.full((tokens, 2), -1.5)}
    value, metrics = loss(usual | leaves, batch)
    gradients = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
    return {"loss": value.detach(), **metrics, **dict(zip(leaves, gradients, strict=True))}


def assert_close(actual, expected):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=0)
