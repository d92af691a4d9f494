"""A tiny RL task, and how two runs of it are compared."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests import oracle
from tests.oracle import assert_close
from tests.tiny import read_jsonl, write_jsonl

REWARD = '''
def compute_score(data_source, solution_str, ground_truth, extra_info):
    """The share of even words."""
    words = solution_str.split()
    return sum(word[-1] in "02468" for word in words) / max(len(words), 1)
'''


def write_task(folder, model):
    """The overrides of a PPO run on 8 prompts, 4 a step, whose weights move a good deal."""
    prompts = [" ".join(f"w{6 + (7 * row + 3 * at) % 55}" for at in range(2 + row)) for row in range(8)]
    write_jsonl(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    (folder / "reward.py").write_text(REWARD)
    return [
        *(f"model.path={model}", f"data.train={folder}/prompts.jsonl", f"reward.fn={folder}/reward.py"),
        *("reward.processes=1", "batch.prompts=4", "batch.samples_per_prompt=3", "batch.micro_tokens=128"),
        *("rollout.max_response_tokens=6", "rollout.temperature=0.8", "algorithm.kl_target=0.001"),
        *("actor.lr=1e-3", "actor.warmup_steps=4", "actor.adam_eps=1e-5", "critic.adam_eps=1e-5"),
        *("critic.lr=1e-3", "cluster.workers=1", "cluster.timeout_s=120"),
    ]


def metrics(run):
    return read_jsonl(run / "metrics.jsonl")


def assert_same_steps(run, unbroken, steps, fresh=True):
    """The same samples, rates and gradient norms, if `fresh`, from an engine with the trainer's weights."""
    ours, theirs = ([row for row in metrics(each) if row["step"] > 0] for each in (run, unbroken))
    assert [row["step"] for row in ours] == list(range(1, steps + 1))
    for own, other in zip(ours, theirs, strict=False):
        own_samples, other_samples = (
            [
                (row["prompt_ids"], row["response_ids"], row["reward"], row.get("versions"))
                for row in read_jsonl(file)
            ]
            for file in (each / "samples" / f"step_{own['step']}.jsonl" for each in (run, unbroken))
        )
        assert own_samples == other_samples
        for name in "actor/grad_norm", "critic/grad_norm", "actor/lr", "actor/kl_coef", "critic/loss":
            assert own[name] == pytest.approx(other[name], rel=1e-4), (name, own["step"])
        assert own["rollout/logprob_gap"] == pytest.approx(
            0 if fresh else other["rollout/logprob_gap"], abs=1e-4
        )


def assert_logprobs_of_each_version(run, initial, steps):
    """Each sampled token has transformers' log-prob, in its own context and under its version's export.

    Returns the samples.
    """
    folders = [initial, *(run / f"exports/step_{step}" for step in range(1, steps))]
    load = cache(lambda version: oracle.load(folders[version]))
    rows = [row for step in range(1, steps + 1) for row in read_jsonl(run / f"samples/step_{step}.jsonl")]
    for row in rows:
        ids, start = row["prompt_ids"] + row["response_ids"], len(row["prompt_ids"])
        paths = {index: ids[: index + 1] for index in range(-1, start)}
        for at, after in enumerate(row.get("after", range(start - 1, len(ids) - 1))):
            paths[start + at] = [*paths[after], token := ids[start + at]]
            if "mask" in row and not row["mask"][at]:
                assert row["logprobs"][at] == row["advantages"][at] == row["versions"][at] == 0
                continue
            with torch.no_grad():
                logits = load(row["versions"][at])(torch.tensor([paths[after]])).logits[0, -1] / 0.8
            assert row["logprobs"][at] == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-4)
    return rows


def assert_same_weights(model, other, tolerance=1e-5):
    assert_close(*(load_file(each / "model.safetensors") for each in (model, other)), tolerance)
