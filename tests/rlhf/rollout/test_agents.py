"""Agents' episodes across segments, crashes and resumes. The engines are a script."""

import random
from collections import Counter
from itertools import compress

import numpy as np
import pytest
import torch

import rlhf
from rlhf.algorithms.algorithm import Algorithm
from rlhf.job import Job
from rlhf.rollout.evaluation import validate
from rlhf.rollout.stored import from_json
from tests.fake_workers import FakeWorkers, steps, with_rollout
from tests.tiny import EOS, write_jsonl
from workers.completion import Completion

pytestmark = pytest.mark.slow

# Files beside it make its tool slow, give other results, or make its process die once.
AGENT = """
import asyncio, os, random
from pathlib import Path
from tests.rlhf.agents.loops import AGENTS

HERE = Path(__file__).parent

async def play(row, chat):
    if (HERE / "turn_rewards").exists():
        longer = [*row["prompt"], {"role": "user", "content": "w10"}]
        await asyncio.gather(chat(longer, max_tokens=2), chat(row["prompt"], max_tokens=1))
        return {"turn_rewards": [2, 1]}
    calls = []

    async def with_a_tool(messages):
        await asyncio.sleep(random.random() / 50 * (HERE / "slow").exists())
        if len(calls) == 1 and (HERE / "changed").exists():
            messages = [*messages, {"role": "user", "content": "w50"}]
        if len(calls) == 2 and (HERE / "crash").exists():
            (HERE / "crash").unlink()
            os._exit(1)
        calls.append(messages)
        return await chat(messages)

    reply = await AGENTS[2 if (HERE / "at_once").exists() else row["agent"]](row["prompt"], with_a_tool)
    return len(reply["content"])
"""
LOSS = """
def by_the_engines_column(logprobs, old_logprobs, batch, settings):
    return -logprobs * batch["twice"][:, 1]
"""


def script(request, seed):
    """A reply of 2 to 9 tokens, whose first says how many."""
    draw = random.Random(seed)
    count = request.prompt[-request.sampled] - 20 if request.sampled else draw.randint(2, 9)
    return [20 + count, *draw.choices(range(6, 50), k=count - 2), EOS][request.sampled :]


def asked(done):
    """The requests of these steps."""
    return Counter((each.seed, each.sampling.max_tokens) for step in done for each in step.requests)


def recorded_turns(progress):
    """For each episode that a checkpoint has as half played, its turns' completions."""
    groups = [prompt["groups"][0] for prompt in from_json(progress.carried())["prompts"]]
    unfinished = [each for group in groups for each in group["episodes"] if not each["has_ended"]]
    return [[Completion(*turn["completion"]) for turn in each["turns"]] for each in unfinished]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("agents")


@pytest.fixture(scope="module")
def job(tiny, folder):
    (folder / "agent.py").write_text(AGENT)
    (folder / "loss.py").write_text(LOSS)
    data = write_jsonl(folder / "rows.jsonl", [{"prompt": f"w{10 + x}", "agent": x % 2} for x in range(16)])
    given = [f"model.path={tiny()}", f"data.train={data}", f"data.val={data}", "data.max_prompt_tokens=20"]
    given += [f"agent.fn={folder}/agent.py", "agent.processes=1", "batch.prompts=2", "val.shown=0"]
    given += ["batch.samples_per_prompt=2", "rollout.max_response_tokens=64", "rollout.segments=4"]
    given += [
        "algorithm=grpo",
        "algorithm.kl_coef=0",
        f"algorithm.loss={folder}/loss.py:by_the_engines_column",
    ]
    job = Job.of(rlhf.load_config(given))
    with job.running(None):
        yield job


@pytest.fixture
def switch_on(folder):
    """Makes a file that the agent looks for, until the test ends."""
    made = []
    yield lambda name: made.append(folder / name) or made[-1].touch()
    for file in made:
        file.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def unbroken(job):
    return steps(job, FakeWorkers(script), 6)


def test_an_episode_waits_once_it_has_used_a_segments_tokens_tool_results_included(unbroken):
    rows = [row for step in unbroken for row in step.rows]
    assert any(len({*compress(row["versions"], row["mask"])}) > 1 for row in rows)
    assert all(row["logprobs"] == [-each for each in row["versions"]] for row in rows)
    # The two newest groups have had one segment, of 16 tokens. The template and the tool have taken some.
    for turns in recorded_turns(unbroken[0].progress)[-4:]:
        assert 0 < sum(len(each.ids) for each in turns) < 16
        assert turns[-1].truncated or not len(turns[-1].ids)


