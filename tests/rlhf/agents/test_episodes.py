"""Episodes with tools, environments and users' own loops. Only crashes and hangs need real processes."""

import json
import shutil
import socket
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stderr
from io import StringIO

import httpx
import numpy as np
import psutil
import pytest

import rlhf
from rlhf.agents.player import Player
from rlhf.agents.tools.mcp_config import servers_in
from rlhf.cli import main
from rlhf.plugins.runner import Failure
from tests.rlhf.agents.playing import KEY, PLUGINS, error, play_in_this_process, played, settings
from tests.rlhf.agents.scripts import END, call_of
from tests.rlhf.agents.tool_server import ToolServer

pytestmark = pytest.mark.slow

TOOL_SCRIPTS = {
    "plain": [call_of("add", a=2, b=3), "5"],
    "in_order": [call_of("note", text="x", seconds=0.2) + call_of("note", text="y", seconds=0), "."],
    "raises": [call_of("add", a=2, b="x"), call_of("add", c=1), call_of("leave"), "."],
    "unknown": [call_of("subtract"), "."],
    "malformed": ['<tool_call>{"name": "add", </tool_call>', "."],
    "hangs": [call_of("hang"), "."],
    "long": [call_of("repeat", text="0123456789", times=10**6), "."],
    "mcp": [call_of("shout", text="hi") + call_of("shout", text=""), "."],
    "where": [call_of("process") + call_of("leak"), "."],
    "verl": [call_of("check", answer="7") + call_of("lookup", key="k"), "."],
}


def mcp_config(folder, script="mcp_server.py"):
    server = {"command": sys.executable, "args": [str(PLUGINS / script)]}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"own": server}}))
    return folder / "mcp.json"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "workers.py").touch()  # the user's own
    schema = {"type": "function", "function": {"name": "check", "description": "?", "parameters": {}}}
    own = {"type": "native", "key": "${oc.env:SEARCH_API_KEY}"}
    config = {"class_name": "for_verl.Check", "config": own, "tool_schema": schema}
    (folder / "verl.yaml").write_text(json.dumps({"tools": [config]}))
    entries = f"[{PLUGINS}/tools.py,{mcp_config(folder)},verl.yaml,{PLUGINS}/for_verl.py]"
    rewards = f"reward.fn=[{PLUGINS}/rewards.py:as_verl,{PLUGINS}/rewards.py:as_trl]"
    columns = {"verl": {"extra_info": {"tools_kwargs": {"check": {"create_kwargs": {"truth": "7"}}}}}}
    limits = "agent.timeout_s=2", "agent.max_tool_output_tokens=200"
    with played(
        folder, TOOL_SCRIPTS, f"agent.tools={entries}", rewards, *limits, columns=columns, in_process=False
    ) as run:
        run.later = run.play("where", "mcp")
        run.is_replaced = not psutil.pid_exists(int(run.where.said[0]))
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


def test_one_replys_calls_run_in_order(tools):
    assert tools.in_order.said == ["x", "xy"]


def test_a_plain_tool_holds_up_no_other_episode(tmp_path):
    scripts = {"waits": [call_of("wait_for_the_other"), "."]}
    scripts["other"] = [call_of("add", a=1, b=1), call_of("release"), "."]
    given = f"agent.tools={PLUGINS}/tools.py", f"reward.fn={PLUGINS}/rewards.py:as_trl"
    with played(tmp_path, scripts, *given) as run:
        assert run.waits.said == ["True"]


def test_the_model_reads_every_failure_and_goes_on(tools):
    assert tools.raises.said == [
        error("unsupported operand type(s) for +: 'int' and 'str'"),
        error("add() got an unexpected keyword argument 'c'"),
        error("it raised SystemExit(3)"),
    ]
    assert "there is no tool 'subtract'; there are: add, note" in tools.unknown.said[0]
    assert "the tool call cannot be read" in tools.malformed.said[0]
    assert tools.hangs.said == [error("no result within agent.timeout_s=2")]
    for name in "raises", "unknown", "malformed", "hangs":
        assert getattr(tools, name).messages[-1]["content"] == "."


def test_a_process_in_which_a_tool_still_runs_is_replaced(tools):
    assert tools.is_replaced and tools.later.where.said[0] != tools.where.said[0]
    assert tools.later.mcp.said == tools.mcp.said


def test_the_model_reads_no_credential_in_an_error(tools):
    assert tools.where.said[1] == error("bad key ***")


def test_a_long_result_loses_its_middle(tools):
    assert tools.long.said == ["0123456789" * 10 + "\n[...]\n" + "0123456789" * 10]


