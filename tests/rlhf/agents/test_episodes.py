"""Episodes in the agents' own processes, with a script where the engines would be."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import rlhf
from rlhf.cli import main
from rlhf.rollout.environment import Environment
from rlhf.rollout.stream import RolloutStream
from tests.rlhf.agents.scripts import END, byte_tokenizer, call_of
from tests.tiny import write_jsonl, write_tiny_model
from workers.spec import Completion, Completions

pytestmark = pytest.mark.slow

PLUGINS = Path(__file__).parent / "plugins"
TOKENIZER = byte_tokenizer()


class ScriptedEngines:
    """An episode's prompt names its script, and its nth call gets the nth reply."""

    def __init__(self, scripts):
        self._scripts, self.busy = scripts, []

    def forget(self):
        self.busy.clear()

    def submit_at(self, place, request):
        context = TOKENIZER.decode(request.prompt)
        (script,) = [each for name, each in self._scripts.items() if f"user\n({name})" in context]
        ids = np.array(TOKENIZER.encode(script[context.count("<|start|>assistant") - 1] + END))
        self.busy.append(Completion(request.number, ids, np.zeros(len(ids)), False))

    def advance(self, steps):
        ended, self.busy = self.busy, []
        return Completions(ended, version=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    end = TOKENIZER.eos_token_id
    sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 4096}
    folder = write_tiny_model(tmp_path_factory.mktemp("bytes"), eos_token_id=end, **sizes)
    TOKENIZER.save_pretrained(folder)
    return folder


def settings(model, folder, names, columns):
    rows = [{"prompt": f"({name})", "case": name, **columns.get(name, {})} for name in names]
    data = write_jsonl(folder / "rows.jsonl", rows)
    return [f"model.path={model}", f"data.train={data}", "rollout.max_response_tokens=900"]


@contextmanager
def played(model, folder, scripts, *overrides, columns={}):  # noqa: B006
    """One episode for each script. By name: its messages after the prompt, its reward and its row."""
    given = [
        *settings(model, folder, scripts, columns),
        "reward.processes=1",
        "agent.processes=1",
        *overrides,
    ]
    environment, weights = Environment(rlhf.load_config(given)), SimpleNamespace(deliver=lambda: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with environment.running(folder):
            stream = RolloutStream(
                environment, SimpleNamespace(engines=ScriptedEngines(scripts), weights=weights)
            )
            batch, scores, metrics = stream.evaluate(list(environment.prompts), 1)
            talks = stream.conversations(batch)
            episodes = {
                name: SimpleNamespace(
                    messages=talks[row].messages,
                    said=[each["content"] for each in talks[row].messages if each["role"] != "assistant"][1:],
                    reward=float(scores.reward[row]),
                    error=getattr(talks[row].grade, "text", None),
                    trained=TOKENIZER.decode(
                        batch.split(batch.response_ids)[row][batch.split(batch["mask"])[row]]
                    ),
                    parts={part: float(column[row]) for part, column in scores.parts.items()},
                )
                for row, name in enumerate(scripts)
            }
            yield SimpleNamespace(metrics=metrics, stream=stream, prompts=environment.prompts, **episodes)


def error(text):
    return str({"error": text})


TOOL_SCRIPTS = {
    "plain": [call_of("add", a=2, b=3), "5"],
    "in_order": [call_of("note", text="x", seconds=0.2) + call_of("note", text="y", seconds=0), "."],
    "waits": [call_of("wait_for_the_other"), "."],
    "other": [call_of("add", a=1, b=1), call_of("release"), "."],
    "raises": [call_of("add", a=2, b="x"), call_of("add", c=1), call_of("leave"), "."],
    "unknown": [call_of("subtract"), "."],
    "malformed": ['<tool_call>{"name": "add", </tool_call>', "."],
    "hangs": [call_of("hang"), "."],
    "blocks": [call_of("block"), "."],
    "long": [call_of("repeat", text="0123456789", times=10**6), "."],
    "mcp": [call_of("shout", text="hi") + call_of("shout", text=""), "."],
    "verl": [call_of("check", answer="7") + call_of("lookup", key="k"), "."],
}


def mcp_config(folder):
    server = {"command": sys.executable, "args": [str(PLUGINS / "mcp_server.py")]}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"own": server}}))
    return folder / "mcp.json"


