"""What each step trains on under `rollout.segments` and `rollout.lag`. The engines are a script."""

import json
import math
import random
import threading
from dataclasses import asdict, replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import rlhf
from rlhf.agents.episodes import Played
from rlhf.agents.tree import Turn, tree_of
from rlhf.job import Job
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Conversation
from rlhf.rollout.backlog import Backlog
from rlhf.rollout.episode import Episode
from rlhf.rollout.stored import episode_from, stored_episode
from rlhf.rollout.stream import RolloutStream
from rlhf.runs.step import Progress, Step
from tests.tiny import EOS, write_jsonl
from workers.rollout.group import divided
from workers.spec import Completion, Completions, Request, Sampling

ROWS, PROMPTS, LIMIT = 24, 3, 12


class Workers:
    """The response to `wN` has `length(N, seed)` tokens. A token's log-prob is minus its weights' version."""

    def __init__(self, length):
        self.engines = self.weights = self
        self.version, self.sent_bytes, self.busy, self._length, self._rounds = 0, 0, [], length, 0

    def deliver(self):
        self._loaded = self.version

    def forget(self):
        self.busy = []

    def usage(self):
        rounds, self._rounds = self._rounds, 0
        return rounds, 0

    def submit(self, requests):
        self._rounds += 1
        self.busy = [(each, at) for each in requests for at in range(each.sampling.samples)]

    def advance(self):
        request, at = self.busy.pop()
        # A response's first token is its length, and its others follow from each segment's seed.
        length = (
            request.prompt[1] - 6 if request.sampled else self._length(request.prompt[0], request.seed + at)
        )
        rest = random.Random(request.seed + at).choices(range(6, 60), k=length)
        ids = [6 + length, *rest[2:], EOS][request.sampled :][: request.sampling.max_tokens]
        ended = Completion(
            request.number + at, np.array(ids), np.full(len(ids), -self._loaded), ids[-1] != EOS
        )
        return Completions([ended], self._loaded)


def long_tailed(word, seed):
    draw = random.Random(seed)
    return draw.randint(2, 20) if draw.random() < 0.25 else 2


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backlog")
    (folder / "reward.py").write_text("def compute_score(solution_str): return len(solution_str)")
    data = write_jsonl(folder / "rows.jsonl", [{"prompt": f"w{10 + row}"} for row in range(ROWS)])
    given = [
        f"model.path={tiny()}",
        f"data.train={data}",
        "data.shuffle=false",
        f"reward.fn={folder}/reward.py",
    ]
    given += [
        f"batch.prompts={PROMPTS}",
        "batch.samples_per_prompt=2",
        f"rollout.max_response_tokens={LIMIT}",
    ]
    job = Job.of(rlhf.load_config([*given, "reward.processes=1"]))
    with job.running(None):
        yield job


def steps(job, workers, count, /, progress=Progress(), during=lambda: None, **rollout):  # noqa: B008
    """For each step: its rows of `samples/`, its metrics and the progress after it."""
    config = job.config
    config = config.model_copy(update={"rollout": config.rollout.model_copy(update=rollout)})
    stream, done = RolloutStream(replace(job, config=config), workers), []
    for _ in range(count):
        workers.version, step = progress.step, Step(progress)
        with stream.take(step) as (prompts, batch):
            during()
        progress = Progress(step.number, step.cursor, carried=step.carried)
        done.append(
            SimpleNamespace(rows=stream.rows(prompts, batch, 100), metrics=step.metrics, progress=progress)
        )
    return done


def words(step):
    return [row["prompt_ids"][0] for row in step.rows[::2]]


def test_a_worked_case(job):
    """Two segments of 6 tokens. A long prompt takes a second round, whose new prompts carry over."""
    first, second, third = steps(job, Workers(lambda word, _: 8 if word in (11, 16) else 2), 3, segments=2)
    assert [words(each) for each in (first, second, third)] == [[10, 11, 12], [13, 14, 15], [16, 17, 18]]
    assert [each.metrics["rollout/decode_steps"] for each in (first, second, third)] == [2, 0, 2]
    first, second = steps(job, Workers(lambda word, _: 8 if word in (11, 13) else 2), 2, segments=2)
    assert [words(first), words(second)] == [[10, 11, 12], [13, 14, 15]]
    assert second.rows[0]["versions"] == [0] * 6 + [1] * 2 and second.rows[2]["versions"] == [0, 0]
    assert (first.metrics["rollout/carried"], first.metrics["rollout/unfinished"]) == (6, 2)
    assert second.metrics["rollout/staleness"] == pytest.approx(10 / 12)


