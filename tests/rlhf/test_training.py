"""Whole runs: they learn, every preset takes its steps, and real models and data work."""

import gzip
import json
from itertools import groupby, islice
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf.config.loading import BUNDLED
from tests import oracle
from tests.cluster import ROOT
from tests.runs import assert_same_weights, metrics
from tests.tiny import SHARED, VOCAB, needs_shared, read_jsonl, tiny_tokenizer, write_tiny_model
from workers.batch import Batch

pytestmark = pytest.mark.slow

GSM8K = SHARED / "data" / "gsm8k"
# These two need most of the workers. The others differ in arithmetic, which `algorithms/` tests.
PRESETS = [
    pytest.param(file.stem, marks=[] if file.stem in ("ppo", "remax") else pytest.mark.sweep)
    for file in sorted((BUNDLED / "algorithm").glob("*.yaml"))
]


def without(task, *sections):
    return [override for override in task if not override.startswith(sections)]


@pytest.mark.parametrize("preset", [pytest.param("ppo", marks=pytest.mark.sweep), "grpo"])
def test_the_reward_rises(preset, cluster, task, tmp_path):
    given = [
        *without(task, "critic", "algorithm", "batch.micro"),
        f"algorithm={preset}",
        "batch.samples_per_prompt=8",
    ]
    cluster.run("train", *given, "actor.lr=3e-3", "run.steps=20", f"run.dir={tmp_path}")
    rewards = [row["reward/mean"] for row in metrics(tmp_path)]
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.25


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_takes_a_step_of_several_updates(preset, cluster, task, tmp_path):
    given = [*without(task, "critic", "algorithm"), f"algorithm={preset}", "batch.prompts_per_update=2"]
    given += [task[0].replace("model", "teacher", 1)] * (preset == "distill")
    given += ["teacher.prompt_template='w7 {prompt}'"] * (preset == "self_distill")
    cluster.run("train", *given, "batch.passes=2", "run.steps=1", f"run.dir={tmp_path}")
    (row,) = metrics(tmp_path)
    assert row["actor/grad_norm"] > 0.01
    assert abs(row["actor/old_kl"]) > 1e-5  # later updates differ from the policy that sampled
    assert row["rollout/logprob_gap"] < 1e-4
    assert ("critic/loss" in row) == (preset == "ppo")


def test_the_token_baseline_takes_a_step_against_the_samplers_log_probs(cluster, task, tmp_path):
    given = [*without(task, "critic", "algorithm"), "algorithm=grpo", "algorithm.advantage=otb"]
    given += ["algorithm.loss=sapo", "algorithm.old_policy=sampler", "algorithm.sampler_reject.seq_max_k2=1"]
    cluster.run("train", *given, "run.steps=1", f"run.dir={tmp_path}")
    (row,) = metrics(tmp_path)
    assert row["actor/grad_norm"] > 0.01