@pytest.fixture(scope="module")
def tools(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    schema = {"type": "function", "function": {"name": "check", "description": "?", "parameters": {}}}
    config = {"class_name": "for_verl.Check", "config": {"type": "native"}, "tool_schema": schema}
    (folder / "verl.yaml").write_text(json.dumps({"tools": [config]}))
    entries = f"[{PLUGINS}/tools.py,{mcp_config(folder)},verl.yaml,{PLUGINS}/for_verl.py]"
    rewards = f"reward.fn=[{PLUGINS}/rewards.py:as_verl,{PLUGINS}/rewards.py:as_trl]"
    columns = {"verl": {"extra_info": {"tools_kwargs": {"check": {"create_kwargs": {"truth": "7"}}}}}}
    limits = "agent.timeout_s=2", "agent.max_reply_tokens=200"
    with played(
        model, folder, TOOL_SCRIPTS, f"agent.tools={entries}", rewards, *limits, columns=columns
    ) as run:
        return run


def test_a_tools_result_follows_its_call_and_only_replies_are_trained(tools):
    _, call, result, answer = tools.plain.messages
    assert result == {
        "role": "tool",
        "name": "add",
        "tool_call_id": call["tool_calls"][0]["id"],
        "content": "5",
    }
    assert answer == {"role": "assistant", "content": "5"}
    assert tools.plain.trained == END.join(TOOL_SCRIPTS["plain"]) + END


def test_one_replys_calls_run_in_order_and_a_plain_tool_holds_up_no_other_episode(tools):
    assert tools.in_order.said == ["x", "xy"]
    assert tools.waits.said == ["True"]


def test_the_model_reads_every_failure_and_goes_on(tools):
    assert tools.raises.said == [
        error("unsupported operand type(s) for +: 'int' and 'str'"),
        error("add() got an unexpected keyword argument 'c'"),
        error("it raised SystemExit(3)"),
    ]
    assert "there is no tool 'subtract'; there are: add, note" in tools.unknown.said[0]
    assert "the tool call cannot be read" in tools.malformed.said[0]
    assert tools.hangs.said == tools.blocks.said == [error("no result within agent.timeout_s=2")]
    for name in "raises", "unknown", "malformed", "hangs", "blocks":
        assert getattr(tools, name).messages[-1]["content"] == "."


def test_a_long_result_loses_its_middle(tools):
    assert tools.long.said == ["0123456789" * 10 + "\n[...]\n" + "0123456789" * 10]


def test_an_mcp_server_gives_results_and_errors(tools):
    assert tools.mcp.said[0] == "HI" and tools.mcp.said[1].startswith("{'error'")


def test_a_dead_mcp_server_fails_its_episode_and_is_started_again(model, tmp_path):
    scripts = {text: [call_of("shout", text=text), "."] for text in ("exit", "later")}
    given = f"agent.tools={mcp_config(tmp_path)}", f"reward.fn={PLUGINS}/rewards.py:as_trl"
    with played(model, tmp_path, scripts, *given, "agent.concurrency=1") as run:
        assert "connection closed" in run.exit.error and run.later.said == ["LATER"]


def test_verls_tools_work_and_its_reward_gets_their_rewards(tools):
    assert tools.verl.said == ["right", '{"k": 1}']
    assert tools.verl.parts["as_verl/turns"] == 4 and tools.verl.parts["as_verl"] == 0.5 + 0.25
    assert tools.verl.parts["as_verl/sees_results"] == 1


def test_trls_reward_gets_the_replies_and_the_results(tools):
    assert (tools.plain.parts["as_trl"], tools.raises.parts["as_trl"]) == (3, 7)


def test_metrics_are_means_for_an_episode(tools):
    totals = {
        name.removeprefix("val/agent/"): value * len(TOOL_SCRIPTS) for name, value in tools.metrics.items()
    }
    expected = {"turns": 27, "tool_calls": 17, "tool_errors": 6, "tool_timeouts": 2, "unknown_tools": 1}
    expected |= {"malformed_calls": 1, "tool/add/calls": 4, "tool/add/errors": 2, "failed": 0}
    assert {name: totals[name] for name in expected} == pytest.approx(expected)
    assert tools.metrics["val/agent/tool/hang/seconds"] >= 2
    assert 0 < tools.metrics["val/agent/tokens_saved"] < 1


ENV_SCRIPTS = {
    "counter": [call_of("step", by=2), call_of("step", by=3), "."],
    "counter_again": [call_of("step", by=1), "."],
    "guess": ["many", "3", "7"],
    "broken": ["1"],
    "grid": ["up"],
    "mistaken": [call_of("step", by=1), "."],
}


@pytest.fixture(scope="module")
def environments(model, tmp_path_factory):
    columns = {name: {"environment": name.removesuffix("_again"), "start": 10} for name in ENV_SCRIPTS}
    folder = tmp_path_factory.mktemp("env")
    (folder / "workers.py").touch()  # the user's own
    (folder / "own").mkdir()
    shutil.copy(PLUGINS / "rewards.py", folder / "own/sibling.py")
    (folder / "own/reward.py").write_text("from sibling import reads_state")
    given = f"agent.env={PLUGINS}/environments.py:BY_NAME", "reward.fn=own/reward.py:reads_state"
    with played(model, folder, ENV_SCRIPTS, *given, columns=columns) as run:
        return run


def test_trls_environment_has_state_tools_and_a_reward(environments):
    counter = environments.counter
    assert counter.messages[0]["content"] == "(counter) from 10" and counter.said == ["12", "15"]
    assert counter.parts == {"agent": 1.5, "reads_state": 15} and counter.reward == 16.5
    assert environments.counter_again.said == ["11"]


def test_openenvs_environment_takes_each_reply_as_an_action(environments):
    guess = environments.guess
    assert guess.messages[0]["content"] == "(guess)\n\nGuess."
    assert "that is no action" in guess.said[0] and guess.said[1:] == ["higher", "right"]
    assert guess.reward == pytest.approx(-0.1 + 1)


def test_a_broken_environment_costs_its_own_episode(environments):
    assert np.isnan(environments.broken.reward) and "the sandbox is gone" in environments.broken.error
    assert environments.broken.trained == "" and environments.metrics["val/agent/failed"] == 2
    assert "was taken for a tool" in environments.mistaken.error


def test_gymnasiums_observations_are_shown_as_json(environments):
    grid = environments.grid
    assert (grid.messages[0]["content"], grid.said, grid.reward) == ("(grid)\n\n[0, 1]", ["[3, true]"], 2)


TWO_CALLS = [f"<think>Hm</think>Both.{call_of('add', a=1, b=2)}{call_of('add', a=3, b=4)}", "10"]
OWN_SCRIPTS = dict.fromkeys(("client", "blocking_client", "streaming"), TWO_CALLS)
OWN_SCRIPTS |= {
    name: ["x"] for name in ("refused", "raises", "hangs", "crashes", "scores", "leaves_it", "endless")
} | {"endless_client": ["x"]}


@pytest.fixture(scope="module")
def own(model, tmp_path_factory):
    given = f"agent.fn={PLUGINS}/loops.py", f"reward.fn={PLUGINS}/rewards.py:as_trl", "agent.timeout_s=3"
    folder = tmp_path_factory.mktemp("own")
    with played(model, folder, OWN_SCRIPTS, *given, "agent.max_turns=2") as run:
        run.stream.evaluate(
            [run.prompts[list(OWN_SCRIPTS).index("refused")]], 2
        )  # in a process that lives on
        run.after_its_end = httpx.get(f"{(folder / 'url').read_text()}/models", trust_env=False).status_code
        return run


@pytest.mark.parametrize("name", ["client", "blocking_client", "streaming"])
def test_an_agent_on_the_openai_client_trains_unchanged(own, name):
    episode = getattr(own, name)
    assert episode.error is None and episode.said == ["3", "7"] and episode.reward == 10
    assert episode.messages[1]["content"] == "Both."
    assert episode.trained == END.join(TWO_CALLS) + END


def test_the_endpoint_refuses_what_it_cannot_do_and_ends_with_its_episode(own):
    assert own.refused.error is None and own.refused.reward == 400 + 404 + 404
    assert own.after_its_end == 404


def test_a_failing_agent_costs_its_own_episode(own):
    assert "loops.py" in own.raises.error and "ZeroDivisionError" in own.raises.error
    assert own.hangs.error == "no result within agent.timeout_s=3"
    assert "signal 9" in own.crashes.error
    assert own.metrics["val/agent/failed"] == 3


def test_an_agent_gives_the_reward_or_leaves_it_to_the_functions(own):
    assert (own.scores.reward, own.scores.parts["agent/style"]) == (2, 0.5)
    assert own.leaves_it.reward == 1
    for endless in own.endless, own.endless_client:
        assert endless.trained == f"x{END}" * 2 and endless.reward == 1


def test_blocking_code_costs_no_other_episode_and_a_blocking_client_cannot_pause(model, tmp_path):
    scripts = {f"busy{number}": ["x"] for number in range(6)} | {"blocking_client": TWO_CALLS}
    given = f"agent.fn={PLUGINS}/loops.py", "agent.timeout_s=3", "rollout.segments=2", "batch.prompts=2"
    with played(model, tmp_path, scripts, *given) as run:
        assert [getattr(run, f"busy{number}").error for number in range(6)] == [None] * 6
        assert "must not use a blocking client" in run.blocking_client.error


def test_check_plays_an_episode_against_a_script(model, tmp_path, capsys):
    given = settings(model, tmp_path, ["one"] * 8, {"one": {"answer": "2"}})
    assert (
        main(
            [
                "check",
                *given,
                "batch.prompts=2",
                f"agent.tools={PLUGINS}/tools.py:add",
                "reward.fn=exact_match",
            ]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert f"\u27e6{call_of('add', a=1, b=1)}{END}\u27e7\n<|start|>tool\n2{END}" in shown
    assert f"\u27e62{END}\u27e7" in shown


def test_check_refuses_an_episode_without_a_reward(model, tmp_path, capsys):
    given = settings(model, tmp_path, ["leaves_it"] * 8, {})
    assert main(["check", *given, "batch.prompts=2", f"agent.fn={PLUGINS}/loops.py"]) == 2
    assert "the episode has no reward" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.fn=a.py data.overlong=truncate", "cannot cut an agent's messages"),
        ("agent.fn=a.py agent.tools=b.py", "agent.fn is a loop of its own"),
        ("agent.max_turns=3", "agent.max_turns"),
        ("agent.fn=a.py data.as_chat=false", "data.as_chat must be true"),
    ],
)
def test_settings_that_cannot_act_are_refused(overrides, message):
    with pytest.raises(rlhf.UserError, match=message):
        rlhf.load_config(["model.path=m", "data.train=d", *overrides.split()])
