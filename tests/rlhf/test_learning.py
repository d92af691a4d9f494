"""What a policy learns in whole runs, on tasks whose best policy is known."""

import pytest
import torch

from tests import oracle
from tests.runs import metrics
from tests.tiny import read_jsonl, tiny_tokenizer, write_jsonl, write_tiny_model

pytestmark = pytest.mark.slow

WORDS = ["ask", "red", "tan", "boom"]
VOCAB = 6 + len(WORDS)
# Apart from the word that breaks it, the reward is noise. So only a punishment can teach anything.
FRAGILE = """
import zlib

def compute_score(solution_str):
    assert "boom" not in solution_str, "it cannot read this"
    return zlib.crc32(solution_str.encode()) % 8

async def play(row, chat):
    return compute_score((await chat(row["prompt"]))["content"])
"""


@pytest.fixture
def small_task(tmp_path):
    """The overrides for one prompt, and a model that has ten tokens and finds them about equally likely."""
    model = write_tiny_model(tmp_path / "model", vocab_size=VOCAB, num_hidden_layers=1, std=0.05)
    tiny_tokenizer(WORDS).save_pretrained(model)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": "ask"}]}])
    return [
        f"model.path={model}",
        f"data.train={data}",
        "batch.prompts=1",
        "cluster.workers=1",
        "run.dir=run",
    ]


@pytest.mark.parametrize("key", ["reward.fn", pytest.param("agent.fn", marks=pytest.mark.sweep)])
def test_the_policy_learns_to_avoid_a_word_that_makes_the_users_code_raise(
    cluster, small_task, tmp_path, key
):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    keys = [f"{key}=fragile.py", f"{key.partition('.')[0]}.processes=1", "rollout.max_response_tokens=4"]
    keys += ["batch.samples_per_prompt=64", "run.logged_samples=64", "actor.lr=3e-3", "run.steps=8"]
    cluster.run("train", *small_task, *keys, cwd=tmp_path)

    samples = read_jsonl(tmp_path / "run/samples/step_1.jsonl")
    failed, scored = ([row for row in samples if ("boom" in row["response"]) == x] for x in (True, False))
    assert {(row["failure"], row["reward"]) for row in failed} == {("code", min(x["reward"] for x in scored))}
    assert all("it cannot read this" in row["error"] for row in failed)
    assert not any("failure" in row for row in scored)
    first = metrics(tmp_path / "run")[0]
    assert (first["reward/failed"], first["reward/outages"]) == (len(failed), 0)

    before, after = (
        first_token(each, samples[0])[-1] for each in (tmp_path / "model", tmp_path / "run/model")
    )
    assert after < before / 4


def test_ppo_with_a_kl_penalty_converges_to_the_closed_form_optimum(cluster, small_task, tmp_path):
    """The policy that maximises reward - beta * KL is proportional to reference * exp(reward / beta)."""
    beta, rewards = 0.5, [0.0, 0.0, 0.2, 0.0, 0.4, 0.0, 1.2, 0.0, 0.8, -0.5]
    (tmp_path / "table.py").write_text(
        f"def reward_func(completion_ids): return [{rewards}[token] for (token,) in completion_ids]"
    )
    keys = ["reward.fn=table.py", "reward.processes=1", "rollout.max_response_tokens=1", "run.steps=40"]
    keys += [f"algorithm.kl_coef={beta}", "batch.samples_per_prompt=128", "actor.lr=2e-3", "critic.lr=2e-3"]
    cluster.run("train", *small_task, *keys, "actor.schedule=linear", "actor.decay_steps=40", cwd=tmp_path)

    sample = read_jsonl(tmp_path / "run/samples/step_1.jsonl")[0]
    reference, trained = (first_token(tmp_path / each, sample) for each in ("model", "run/model"))

    def distance_to_optimum(policy, beta):
        optimum = (reference.log() + torch.tensor(rewards) / beta).softmax(0)
        return (policy - optimum).abs().sum() / 2

    assert distance_to_optimum(trained, beta) < 0.02 and distance_to_optimum(reference, beta) > 0.3
    assert min(distance_to_optimum(trained, beta * factor) for factor in (0.8, 1.25)) > 0.05


def first_token(model, sample):
    """transformers' probabilities for the first token after this sample's prompt."""
    with torch.no_grad():
        return oracle.load(model)(torch.tensor([sample["prompt_ids"]])).logits[0, -1].softmax(0)
