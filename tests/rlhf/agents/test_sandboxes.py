"""Sandboxes in a run: the built-in tools and grader, users' plugins, and an agent inside one."""

import pytest

import rlhf
from rlhf.job import Job
from tests.fake_workers import FakeWorkers, steps
from tests.rlhf.agents.playing import TOKENIZER, play_in_this_process, played, settings
from tests.rlhf.agents.scripts import END, call_of
from tests.rlhf.sandbox.boxes import require

pytestmark = pytest.mark.slow

REWARD = """
import rlhf

async def compute_score(solution_str):
    async with rlhf.Sandbox() as box:
        return int((await box.run("echo $BONUS")).stdout)
"""
AGENT = '''
import asyncio, socket, rlhf

INSIDE = """
import json, os, socket, sys, time, urllib.request as http
def ask(url):
    body = json.dumps({"messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
    try:
        return json.load(http.urlopen(url + "/chat/completions", body))["choices"][0]["message"]["content"]
    except OSError:
        return "refused"
own, (shared, other, port) = os.environ["OPENAI_BASE_URL"], sys.argv[2:]
time.sleep(1.1)
through_own = os.environ["ANTHROPIC_BASE_URL"] + "/" + other.split("/", 3)[3]
is_closed = socket.socket().connect_ex(("127.0.0.1", int(port))) > 0
print(ask(own), ask(shared), ask(other), ask(through_own), is_closed)
"""
urls, both = {}, asyncio.Barrier(2)

async def play(row, chat):
    urls[row["case"]] = chat.base_url
    await both.wait()
    (other,) = (url for name, url in urls.items() if name != row["case"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = [f"({row['case']})", chat.base_url, other, str(server.getsockname()[1])]
        async with rlhf.Sandbox(chat=chat, backend=row["backend"], timeout_s=1) as box:
            result = await box.run(["python", "-c", INSIDE, *arguments])
    await both.wait()
    assert result.stdout == row["case"] * 2 + " refused refused refused True\\n", result
    return 1
'''


def test_tools_share_an_episodes_files_and_every_plugin_has_the_runs_settings(tmp_path):
    (tmp_path / "bonus.py").write_text(REWARD)
    scripts = {
        "works": [
            call_of("python", code="open('a', 'w').write('kept')"),
            call_of("bash", command="cat a; echo $BONUS >&2; exit 3"),
            "def f(): return 1",
        ],
        "fails": [
            call_of("bash", command="cat a 2>&-") + call_of("python", code="while True: print('x' * 99)"),
            call_of("python", program="1"),
            "def f(): raise SystemExit",
        ],
    }
    columns = {name: {"test_list": ["assert f() == 1"]} for name in scripts}
    overrides = ["agent.tools=[python,bash]", f"reward.fn=[code,{tmp_path}/bonus.py]"]
    overrides += ["sandbox.env.BONUS=7", "sandbox.output_kb=1", "agent.max_tool_output_tokens=200"]
    with played(tmp_path, scripts, *overrides, columns=columns, in_process=False) as run:
        assert run.works.said == ["[no output]", "kept\n7\n[exit code 3]"]
        missing, flood, misnamed = run.fails.said
        assert (missing, flood[-7:], misnamed[:8]) == ("[exit code 1]", "output]", "{'error'")
        assert (run.works.reward, run.fails.reward) == (8, 7)


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_resume_rebuilds_the_files_of_half_played_episodes(backend, tmp_path, monkeypatch):
    """The first result has a path, an address and a set's order, which must come out as before."""
    first = "import os; open('a', 'w').write('kept'); print(os.getcwd(), object(), set('abcdef'))"
    replies = [call_of("python", code=first), call_of("bash", command="cat a"), "done" * 20]

    def script(request, seed):
        turn = TOKENIZER.decode(request.prompt).count("<|start|>assistant") - 1
        return TOKENIZER.encode(replies[turn] + END)[request.sampled :]

    play_in_this_process(monkeypatch)
    given = [
        "agent.tools=[python,bash]",
        f"sandbox.backend={require(backend)}",
        "reward.fn=regex",
        "algorithm=grpo",
    ]
    given += ["reward.kwargs.pattern=done", "reward.processes=1", "batch.prompts=1", "rollout.segments=3"]
    job = Job.of(rlhf.load_config([*settings(tmp_path, "abcd"), *given, "batch.samples_per_prompt=2"]))
    with job.running(None):
        before, unbroken = steps(job, FakeWorkers(script), 2)
        (resumed,) = steps(job, FakeWorkers(script), 1, before.progress)
    assert resumed.rows == unbroken.rows
    for episode in resumed.groups[0].episodes:
        assert episode.messages[-2]["content"] == "kept"
        versions = episode.columns["versions"][episode.mask]
        assert versions[-1] and not versions[: len(TOKENIZER.encode(replies[0] + END)) + 1].any()


def test_an_agent_inside_reaches_its_own_episode_and_nothing_else(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    columns = {"a": {"backend": require("bubblewrap")}, "b": {"backend": require("landlock")}}
    scripts = {"a": ["aa"], "b": ["bb"]}
    with played(
        tmp_path, scripts, f"agent.fn={tmp_path}/agent.py:play", columns=columns, in_process=False
    ) as run:
        assert [(each.error, each.reward, each.requests) for each in (run.a, run.b)] == [(None, 1, 1)] * 2


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["sandbox.mounts=[/absent]"], "sandbox.mounts"),
        (["sandbox.env.PYTHONHOME=/absent"], "python3"),
        ([], "rows.jsonl"),
    ],
    ids=["no sandbox", "no python", "no tests"],
)
def test_a_run_that_cannot_grade_is_refused_before_it_starts(tmp_path, overrides, named):
    config = rlhf.load_config([*settings(tmp_path, ["a"], {}), "reward.fn=code", *overrides])
    with pytest.raises(rlhf.UserError, match=named), Job.of(config).running(tmp_path):
        pass
