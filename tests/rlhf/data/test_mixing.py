"""`data.weights`, and a reward for each source."""

from collections import Counter
from itertools import islice
from random import Random

import pytest

from rlhf import UserError, load_config
from rlhf.config.objects import with_objects
from rlhf.data.mixing import interleaved
from rlhf.job import Job
from rlhf.rewards.summary import source_metrics
from rlhf.rollout.trial import try_rewards
from tests.rlhf.rewards.scored import Scored, episode
from tests.tiny import write_jsonl


@pytest.mark.parametrize("seed", range(5))
def test_the_stream_is_the_same_from_any_start_and_keeps_the_shares(seed):
    draw = Random(seed)
    weights = [draw.choice([0.1, 0.3, 1, 7, draw.random()]) for _ in range(1 + seed)]
    due = sorted(((k + 0.5) / weight, source, k) for source, weight in enumerate(weights) for k in range(200))
    expected = [(source, k) for _, source, k in due[:200]]
    assert [next(interleaved(weights, start)) for start in range(200)] == expected
    counts = Counter(source for source, _ in islice(interleaved(weights, 10**9), 100))
    assert all(abs(counts[at] - 100 * weight / sum(weights)) < 2 for at, weight in enumerate(weights))


@pytest.fixture
def mixed(tiny, tmp_path):
    write_jsonl(tmp_path / "sums.jsonl", [{"prompt": f"w{at}", "answer": "w9"} for at in (6, 7)])
    write_jsonl(tmp_path / "chat.jsonl", [{"prompt": f"w{at}"} for at in range(10, 30)])
    keys = {"model.path": tiny(), "rollout.max_response_tokens": 4, "reward.processes": 1}
    keys["data.train"] = [tmp_path / "sums.jsonl", tmp_path / "chat.jsonl"]
    return lambda **more: Job.of(load_config(keys | more))


@pytest.mark.parametrize("weights", [[3, 1], {"chat": 0.25, "sums": 0.75}])
def test_each_step_has_the_shares_and_each_source_its_own_epochs(weights, mixed):
    prompts = mixed(data={"weights": weights}).prompts
    steps = [prompts.take(4 * step, 4, seed=0) for step in range(20)]
    assert all(Counter(each.source for each in step) == {"sums": 3, "chat": 1} for step in steps)
    drawn = Counter(each.text for step in steps for each in step)
    assert drawn == {"w6": 30, "w7": 30} | {f"w{at}": 1 for at in range(10, 30)}


def test_a_scripts_rows_are_mixed_by_their_source(tiny):
    rows = [{"prompt": "w6", "data_source": "sums"}, *3 * [{"prompt": "w7", "data_source": "chat"}]]
    keys = {"model.path": tiny(), "rollout.max_response_tokens": 4, "data.weights": {"sums": 3, "chat": 1}}
    prompts = Job.of(with_objects(load_config(keys), data=rows)).prompts
    assert Counter(each.text for each in prompts.take(0, 8, seed=0)) == {"w6": 6, "w7": 2}


def test_each_source_has_its_own_reward_and_metrics(mixed):
    reward = {
        "fn": ["exact_match", "regex"],
        "kwargs": [{}, {"pattern": "w8"}],
        "sources": ["sums", ["chat"]],
    }
    job = mixed(reward=reward)
    prompts = [job.prompts[0], job.prompts[2]]
    episodes = [episode(prompts[at], [word]) for at, word in [(0, 9), (0, 8), (1, 9), (1, 8), (1, 8), (1, 8)]]
    with job.running(None):
        assert Scored(job.rewards, episodes).reward.tolist() == [1, 0, 0, 1, 1, 1]
    assert source_metrics(episodes) == pytest.approx(
        {
            "source/sums/reward": 0.5,
            "source/sums/share": 1 / 3,
            "source/chat/reward": 0.75,
            "source/chat/share": 2 / 3,
        }
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.weights": [1]}, "data.weights needs 2 entries"),
        ({"data.weights": {"sums": 1}}, r"no weight for the source 'chat' \(.*chat.jsonl"),
        ({"data.weights": {"sums": 1, "chat": 1, "code": 1}}, "'code'.* no usable row"),
        ({"reward": {"fn": ["exact_match"], "sources": ["sums"]}}, "no function to the source 'chat'"),
    ],
)
def test_a_mix_that_does_not_fit_the_data_is_refused(settings, message, mixed):
    with pytest.raises(UserError, match=message), mixed(**settings).running(None):
        pass


def test_each_sources_reward_is_tried_before_the_run(mixed, tmp_path):
    (tmp_path / "broken.py").write_text("def compute_score(solution_str): raise KeyError('no key')")
    job = mixed(reward={"fn": ["exact_match", f"{tmp_path}/broken.py"], "sources": ["sums", "chat"]})
    with job.running(None), pytest.raises(UserError, match=r"(?s)responses of 'chat'.*no key"):
        try_rewards(job)
