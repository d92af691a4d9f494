"""The ragged batch against lists, and its division among ranks and micro-batches."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from models.errors import UserError
from tests import oracle
from workers.balance import as_computed, micro_batches, rank_shares
from workers.batch import Batch
from workers.layout import check_layout
from workers.settings import ParallelSettings, RolloutSettings
from workers.spec import WorkerSpec
from workers.training.transfer import Share

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
groups = st.lists(st.integers(0, 4), min_size=1, max_size=12)


def as_rows(batch):
    columns = batch.group, batch.split(batch.response_ids), batch.split(batch["first"]), batch["third"]
    return [
        (batch.prompts()[g].tolist(), *(x.tolist() for x in rest)) for g, *rest in zip(*columns, strict=True)
    ]


@quick
@given(groups, st.data())
def test_selecting_joining_and_sending_keep_each_row_whole(group, data):
    batch = oracle.random_batch(group)
    rows = data.draw(st.lists(st.integers(0, len(group) - 1)))
    joined = pickle.loads(pickle.dumps(Batch.concatenate([batch.select(rows), batch])))
    assert as_rows(pickle.loads(pickle.dumps(Share(batch, rows)))) == [as_rows(batch)[row] for row in rows]
    assert as_rows(joined) == [as_rows(batch)[row] for row in rows] + as_rows(batch)
    masked = batch.select(torch.tensor([row in rows for row in range(len(group))]))
    assert as_rows(masked) == [as_rows(batch)[row] for row in sorted(set(rows))]


@quick
@given(groups, st.integers(1, 2), st.integers(1, 60), st.integers(1, 5))
def test_every_response_runs_once_within_the_budget_and_with_its_pair(group, unit, budget, ranks):
    single = oracle.random_batch([prompt for prompt in group for _ in range(unit)])
    batch = Batch.of(single.prompts(), single.split(single.response_ids), single.group.tolist(), unit)
    for parts in micro_batches(batch, budget), rank_shares(batch, ranks):
        assert sorted(row for rows in parts for row in rows) == list(range(len(batch)))
        assert all(len(rows) == unit * len({row // unit for row in rows}) for rows in parts)
    for part in map(batch.select, micro_batches(batch, budget)):
        assert len(part) == unit or len(part.prompt_ids) + len(part.response_ids) <= budget


def test_a_shared_prompt_is_counted_once_and_a_branch_by_what_it_repeats():
    group = Batch.of([[1] * 2048], [[1] * 128] * 16, [0] * 16)
    assert [len(micro_batches(as_computed(group, 0, True, state), 4096)) for state in (0, 16)] == [1, 2]
    # Behind a prompt of three tokens: a run of two, and a branch after its first token.
    tree = Batch.of([[1] * 3], [[1] * 4], [0]).with_per_token(after=torch.tensor([2, 3, 3, 5]))
    shared, repeated = (as_computed(tree, 10, shares, 16) for shares in (True, False))
    assert (shared.prompt_lengths.item(), shared.response_lengths.item()) == (13, 4 + 2 * 16)
    assert (repeated.prompt_lengths.item(), repeated.response_lengths.item()) == (0, 15 + 16)


def test_ranks_get_equal_tokens_and_whole_groups():
    lengths = [9, 9, 8, 8, 2, 2, 1, 1, 5, 5, 5, 5] * 2
    batch = Batch.of([[1]] * 12, [[1] * length for length in lengths], torch.arange(24) // 2)
    shares = [batch.select(rows) for rows in rank_shares(batch, 2)]
    assert [(len(share.response_ids), len(share.prompt_lengths)) for share in shares] == [(60, 6), (60, 6)]


@pytest.mark.parametrize(
    ("workers", "layout", "engine", "message"),
    [
        (
            2,
            {"tp": 3},
            1,
            r"must divide the workers \(2\).\nWith 2 workers, .* can be 1/1/1, 1/1/2, 1/2/1, 2/1/1",
        ),
        (8, {"tp": 8}, 1, "has only 4 attention heads"),
        (4, {"pp": 4}, 1, "has only 2 layers"),
        (8, {"tp": 2, "cp": 4}, 1, "a TP rank has only 2 heads"),
        (2, {"vpp": 2}, 1, "needs parallel.pp of 2"),
        (6, {}, 3, "rollout.tp=3 .*\nIt can be 1, 2"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_can(tiny, workers, layout, engine, message):
    roles = {"actor": oracle.role_of(tiny())}
    with pytest.raises(UserError, match=message):
        check_layout(
            WorkerSpec(roles, ParallelSettings(**layout), rollout=RolloutSettings(tp=engine)), workers
        )
