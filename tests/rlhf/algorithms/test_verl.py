"""Values and gradients against verl's, which make_verl_fixture.py recorded."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rlhf.episode import Episode, Score
from rlhf.rewards.math_grader import geometry3k
from tests.rlhf.algorithms.cases import algorithm, assert_close, batch_of, run

LINES = [json.loads(line) for line in Path(__file__).with_name("verl_fixture.jsonl").read_text().splitlines()]
BATCHES = [line for line in LINES if line["kind"] == "batch"]


def cases(kind):
    chosen = [line for line in LINES if line["kind"] == kind]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: f"{case['batch']}-{case['settings']}")


def prepare(case):
    line = BATCHES[case["batch"]]
    columns = dict(line["columns"])
    episodes = [Episode(None, score=Score(0, 0, {"part": each})) for each in columns.pop("part")]
    batch = replace(batch_of(line["lengths"], line["group"], **columns), episodes=tuple(episodes))
    if case["settings"].get("loss") == "gmpo":
        batch = batch.with_per_token(advantages=batch.spread(batch["reward"]))
    return algorithm(max_response_tokens=line["width"], **case["settings"]), batch


@cases("advantages")
def test_advantages(case):
    ours, batch = prepare(case)
    result = ours.with_advantages(batch, ours.settings.kl_coef)
    assert torch.equal(result["mask"], batch["mask"])
    for name, expected in case["results"].items():
        assert_close(result[name], torch.tensor(expected) * batch["mask"])


@cases("policy")
def test_policy_loss(case):
    ours, batch = prepare(case)
    sent = ours.policy_loss(batch, ours.settings.kl_coef)
    result = run(sent, logprobs=batch["logprobs"], entropy=batch["entropy"])
    for name, expected in case["results"].items():
        assert_close(result[name].reshape(-1), expected)


def test_the_geometry3k_grader():
    ((scores,),) = [[line["scores"]] for line in LINES if line["kind"] == "geometry3k"]
    assert {score for *_, score in scores} == {0, 0.1, 0.9, 1}
    assert [[text, answer, geometry3k(text, answer)] for text, answer, _ in scores] == scores


@cases("value")
def test_value_loss(case):
    ours, batch = prepare(case)
    result = run(ours.value_loss(batch), values=batch["new_values"])
    for name, expected in case["results"].items():
        assert_close(result[name].reshape(-1), expected)


@cases("kl_coef")
def test_adaptive_kl_coefficient(case):
    ours, batch = prepare(case)
    assert [ours.next_kl_coef(0.5, batch)] == pytest.approx(case["results"]["kl_coef"], abs=1e-6)
