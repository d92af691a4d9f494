"""Agents in whole runs, with real engines and trainers."""

import shutil
from itertools import compress

import pytest
from safetensors.torch import load_file

from tests.runs import assert_logprobs_of_each_version, assert_same_steps, assert_same_weights, metrics
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

AGENT = """
import asyncio, os, random
from tests.rlhf.agents.loops import AGENTS

async def play(row, chat):
    async def after_a_while(messages):
        await asyncio.sleep(random.random() * 0.05 * os.path.exists("slow"))
        return await chat(messages)

    await AGENTS[row["agent"]](row["prompt"], after_a_while)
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
    rows = [{"prompt": f"w{20 + row} w30", "agent": row % 3} for row in range(8)]
    data = write_jsonl(folder / "rows.jsonl", rows)
    limits = ["rollout.max_response_tokens=90", "agent.max_turn_tokens=5", "data.max_prompt_tokens=20"]
    return [*task, f"agent.fn={folder}/agent.py", f"data.train={data}", f"data.val={data}", *limits]


@pytest.fixture(scope="module")
def run(cluster, agents, tmp_path_factory):
    """Three steps of PPO on one worker, with tools that take no time."""
    folder = tmp_path_factory.mktemp("run")
    cluster.run("train", *agents, f"run.dir={folder}", "run.steps=3", "run.save_every=1", "run.keep=3")
    return folder


def test_every_sampled_token_has_transformers_log_prob_in_its_own_context(run, tiny):
    rows = assert_logprobs_of_each_version(run, tiny(num_hidden_layers=4, tie_word_embeddings=True), steps=1)
    assert {len(row["messages"]) for row in rows} == {3, 4, 6}  # all three agents have played


def test_delays_workers_and_a_resume_change_no_episode(run, cluster, agents, tmp_path):
    (tmp_path / "slow").touch()
    moved = shutil.copytree(run, tmp_path / "run")
    for later in "checkpoints/step_2", "checkpoints/step_3", "model":
        shutil.rmtree(moved / later)
    other = ["cluster.workers=2", "agent.processes=2", "agent.concurrency=5", "run.save_every=1"]
    output = cluster.run("train", *agents, *other, f"run.dir={moved}", "run.steps=3", cwd=tmp_path)
    assert "Resuming after step 1" in output
    assert_same_steps(moved, run, 3)
    assert_same_weights(moved / "model", run / "model")
    assert metrics(moved)[-1]["val/reward"] == metrics(run)[-1]["val/reward"]


def test_episodes_pause_between_rounds_alike_on_shared_and_separate_engines(cluster, agents, tiny, tmp_path):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": f"w{20 + row}", "agent": row % 2} for row in range(16)]
    )
    given = ["train", *agents, f"data.train={rows}", "rollout.segments=8", "rollout.lag=1", "run.steps=3"]
    cluster.run(*given, "run.dir=shared", "run.export_every=1", "run.eval_every=1", cwd=tmp_path)
    rows = assert_logprobs_of_each_version(
        tmp_path / "shared", tiny(num_hidden_layers=4, tie_word_embeddings=True), 3
    )
    assert any(len({*compress(row["versions"], row["mask"])}) > 1 for row in rows)
    (tmp_path / "slow").touch()
    cluster.run(*given, "run.dir=apart", "cluster.workers=2", "rollout.workers=1", cwd=tmp_path)
    assert_same_steps(tmp_path / "apart", tmp_path / "shared", 3, fresh=False)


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