def test_an_mcp_server_gives_results_and_errors(tools):
    assert tools.mcp.said[0] == "HI" and tools.mcp.said[1].startswith("{'error'")


MCP_SCRIPTS = {
    "kinds": [
        "".join(call_of("fetch", text=kind) for kind in ("resource", "link", "structured", "bare")),
        ".",
    ],
    "counts": [call_of("count", text=""), call_of("count", text="429") + call_of("count", text=""), "."],
    "forgotten": [call_of("count", text=""), call_of("count", text="404"), "."],
    "gateway": [call_of("shout", text="a502") + call_of("shout", text="a401"), "."],
    "sse": [call_of("sse_shout", text="b502"), "."],
    "slow": [call_of("shout", text="slow"), "."],
    "down": [call_of("shout", text="down"), "."],
}


@pytest.fixture(scope="module")
def mcp(tmp_path_factory):
    """Each episode has sessions of its own. A call whose text ends in a status gets that once."""
    folder, seen = tmp_path_factory.mktemp("mcp"), Counter()

    def fault(arguments):
        seen[text := arguments["text"]] += 1
        return 503 if text == "down" else int(text[-3:]) if text[-3:].isdigit() and seen[text] == 1 else None

    with ToolServer(fault, key=KEY) as http, ToolServer(fault, sse=True, key=KEY) as sse:
        servers = {
            "new": {"type": "http", "url": http.url, "headers": {"X-Key": "${SEARCH_API_KEY}"}},
            "old": {"type": "sse", "url": sse.url, "headers": {"X-Key": "${env:SEARCH_API_KEY}"}},
            "off": {"command": "absent", "disabled": True},
        }
        (folder / "mcp.json").write_text(json.dumps({"inputs": [], "servers": servers}))
        given = "agent.tools=mcp.json", "agent.mcp_session=episode", "agent.timeout_s=2", "reward.retry_s=3"
        given += (f"reward.fn={PLUGINS}/rewards.py:as_trl",)
        with redirect_stderr(StringIO()) as log, played(folder, MCP_SCRIPTS, *given) as run:
            run.log = log.getvalue()
            return run


def test_the_model_reads_resources_links_and_structured_results(mcp):
    assert mcp.kinds.said == ["inside", "[resource_link: file:///b]", '{"a": 1}', '{"b": 2}']


def test_an_episode_has_its_own_session_and_is_played_again_if_that_is_lost(mcp):
    assert mcp.counts.said == ["1", "2", "3"]
    assert mcp.forgotten.said == ["1", "2"] and mcp.forgotten.requests == 3


def test_the_model_never_reads_of_a_gateways_failure_but_of_its_tools_timeout(mcp):
    assert (mcp.gateway.said, mcp.sse.said) == (["A502", "A401"], ["B502"])
    assert mcp.slow.said == [error("no result within agent.timeout_s=2")]


def test_an_episode_is_left_out_if_its_server_stays_down(mcp):
    assert mcp.down.outage and np.isnan(mcp.down.reward) and mcp.down.trained == ""
    assert "503" in mcp.down.error and "503" in mcp.log and KEY not in mcp.down.error + mcp.log


@pytest.mark.parametrize(
    ("server", "named"),
    [
        ({"url": "http://127.0.0.1", "headers": {"X-Key": "${UNSET_KEY}"}}, "UNSET_KEY"),
        ({"command": "a", "envFile": KEY}, "own: envFile"),
        ({"command": "a", "headers": {"X-Key": KEY}}, "own: .*headers"),
    ],
)
def test_a_bad_mcp_config_is_refused_by_name_and_shows_no_value(server, named):
    with pytest.raises(rlhf.UserError, match=named) as raised:
        servers_in({"own": server})
    assert KEY not in str(raised.value)


def test_a_call_that_crashes_a_commands_server_is_blamed_and_no_other(tmp_path):
    scripts = {text: [call_of("shout", text=text), "."] for text in ("exit", "beside")}
    servers = mcp_config(tmp_path, "crashing_mcp_server.py")
    given = f"agent.tools={servers}", f"reward.fn={PLUGINS}/rewards.py:as_trl"
    with played(tmp_path, scripts, *given) as run:
        assert "MCP server" in run.exit.error and not run.exit.outage and run.beside.said == ["BESIDE"]
        assert run.exit.trained == call_of("shout", text="exit") + END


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
    expected = {"turns": 22, "tool_calls": 15, "tool_errors": 6, "tool_timeouts": 1, "unknown_tools": 1}
    expected |= {"malformed_calls": 1, "tool/add/calls": 3, "tool/add/errors": 2, "failed": 0, "branches": 0}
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
    "remote": ["7"],
    "full": [call_of("step", by=1), "."],
    "late": [call_of("work", amount=2), "."],
    "late_again": [call_of("work", amount=0), "."],
}


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    columns = {name: {"environment": name.removesuffix("_again"), "start": 10} for name in ENV_SCRIPTS}
    folder = tmp_path_factory.mktemp("env")
    (folder / "own").mkdir()
    shutil.copy(PLUGINS / "rewards.py", folder / "own/sibling.py")
    (folder / "own/reward.py").write_text("from sibling import reads_state")
    given = f"agent.env={PLUGINS}/environments.py:BY_NAME", "reward.fn=own/reward.py:reads_state"
    with played(folder, ENV_SCRIPTS, *given, "agent.timeout_s=1", columns=columns) as run:
        run.later = run.play("late_again")
        return run


