"""`examples/integrations/` through `rlhf train`, against the real packages: `make test-integrations`."""

import json
import os
import random
import socket
import subprocess
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path

import httpx
import pytest

from tests.cluster import wait_until
from tests.rlhf.agents.scripted_model import write_model_of
from tests.rlhf.agents.scripts import call_of
from tests.runs import metrics
from tests.tiny import read_jsonl

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/integrations"
VENVS = Path(os.environ.get("INTEGRATION_VENVS", ROOT / ".integrations"))  # one for each package
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1"}


def python_of(package):
    return VENVS / package / "bin/python"


def write_rows(folder, package, script, *arguments):
    command = [python_of(package), EXAMPLES / script, *arguments]
    (folder / "rows.jsonl").write_bytes(subprocess.check_output(command))
    return f"data.train={folder}/rows.jsonl"


@pytest.fixture
def train(cluster, tmp_path):
    def samples_of(replies, *overrides, prompts=2, samples=4):
        """One step of a model that gives one of these replies in each turn."""
        write_model_of(replies, tmp_path / "model", end_logit=4, positions=16384)
        given = [f"model.path={tmp_path}/model", f"run.dir={tmp_path}/run", "run.steps=1", "algorithm=grpo"]
        given += [f"batch.prompts={prompts}", f"batch.samples_per_prompt={samples}", "run.logged_samples=64"]
        given += ["rollout.max_response_tokens=2000", "cluster.workers=1", "reward.max_failed=0"]
        cluster.run("train", *given, *overrides, variables={"UV_PYTHON_DOWNLOADS": "never"})
        assert metrics(tmp_path / "run")[-1]["actor/grad_norm"] > 0
        rows = read_jsonl(tmp_path / "run/samples/step_1.jsonl")
        assert len(rows) == prompts * samples
        return rows

    return samples_of


@contextmanager
def openenv_server(script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        assert server.poll() is None
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx.ConnectError:
            return False

    with subprocess.Popen([python_of("openenv"), script, str(port)], env=os.environ | QUIET) as server:
        try:
            wait_until(is_up)
            yield f"agent.env=http://127.0.0.1:{port}"
        finally:
            server.terminate()


def said_by(role, row):
    return [each["content"] for each in row["messages"][row["prompt_messages"] :] if each["role"] == role]


def test_an_openenv_server_with_fewer_sessions_than_episodes(train, tmp_path):
    seeds = {random.Random(seed).randint(1, 9): seed for seed in range(50)}
    rows = "".join(json.dumps({"prompt": word, "seed": seeds[n]}) + "\n" for word, n in (("A", 3), ("B", 7)))
    (tmp_path / "rows.jsonl").write_text(rows)
    with openenv_server(EXAMPLES / "openenv_server.py") as environment:
        given = environment, f"data.train={tmp_path}/rows.jsonl", "agent.max_turns=3"
        rows = train([" 3 ", '{"number": 7}', "no idea"], *given, samples=12)
    for row in rows:
        secret = {"A": 3, "B": 7}[row["messages"][0]["content"][0]]
        guesses = [{" 3 ": 3, '{"number": 7}': 7}.get(reply) for reply in said_by("assistant", row)]
        hints = [
            {secret: "Right.", None: "no action"}.get(x, "Higher." if x == 3 else "Lower.") for x in guesses
        ]
        assert all(hint in told for hint, told in zip(hints, said_by("user", row), strict=True))
        assert row["reward"] == pytest.approx(sum(1 if x == secret else -0.1 for x in guesses if x))


def test_an_openenv_server_with_tools(train, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "A"}\n{"prompt": "B"}\n')
    with openenv_server(Path(__file__).with_name("openenv_tools.py")) as environment:
        replies = [call_of("halve", number=8), call_of("halve", number=3), "Done."]
        rows = train(replies, environment, f"data.train={tmp_path}/rows.jsonl", "agent.max_turns=3")
    results = [result for row in rows for result in said_by("tool", row)]
    assert {"it is odd" in result for result in results if result != "4"} == {True}
    assert [row["reward"] for row in rows] == [said_by("tool", row).count("4") for row in rows]


def test_verifiers(train, tmp_path):
    data = write_rows(tmp_path, "verifiers", "verifiers_agent.py", "reverse-words")
    given = f"agent.python={python_of('verifiers')}", f"agent.fn={EXAMPLES}/verifiers_agent.py"
    for row in train(["enots", "revir", "noom"], data, *given, samples=3):
        word, (reply,) = row["messages"][0]["content"].split("'")[1], said_by("assistant", row)
        assert row["reward"] == pytest.approx(SequenceMatcher(None, reply, word[::-1]).ratio())


def puzzle(folder, task):
    """The data of one puzzle, and the package's own answer to it."""
    solve = f"import reasoning_gym as gym; print(gym.create_dataset({task!r}, seed=0, size=1)[0]['answer'])"
    answer = subprocess.check_output([python_of("reasoning-gym"), "-c", solve], text=True).strip()
    return write_rows(folder, "reasoning-gym", "reasoning_gym_tasks.py", "1", task), answer


def test_reasoning_gym_gives_nothing_for_a_text_that_only_holds_the_answer(train, tmp_path):
    data, answer = puzzle(tmp_path, "leg_counting")
    right, padded = f"<answer>{answer}</answer>", f"<answer>{answer} or not</answer>"
    given = f"reward.python={python_of('reasoning-gym')}", f"reward.fn={EXAMPLES}/reasoning_gym_tasks.py"
    rows = train([right, padded], data, *given, prompts=1, samples=8)
    assert {(row["response"], row["reward"]) for row in rows} == {(right, 1), (padded, 0)}


def test_reasoning_gym_runs_an_answer_only_in_the_sandbox(train, tmp_path):
    data, answer = puzzle(tmp_path, "spiral_matrix")
    right, writes = f"<answer>{answer}</answer>", f"<answer>open('{tmp_path}/written', 'w')</answer>"
    given = f"reward.fn={EXAMPLES}/reasoning_gym_sandboxed.py", f"reward.kwargs.venv={VENVS}/reasoning-gym"
    rows = train([right, writes], data, *given, prompts=1)
    assert {(row["response"], row["reward"]) for row in rows} == {(right, 1), (writes, 0)}
    assert not (tmp_path / "written").exists()


def test_mini_swe_agent(train, tmp_path):
    (tmp_path / "rows.jsonl").write_text((EXAMPLES / "bugs.jsonl").read_text().splitlines()[0])
    commands = "sed -i s/max/sum/ main.py && echo mended", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    given = f"agent.fn={EXAMPLES}/mini_swe_agent.py", f"user.venv={VENVS}/mini-swe-agent"
    given += f"data.train={tmp_path}/rows.jsonl", "data.max_prompt_tokens=8000", "agent.max_turns=8"
    rows = train([call_of("bash", command=each) for each in commands], *given, prompts=1)
    for row in rows:
        assert row["reward"] == any("mended" in result for result in said_by("tool", row))
