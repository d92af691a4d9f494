"""What the workers rely on: a loss travels, adds up over any split, and never waits for its device."""

import pickle
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.algorithms.supervised import dpo_loss, reward_model_loss, sft_loss
from tests.rlhf.algorithms.cases import NAN, PRESETS, algorithm, assert_close, random_step, run

OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "average": st.sampled_from(["token", "sequence", "constant"]),
        "kl_in": st.sampled_from(["reward", "loss"]),
        "kl_estimator": st.sampled_from(["k1", "k2", "k3"]),
        "dual_clip": st.just(1.5),
        "entropy_coef": st.just(0.1),
        "sampler_cap": st.none(),
        "value_clip": st.none(),
        "mask_truncated": st.just(True),
    },
)
SUPERVISED = {"sft": sft_loss, "rm": reward_model_loss, "dpo": lambda batch: dpo_loss(batch, 0.3)}
LOSSES = [*PRESETS, "critic", *SUPERVISED]


def build(name, step, options):
    if name in SUPERVISED:
        return SUPERVISED[name](step)
    ours = algorithm("ppo" if name == "critic" else name, **options)
    update = ours.with_advantages(step, 0.1)
    return ours.value_loss(update) if name == "critic" else ours.policy_loss(update, 0.1)


@pytest.mark.parametrize("name", LOSSES)
@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(data=st.data(), options=OPTIONS, seed=st.integers(0, 999), units=st.integers(3, 7), old=st.booleans())
def test_any_split_over_ranks_and_micro_batches_adds_up_to_the_whole(name, data, options, seed, units, old):
    torch.manual_seed(seed)
    unit = 2 if name in ("rm", "dpo") else 1
    lengths = torch.randint(1, 8, (units * unit,)).tolist()
    group = torch.randint(2, (units,)).repeat_interleave(unit).tolist()
    tokens = sum(lengths)
    reward = torch.randn(len(lengths)).where(torch.rand(len(lengths)) > 0.15, NAN)
    step = random_step(lengths, group, seed, unit, reward=reward, mask=torch.rand(tokens) > 0.2)
    if not old:
        del step.per_token["old_logprobs"]
    outputs = {key: 0.5 * torch.randn(tokens) - 2 for key in ("logprobs", "entropy", "values")}
    outputs["scores"] = torch.randn(len(lengths))
    sent, loss = build(name, step, options)
    whole = run((sent, loss), **outputs)

    places = defaultdict(list)
    for index in data.draw(st.permutations(range(units))):
        rank_and_micro_batch = data.draw(st.tuples(st.integers(0, 1), st.integers(0, 2)))
        places[rank_and_micro_batch] += range(index * unit, (index + 1) * unit)
    totals = {key: torch.zeros_like(value) for key, value in whole.items()}
    for rows in places.values():
        own_tokens = torch.cat([step.split(torch.arange(tokens))[row] for row in rows])
        where = {key: rows if key == "scores" else own_tokens for key in outputs}
        received = pickle.loads(pickle.dumps((sent.select(rows), loss)))
        for key, value in run(received, **{key: outputs[key][where[key]] for key in outputs}).items():
            totals[key][where.get(key, ...)] += value
    for key, value in whole.items():
        assert_close(totals[key], value)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_reads_no_value_back_and_gives_detached_scalars(name):
    # The meta device holds no data, so .item(), boolean indexing and branching on a tensor all raise there.
    step = random_step([2, 3], mask=[1, 1, 0, 1, 1])
    sent, loss = build(name, replace(step, unit=2), {"entropy_coef": 0.1, "dual_clip": 3})
    sizes = {"logprobs": 5, "entropy": 5, "values": 5, "scores": 2}
    outputs = {key: torch.zeros(size, device="meta", requires_grad=True) for key, size in sizes.items()}
    outputs["logprobs_at_sampler_top_ids"] = torch.zeros(len(sent.response_ids), 2, device="meta")
    value, metrics = loss(outputs, sent.to(torch.device("meta")))
    value.backward()
    for each in (value.detach(), *metrics.values()):
        assert (each.shape, each.dtype, each.device.type, each.requires_grad) == (
            (),
            torch.float32,
            "meta",
            False,
        )
