"""What each step trains on when the samples are single responses. The engines are a script."""

import hashlib
import math
import random
import threading
from dataclasses import replace
from itertools import product

import pytest
import torch

import rlhf
from models.errors import RunStopped
from rlhf.job import Job
from rlhf.rollout.batching import batch_of
from rlhf.rollout.evaluation import generate, validate
from rlhf.rollout.stream import RolloutStream
from rlhf.runs.step import Progress, Step
from tests.cluster import wait_until
from tests.fake_workers import FakeWorkers, keep_all, steps, with_rollout
from tests.tiny import EOS, write_jsonl
from workers.rollout.group import divided
from workers.spec import Request, Sampling

pytestmark = pytest.mark.slow

ROWS, PROMPTS, LIMIT = 24, 3, 12
REWARD = """
import os

def compute_score(solution_str):
    if solution_str == "w59":
        raise ValueError("a bad word")
    if solution_str.startswith("w58"):
        open(os.path.join(os.path.dirname(__file__), solution_str), "w").close()
    return len(solution_str)
"""


def of_length(length, **options):
    """The response to `wN` has `length(N, seed)` tokens. The first says how many; the rest are random."""

    def script(request, seed):
        count = request.prompt[1] - 6 if request.sampled else length(int(request.prompt[0]), seed)
        return [6 + count, *random.Random(seed).choices(range(6, 58), k=count)[2:], EOS][request.sampled :]

    return FakeWorkers(script, **options)


def long_tailed(word, seed):
    draw = random.Random(seed)
    return draw.randint(2, 20) if draw.random() < 0.25 else 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("responses")


@pytest.fixture(scope="module")
def jobs(tiny, folder):
    """Gives the job of some overrides. All share one process for their rewards."""
    (folder / "reward.py").write_text(REWARD)
    data = write_jsonl(folder / "rows.jsonl", [{"prompt": f"w{10 + row}"} for row in range(ROWS)])
    given = [f"model.path={tiny()}", f"data.train={data}", f"data.val={data}", "data.shuffle=false"]
    given += [f"reward.fn={folder}/reward.py", "reward.processes=1", f"rollout.max_response_tokens={LIMIT}"]
    given += [f"batch.prompts={PROMPTS}", "batch.samples_per_prompt=2"]
    job = Job.of(rlhf.load_config(given))
    with job.running(None):
        yield lambda *more: replace(job, config=rlhf.load_config([*given, *more])) if more else job


@pytest.fixture
def job(jobs):
    return jobs()


def words(step):
    return [group.prompt.ids[0] for group in step.groups]


def test_a_prompts_samples_share_one_request_and_a_seed_each(job):
    (step,) = steps(job, of_length(long_tailed, engines=1), 1)
    assert [(list(each.prompt), each.sampling.samples) for each in step.requests] == [
        ([10], 2),
        ([11], 2),
        ([12], 2),
    ]
    assert step.requests[0].seed == int.from_bytes(hashlib.sha256(b"(0, 1, 0, 0)").digest()[:8]) >> 2
    again = generate(job, of_length(long_tailed), [group.prompt for group in step.groups], 1)
    assert torch.equal(batch_of(again).response_ids, step.batch.response_ids)


def test_a_worked_case(job):
    """Two segments of 6 tokens. A long prompt takes a second segment, whose new prompts carry over."""
    job = with_rollout(job, segments=2)
    first, second, third = steps(job, of_length(lambda word, _: 8 if word in (11, 16) else 2), 3)
    assert [words(each) for each in (first, second, third)] == [[10, 11, 12], [13, 14, 15], [16, 17, 18]]
    assert [sum(x.sampling.samples for x in each.requests) for each in (first, second, third)] == [14, 0, 14]
    first, second = steps(job, of_length(lambda word, _: 8 if word in (11, 13) else 2), 2)
    assert [words(first), words(second)] == [[10, 11, 12], [13, 14, 15]]
    assert second.rows[0]["versions"] == [0] * 6 + [1] * 2 and second.rows[2]["versions"] == [0, 0]
    assert (first.metrics["rollout/carried"], first.metrics["rollout/unfinished"]) == (6, 2)
    assert second.metrics["rollout/staleness"] == pytest.approx(10 / 12)


