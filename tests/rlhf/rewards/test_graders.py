import gzip
import json

import pytest

from rlhf.rewards.graders import exact_match, grader_for, gsm8k, regex
from tests.tiny import SHARED, needs_shared


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("#### 42" + " and so on" * 40, "42", 1),
        ("#### 1,200", "1200", 1),
        ("#### 1200.", "1,200", 1),
        ("#### 72", "48/2 = <<48/2=24>>24 clips\n#### 72", 1),
        ("####\n**$18.00** a day", 18, 1),
        (r"#### \boxed{1{,}200}", 1200.0, 1),
        ("#### -$5", "-5", 1),
        ("#### .5", "1/2", 1),
        ("#### 0.00001", 1e-5, 1),
        ("#### 7", ["6", "007"], 1),
        ("#### 41\n#### 42\n#### Explanation", "42", 1),
        ("#### 42\n#### 41", "42", 0),
        ("#### -5", "5", 0),
        ("#### 420", "42", 0),
        ("#### 42.5", "42", 0),
        ("#### 42 + 1", "42", 0),
        ("#### 4,2", "4", 0),
        ("#### 1e5", "1", 0),
        ("#### 1/0", "1", 0),
        ("It is 42", "42", 0),
        ("", "42", 0),
        pytest.param("#### " + "9" * 100_000, "9", 0, id="digits"),
    ],
)
def test_gsm8k(response, answer, score):
    assert gsm8k(response, answer) == score


def test_gsm8k_without_a_marker_takes_the_last_number():
    assert [gsm8k(text, "3", marker="") for text in ("2, so 3.", "6-3", "3, so 2", "-3", "")] == [
        1,
        1,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("answer", ["Paris", "48 + 24 = 72"])
def test_an_unreadable_reference_is_no_wrong_answer(answer):
    with pytest.raises(ValueError, match="not one number"):
        gsm8k("#### 48", answer)


@needs_shared
def test_gsm8k_agrees_with_all_of_openais_labels():
    with gzip.open(SHARED / "data/gsm8k/example_model_solutions.jsonl.gz", "rt", encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    cases = [(case, row["ground_truth"]) for row in rows for case in row.values() if isinstance(case, dict)]
    assert len(cases) == 5276
    assert [
        case for case, answer in cases if gsm8k(case["solution"], answer, "A:") != case["is_correct"]
    ] == []


@needs_shared
def test_every_raw_training_solution_is_its_own_right_answer():
    with gzip.open(SHARED / "data/gsm8k/train.jsonl.gz", "rt", encoding="utf-8") as lines:
        answers = [json.loads(line)["answer"] for line in lines]
    assert sum(gsm8k(answer, answer) for answer in answers) == 7473


def test_exact_match():
    assert [exact_match(text, "007") for text in (" 007\n", "7", "007.")] == [1, 0, 0]
    assert [exact_match("paris", ["Rome", "Paris"], ignore_case) for ignore_case in (False, True)] == [0, 1]


def test_regex():
    pattern = r"^<think>.*</think>"
    assert [regex(text, pattern) for text in ("<think>\n</think> 7", "7 <think></think>")] == [1, 0]


def test_sources():
    sources = [
        "openai/gsm8k",
        "DigitalLearningGmbH/MATH-lighteval",
        "math_dapo",
        "aime24",
        "amcharts",
        "my/mathqa",
    ]
    assert list(map(grader_for, sources)) == ["gsm8k", "math", "math", "math", None, None]


def test_the_data_source_picks_the_grader_which_reads_only_the_response(judge, listed):
    rows = [
        {"prompt": "#### 42", "data_source": "openai/gsm8k", "reward_model": {"ground_truth": "42"}},
        {"prompt": "so", "data_source": "lighteval/MATH", "reward_model": {"ground_truth": r"\frac{1}{2}"}},
        {"prompt": "so", "data_source": "aime24", "reward_model": {"ground_truth": "6 * 7 = 42\n#### 42"}},
    ]
    score = judge(None, rows, ["####", "42", "so", r"\boxed{0.5}", r"\boxed{\frac{1}{3}}"])
    scores = score(
        "#### 42", "so", r"\boxed{0.5}", r"\boxed{\frac{1}{3}}", "so", "42", group=[0, 0, 1, 1, 1, 2]
    )
    assert listed(scores.reward) == [1, 0, 1, 0, 0, 1]
    assert listed(scores.parts["math"]) == [None, None, 1, 0, 0, 1]
