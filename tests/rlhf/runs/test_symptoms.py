"""Each warning comes for its own trouble, once, and never for a healthy run."""

from itertools import groupby

import pytest

from rlhf.runs.symptoms import Symptoms
from tests.runs import metrics
from tests.tiny import read_jsonl


def warnings(metric, values, history=()):
    rows = [{"step": step, metric: value} for step, value in enumerate([*history, *values], 1)]
    symptoms = Symptoms(rows[: len(history)])
    return {row["step"]: text for row in rows[len(history) :] for text in symptoms.after(row)}


@pytest.mark.parametrize(
    ("metric", "values", "step", "words"),
    [
        ("reward/equal_groups", [1, 1, 0.9, 1, 1, 1, 1], 6, "every group has had equal rewards"),
        ("response/truncated", [0.1, 0.6, 0.7, 0.8, 0.9], 4, "most responses are truncated (70%)"),
        ("rollout/logprob_gap", [0.01] * 3 + [0.02, 0.04, 0.05, 0.06, 0.07], 7, "growing, from 0.01 to 0.05"),
        ("rollout/logprob_gap", [0.5] * 5, 3, "gap is large, at 0.5"),
        ("actor/entropy", [2, 2, 2, 1, 0.15, None, 0.1, 0.05, 0.01], 8, "collapsed, from 2 to 0.1"),
    ],
)
def test_a_trouble_is_named_once(metric, values, step, words):
    found = warnings(metric, values)
    assert list(found) == [step]
    assert words in found[step]


@pytest.mark.parametrize(
    ("metric", "values"),
    [
        ("reward/equal_groups", [0.9] * 9),
        ("response/truncated", [0.2, 1, 1, 0.5, 1]),
        ("rollout/logprob_gap", [1e-7] * 3 + [1e-5] * 3),
        ("rollout/logprob_gap", [0.01] * 3 + [0.5, 0.01, 0.02]),
        ("actor/entropy", [0.05] * 3 + [0.02] * 3),
    ],
)
def test_noise_and_rounding_are_no_trouble(metric, values):
    assert warnings(metric, values) == {}


def test_a_trouble_is_named_again_only_after_a_long_absence():
    spell = [1] * 3
    assert list(warnings("response/truncated", spell + [0] * 5 + spell + [0] * 60 + spell)) == [3, 74]


def test_a_resumed_run_compares_with_its_first_steps():
    assert list(warnings("actor/entropy", [0.1], history=[2] * 3 + [0.1] * 9)) == [13]


@pytest.mark.slow
def test_the_share_of_equal_groups_is_that_of_the_samples(unbroken):
    for row in metrics(unbroken):
        samples = read_jsonl(unbroken / "samples" / f"step_{row['step']}.jsonl")
        rewards = [
            {each["reward"] for each in group} for _, group in groupby(samples, lambda each: each["row"])
        ]
        assert row["reward/equal_groups"] == sum(len(each - {None}) < 2 for each in rewards) / 4


@pytest.mark.slow
def test_a_run_warns_on_the_console(cluster, task, tmp_path):
    nothing = ("reward.fn=regex", "reward.kwargs.pattern=never")
    output = cluster.run("train", *task, *nothing, f"run.dir={tmp_path}", "run.steps=4")
    assert output.count("warning: for 3 steps every group has had equal rewards") == 1
    assert output.count("warning: most responses are truncated") == 1
    assert "entropy has" not in output and "sampler's gap" not in output