@pytest.mark.parametrize(("segments", "lag"), [*product([1, 2, 4, 6], [0, 1])])
def test_each_epoch_trains_on_every_prompt_once_and_staleness_is_bounded(job, segments, lag):
    done = steps(with_rollout(job, segments=segments, lag=lag), of_length(long_tailed), 5 * ROWS // PROMPTS)
    order = [word for step in done for word in words(step)]
    assert all(len(step.rows) == 2 * PROMPTS for step in done)
    for first in range(0, len(order), ROWS):
        assert sorted(order[first : first + ROWS]) == list(range(10, 10 + ROWS))
    assert (order[:ROWS] * 5 == order) == (segments <= 2)  # later prompts overtake long ones
    ages = []
    for before, step in enumerate(done):
        for row in step.rows:
            assert row["versions"] == [-each for each in row["logprobs"]] == sorted(row["versions"])
            assert len(row["versions"]) == min(row["response_ids"][0] - 6, LIMIT)  # none is cut early
            assert row["truncated"] == (row["response_ids"][-1] != EOS)
            assert row["reward"] == len(row["response"])
            ages.append(before - row["versions"][0])
    assert segments - 1 + lag <= max(ages) <= 2 * (segments - 1) + lag


@pytest.mark.parametrize("algorithm", ["grpo", "remax"])
def test_a_snapshot_resumes_to_the_same_steps_wherever_the_engines_are(jobs, algorithm):
    job = jobs(f"algorithm={algorithm}", "rollout.segments=4", "rollout.lag=1")
    unbroken = steps(job, of_length(long_tailed), 10)
    for at in 1, 4, 7:
        workers = of_length(long_tailed, engines=3)
        resumed = steps(with_rollout(job, workers=1), workers, 10 - at, unbroken[at - 1].progress)
        assert [each.rows for each in resumed] == [each.rows for each in unbroken[at:]]


def test_carried_prompts_are_sampled_afresh_under_another_limit(job, capsys):
    (first,) = steps(with_rollout(job, segments=4), of_length(lambda *_: 20), 1)
    job = replace(job, sampling=replace(job.sampling, max_tokens=5))
    (second,) = steps(job, of_length(lambda *_: 20), 1, first.progress)
    assert words(second) == [13, 14, 15] and all(row["versions"] == [1] * 5 for row in second.rows)
    assert "afresh" in "".join(capsys.readouterr())


def test_separate_engines_generate_while_the_step_trains(job):
    """The second step's first sample ends only while the first step is in its block."""
    meeting, met = threading.Barrier(2, timeout=30), []

    def length(word, seed):
        if word == 15 and not met:
            met.append(meeting.wait())
        return 2

    (step,) = steps(with_rollout(job, lag=1, workers=1), of_length(length), 1, during=meeting.wait)
    assert met and step.metrics["rollout/carried"] == 6


def test_a_sample_is_scored_before_the_next_has_ended(job, folder):
    ended = []

    def script(request, seed):
        if ended:
            wait_until((folder / " ".join(f"w{each}" for each in ended[-1])).exists, 30)
        ended.append([58, *[request.prompt[0]] * (1 + len(ended))])
        return ended[-1]

    (step,) = steps(job, FakeWorkers(script, engines=1), 1)
    assert [row["response_ids"] for row in step.rows] == ended[::-1]
    assert step.batch["reward"].tolist() == [27, 23, 19, 15, 11, 7]


def test_dynamic_sampling_replaces_the_groups_whose_rewards_are_equal(jobs, capsys):
    def only(*informative):
        return FakeWorkers(lambda request, seed: [10] * (1 + seed % 2 * (request.prompt[0] in informative)))

    job = jobs("algorithm.resample=2")
    first, second, third = steps(job, only(11, 13, 14, 15, 20), 3)
    assert (words(first), first.metrics["rollout/rounds"], first.progress.cursor) == ([11, 13, 14], 2, 6)
    assert first.metrics["reward/equal_groups"] == pytest.approx(2 / 3)  # of the first round alone
    assert (words(second), second.metrics["rollout/rounds"], second.progress.cursor) == ([20], 3, 15)
    assert not len(third.batch) and "algorithm.resample" in "".join(capsys.readouterr())


def test_remax_has_a_greedy_response_for_each_prompt_which_is_normalised_with_the_others(jobs):
    job = jobs("algorithm=remax", "reward.normalise=true")
    workers = FakeWorkers(
        lambda request, _: [10] * (1 if request.sampling.temperature else request.prompt[0] - 8)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job.rewards, "settings", job.config.reward)
        (step,) = steps(job, workers, 1)
    raw = torch.tensor([3.0] * 6 + [7, 7, 11, 11, 15, 15])
    assert step.batch["raw_reward"].tolist() == [3] * 6 and step.metrics["reward/mean"] == 3
    found = torch.cat([step.batch["reward"], step.batch["greedy_reward"]])
    torch.testing.assert_close(found, (raw - raw.mean()) / raw.std())


def test_too_many_failures_stop_the_step_with_its_samples(job):
    step = Step(Progress())
    with pytest.raises(RunStopped, match=r"reward\.max_failed"):
        RolloutStream(job, FakeWorkers(lambda *_: [59]), keep_all).take(step)
    assert [row["failure"] for row in step.samples] == ["code"] * 6


def test_validation_samples_to_the_end_under_the_newest_weights_and_leaves_the_backlog_alone(job):
    job, workers = with_rollout(job, segments=4), of_length(long_tailed)
    found = []
    validated = steps(job, workers, 4, during=lambda: found.append(validate(job, workers, 1)))
    assert [each.rows for each in validated] == [each.rows for each in steps(job, of_length(long_tailed), 4)]
    assert math.isfinite(found[0]["val/reward"]) and found == [found[0]] * 4


def test_a_prompts_samples_are_spread_where_that_is_cheap_or_engines_would_idle():
    def parts(prompt, limit, requests, engines):
        given = [Request(8 * at, [5] * prompt, 100, Sampling(8, limit, ())) for at in range(requests)]
        return [
            (each.number, each.seed, each.sampling.samples)
            for each in divided(given, engines)
            if each.number < 8
        ]

    assert parts(1000, 100, requests=16, engines=4) == [(0, 100, 8)]
    assert parts(1000, 100, requests=2, engines=4) == [(0, 100, 4), (4, 104, 4)]
    assert parts(100, 8000, requests=16, engines=3) == [(0, 100, 2), (2, 102, 3), (5, 105, 3)]
