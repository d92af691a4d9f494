"""The example script, and what `rlhf train` makes of a trained reward model."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from models.errors import UserError
from rlhf.config.loading import load_config
from rlhf.ppo import train
from tests.tiny import EOS, VOCAB, read_jsonl, tiny_tokenizer, write_jsonl, write_tiny_model

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


@pytest.mark.slow
@torch.no_grad()
def test_the_example_runs_and_its_reward_model_scores_alike_everywhere(cluster, tmp_path):
    rows, held_out = (read_jsonl(EXAMPLES / "pipeline" / f"{split}.jsonl") for split in ("train", "val"))
    words = sorted({word for row in rows + held_out for text in row.values() for word in text.split()})
    tokenizer = tiny_tokenizer(words)
    start = write_tiny_model(tmp_path / "start", vocab_size=len(tokenizer), pad_token_id=EOS)
    tokenizer.save_pretrained(start)
    script = [EXAMPLES / "pipeline.sh", tmp_path, start, "2", "cluster.workers=1"]
    subprocess.run(script, env=cluster.for_scripts(), check=True)

    sft, rm, ppo = (read_jsonl(tmp_path / stage / "metrics.jsonl") for stage in ("sft", "rm", "ppo"))
    assert [row["step"] for row in sft + rm + ppo] == [0, 1, 2] * 3
    assert sft[-1]["val/loss"] != sft[0]["val/loss"]
    assert ppo[-1]["critic/grad_norm"] > 0
    assert (tmp_path / "ppo" / "model" / "model.safetensors").is_file()

    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "rm" / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "rm" / "model")

    def score(question, answer):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()

    # Two steps leave the scores near 1e-4, so they are compared on that scale.
    close = {"rel": 1e-3, "abs": 1e-8}
    chosen, rejected = (
        torch.tensor([score(row["prompt"], row[side]) for row in held_out]) for side in ("chosen", "rejected")
    )
    assert chosen.abs().min() > 1e-6
    assert rm[-1]["val/chosen"] == pytest.approx(chosen.mean().item(), **close)
    assert rm[-1]["val/margin"] == pytest.approx((chosen - rejected).mean().item(), **close)

    samples = read_jsonl(tmp_path / "ppo" / "samples" / "step_1.jsonl")
    assert len(samples) == 8
    for sample in samples:
        question = tokenizer.decode(sample["prompt_ids"][1:-2])
        assert sample["reward"] == pytest.approx(score(question, sample["response"]), **close)
        first_value = model(torch.tensor([sample["prompt_ids"]])).logits.item()
        assert sample["values"][0] == pytest.approx(first_value, **close)


def test_a_critic_with_another_tokenizer_is_refused(tiny, tmp_path):
    critic = shutil.copytree(tiny("value"), tmp_path / "critic")
    tiny_tokenizer([f"w{index}" for index in reversed(range(6, VOCAB))]).save_pretrained(critic)
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "w6"}])
    overrides = [f"model.path={tiny()}", f"data.train={prompts}", "rollout.max_response_tokens=4"]
    overrides += [f"reward.model={critic}", f"critic.path={critic}", f"run.dir={tmp_path / 'run'}"]
    with pytest.raises(UserError, match=r"critic\.path: .* has another tokenizer than the policy"):
        train(load_config(overrides))