@pytest.mark.parametrize("at", [1, 3])
def test_a_resume_gives_the_same_episodes_and_samples_no_recorded_call_again(job, unbroken, switch_on, at):
    turns = [turn for episode in recorded_turns(unbroken[at - 1].progress) for turn in episode]
    assert {each.truncated for each in turns if len(each.ids)} == {
        True,
        False,
    }  # half-sampled calls, and whole ones
    switch_on("slow")
    resumed = steps(job, FakeWorkers(script, engines=3), 6 - at, unbroken[at - 1].progress)
    assert [each.rows for each in resumed] == [each.rows for each in unbroken[at:]]
    assert asked(resumed) == asked(unbroken[at:]) and not asked(resumed) & asked(unbroken[:at])


def test_an_episode_goes_on_live_from_the_first_result_that_differs_from_its_record(job, unbroken, switch_on):
    switch_on("changed")
    resumed = steps(job, FakeWorkers(script), 3, unbroken[0].progress)
    episodes = [x for step in resumed for group in step.groups for x in group.episodes if group.step == 1]
    changed = [each for each in episodes if 50 in each.ids]
    assert changed and not asked(resumed) & asked(unbroken[:1])
    for episode in changed:
        versions, before = (
            episode.columns["versions"],
            np.arange(len(episode.ids)) < np.argmax(episode.ids == 50),
        )
        assert not versions[before].any() and versions[~before & episode.mask].all()


def test_validation_between_segments_leaves_the_waiting_episodes_alone(job, unbroken):
    workers, found = FakeWorkers(script), []
    validated = steps(job, workers, 3, during=lambda: found.append(validate(job, workers, 1)))
    assert [each.rows for each in validated] == [each.rows for each in unbroken[:3]]
    assert found == [found[0]] * 3 and found[0]["val/agent/turns"] == 3.5


def test_calls_at_once_give_the_same_episodes_however_slow_the_tools_are(job, switch_on):
    job = with_rollout(job, segments=1)
    switch_on("at_once")
    (quick,) = steps(job, FakeWorkers(script), 1)
    switch_on("slow")
    (slow,) = steps(job, FakeWorkers(script, engines=1), 1)
    assert slow.rows == quick.rows and quick.metrics["agent/branches"] > 0


def test_calls_at_once_each_get_their_own_reward(job, switch_on):
    """Each earns its number of tokens. In the tree the call with the shorter context comes first."""
    switch_on("turn_rewards")
    (step,) = steps(with_rollout(job, segments=1), FakeWorkers(script), 1)
    assert [[*compress(row["token_rewards"], row["mask"])] for row in step.rows] == [[1, 0, 2]] * 4


def test_an_engines_new_column_reaches_a_users_loss_through_trees_segments_and_a_checkpoint(job):
    """Only the producer here and the loss above know the column. It has two numbers for each token."""

    def workers():
        return FakeWorkers(script, columns=lambda request, ids: {"twice": np.stack([ids, 2 * ids], 1)})

    (first,) = steps(job, workers(), 1)
    assert recorded_turns(first.progress)
    algorithm = Algorithm(job.config)
    for step in steps(job, workers(), 2, first.progress):
        batch, loss = algorithm.policy_loss(algorithm.with_advantages(step.batch, 0), 0)
        logprobs = batch["sampler_logprobs"].clone().requires_grad_()
        loss({"logprobs": logprobs, "entropy": torch.zeros(len(logprobs))}, batch)[0].backward()
        expected = -2 * batch.response_ids * batch["sampled"] * batch.spread(batch["weight"])
        torch.testing.assert_close(logprobs.grad, expected)


def test_a_crash_costs_no_episode_and_samples_no_call_again(job, switch_on):
    """The process dies while other episodes wait for a later segment."""
    workers = FakeWorkers(script)
    done = steps(job, workers, 3, during=lambda: workers.version or switch_on("crash"))
    assert not any(step.metrics["reward/failed"] for step in done)
    assert max(Counter(each.seed for each in workers.requests).values()) == 1
    assert all(row["reward"] == len(row["messages"][-1]["content"]) for step in done for row in step.rows)