def test_trls_environment_has_state_tools_and_a_reward(environments):
    counter = environments.counter
    assert counter.messages[0]["content"] == "(counter) from 10" and counter.said == ["12", "15"]
    assert counter.parts == {"agent": 1.5, "reads_state": 15} and counter.reward == 16.5
    assert environments.counter_again.said == ["11"]


def test_a_function_that_takes_environments_gets_its_sources_the_user_keys_and_every_column(tmp_path):
    rows = {"with": {"bonus": 2}, "without": {}, "other": {"data_source": "b"}}
    columns = {name: {"start": 10, "data_source": "a"} | own for name, own in rows.items()}
    functions = f"reward.fn=[{PLUGINS}/rewards.py:reads_settings,{PLUGINS}/rewards.py:reads_state]"
    given = f"agent.env={PLUGINS}/environments.py:Counter", functions, "reward.sources=[a,b]", "user.base=5"
    with played(tmp_path, {name: ["."] for name in rows}, *given, columns=columns) as run:
        assert [getattr(run, name).parts for name in rows] == [
            {"agent": 1, "reads_settings": 7},
            {"agent": 1, "reads_settings": 5},
            {"agent": 1, "reads_state": 10},
        ]


def test_openenvs_environment_takes_each_reply_as_an_action(environments):
    guess = environments.guess
    assert guess.messages[0]["content"] == "(guess)\n\nGuess."
    assert "that is no action" in guess.said[0] and guess.said[1:] == ["higher", "right"]
    assert guess.reward == pytest.approx(-0.1 + 1)


def test_an_episode_on_which_the_environment_raises_gets_the_lowest_reward(environments):
    broken = environments.broken
    assert "no such move" in broken.error and broken.trained == f"1{END}"
    assert broken.reward == environments.late_again.reward == 0  # which is the lowest of the others
    assert "was taken for a tool" in environments.mistaken.error


def test_an_environment_that_loses_its_server_is_played_again(environments):
    assert (environments.remote.reward, environments.remote.requests) == (1, 1)
    assert (environments.full.said, environments.full.requests) == (["***"], 2)


def test_an_environment_whose_call_timed_out_is_never_used_again(environments):
    assert "agent.timeout_s" in environments.late.said[0]
    assert environments.later.late_again.reward == 0


def test_gymnasiums_observations_are_shown_as_json(environments):
    grid = environments.grid
    assert (grid.messages[0]["content"], grid.said, grid.reward) == ("(grid)\n\n[0, 1]", ["[3, true]"], 2)


