"""On-policy distillation, and sampling with top-k and top-p, against transformers."""

import shutil
from pathlib import Path

import pytest
import torch

from rlhf import UserError, load_config
from rlhf.cli import main
from rlhf.job import Job
from tests import oracle
from tests.runs import metrics
from tests.tiny import EOS, read_jsonl, tiny_tokenizer, write_jsonl
from workers.batch import Batch


def distilling(task, teacher):
    kept = [each for each in task if not each.startswith(("critic", "algorithm", "reward", "actor.warm"))]
    return [*kept, "algorithm=distill", f"teacher.path={teacher}"]


def batch_of(samples):
    prompts, responses = ([each[name] for each in samples] for name in ("prompt_ids", "response_ids"))
    return Batch.of(prompts, responses, range(len(samples)))


def gradient_norm(model, loss):
    return torch.nn.utils.get_total_norm(oracle.gradients(model, loss).values()).item()


@torch.no_grad()
def exact_kl(student, teacher):
    """The KL over the whole vocabulary, as a mean over the positions of the student's answers to `w6 w7`."""
    ids, generator, kls = torch.tensor([[6, 7]] * 256), torch.Generator().manual_seed(0), []
    for _ in range(6):
        own, teachers = ((x(ids).logits[:, -1] / 0.8).log_softmax(1) for x in (student, teacher))
        teachers = teachers[:, : own.shape[1]]  # its vocabulary is padded
        kls.append((own.exp() * (own - teachers)).sum(1))
        ids = torch.cat([ids, own.exp().multinomial(1, generator=generator)], 1)
        ids = ids[ids[:, -1] != EOS]
    return torch.cat(kls).mean().item()


@pytest.mark.slow
def test_a_teacher_alone_gives_the_reverse_kls_gradient_and_the_kl_falls(cluster, task, tiny, tmp_path):
    teacher = tiny(seed=1, hidden_size=64, vocab_size=64, std=0.02)  # nearly uniform, so it is soon learnt
    held_out = write_jsonl(tmp_path / "val.jsonl", [{"prompt": "w6 w7"}] * 128)
    keys = [*distilling(task, teacher), f"data.val={held_out}", "algorithm.teacher_coef=0.5"]
    keys += [
        f"reference.path={teacher}",
        "algorithm.kl_coef=1e-9",
        "algorithm.kl_estimator=k1",
    ]  # only measured
    keys += ["batch.samples_per_prompt=1", "batch.prompts=16", "actor.lr=3e-3"]
    cluster.run("train", *keys, "run.steps=10", f"run.dir={tmp_path}/run")
    start, first, *_, last = metrics(tmp_path / "run")
    assert not [name for name in last if "reward" in name and not name.startswith("time/")]
    assert last["actor/teacher_kl"] < 0.7 * first["actor/teacher_kl"]
    assert last["val/teacher_kl"] < start["val/teacher_kl"]

    student = oracle.load(task[0].partition("=")[2])
    assert start["val/teacher_kl"] == pytest.approx(exact_kl(student, oracle.load(teacher)), abs=0.15)

    samples = read_jsonl(tmp_path / "run/samples/step_1.jsonl")
    own, teachers = (
        oracle.outputs(x, batch_of(samples), 0.8)["logprobs"] for x in (student, oracle.load(teacher))
    )
    advantages = 0.5 * (teachers - own).detach()
    oracle.assert_close(torch.tensor([x for each in samples for x in each["advantages"]]), advantages)
    assert first["actor/teacher_kl"] == pytest.approx(-2 * advantages.mean().item(), abs=1e-4)
    assert first["actor/ref_kl"] == pytest.approx((own - teachers).mean().item(), abs=1e-4)
    assert first["actor/grad_norm"] == pytest.approx(
        gradient_norm(student, -(advantages * own).mean()), rel=1e-4
    )


