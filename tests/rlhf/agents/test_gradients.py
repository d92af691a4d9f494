"""An episode's tree gives the outputs and gradients that transformers gives for its calls one by one."""

import asyncio
import random

import pytest
import torch

from tests import oracle
from tests.episodes import batch_of_turns
from tests.ranks import on_ranks
from tests.rlhf.agents.clients import CLIENTS, REPLIES
from tests.rlhf.agents.loops import AGENTS, user
from tests.rlhf.agents.scripts import byte_tokenizer, scripted_chat
from tests.tiny import EOS, FAMILIES, UNPORTED, VOCAB, tiny_tokenizer
from tests.updates import ADAM, keep_gradients, train
from workers.batch import Batch
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

pytestmark = pytest.mark.slow

LAYOUTS = {"one": (1, {}), "tp2": (2, {"tp": 2}), "pp2": (2, {"pp": 2}), "cp2": (2, {"cp": 2})}
# Each episode's agent and group. The last has a prompt to itself.
EPISODES = [(agent, group) for group, agent in enumerate(AGENTS) for _ in range(2)] + [(AGENTS[1], 3)]


def played():
    draw, turns = random.Random(0), []
    replies = iter(lambda: [*draw.choices(range(6, VOCAB), k=draw.randint(2, 5)), EOS], None)
    for agent, group in EPISODES:
        chat = scripted_chat(tiny_tokenizer(), replies, stops=("</s>",))
        asyncio.run(agent([user(f"w2{group} w30 w31")], chat))
        turns.append([call.turn for call in chat.calls_in_order()])
    return batches_of(turns)


def batches_of(turns):
    """The episodes as trees, and as one sequence for each call, with equal weights on sampled tokens."""
    trees = batch_of_turns(*(turns[at : at + 2] for at in range(0, len(turns), 2)))
    calls = [turn for episode in turns for turn in episode]
    apart = Batch.of([each.context for each in calls], [each.sampled for each in calls], range(len(calls)))
    weights = torch.randn(2, len(apart.response_ids), generator=torch.Generator().manual_seed(0)) / 20
    spread = torch.zeros(2, len(trees.response_ids)).masked_scatter(trees["mask"], weights)
    return (
        trees.with_per_token(first=spread[0], second=spread[1]).with_per_response(
            third=torch.zeros(len(trees))
        ),
        apart.with_per_token(first=weights[0], second=weights[1]).with_per_response(
            third=torch.zeros(len(apart))
        ),
    )


def one_update(roles, layout, batch):
    from workers.training.rank import TrainerRank

    worker, record = TrainerRank(WorkerSpec(roles, ParallelSettings(**layout), micro_tokens=120)), {}
    for name in roles:
        gradients, outputs = keep_gradients(worker, name), worker.forward(name, batch.bare(), 0.7)
        train(worker, name, batch, oracle.weighted_sum, 1e-3, 0.7)
        record[name] = outputs, gradients[0]
    return record


def test_the_agents_append_rewrite_and_branch():
    trees, _ = played()
    starts = trees.prompt_lengths[trees.group].tolist()
    jumps = [
        int((after != torch.arange(start - 1, start - 1 + len(after))).sum())
        for start, after in zip(starts, trees.split(trees["after"]), strict=True)
    ]
    assert jumps == [0, 0, 3, 3, 3, 3, 3] and -1 in trees["after"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_tree_equals_its_calls(name, tiny):
    workers, layout = LAYOUTS[name]
    roles = {
        "actor": oracle.role_of(tiny(), "language", ADAM),
        "critic": oracle.role_of(tiny("value"), "value", ADAM),
        "windowed": oracle.role_of(tiny(**FAMILIES["mistral"]), "language", ADAM),
    }
    if name in ("one", "tp2"):
        roles["unported"] = oracle.role_of(tiny(**UNPORTED["phi3"]), "language", ADAM)
    assert_equal_to_transformers(roles, workers, layout, *played())


def test_agents_on_the_official_clients_train_as_transformers_does(tiny):
    tokenizer, turns = byte_tokenizer(), []
    for agent in CLIENTS:
        for stream in False, True:
            chat = scripted_chat(tokenizer, REPLIES)
            asyncio.run(agent(chat, stream))
            turns.append([call.turn for call in chat.calls_in_order()])
    trees, apart = batches_of(turns)
    assert tokenizer.decode(trees.response_ids[trees["mask"]]) == "".join(REPLIES) * len(turns)
    model = tiny(vocab_size=len(tokenizer), max_position_embeddings=512)
    assert_equal_to_transformers({"actor": oracle.role_of(model, "language", ADAM)}, 1, {}, trees, apart)


def assert_equal_to_transformers(roles, workers, layout, trees, apart):
    ranks = on_ranks(workers, layout, one_update, roles, layout, trees)
    for key, role in roles.items():
        model = oracle.load(role.folder, role.head)
        outputs = oracle.outputs(model, apart, 0.7)
        expected = oracle.gradients(model, oracle.weighted_sum(outputs, apart)[0])
        (ours,) = [rank[key][0] for rank in ranks if rank[key][0] is not None]
        for column in outputs.keys() - {"scores"}:
            oracle.assert_close(ours[column][trees["mask"]], outputs[column])
        found = {each: torch.full_like(gradient, torch.nan) for each, gradient in expected.items()}
        for each, origin, values in (block for rank in ranks for block in rank[key][1]):
            found[each][
                tuple(slice(at, at + size) for at, size in zip(origin, values.shape, strict=True))
            ] = values
        oracle.assert_close(found, expected)
