"""Partial and asynchronous rollouts in whole runs, against transformers and against each other."""

import json
import re
import shutil

import pytest

from tests.runs import assert_logprobs_of_each_version, assert_same_steps, assert_same_weights, metrics
from tests.tiny import read_jsonl

pytestmark = pytest.mark.slow

STEPS = 5
# The task's reward, after a random delay. Its first call for step 4 kills an engine, if the test has asked.
REWARD = """
import contextlib, os, random, time, psutil

def reward(completions, trainer_state, **_):
    if os.path.exists("slow"):
        time.sleep(random.random() / 10)
    if trainer_state.global_step == 3 and os.path.exists("kill"):
        os.remove("kill")
        log = os.path.realpath("run/logs/worker_3.log")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):  # another user's process
                if os.readlink(f"/proc/{process.pid}/fd/1") == log:
                    process.kill()
    return [sum(word[-1] in "02468" for word in text.split()) / 5 for text in completions]
"""


@pytest.fixture(scope="module")
def command(task, tmp_path_factory):
    (reward := tmp_path_factory.mktemp("reward") / "reward.py").write_text(REWARD)
    rollout = [
        "rollout.segments=3",
        "rollout.lag=1",
        "rollout.max_response_tokens=9",
        "rollout.stop=[w1,'0 w']",
    ]
    return ["train", *task, f"reward.fn={reward}:reward", *rollout, f"run.steps={STEPS}", "run.save_every=1"]


@pytest.fixture(scope="module")
def run(cluster, command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    cluster.run(*command, f"run.dir={folder}", "run.export_every=1", f"run.keep={STEPS}")
    return folder


def test_each_token_has_the_log_prob_of_its_version(run, tiny):
    rows = assert_logprobs_of_each_version(run, tiny(num_hidden_layers=4, tie_word_embeddings=True), STEPS)
    assert any(len(set(row["versions"])) > 1 for row in rows)
    assert {row["truncated"] for row in rows} == {True, False}
    assert [row["rollout/max_staleness"] > 0 for row in metrics(run)] == [False] + [True] * (STEPS - 1)


def test_a_stop_string_is_found_across_segments(run):
    texts = [
        row["response"] for step in range(STEPS) for row in read_jsonl(run / f"samples/step_{step + 1}.jsonl")
    ]
    assert not any("0 w" in text.rpartition(" ")[0] for text in texts)
    assert any(len(words := text.split()) in (4, 7) and words[-2].endswith("0") for text in texts)


def test_a_resume_on_separate_engines_with_delays_and_a_dead_engine_changes_nothing(
    run, cluster, command, tmp_path
):
    moved = shutil.copytree(run, tmp_path / "run")
    for later in "model", *(f"checkpoints/step_{step}" for step in range(2, STEPS + 1)):
        shutil.rmtree(moved / later)
    carried = json.loads((moved / "checkpoints/step_1/carried.json").read_text())["prompts"]
    episodes = [each for prompt in carried for each in prompt["groups"][0]["episodes"]]
    assert {each["has_ended"] for each in episodes} == {True, False}
    (tmp_path / "slow").touch()
    (tmp_path / "kill").touch()
    layout = ["cluster.workers=4", "parallel.pp=2", "parallel.bucket_mb=0.03"]
    output = cluster.run(*command, *layout, "rollout.workers=2", "rollout.tp=2", "run.dir=run", cwd=tmp_path)
    assert re.search(r"rank 3 on .+ died", output) and output.count("Resuming after step") == 2
    assert_same_steps(moved, run, STEPS, fresh=False)
    assert_same_weights(moved / "model", run / "model")