@pytest.mark.parametrize(("segments", "lag"), [*product([1, 2, 4, 6], [0, 1])])
def test_each_epoch_trains_on_every_prompt_once_and_staleness_is_bounded(job, segments, lag):
    done = steps(job, Workers(long_tailed), 5 * ROWS // PROMPTS, segments=segments, lag=lag)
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
            assert row["truncated"] == (row["response_ids"][-1] != EOS) and row["reward"] == len(
                row["response"]
            )
            ages.append(before - row["versions"][0])
    assert segments - 1 + lag <= max(ages) <= 2 * (segments - 1) + lag


def test_a_snapshot_resumes_to_the_same_steps_wherever_the_engines_are(job):
    settings = {"segments": 4, "lag": 1}
    unbroken = steps(job, Workers(long_tailed), 10, **settings)
    for at in 1, 4, 7:
        resumed = steps(job, Workers(long_tailed), 10 - at, unbroken[at - 1].progress, workers=1, **settings)
        assert [each.rows for each in resumed] == [each.rows for each in unbroken[at:]]


def test_carried_prompts_are_sampled_afresh_under_another_limit(job, capsys):
    (first,) = steps(job, Workers(lambda *_: 20), 1, segments=4)
    job = replace(job, sampling=replace(job.sampling, max_tokens=5))
    (second,) = steps(job, Workers(lambda *_: 20), 1, first.progress)
    assert words(second) == [13, 14, 15] and all(row["versions"] == [1] * 5 for row in second.rows)
    assert "sampled afresh" in "".join(capsys.readouterr())


def test_separate_engines_generate_while_the_step_trains(job):
    """The second step's first sample ends only while the first step is in its block."""
    meeting = threading.Barrier(2, timeout=30)

    def length(word, seed):
        if word == 15 and not met:
            met.append(meeting.wait())
        return 2

    met = []
    (step,) = steps(job, Workers(length), 1, during=meeting.wait, lag=1, workers=1)
    assert met and step.metrics["rollout/carried"] == 6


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


def test_an_agents_episode_comes_back_from_a_checkpoint_as_it_was():
    tree = tree_of([Turn([1, 2], [3], np.array([-0.1])), Turn([1, 4], [5, 6], np.array([-0.2, -0.3]))])
    grades = {
        "grade": (math.inf, {"style": 0.5}),
        "live_grades": {1: Failure("late", timed_out=True), 2: (None, {})},
    }
    talk = Conversation([{"role": "user", "content": "\u00e9"}], 1, [4, 5, 6], tool_rewards=[1.0], **grades)
    before = Episode.of_agent(Played(tree, talk, True, {"turns": 2}, np.array([3, 3, 4])))
    after = episode_from(json.loads(json.dumps(before, default=stored_episode)))
    assert after.played.conversation == talk
    np.testing.assert_equal(asdict(after), asdict(before))


@pytest.mark.parametrize(
    ("grade", "others", "again"),
    [
        (Failure("down", outage=True), (1.0, {}), [0]),
        (Failure("raised"), (1.0, {}), []),
        (Failure("raised"), Failure("raised"), [0, 1]),  # more than reward.max_failed
    ],
)
def test_a_resume_plays_those_episodes_again_that_would_stop_it(job, grade, others, again):
    backlog = Backlog(job)
    group = backlog.admit(1, 0)[0]
    talks = [Conversation([], 0, [], grade=each) for each in (grade, others)]
    group.episodes = [Episode.of_agent(Played(None, talk)) for talk in talks]
    (resumed := Backlog(job)).restore(backlog.snapshot()())
    assert resumed.groups[0].unfinished == again
