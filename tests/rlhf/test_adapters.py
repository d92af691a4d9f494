"""Adapters through the command line: they learn, resume and export, over base weights that stay."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import rlhf
from models.errors import UserError
from tests import oracle
from tests.quantised import WIDTHS, write_gptq
from tests.runs import metrics
from tests.tiny import read_jsonl, write_jsonl
from workers.batch import Batch

STEPS = 16
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum(word[-1] in "02468" for word in solution_str.split()) / 4
"""
ADAPTERS = {
    "lora": ["model.lora.rank=4", "actor.lr=0.01"],
    "soft_prompt": ["model.soft_prompt.tokens=8", "actor.lr=0.03"],
}


@pytest.fixture(scope="module", params=ADAPTERS)
def trained(request, cluster, tiny, tmp_path_factory):
    """A finished run, its overrides, and its base model. LoRA's base is a GPTQ checkpoint."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "lora":
        given, base = write_gptq(tiny(**WIDTHS), folder)
    else:
        given = base = tiny(**WIDTHS)
    write_jsonl(folder / "prompts.jsonl", [{"prompt": "w8 w9"}, {"prompt": "w20"}])
    (folder / "reward.py").write_text(REWARD)
    overrides = [
        *(f"model.path={given}", f"data.train={folder}/prompts.jsonl", f"reward.fn={folder}/reward.py"),
        *("algorithm=grpo", "algorithm.kl_coef=0.001", "batch.prompts=2", "batch.samples_per_prompt=32"),
        *("rollout.max_response_tokens=4", "reward.processes=1", "actor.adam_eps=1e-5", f"run.steps={STEPS}"),
        *(f"run.save_every={STEPS - 1}", "run.keep=2", *ADAPTERS[request.param]),
    ]
    cluster.run("train", *overrides, "cluster.workers=1", f"run.dir={folder}/run")
    return folder / "run", overrides, base


def adapter_of(export):
    return load_file(export / "adapter" / "adapter_model.safetensors")


@pytest.mark.slow
def test_the_reward_rises_and_the_sampler_follows(trained):
    rows = metrics(trained[0])
    rewards = torch.tensor([row["reward/mean"] for row in rows])
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.15
    assert max(row["rollout/logprob_gap"] for row in rows) < 1e-4
    assert rows[-1]["actor/ref_kl"] > 0.05


@pytest.mark.slow
def test_peft_over_the_untouched_base_is_the_policy_that_sampled(trained, tmp_path):
    run, _, base = trained
    rlhf.export(run / "checkpoints" / f"step_{STEPS - 1}", tmp_path / "out")
    samples = read_jsonl(run / "samples" / f"step_{STEPS}.jsonl")
    batch = Batch.of(
        *([row[key] for row in samples] for key in ("prompt_ids", "response_ids")), range(len(samples))
    )
    sampled = torch.tensor([logprob for row in samples for logprob in row["logprobs"]])
    adapted = PeftModel.from_pretrained(oracle.load(base), tmp_path / "out" / "adapter")
    oracle.assert_close(oracle.outputs(adapted, batch)["logprobs"], sampled)


@pytest.mark.slow
def test_a_checkpoint_exports_what_the_run_did(trained, tmp_path):
    ours, theirs = tmp_path / "out", trained[0] / "model"
    rlhf.export(trained[0], ours)
    files = sorted(path.relative_to(theirs) for path in theirs.rglob("*"))
    assert sorted(path.relative_to(ours) for path in ours.rglob("*")) == files
    for file in files:
        if file.suffix == ".safetensors":
            oracle.assert_close(load_file(ours / file), load_file(theirs / file), 1e-6)
        elif file.suffix == ".json":
            assert (ours / file).read_text() == (theirs / file).read_text()
    assert "quantization_config" not in (ours / "config.json").read_text()


@pytest.mark.slow
def test_it_resumes_under_another_layout(trained, cluster, tmp_path):
    unbroken, overrides, _ = trained
    run = shutil.copytree(unbroken, tmp_path / "run")
    for done in "model", f"checkpoints/step_{STEPS}":
        shutil.rmtree(run / done)
    output = cluster.run(
        "train", *overrides, "cluster.workers=2", "parallel.pp=2", "rollout.tp=2", f"run.dir={run}"
    )
    assert f"Resuming after step {STEPS - 1}" in output
    assert metrics(run)[-1]["rollout/logprob_gap"] < 1e-4
    oracle.assert_close(adapter_of(run / "model"), adapter_of(unbroken / "model"), 1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.lora.rank=2 model.soft_prompt.tokens=2", "exclude each other"),
        ("model.lora.alpha=8", "model.lora.alpha would have no effect"),
        ("model.soft_prompt.text=w7", "model.soft_prompt.text would have no effect"),
        ("model.lora.rnk=2", "Did you mean model.lora.rank"),
        ("model.lora.rank=-1", "model.lora.rank: .* not -1"),
        ("model.soft_prompt.tokens=256", "model.soft_prompt.tokens is 256"),
        ("model.soft_prompt.tokens=250", "the model's context is 6"),
        ("model.soft_prompt.tokens=1 model.soft_prompt.text='w7\tw8'", "model.soft_prompt.text has 2 tokens"),
    ],
)
def test_a_mistake_is_named(overrides, message, task):
    with pytest.raises(UserError, match=message):
        rlhf.Workers(rlhf.load_config([*task, *overrides.split(" ")]))
