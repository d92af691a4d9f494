"""Whole runs whose judge has a rate limit, whose servers go down, and whose settings hold secrets."""

import base64
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from rlhf.cli import main
from tests.cluster import wait_until
from tests.rlhf.rewards.servers import RateLimit, answering, completion, response_in
from tests.runs import assert_same_steps, assert_same_weights, metrics
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

DOWN_S = 2
MARKER = "Zq7marker"
JUDGE_KEY, JUDGE_PATH, OPENAI_KEY, SERVER_HEADER, SERVER_PATH, SERVER_QUERY, PASSWORD = (
    f"{MARKER}{index}Xv93kTw" for index in range(7)
)


def even_share(text):
    """The reward of the fixture `task`."""
    words = [word for word in text.split() if word not in ("<unk>", "<s>", "</s>")]
    return sum(word[-1] in "02468" for word in words) / max(len(words), 1)


class Restarting(ExitStack):
    """A reward server that gives 503 from its ninth request on, and then closes its port for a while."""

    def __init__(self, log):
        super().__init__()
        self.seen, self._restart = [], threading.Thread(target=self._go_down)
        self._log, self._is_back = log, False

    def __enter__(self):
        self.port = self.enter_context(answering(self._answer)).server_port
        return self

    def _answer(self, request):
        self.seen.append(request)
        if request is next(iter(self.seen[8:]), None):
            self._restart.start()
        if any(request is each for each in self.seen[8:]) and not self._is_back:
            return 503, {"error": f"cannot serve {request.path} with {request.headers}"}
        pairs = zip(request.body["query"], request.body["prompts"], strict=True)
        return {"rewards": [even_share(query.removeprefix(prompt)) for query, prompt in pairs]}

    def _go_down(self):
        # Only the first failure of a pause is logged, and a reset connection could overtake the 503.
        wait_until(lambda: self._log.exists() and b"cannot serve" in self._log.read_bytes())
        self.close()
        time.sleep(DOWN_S)
        self._is_back = True
        self.enter_context(answering(self._answer, self.port))


@pytest.fixture(scope="module")
def troubled(cluster, task, tmp_path_factory):
    """Three steps of the task, with half of its reward from each server."""
    run = tmp_path_factory.mktemp("troubled")
    limit = RateLimit(lambda request: completion(f"Score: {even_share(response_in(request))}"), 20, burst=2)
    with (
        answering(limit) as judge,
        Restarting(run / "logs/rewards.log") as server,
        answering(lambda _: (502, {})) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        variables = {"JUDGE_API_KEY": JUDGE_KEY, "OPENAI_API_KEY": OPENAI_KEY}
        variables |= {"OPENAI_CUSTOM_HEADERS": f"X-Key: {OPENAI_KEY}", "http_proxy": f"http://{proxy.host}"}
        for name, value in variables.items():
            patch.setitem(cluster.environment, name, value)
        url = f"http://me:{PASSWORD}@127.0.0.1:{server.port}/{SERVER_PATH}/reward?key={SERVER_QUERY}"
        keys = [f"reward.fn=[judge,'{url}']", "reward.weights=[0.5,0.5]", "reward.processes=2"]
        keys += [f"reward.headers.X-Team={SERVER_HEADER}", "reward.judge.scale=[0,1]", "reward.judge.model=m"]
        keys += [f"reward.judge.url=http://{judge.host}/{JUDGE_PATH}/v1", "reward.judge.rubric=even"]
        output = cluster.run("train", *task, *keys, "run.steps=3", f"run.dir={run}")
    return SimpleNamespace(run=run, output=output, judge=judge, server=server, proxy=proxy, limit=limit)


def test_the_samples_and_weights_are_those_of_a_run_without_faults(troubled, unbroken):
    times = [request.time for request in troubled.server.seen]
    assert troubled.limit.refused and times[-1] - times[8] >= DOWN_S
    assert [row["reward/failed"] for row in metrics(troubled.run)] == [0, 0, 0]
    assert_same_steps(troubled.run, unbroken, 3)
    assert_same_weights(troubled.run / "model", unbroken / "exports/step_3")


def test_each_secret_reaches_its_own_host_and_nothing_else(troubled):
    login = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    secrets = {JUDGE_KEY, JUDGE_PATH, OPENAI_KEY, SERVER_HEADER, SERVER_PATH, SERVER_QUERY, PASSWORD, login}

    def within(thing):
        return {secret for secret in secrets if secret in str(thing)}

    assert within(troubled.judge.seen) == {JUDGE_KEY, JUDGE_PATH}
    assert within(troubled.server.seen) == {SERVER_HEADER, SERVER_PATH, SERVER_QUERY, login}
    assert not within(troubled.proxy.seen)

    assert main(["report", str(troubled.run)]) == 0
    written = {path.name: path.read_bytes() for path in troubled.run.rglob("*") if path.is_file()}
    assert b"too many requests to" in written["rewards.log"] and b"cannot serve" in written["rewards.log"]
    written["the console"] = troubled.output.encode()
    assert [name for name, text in written.items() if MARKER.encode() in text or login.encode() in text] == []


FATED = """
import rlhf

def reward_func(completions, fate, trainer_state):
    now = fate[0][trainer_state.global_step]
    if now == "o":
        raise rlhf.Outage("down")
    return [int(now)] * len(completions)
"""


def test_validation_and_max_failed_count_both_kinds(cluster, task, tmp_path):
    """A fate has a letter for each of three steps: a reward, `o` for an outage, or `x`, which raises."""
    (tmp_path / "fated.py").write_text(FATED)
    for name, fates in {"train": ["124", "12x", "x2x", "12o"], "val": ["3o", "5x", "xx", "o1"]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": "w6", "fate": fate} for fate in fates])
    keys = [each for each in task if not each.startswith(("critic", "algorithm"))]
    keys += ["algorithm=remax", "reward.fn=fated.py", "reward.retry_s=0", "data.train=train.jsonl"]
    keys += ["data.val=val.jsonl", "run.steps=3", "run.eval_every=2", "run.dir=run"]
    assert "reward.max_failed" in cluster.run("train", *keys, cwd=tmp_path, status=1)

    start, first, second = metrics(tmp_path / "run")
    assert start["val/reward"] == pytest.approx((3 + 5 + 3) / 3)
    assert (start["val/failed"], start["val/outages"]) == (2, 1)
    assert (first["reward/failed"], first["reward/outages"]) == (3 + 1, 0)  # with the greedy response
    assert (second["val/failed"], second["val/outages"]) == (3, 1) and "val/reward" not in second
    samples = read_jsonl(tmp_path / "run/samples/step_3.jsonl")
    assert {(row.get("failure"), row["reward"]) for row in samples} == {
        (None, 4),
        ("code", 4),
        ("outage", None),
    }
    assert (tmp_path / "run/checkpoints/step_2").is_dir()