@pytest.mark.slow
def test_a_cut_tail_is_weighted_by_the_mass_that_is_kept(cluster, task, tmp_path):
    """The KL in the reward is the policy's own too, so in the first step it is 0."""
    keys = [each for each in task if not each.startswith(("critic", "algorithm"))]
    keys += ["algorithm=rloo", "algorithm.kl_coef=1", "rollout.top_k=5", "rollout.top_p=0.8"]
    cluster.run("train", *keys, "run.steps=1", f"run.dir={tmp_path}")
    samples, model = read_jsonl(tmp_path / "samples/step_1.jsonl"), oracle.load(task[0].partition("=")[2])
    rewards, losses, masses = torch.tensor([each["reward"] for each in samples]).view(4, 3), [], []
    for each, advantage in zip(samples, (1.5 * (rewards - rewards.mean(1, True))).flatten(), strict=True):
        ids = torch.tensor(each["prompt_ids"] + each["response_ids"])
        logprobs = (model(ids[None]).logits[0, len(each["prompt_ids"]) - 1 : -1] / 0.8).log_softmax(1)
        for row, token in zip(logprobs, each["response_ids"], strict=True):
            top = row.detach().exp().topk(5)
            kept = top.values.cumsum(0) - top.values < 0.8 * top.values.sum()
            assert token in top.indices[kept]
            masses.append(top.values[kept].sum())
            losses.append(-masses[-1] * advantage * row[token])
    (row,) = metrics(tmp_path)
    assert row["actor/grad_norm"] == pytest.approx(gradient_norm(model, torch.stack(losses).mean()), rel=1e-4)
    assert row["rollout/truncation_gap"] == pytest.approx(-torch.stack(masses).log().mean().item(), abs=1e-4)


def every_position(model, prompt_ids, response_ids):
    """(response tokens, vocabulary) log-probs."""
    logits = model(torch.tensor([prompt_ids + response_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / 0.8).log_softmax(1)


def with_sources(task, folder):
    rows = read_jsonl(Path(task[1].partition("=")[2]))
    rows = [row | {"data_source": "abcd"[at % 4], "answer": f"w{30 + at}"} for at, row in enumerate(rows)]
    return rows, f"data.train={write_jsonl(folder / 'sources.jsonl', rows)}"


@pytest.mark.slow
def test_each_row_is_distilled_from_its_own_teacher_which_reads_the_answer(cluster, task, tiny, tmp_path):
    """Two sources share a model, one has a larger vocabulary, and the policy teaches the last."""
    folders = {
        "a": tiny(seed=1),
        "b": tiny(seed=1, hidden_size=64, vocab_size=64, std=0.02),
        "c": tiny(seed=1),
    }
    rows, data = with_sources(task, tmp_path)
    keys = [
        *distilling(task, "null"),
        data,
        data.replace("train", "val", 1),
        "batch.prompts=8",
        "run.steps=1",
    ]
    keys += [f"teacher.sources.{source}={folder}" for source, folder in folders.items()]
    keys += ["teacher.prompt_template='{answer} w9 {prompt}'", "algorithm.teacher_top_k=5"]
    keys += ["algorithm.teacher_divergence=forward", "algorithm.teacher_coef=0.5", "cluster.workers=2"]
    cluster.run("train", *keys, "teacher.parallel.tp=2", f"run.dir={tmp_path}/run")

    student, terms, log_ratios = oracle.load(task[0].partition("=")[2]), [], []
    teachers = {source: oracle.load(folder) for source, folder in folders.items()} | {"d": student}
    for sample in read_jsonl(tmp_path / "run/samples/step_1.jsonl"):
        (row,), ids = [each for each in rows if each["prompt"] == sample["prompt"]], sample["response_ids"]
        privileged = tiny_tokenizer()(f"{row['answer']} w9 {row['prompt']}").input_ids
        teacher = every_position(teachers[row["data_source"]], privileged, ids).detach()
        own = every_position(student, sample["prompt_ids"], ids)
        log_ratios.append(own[range(len(ids)), ids] - teacher[range(len(ids)), ids])
        for p, q in zip(teacher.exp(), own.exp(), strict=True):
            top = [at for at in p.topk(5).indices if at < len(q)]
            p, q = (torch.cat([each[top,], 1 - each[top,].sum(0, True)]) for each in (p, q))
            terms.append((p * (p / q).log()).sum())
        assert not any(sample["advantages"])
    loss, (start, first) = torch.stack(terms).mean(), metrics(tmp_path / "run")
    assert first["actor/teacher_divergence"] == pytest.approx(loss.item(), abs=1e-4)
    assert first["actor/teacher_kl"] == pytest.approx(torch.cat(log_ratios).mean().item(), abs=1e-4)
    assert first["actor/grad_norm"] == pytest.approx(gradient_norm(student, 0.5 * loss), rel=1e-4)
    assert start["val/teacher_kl"] > 0.1


@pytest.mark.slow
def test_a_replayed_truncation_trains_the_samplers_distribution(cluster, task, tmp_path):
    """With no gap, score centering subtracts nothing. Segments must carry the columns of ids."""
    keys = [each for each in task if not each.startswith(("critic", "algorithm"))]
    keys += [
        "algorithm=score_centering",
        "rollout.top_logprobs=2",
        "algorithm.kl_coef=1",
        "rollout.segments=2",
    ]
    keys += ["rollout.top_k=5", "rollout.top_p=0.8", "rollout.replay_truncation=true"]
    cluster.run("train", *keys, "run.steps=1", f"run.dir={tmp_path}")
    model, losses, masses = oracle.load(task[0].partition("=")[2]), [], []
    for each in read_jsonl(tmp_path / "samples/step_1.jsonl"):
        rows = every_position(model, each["prompt_ids"], each["response_ids"])
        for row, token, advantage in zip(rows, each["response_ids"], each["advantages"], strict=True):
            top = row.exp().topk(5)
            masses.append(top.values[top.values.cumsum(0) - top.values < 0.8 * top.values.sum()].sum())
            losses.append(-advantage * (row[token] - masses[-1].log()))
    (row,) = metrics(tmp_path)
    assert row["actor/grad_norm"] == pytest.approx(gradient_norm(model, torch.stack(losses).mean()), rel=1e-4)
    assert row["rollout/kept_mass"] == pytest.approx(torch.stack(masses).mean().item(), abs=1e-4)
    assert max(row["rollout/logprob_gap"], row["actor/ref_kl"]) < 1e-4


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (["teacher.sources.a=TEACHER"], r"teacher\.sources.*'b'.*sources\.jsonl"),
        (["teacher.path=TEACHER", "teacher.sources.z=TEACHER"], r"teacher\.sources.*'z'"),
        (["teacher.prompt_template='{hint} {prompt}'"], r"teacher\.prompt_template.*sources\.jsonl.*'hint'"),
        ([f"teacher.prompt_template='{'w7 ' * 600}{{prompt}}'"], r"teacher\.prompt_template.*sources\.jsonl"),
        (["teacher.prompt_template=w7"], r"teacher\.prompt_template"),
        (["teacher.prompt_template='{answer}'", "agent.tools=[python]"], r"teacher\.prompt_template"),
        (["teacher.path=TEACHER", "algorithm.teacher_divergence=forward"], r"algorithm\.teacher_top_k"),
        (["teacher.path=TEACHER", "rollout.replay_truncation=true"], r"rollout\.top_k"),
        (["teacher.path=TEACHER", "algorithm.loss=score_centering"], r"rollout\.top_logprobs"),
        (["teacher.path=TEACHER", "rollout.top_logprobs=1000"], r"rollout\.top_logprobs"),
    ],
)
def test_what_cannot_be_taught_is_refused_by_its_key_and_row(keys, named, task, tiny, tmp_path):
    keys = [
        *distilling(task, "null"),
        with_sources(task, tmp_path)[1],
        *(x.replace("TEACHER", str(tiny())) for x in keys),
    ]
    with pytest.raises(UserError, match=named):
        Job.of(load_config(keys))


