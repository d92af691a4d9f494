"""`agent.env` as the URL of an OpenEnv server."""

import base64
import re
import select
import socket
import socketserver
import threading

import numpy as np
import pytest

import rlhf
from rlhf.agents.environments import openenv_server
from tests.rlhf.agents.openenv_server import LATE_S, CallTool, Move, OpenEnvServer
from tests.rlhf.agents.playing import KEY, error, played
from tests.rlhf.agents.scripts import END, call_of

pytestmark = pytest.mark.slow

SCRIPTS = {
    "guess": ["many", '{"number": 3}', '{"number": NaN}', " 7\n"],
    "fails": ["13"],
    "cut_off": ["1", "99", "7"],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Through a login, and past a proxy that refuses every connection."""
    login = f"Basic {base64.b64encode(f'me:{KEY}'.encode()).decode()}"
    with (
        OpenEnvServer(login=login) as server,
        socket.socket() as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        proxy.bind(("127.0.0.1", 0))
        patch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        patch.setenv("no_proxy", "elsewhere.invalid")
        url = server.url.replace("//", f"//me:{KEY}@")
        with played(tmp_path_factory.mktemp("served"), SCRIPTS, f"agent.env={url}/") as run:
            run.server = server
            return run


def test_a_reply_is_an_actions_json_or_its_only_field_and_rewards_add_up(run):
    invalid, wrong, not_finite, right = run.guess.said
    assert run.guess.messages[0]["content"] == "(guess)\n\nGuess."
    assert (wrong, right, run.guess.reward) == ("wrong", "right", -0.25 + 1)
    assert all(each.startswith("{'error'") and "number" in each for each in (invalid, not_finite))


def test_a_reset_gets_the_row_and_a_seed_that_a_second_attempt_repeats(run):
    first, second = [each for each in run.server.resets if each["case"] == "cut_off"]
    assert first == second and first["prompt"] == [{"role": "user", "content": "(cut_off)"}]
    assert len({each["seed"] for each in run.server.resets}) == len(SCRIPTS)


def test_a_lost_connection_costs_nothing_and_an_error_is_the_episodes(run):
    assert (run.cut_off.said, run.cut_off.reward, run.cut_off.requests) == (["wrong"] * 2 + ["right"], 0.5, 3)
    assert "unlucky" in run.fails.error and KEY not in run.fails.error
    assert (run.fails.trained, run.fails.reward, run.fails.outage) == (f"13{END}", 0.5, False)


def test_episodes_take_turns_on_a_small_server_without_using_up_the_time_for_outages(tmp_path):
    scripts = {f"n{number}": [call_of("wait", seconds=0.4), "."] for number in range(4)}
    with (
        OpenEnvServer(CallTool, capacity=1) as server,
        played(tmp_path, scripts, f"agent.env={server.url}", "reward.retry_s=0.3") as run,
    ):
        assert [getattr(run, name).reward for name in scripts] == [0.5] * 4 and server.counts["refused"] > 3


def test_a_tools_late_answer_is_not_taken_for_the_next_calls(tmp_path):
    scripts = {"tools": ["".join(call_of("wait", seconds=each) for each in (LATE_S, 0, -1)), "."]}
    with (
        OpenEnvServer(CallTool) as server,
        played(tmp_path, scripts, f"agent.env={server.url}", "agent.timeout_s=1") as run,
    ):
        assert "agent.timeout_s" in run.tools.said[0] and run.tools.said[1:] == ["0 s", error("negative")]


def test_an_action_of_several_fields_is_json_and_an_outage_leaves_the_episode_out(tmp_path):
    scripts = {"move": ["7", '{"number": 7}', '{"number": 7, "piece": "pawn"}']}
    with (
        OpenEnvServer(Move, capacity=1) as server,
        OpenEnvServer() as other,
        played(
            tmp_path, scripts, f"agent.env={server.url}/ws", "reward.retry_s=0.5", "reward.max_failed=1"
        ) as run,
    ):
        assert "number, piece" in run.move.said[0] and "piece" in run.move.said[1] and run.move.reward == 1
        assert server.room.acquire(timeout=10)  # as someone else's session would
        full = run.play("move").move
        server.redirect = f"{other.url.replace('http', 'ws')}/ws"
        redirected = run.play("move").move
    assert "max_concurrent_envs" in full.error and "307" in redirected.error and not other.counts
    assert all(each.outage and np.isnan(each.reward) for each in (full, redirected))


def test_any_other_host_is_reached_through_the_proxy(tmp_path, monkeypatch):
    methods = []

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            head = self.request.recv(1 << 16)
            methods.append(method := head.split()[0])
            with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as onward:
                if method == b"CONNECT":
                    self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    onward.sendall(head.replace(named.encode(), b"", 1))
                other = {self.request: onward, onward: self.request}
                while data := (speaking := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[speaking].sendall(data)

    monkeypatch.setattr(openenv_server, "LOOPBACK", re.compile("no host"))
    with OpenEnvServer() as server, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        named = server.url.replace("127.0.0.1", "127.0.0.2")  # where nothing listens
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        for name in "http_proxy", "https_proxy":
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("no_proxy", "elsewhere.invalid")
        with played(tmp_path, {"far": ["7"]}, f"agent.env={named}") as run:
            proxy.shutdown()
    assert (run.far.reward, methods) == (1, [b"GET", b"CONNECT"])


@pytest.mark.parametrize("url", ["http://me:{key}@127.0.0.1:{closed}", "{server}/{key}", "http://:{key}"])
def test_a_url_without_such_a_server_is_refused_and_its_secret_is_not_shown(tmp_path, url):
    with OpenEnvServer() as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(key=KEY, closed=closed.getsockname()[1], server=server.url)
        refusal = pytest.raises(rlhf.UserError, match=r"agent\.env")
        with refusal as raised, played(tmp_path, {"any": []}, f"agent.env={url}"):
            pass
    assert KEY not in str(raised.value)