def test_the_first_grpo_update_is_the_textbooks(cluster, task, tmp_path):
    """From the logged samples and rewards alone, with transformers and torch's AdamW."""
    cluster.run(
        "train", *without(task, "critic", "algorithm"), "algorithm=grpo", "run.steps=1", f"run.dir={tmp_path}"
    )
    rows = read_jsonl(tmp_path / "samples/step_1.jsonl")
    batch = Batch.of([row["prompt_ids"] for row in rows], [row["response_ids"] for row in rows], range(12))
    reward = torch.tensor([row["reward"] for row in rows]).view(4, 3)
    advantages = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-6)
    model = oracle.load(dict(each.split("=") for each in task)["model.path"])
    logprobs = oracle.outputs(model, batch, 0.8)["logprobs"]
    (-logprobs * advantages.flatten().repeat_interleave(batch.response_lengths)).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters(), lr=1e-3 / 4, eps=1e-5, weight_decay=0).step()
    assert metrics(tmp_path)[0]["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    oracle.assert_close(oracle.load(tmp_path / "model").state_dict(), model.state_dict(), 1e-5)


def test_dynamic_sampling_that_finds_nothing_warns_and_goes_on(cluster, task, tmp_path):
    never = ["algorithm=dapo", "reward.fn=regex", "reward.kwargs.pattern=never", "run.steps=1"]
    output = cluster.run("train", *without(task, "critic", "algorithm"), *never, f"run.dir={tmp_path}")
    assert "only 0 of 4 prompts have rewards that differ" in output
    assert metrics(tmp_path)[0]["rollout/rounds"] == 4


def test_the_critic_warms_up_alone_and_a_reset_reference_resumes(cluster, task, tmp_path):
    keys = [*task, "algorithm.critic_warmup=1", "reference.reset_every=2", "run.steps=4"]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    cluster.run("train", *keys, "run.save_every=1", f"run.dir={whole}")
    rows = metrics(whole)
    assert ("critic/grad_norm" in rows[0], "actor/grad_norm" in rows[0]) == (True, False)
    assert [abs(row["actor/ref_kl"]) > 1e-6 for row in rows[1:]] == [False, False, True]
    cluster.run("train", *keys, f"run.resume_from={whole}/checkpoints/step_3", f"run.dir={resumed}")
    assert metrics(resumed)[-1]["actor/ref_kl"] == pytest.approx(rows[-1]["actor/ref_kl"], abs=1e-6)
    assert_same_weights(resumed / "model", whole / "model")


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_reads_text_under_its_own_tokenizer(family, cluster, task, tmp_path):
    """Its words have other ids. The Llama is sharded like the trainer; the BERT is whole on each worker."""
    kind, labels = AutoModelForSequenceClassification, {"llama": 1, "bert": 2}[family]
    judge = write_tiny_model(tmp_path / "judge", kind, model_type=family, num_labels=labels, pad_token_id=0)
    tiny_tokenizer([f"w{index}" for index in reversed(range(6, VOCAB))]).save_pretrained(judge)
    layout = ["cluster.workers=2", "parallel.tp=2", "run.steps=1", f"run.dir={tmp_path}/run"]
    cluster.run("train", *without(task, "reward"), f"reward.model={judge}", *layout)
    model, tokenizer = kind.from_pretrained(judge), AutoTokenizer.from_pretrained(judge)
    for row in read_jsonl(tmp_path / "run/samples/step_1.jsonl"):
        logits = model(torch.tensor([tokenizer.encode(f"{row['prompt']} {row['response']}")])).logits[0]
        assert row["reward"] == pytest.approx(
            (logits if labels == 1 else logits.softmax(0))[-1].item(), abs=1e-4
        )


def test_the_example_of_turn_rewards_credits_each_turn_with_what_follows(cluster, task, tmp_path):
    given = [*without(task, "critic", "algorithm", "reward", "rollout.max"), "algorithm=reinforce_pp"]
    given += [
        f"agent.fn={ROOT}/examples/turn_rewards.py:play",
        "agent.max_turn_tokens=5",
        "agent.processes=1",
    ]
    given += ["algorithm.whiten=false", "algorithm.kl_coef=0", "rollout.max_response_tokens=60"]
    cluster.run("train", *given, "run.steps=1", f"run.dir={tmp_path}")
    for row in read_jsonl(tmp_path / "samples/step_1.jsonl"):
        words = [len(each["content"].split()) for each in row["messages"] if each["role"] == "assistant"]
        earned = [0 < count <= limit for count, limit in zip(words, (12, 6, 3), strict=True)]
        turns = groupby(zip(row["mask"], row["advantages"], strict=True), lambda token: token[0])
        advantages = [{advantage for _, advantage in tokens} for is_sampled, tokens in turns if is_sampled]
        assert advantages == [{sum(earned[turn:]) + all(earned)} for turn in range(3)]
        assert row["reward"] == sum(row["token_rewards"]) + all(earned)


def test_the_example_of_a_users_own_loop_learns(cluster, task, tmp_path):
    given = [*without(task, "critic", "algorithm", "actor.warm", "batch.micro"), "batch.samples_per_prompt=8"]
    script = ROOT / "examples" / "own_loop.py"
    cluster.run(*given, "actor.lr=3e-3", "run.steps=16", f"run.dir={tmp_path}", script=script)
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, 17))
    assert {"reward/spread", "actor/loss", "actor/grad_norm", "time/generate"} < metrics(tmp_path)[-1].keys()
    assert len(read_jsonl(tmp_path / "samples/step_16.jsonl")) == 32
    rewards = [row["reward/mean"] for row in metrics(tmp_path)]
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.25
    assert oracle.load(tmp_path / "model").config.vocab_size == VOCAB


@needs_shared
def test_smollm2_trains_on_verls_gsm8k_with_a_reward_file(cluster, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert data_source == 'openai/gsm8k' and ground_truth in extra_info['answer'].replace(',', '')\n"
        "    return float(ground_truth in solution_str) + len(solution_str) / 100\n"
    )
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    given = [f"model.path={name}", f"data.train={GSM8K}/test_verl_format.parquet", "reward.fn=reward.py"]
    given += ["algorithm=dr_grpo", "batch.prompts=1", "batch.samples_per_prompt=4", "actor.lr=1e-5"]
    given += ["rollout.max_response_tokens=6", "run.steps=2", "run.dir=run", "cluster.workers=1"]
    cluster.run("train", *given, cwd=tmp_path)
    rows = metrics(tmp_path / "run")
    assert [(row["reward/failed"], row["rollout/logprob_gap"] < 1e-4) for row in rows] == [(0, True)] * 2
    before, after = (
        AutoModelForCausalLM.from_pretrained(each, dtype="float32") for each in (name, tmp_path / "run/model")
    )
    assert 1e-6 < (before.model.norm.weight - after.model.norm.weight).abs().max() < 1e-4
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template


@needs_shared
def test_raw_gsm8k_trains_with_overrides_alone(cluster, tmp_path):
    """The model's only words are final answers to the first four questions, so some samples are right."""
    with gzip.open(GSM8K / "train.jsonl.gz", "rt") as file:
        rows = [json.loads(line) for line in islice(file, 4)]
    answers = {row["question"]: "####" + row["answer"].split()[-1] for row in rows}
    model = write_tiny_model(tmp_path / "model", vocab_size=6 + len(answers))
    tiny_tokenizer(list(answers.values())).save_pretrained(model)
    given = [f"model.path={model}", f"data.train={GSM8K}/train.jsonl.gz", "data.prompt_key=question"]
    given += ["data.shuffle=false", "reward.fn=gsm8k", "batch.prompts=4", "rollout.max_response_tokens=1"]
    cluster.run("train", *given, "run.steps=1", "cluster.workers=1", f"run.dir={tmp_path}/run")
    samples = read_jsonl(tmp_path / "run/samples/step_1.jsonl")
    rewards = [sample["reward"] for sample in samples]
    assert rewards == [sample["response"] == answers[sample["prompt"]] for sample in samples]
    assert 0 < sum(rewards) < len(rewards) == 32
