"""One update on a rank, recorded, and the comparison of the ranks' records with an unsharded model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.files.storage import write_files
from tests import oracle
from workers.balance import rank_shares
from workers.batch import Batch
from workers.launch import build_rank
from workers.settings import AdamSettings, RolloutSettings
from workers.spec import Request, Sampling
from workers.training.checkpoint_files import index_files
from workers.weight_sync import load_engine

TEMPERATURE, LR = 0.7, 1e-2
ADAM = AdamSettings(adam_eps=1e-5)
BATCH = oracle.random_batch()
PROMPTS = [[1, 7, 9, 30, 12, 44, 8], [1, 20], list(range(10, 50))]


def with_value_head(language, folder):
    """A copy with `score.weight`. Not every family has a class for sequence classification."""
    (folder / "config.json").write_bytes((language / "config.json").read_bytes())
    width = oracle.load(language).get_output_embeddings().in_features
    head = torch.randn(1, width, generator=torch.Generator().manual_seed(0)) * 0.15
    tensors = load_file(language / "model.safetensors") | {"score.weight": head}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def load_critic(language, folder):
    model, head = oracle.load(language), load_file(folder / "model.safetensors")["score.weight"]
    model.score = torch.nn.Linear(head.shape[1], 1, bias=False)
    model.score.weight.data = head
    return model


def save(worker, role, folder):
    """Every rank must call it."""
    manifests = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(manifests, worker.begin_save(role, folder))
    assert worker.saves_are_done(patient=True) is True
    if torch.distributed.get_rank() == 0:
        write_files(folder, index_files(manifests))
    torch.distributed.barrier()


def forward(worker, role):
    replicas = torch.distributed.get_world_size() // worker.spec.layout_of(role).replica_size
    rows = rank_shares(BATCH, replicas)[worker.replica(role)]
    return {"rows": rows, "outputs": worker.forward(role, BATCH.select(rows), TEMPERATURE)}


def train(worker, role, batch, loss, lr, temperature):
    if isinstance(error := worker.forward_backward(role, batch, loss, temperature), Exception):
        raise error
    return worker.optim_step(role, lr)


def keep_gradients(worker, role):
    """A list that gets this rank's gradient blocks at each of the role's updates, before clipping."""
    kept, optimizer = [], worker.models[role].optimizer

    def measure():
        kept.append([(piece.name, at, part.clone()) for piece, at, part in optimizer.blocks("gradient")])
        return type(optimizer)._gradient_norm(optimizer)

    optimizer._gradient_norm = measure
    return kept


def update(worker, role):
    """This rank's outputs, gradient blocks and gradient norm."""
    record, gradients = forward(worker, role), keep_gradients(worker, role)
    share = BATCH.select(record["rows"])
    record["norm"] = train(worker, role, share, oracle.weighted_sum, LR, TEMPERATURE).grad_norm
    return record | {"blocks": gradients[0]}


def check_outputs(model, records):
    answered = [record for record in records if record["outputs"] is not None]
    assert sorted(row for record in answered for row in record["rows"]) == list(range(len(BATCH)))
    for record in answered:
        for name, column in oracle.outputs(model, BATCH.select(record["rows"]), TEMPERATURE).items():
            oracle.assert_close(record["outputs"][name], column)


def check_update(model, records, rename=str):
    """`rename` turns the model's names into ours. Exactly its trained parameters must have a gradient."""
    check_outputs(model, records)
    loss, _ = oracle.weighted_sum(oracle.outputs(model, BATCH, TEMPERATURE), BATCH)
    expected = {rename(name): x for name, x in oracle.gradients(model, loss).items() if x is not None}
    check_gradients(expected, records)


def check_gradients(expected, records):
    found = {name: torch.full_like(gradient, torch.nan) for name, gradient in expected.items()}
    for record in records:
        for name, origin, values in record["blocks"]:
            where = tuple(slice(at, at + size) for at, size in zip(origin, values.shape, strict=True))
            oracle.assert_close(values, expected[name][where])
            found[name][where] = values
    oracle.assert_close(found, expected)
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    assert [record["norm"] for record in records] == pytest.approx([norm] * len(records), rel=1e-4)


def engine(tp=1):
    """The arguments of a `WorkerSpec` that can sample from `PROMPTS`."""
    return {"rollout": RolloutSettings(tp=tp, engine={"max_num_seqs": 8}), "context": 64}


def generate(engine, prompts, seeds, sampling):
    """A batch from one awake engine."""
    count = sampling.samples
    requests = [
        Request(at * count, *each, sampling) for at, each in enumerate(zip(prompts, seeds, strict=True))
    ]
    ended = dict(engine.advance(requests, steps=3))
    while len(ended) < len(prompts) * count:
        ended.update(engine.advance([], steps=3))
    ids, columns, truncated = zip(*(ended[number] for number in sorted(ended)), strict=True)
    batch = Batch.of(prompts, ids, [number // count for number in sorted(ended)])
    logprobs = torch.cat([torch.tensor(each["sampler_logprobs"]) for each in columns])
    return batch.with_per_token(sampler_logprobs=logprobs).with_per_response(
        truncated=torch.tensor(truncated)
    )


def sampler_gaps(spec):
    """On rank 0: how far the sampler is from the trainer after an update, and from the trainer before it."""
    trainer, engine = build_rank(spec)

    def sample(version):
        load_engine(trainer, engine, version)
        return generate(engine, PROMPTS, [0, 10, 20], Sampling(2, 12, (), TEMPERATURE))

    def gap(batch):
        scored = trainer.forward("actor", batch, TEMPERATURE)
        return scored and (scored["logprobs"] - batch["sampler_logprobs"]).abs().max().item()

    stale = sample(0)
    train(trainer, "actor", BATCH, oracle.weighted_sum, LR, TEMPERATURE)
    fresh, short = sample(1), generate(engine, [[1]], [30], Sampling(8, 2, (), TEMPERATURE))
    return {"fresh": gap(fresh), "stale": gap(stale), "one token": gap(short)}
