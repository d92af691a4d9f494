"""Whole runs of a model that writes every kind of bad tool call, against an MCP server that fails."""

import random
import threading
import zlib
from itertools import count, groupby

import pytest

from tests.rlhf.agents.scripted_model import write_model_of
from tests.rlhf.agents.tool_server import ToolServer
from tests.runs import assert_same_weights, metrics
from tests.tiny import read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

STEPS = 2
REWARD = """
import zlib

def compute_score(solution_str):
    return zlib.crc32(solution_str.encode()) % 65536 / 65536
"""
# As JSON text. Those of the first line can be read.
VALUES = ['"a"', '"b c"', '"\\u00e9"', '"\\ud83d\\ude00"', '"<|end|>"', "[" * 60 + "]" * 60, "7"]
VALUES += ['"\\ud83d"', '{"\\udc00":1}', "NaN", "1e999", "9" * 5000, f'"{"x" * 100_000}"', '"\\u0000"']
VALUES += ["[" * depth + "]" * depth for depth in (65, 600, 20_000)]
VALUES += ['{"a":' * 600 + "1" + "}" * 600]


def pieces(draw):
    """Calls in another spelling than the template's: whole, cut, or with a character changed."""
    whole = [f'<tool_call>{{"name":"shout","arguments":{{"text":{each}}}}}</tool_call>' for each in VALUES]
    whole += [f'<tool_call>{{"name":"shout","arguments":{{"text":"{at}"}}}}</tool_call>' for at in range(20)]
    whole += [f"<tool_call>{each}</tool_call>" for each in ('{"name":"\\ud83d"}', "[]", "7", "", "[" * 600)]
    broken = []
    for call in draw.sample(whole, 20):
        at = draw.randrange(12, min(len(call), 80))
        broken.append(call[:at] + draw.choice(["", *(each + call[at + 1 :] for each in '"{]\\')]))
    return sorted({*whole, *broken, "<think>Hm.", "<think>Hm.</think>", "Done."})


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    tokenizer = write_model_of(pieces(random.Random(0)), folder)
    (folder / "reward.py").write_text(REWARD)
    data = write_jsonl(folder / "rows.jsonl", [{"prompt": f"Task {row}"} for row in range(8)])
    given = [f"model.path={folder}", f"data.train={data}", f"reward.fn={folder}/reward.py", "algorithm=grpo"]
    given += ["batch.prompts=8", "batch.samples_per_prompt=6", "run.logged_samples=48", f"run.steps={STEPS}"]
    given += ["agent.max_turns=3", "agent.max_turn_tokens=3", "rollout.max_response_tokens=700"]
    given += ["actor.lr=1e-3", "actor.adam_eps=1e-5", "cluster.workers=1"]
    given += ["reward.processes=1", "agent.processes=1"]
    given += ["algorithm.sampler_cap=null"]  # or the rounding in an engine would reach the weights
    return tokenizer, given


@pytest.fixture(scope="module")
def calm(cluster, scripted, tmp_path_factory):
    run = tmp_path_factory.mktemp("calm")
    with ToolServer() as server:
        cluster.run("train", *scripted[1], f"agent.tools={server.url}", f"run.dir={run}")
    return run


def samples(run):
    return [row for step in range(1, STEPS + 1) for row in read_jsonl(run / f"samples/step_{step}.jsonl")]


def test_no_call_ends_the_run_and_the_text_scored_is_the_text_sampled(calm, scripted):
    tokenizer, written = scripted[0], ""
    for row in samples(calm):
        stretches = groupby(zip(row["mask"], row["response_ids"], strict=True), lambda each: each[0])
        replies = [[token for _, token in stretch] for is_sampled, stretch in stretches if is_sampled]
        texts = iter(tokenizer.batch_decode(replies, skip_special_tokens=True))
        messages = row["messages"][1:]
        while messages[-1]["role"] == "tool":
            messages.pop()
        turns = [
            f"{x['role']}\n{next(texts) if x['role'] == 'assistant' else x['content']}" for x in messages
        ]
        assert row["response"] == "\n".join(turns).removeprefix("assistant\n") and next(texts, None) is None
        assert row["reward"] == zlib.crc32(row["response"].encode()) % 65536 / 65536
        written += row["response"]
    assert all(value in written for value in ('"\\ud83d"', "[" * 600, "x" * 100_000, "NaN", "cannot be read"))
    assert all(row["agent/failed"] == 0 < row["agent/tool/shout/calls"] for row in metrics(calm)[-STEPS:])


def test_a_server_that_fails_and_restarts_changes_no_sample_and_no_weight(calm, cluster, scripted, tmp_path):
    calls = count(1)

    def fault(arguments):
        if (number := next(calls)) == 20:
            restart.start()
        return 503 if number > 20 and restart.is_alive() else {3: 502, 8: 429, 13: 401}.get(number)

    with ToolServer(fault) as server:
        restart = threading.Thread(target=server.restart)
        cluster.run("train", *scripted[1], f"agent.tools={server.url}", f"run.dir={tmp_path}")
        restart.join()
    assert server.sessions >= 3  # to list the tools, before the restart, and after it
    for ours, theirs in zip(samples(tmp_path), samples(calm), strict=True):
        # An engine's rounding depends on which calls it decodes together.
        assert ours == theirs | {"logprobs": pytest.approx(theirs["logprobs"], abs=1e-4)}
    assert_same_weights(tmp_path / "model", calm / "model")
