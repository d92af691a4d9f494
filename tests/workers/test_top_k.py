"""Log-probs at further ids and the top k, in the trainer and in the engine, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlhf.algorithms.top_k import DIVERGENCES
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.rlhf.algorithms.cases import algorithm
from tests.rlhf.algorithms.test_top_k import by_definition
from tests.tiny import UNPORTED, VOCAB
from workers.launch import build_rank
from workers.settings import ParallelSettings
from workers.spec import Request, Sampling, WorkerSpec
from workers.weight_sync import load_engine

BATCH, TEMPERATURE = updates.BATCH, updates.TEMPERATURE
MASK = torch.arange(len(BATCH.response_ids)) % 5 > 0


def distributions(model, batch):
    """(tokens, vocabulary) log-probs."""
    prompts, rows = batch.prompts(), []
    for group, response in zip(batch.group.tolist(), batch.split(batch.response_ids), strict=True):
        rows.append(
            model(torch.cat([prompts[group], response]).long()[None]).logits[0, -len(response) - 1 : -1]
        )
    return (torch.cat(rows) / TEMPERATURE).log_softmax(1)


def distil(spec):
    """The teacher's top 3, and each divergence's gradient over the whole vocabulary."""
    from workers.training.rank import TrainerRank

    worker = TrainerRank(spec)
    found = [{k: worker.forward("teacher", BATCH, TEMPERATURE, k) for k in (3, VOCAB)}]
    torch.distributed.broadcast_object_list(found)
    whole, zeros = found[0][VOCAB], torch.zeros(len(MASK))
    columns = {f"teacher_{name}": whole[name] for name in ("logprobs", "top_ids", "top_logprobs")}
    batch = BATCH.with_per_token(mask=MASK, advantages=zeros, sampler_logprobs=zeros, **columns)
    kept, records = updates.keep_gradients(worker, "actor"), {}
    for name in DIVERGENCES:
        sent, loss = algorithm("distill", teacher_top_k=VOCAB, teacher_divergence=name).policy_loss(
            batch, 0.0
        )
        update = updates.train(worker, "actor", sent, loss, 0.0, TEMPERATURE)
        records[name] = {"blocks": kept.pop(), "norm": update.grad_norm, "metrics": update.metrics}
    return found[0][3], records


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", {}), ("llama", {"tp": 2}), ("llama", {"cp": 2}), ("phi3", {"tp": 2})],
    ids=str,
)
def test_distilling_from_the_whole_vocabulary_equals_the_full_divergence(family, layout, tiny):
    folders = [tiny(**UNPORTED.get(family, {}) | keys) for keys in ({}, {"seed": 1})]
    roles = {
        "actor": oracle.role_of(folders[0], optimizer=updates.ADAM),
        "teacher": oracle.role_of(folders[1]),
    }
    parallel = ParallelSettings(**layout)
    ranks = on_ranks(parallel.replica_size, layout, distil, WorkerSpec(roles, parallel, micro_tokens=24))
    student, teacher = oracle.load(folders[0]), distributions(oracle.load(folders[1]), BATCH).detach()
    top, records = ranks[0]
    assert top["top_ids"].tolist() == teacher.topk(3).indices.tolist()
    oracle.assert_close(top["top_logprobs"], teacher.topk(3).values)
    for name in DIVERGENCES:
        loss = (
            by_definition(name, distributions(student, BATCH)[MASK].exp(), teacher[MASK].exp()) / MASK.sum()
        )
        assert records[name]["metrics"]["actor/loss"] == pytest.approx(loss.item(), abs=1e-4)
        updates.check_gradients(oracle.gradients(student, loss), [each[name] for _, each in ranks])


def sample(spec):
    """For each sample, its ids and the engine's columns; and the trainer's outputs for them."""
    trainer, engine = build_rank(spec)
    load_engine(trainer, engine, 0)
    sampling = Sampling(2, 12, (), TEMPERATURE, top_p=0.9, top_k=6, top_logprobs=4, returns_kept=True)
    prompts = [[1, 7, 9, 7, 9, 7], [1, *range(6, VOCAB)]]  # in which n-grams find drafts
    ended = dict(
        engine.advance([Request(2 * at, ids, at * 10, sampling) for at, ids in enumerate(prompts)], steps=20)
    )
    ids, columns, _ = zip(*(ended[number] for number in range(4)), strict=True)
    batch = type(BATCH).of(prompts, ids, [0, 0, 1, 1])
    batch = batch.with_per_token(
        **{x: torch.from_numpy(np.concatenate([each[x] for each in columns])) for x in columns[0]}
    )
    return batch, trainer.forward("actor", batch, TEMPERATURE)


@pytest.mark.slow
@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_the_engine_lists_its_likeliest_and_its_kept_tokens(speculate, tiny):
    rollout = updates.engine()["rollout"].model_copy(update={"speculate": speculate})
    spec = replace(WorkerSpec({"actor": oracle.role_of(tiny())}), rollout=rollout, context=96)
    ((batch, trainers),) = on_ranks(1, {}, sample, spec)
    top = distributions(oracle.load(tiny()), batch).detach().topk(6)
    shares = top.values.softmax(1)
    is_kept = shares.cumsum(1) - shares < 0.9
    assert batch["kept_ids"].tolist() == top.indices.where(is_kept, -1).tolist()
    assert batch["sampler_top_ids"].tolist() == batch["kept_ids"][:, :4].tolist()
    kept = top.values.where(is_kept, -torch.inf)
    oracle.assert_close(batch["sampler_top_logprobs"], kept.log_softmax(1)[:, :4])
    oracle.assert_close(trainers["logprobs_at_sampler_top_ids"], kept[:, :4])
    oracle.assert_close(trainers["kept_mass"], kept.exp().sum(1))
    oracle.assert_close(trainers["logprobs"], batch["sampler_logprobs"])
    assert 0 < is_kept.float().mean() < 1
