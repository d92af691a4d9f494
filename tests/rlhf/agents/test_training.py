"""Agents in whole runs, with real engines and trainers."""

import json
from itertools import compress

import pytest
from safetensors.torch import load_file

from rlhf.runs.checkpoints import find
from tests.runs import assert_logprobs_of_each_version, assert_same_steps, assert_same_weights, metrics
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

STEPS = 5
AGENT = """
import asyncio, os, random
from tests.rlhf.agents.loops import AGENTS

async def play(row, chat):
    async def after_a_while(messages):
        await asyncio.sleep(random.random() * 0.05 * os.path.exists("slow"))
        return await chat(messages)

    await AGENTS[row["agent"]](row["prompt"], after_a_while)
"""
CALLBACK = """
import os, signal

class Killer:
    def on_batch(self, step, prompts, batch):
        if step.number == 4 and os.path.exists("kill"):
            os.remove("kill")
            os.kill(os.getpid(), signal.SIGKILL)
"""
ENVIRONMENT = """
class Echo:
    def reset(self, seed):
        self.turns = 0
        return f"w{6 + seed % 50}"

    def step(self, reply):
        self.turns += 1
        return "w7", len(reply) / 10, self.turns == 2, {}
"""


@pytest.fixture(scope="module")
def agents(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "agent.py").write_text(AGENT)
    rows = [{"prompt": f"w{20 + row} w30", "agent": row % 2} for row in range(16)]
    data, val = write_jsonl(folder / "rows.jsonl", rows), [{"prompt": "w7", "agent": at} for at in range(3)]
    val = write_jsonl(folder / "val.jsonl", val)
    limits = ["rollout.max_response_tokens=56", "agent.max_turn_tokens=5", "data.max_prompt_tokens=20"]
    return [*task, f"agent.fn={folder}/agent.py", f"data.train={data}", f"data.val={val}", *limits]


@pytest.fixture(scope="module")
def command(agents, tmp_path_factory):
    (callback := tmp_path_factory.mktemp("callback") / "killer.py").write_text(CALLBACK)
    rollout = "rollout.segments=4", "rollout.lag=1", f"run.callbacks={callback}:Killer"
    return ["train", *agents, *rollout, f"run.steps={STEPS}", "run.save_every=1"]


@pytest.fixture(scope="module")
def run(cluster, command, tmp_path_factory):
    """PPO on one worker, with tools that take no time."""
    folder = tmp_path_factory.mktemp("run")
    cluster.run(*command, f"run.dir={folder}", "run.export_every=1")
    return folder


def test_every_sampled_token_has_transformers_log_prob_in_its_own_context_and_version(run, tiny):
    rows = assert_logprobs_of_each_version(run, tiny(num_hidden_layers=4, tie_word_embeddings=True), STEPS)
    assert {len(row["messages"]) for row in rows} == {3, 6}  # both agents have played
    assert any(len({*compress(row["versions"], row["mask"])}) > 1 for row in rows)


def test_a_run_that_is_killed_with_episodes_half_played_resumes_to_the_unbroken_runs_weights(
    run, cluster, command, tmp_path
):
    """A recorded call that was sampled again would show by the newer version of its tokens."""
    (tmp_path / "kill").touch()
    killed = cluster.start(*command, "run.dir=run", cwd=tmp_path)
    killed.communicate(timeout=200)
    assert killed.returncode and not (tmp_path / "run/model").exists()
    newest = find(tmp_path / "run", "run")
    groups = [prompt["groups"][0] for prompt in json.loads(newest.progress.carried())["prompts"]]
    assert any(len(episode["turns"]) > 1 for group in groups for episode in group["episodes"])

    (tmp_path / "slow").touch()
    other = ["cluster.workers=2", "rollout.workers=1", "agent.processes=2"]
    assert f"Resuming after step {newest.progress.step}" in cluster.run(
        *command, *other, "run.dir=run", cwd=tmp_path
    )
    assert_same_steps(tmp_path / "run", run, STEPS, fresh=False)
    assert_same_weights(tmp_path / "run/model", run / "model")
    assert metrics(tmp_path / "run")[-1]["val/reward"] == metrics(run)[-1]["val/reward"]


def test_score_gives_an_episode_the_reward_that_it_had(run, cluster):
    rewards = [row["reward"] for row in read_jsonl(run / "samples/step_1.jsonl")]
    assert f"reward/mean {sum(rewards) / len(rewards):.4g}" in cluster.run(
        "score", run / "samples/step_1.jsonl", "--trust"
    )


def test_eval_plays_the_episodes_of_validation(run, cluster, agents, tmp_path):
    used = ("model.", "data.val", "data.max", "reward.", "agent.", "rollout.max", "cluster.")
    cluster.run("eval", *(each for each in agents if each.startswith(used)), f"run.dir={tmp_path}")
    (ours,), first = metrics(tmp_path), metrics(run)[0]
    assert (ours["val/reward"], ours["val/agent/turns"]) == (first["val/reward"], first["val/agent/turns"])
    assert all(row["messages"] for row in read_jsonl(tmp_path / "samples/step_0.jsonl"))


def test_an_environment_without_data_trains_a_lora_with_remax_beside_a_separate_engine(
    cluster, tiny, tmp_path
):
    (tmp_path / "echo.py").write_text(ENVIRONMENT)
    given = [f"model.path={tiny()}", "agent.env=echo.py:Echo", "algorithm=remax", "model.lora.rank=2"]
    given += [
        "batch.prompts=3",
        "batch.samples_per_prompt=2",
        "rollout.max_response_tokens=60",
        "actor.lr=1e-2",
    ]
    cluster.run(
        "train",
        *given,
        "rollout.stop=[w1,w2]",
        "cluster.workers=2",
        "rollout.workers=1",
        "run.steps=2",
        "run.dir=run",
        cwd=tmp_path,
    )
    last, rows = metrics(tmp_path / "run")[-1], read_jsonl(tmp_path / "run/samples/step_2.jsonl")
    assert last["rollout/logprob_gap"] < 1e-4 < abs(last["actor/ref_kl"])
    adapter = load_file(tmp_path / "run/model/adapter/adapter_model.safetensors")
    assert last["perf/sync_mib"] * 2**20 == sum(each.nbytes for each in adapter.values())
    assert len({row["messages"][0]["content"] for row in rows}) == 3  # a task for each group
    for row in rows:
        replies = [each["content"] for each in row["messages"] if each["role"] == "assistant"]
        assert row["reward"] == pytest.approx(sum(map(len, replies)) / 10)
        assert not any(word.startswith(("w1", "w2")) for reply in replies for word in reply.split()[:-1])