TWO_CALLS = [f"<think>Hm</think>Both.{call_of('add', a=1, b=2)}{call_of('add', a=3, b=4)}", "10"]
OWN_SCRIPTS = dict.fromkeys(("client", "blocking_client", "streaming"), TWO_CALLS)
OWN_SCRIPTS |= {name: ["x"] for name in ("refused", "raises", "hangs", "scores", "leaves_it", "endless")} | {
    name: ["x"] for name in ("endless_client", "flaky", "cut_off", "unsendable")
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    given = f"agent.fn={PLUGINS}/loops.py", f"reward.fn={PLUGINS}/rewards.py:as_trl", "agent.timeout_s=2"
    folder = tmp_path_factory.mktemp("own")
    with ExitStack() as stack:
        # A proxy that refuses every connection, as one elsewhere would those to this machine's loopback.
        proxy, patch = stack.enter_context(socket.socket()), stack.enter_context(pytest.MonkeyPatch.context())
        proxy.bind(("127.0.0.1", 0))
        patch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        patch.setenv("no_proxy", "elsewhere.invalid")
        run = stack.enter_context(played(folder, OWN_SCRIPTS, *given, "agent.max_turns=2"))
        models = f"{(folder / 'url').read_text()}/models"
        run.after_its_end = httpx.get(models, timeout=60, trust_env=False).status_code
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


def test_an_agent_that_fails_twice_is_trained_on_with_the_lowest_reward(own):
    assert "loops.py" in own.raises.error and "ZeroDivisionError" in own.raises.error
    assert "agent.timeout_s" in own.hangs.error
    assert "generator" in own.unsendable.error
    for failed in own.raises, own.hangs, own.unsendable:
        assert (failed.trained, failed.reward, failed.outage, failed.requests) == (f"x{END}", 1, False, 1)


def test_an_agent_that_crashes_its_process_is_blamed_and_no_other(tmp_path):
    scripts = {"crashes": ["x"], "beside": ["y"]}
    with played(tmp_path, scripts, f"agent.fn={PLUGINS}/crashing.py", in_process=False) as run:
        crashed = run.crashes
        assert "signal 9" in crashed.error and (run.beside.error, run.beside.requests) == (None, 1)
        assert (crashed.trained, crashed.reward, crashed.outage, crashed.requests) == (f"x{END}", 2, False, 1)
    assert len(list(tmp_path.glob("crash_*"))) == 2


@pytest.mark.parametrize(("crashes", "blamed_for", "reward"), [(1, None, 3), (2, "lost", 2)])
def test_an_episode_that_had_an_outage_is_blamed_only_for_its_second_crash(
    tmp_path, monkeypatch, crashes, blamed_for, reward
):
    play, losses = Player.play, [Failure("lost")] * crashes

    async def play_and_crash(player, task):
        outcome = await play(player, task)
        return losses.pop() if losses and task.prompt.columns["case"] == "cut_off" else outcome

    monkeypatch.setattr(Player, "play", play_and_crash)
    with played(tmp_path, {"cut_off": ["x"], "scores": ["y"]}, f"agent.fn={PLUGINS}/loops.py") as run:
        assert (run.cut_off.error, run.cut_off.reward, run.cut_off.requests) == (blamed_for, reward, 1)


def test_a_failure_that_passes_costs_nothing_and_samples_nothing_again(own):
    assert (own.flaky.error, own.flaky.requests) == (None, 1)
    assert (own.cut_off.reward, own.cut_off.requests) == (3, 1)


def test_an_agent_gives_the_reward_or_leaves_it_to_the_functions(own):
    assert (own.scores.reward, own.scores.parts["agent/style"]) == (2, 0.5)
    assert own.leaves_it.reward == 1
    for endless in own.endless, own.endless_client:
        assert endless.trained == f"x{END}" * 2 and endless.reward == 1


def test_a_blocking_client_cannot_pause_and_an_endless_agent_without_a_reward_fails(tmp_path):
    scripts = {"blocking_client": TWO_CALLS, "endless": ["x"], "scores": ["x"]}
    with played(
        tmp_path, scripts, f"agent.fn={PLUGINS}/loops.py", "rollout.segments=2", "batch.prompts=2"
    ) as run:
        assert "rollout.segments" in run.blocking_client.error
        assert (run.endless.trained, run.endless.reward) == (f"x{END}" * 16, run.scores.reward)


def test_check_plays_an_episode_against_a_script(tmp_path, capsys, monkeypatch):
    play_in_this_process(monkeypatch)
    given = [*settings(tmp_path, ["one"] * 8, {"one": {"answer": "2"}}), "batch.prompts=2"]
    assert main(["check", *given, f"agent.tools={PLUGINS}/tools.py:add", "reward.fn=exact_match"]) == 0
    shown = capsys.readouterr().out
    assert f"\u27e6{call_of('add', a=1, b=1)}{END}\u27e7\n<|start|>tool\n2{END}" in shown
    assert f"\u27e62{END}\u27e7" in shown


def test_check_refuses_an_episode_without_a_reward(tmp_path, capsys, monkeypatch):
    play_in_this_process(monkeypatch)
    given = settings(tmp_path, ["leaves_it"] * 8)
    assert main(["check", *given, "batch.prompts=2", f"agent.fn={PLUGINS}/loops.py"]) == 2
    assert "reward.fn" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.fn=a.py data.overlong=truncate", "data.overlong"),
        ("agent.fn=a.py agent.tools=b.py", "agent.tools"),
        ("agent.max_turns=3", "agent.max_turns"),
        ("agent.tools=a.py agent.max_reply_tokens=99", "agent.max_tool_output_tokens"),
        ("agent.fn=a.py data.as_chat=false", "data.as_chat"),
    ],
)
def test_settings_that_cannot_act_are_refused(overrides, message):
    with pytest.raises(rlhf.UserError, match=message):
        rlhf.load_config(["model.path=m", "data.train=d", *overrides.split()])