def test_a_teacher_may_have_further_tokens(task, tiny, tmp_path):
    teacher, tokenizer = shutil.copytree(tiny(vocab_size=70), tmp_path / "teacher"), tiny_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(teacher)
    assert Job.of(load_config(distilling(task, teacher))).spec.roles["teacher"].folder == teacher


def test_a_teacher_that_cannot_read_the_samples_is_refused(task, tiny, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other")
    tiny_tokenizer([f"x{index}" for index in range(55)]).save_pretrained(other)
    for teacher, message in (other, "has another tokenizer"), (tiny(max_position_embeddings=8), "context"):
        with pytest.raises(UserError, match=f"teacher.path: .*{message}"):
            Job.of(load_config(distilling(task, teacher)))
    with pytest.raises(UserError, match=r"teacher\.path is required"):
        load_config(distilling(task, other)[:-1])


@pytest.mark.parametrize(
    "keys",
    [
        ["reference.reset_every=2", "model.lora.rank=2"],
        ["reference.reset_every=2", "reference.path=other"],
        ["reference.reset_every=2", "algorithm.kl_coef=0"],
    ],
)
def test_a_reference_that_cannot_be_reset_is_refused(keys, task):
    with pytest.raises(UserError, match=r"reference\.reset_every"):
        Job.of(load_config([each for each in [*task, *keys] if "kl_target" not in each]))


def test_plan_and_from_verl_know_the_reference(task, tiny, capsys):
    other = tiny(seed=1, hidden_size=64, vocab_size=64, std=0.02)
    assert (
        main(
            ["plan", task[0], "cluster.gpu=h100", "rollout.max_response_tokens=6", f"reference.path={other}"]
        )
        == 0
    )
    assert f"reference {oracle.load(other).num_parameters():,}" in capsys.readouterr().out
    verl = ["actor_rollout_ref.actor.use_kl_loss=True", "trainer.n_gpus_per_node=1"]
    assert main(["from-verl", *verl, "actor_rollout_ref.ref.model.path=owner/base"]) == 0
    assert "reference.path=owner/base" in capsys.readouterr().out
