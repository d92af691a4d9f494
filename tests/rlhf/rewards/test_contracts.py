"""A plugin in each peer's manner, through the real pool."""

import json
from pathlib import Path

import pytest
import torch

from models.errors import UserError
from rlhf.grade import Grade
from rlhf.packages import ROOT
from rlhf.rewards.conventions.loading import recognise

CHAT = [{"role": "user", "content": "w6"}]
VERL = [
    {"prompt": CHAT, "data_source": "a", "reward_model": {"ground_truth": "w7"}, "extra_info": {"k": [1]}},
    {"prompt": CHAT, "data_source": "b", "reward_model": {"ground_truth": "w9"}, "extra_info": None},
]
RECORD = """
import json
def record(*values):
    with open("calls", "a") as file:
        print(json.dumps(values), file=file)
"""
either_kind = pytest.mark.parametrize("define", ["def", "async def"])


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


@either_kind
def test_verl(judge, listed, define):
    source = f"""{RECORD}
{define} compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    record(data_source, solution_str, ground_truth, extra_info)
    if extra_info.pop("k", None):
        return {{"score": bonus, "acc": solution_str == ground_truth, "pred": "text"}}
    return -1
"""
    score = judge(source, VERL, fn="plugin.py", kwargs={"bonus": 2.5})
    scores = score("w7 </s>", "w8 w9", "w8 </s>", group=[0, 1, 0])
    assert calls() == [["a", "w7", "w7", {"k": [1]}], ["a", "w8", "w7", {"k": [1]}], ["b", "w8 w9", "w9", {}]]
    assert scores.texts == ["w7", "w8 w9", "w8"]
    parts = {name: listed(values) for name, values in scores.parts.items()}
    assert parts == {"compute_score": [2.5, -1, 2.5], "compute_score/acc": [1, None, 0]}
    assert listed(scores.reward) == [2.5, -1, 2.5]


@either_kind
def test_verl_batched(judge, listed, define):
    source = f"""{RECORD}
{define} f(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    record(data_sources, solution_strs, ground_truths, extra_infos, kwargs)
    return [{{"score": int(text[1:])}} for text in solution_strs]
"""
    assert listed(judge(source, VERL)("w7 </s>", "w9", "w8", group=[0, 1, 0]).reward) == [7, 9, 8]
    assert calls() == [
        [["a", "a"], ["w7", "w8"], ["w7", "w7"], [{"k": [1]}, {"k": [1]}], {}],
        [["b"], ["w9"], ["w9"], [{}], {}],
    ]


@either_kind
def test_trl(judge, listed, define):
    source = f"""{RECORD}
{define} f(prompts, completions, completion_ids, level, trainer_state, log_extra, log_metric, **kwargs):
    steps = trainer_state.global_step, trainer_state.max_steps
    record(prompts, completions, completion_ids, level, *steps, kwargs)
    log_extra("first", [ids[0] for ids in completion_ids])
    log_extra("words", ["text"] * len(prompts))
    log_metric("size", len(prompts))
    return [len(ids) for ids in completion_ids]
"""
    rows = [{"prompt": "w6", "Level": 3}, {"prompt": CHAT, "Level": 4, "tests": [{"a": None}]}]
    scores = judge(source, rows)("w7 </s>", "w9", "w8", group=[0, 1, 0], step=5)
    assert calls() == [
        [["w6", "w6"], ["w7", "w8"], [[7, 2], [8]], [3, 3], 4, 50, {"Level": [3, 3], "tests": [None, None]}],
        [
            [CHAT],
            [[{"role": "assistant", "content": "w9"}]],
            [[9]],
            [4],
            4,
            50,
            {"Level": [4], "tests": [[{"a": None}]]},
        ],
    ]
    parts = {name: listed(values) for name, values in scores.parts.items()}
    assert parts == {"f": [2, 1, 1], "f/first": [7, 9, 8], "f/size": [2, 1, 2]}


def test_trls_none_leaves_out_a_part(judge, listed):
    source = """
    def f(completions, **kwargs): return [1, None, None]
    def g(completions, **kwargs): return [10, 20, None]
    """
    scores = judge(source, fn=["plugin.py:f", "plugin.py:g"], weights=[2, 0.5])("w7", "w7", "w7")
    assert listed(scores.reward) == [7, 10, None]
    assert listed(scores.parts["f"]) == [1, None, None]
    assert scores.failed.tolist() == [False, False, True]


@either_kind
def test_openrlhf(judge, listed, define):
    source = f"""{RECORD}
import numpy
{define} reward_func(queries, questions, answers, **kwargs):
    record(queries, questions, answers)
    rewards = numpy.array([[0.5], [2]], dtype="float32")
    return {{"rewards": rewards, "scores": rewards > 1, "extra_logs": {{"all": numpy.float32(3)}}}}
"""
    scores = judge(source, fn="plugin.py")("w7 </s>", "w8")
    assert calls() == [[["w6 w7 </s>", "w6 w8"], ["w6", "w6"], ["w7", "w7"]]]
    parts = {name: listed(values) for name, values in scores.parts.items()}
    assert parts == {"reward_func": [0.5, 2], "reward_func/scores": [0, 1], "reward_func/all": [3, 3]}


def test_tensors_are_read_as_numbers():
    def f(queries, prompts, labels):
        return {"rewards": [torch.tensor(4.0, dtype=torch.bfloat16) for _ in queries]}

    arguments = {"queries": ["a", "b"], "prompts": [], "labels": []}
    assert recognise(f, "f").call(f, arguments, 2) == [Grade(4), Grade(4)]


@pytest.mark.parametrize("marked", [False, True])
def test_plugins_import_the_users_modules_and_nothing_heavy(judge, listed, tmp_path, marked):
    files = {
        "models/judge.py": "VALUE = 1",
        "workers.py": "VALUE = 2",
        "mine/sibling.py": "VALUE = 4",
        "mine/reward.py": "import sys, sibling, workers, models.judge\n"
        "def f(solution_str):\n"
        "    assert not {'torch', 'transformers', 'numpy', 'pytest', 'math_verify'} & set(sys.modules)\n"
        "    return models.judge.VALUE + workers.VALUE + sibling.VALUE",
    }
    for name, text in (files | ({"models/__init__.py": ""} if marked else {})).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    scores = judge(fn="mine/reward.py:f")("w7")
    assert (listed(scores.reward), scores.first_error) == ([7], None)


def test_modules_entry_points_objects_and_wrappers(judge, listed, tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[rlhf.rewards]\nmean = plugin:judge.method\n"
    )
    source = """
    import asyncio, functools
    async def slow(solution_str, value=1): return value
    class Judge:
        async def __call__(self, solution_str): return 2
        def method(self, solution_str): return asyncio.run(slow("", 3))
    judge = Judge()
    wrapped = functools.wraps(slow)(lambda **arguments: slow(**arguments))
    """
    names = ["plugin:judge", "mean", "plugin.py:wrapped", "plugin.py:wrapped"]
    scores = judge(source, fn=names, kwargs=[{}, {}, {}, {"value": 4}])("w7")
    parts = {name: listed(values) for name, values in scores.parts.items()}
    assert parts == {"judge": [2], "mean_2": [3], "wrapped": [1], "wrapped_2": [4]}


def test_a_verl_function_on_other_data_finds_the_columns_in_extra_info(judge, listed):
    score = judge(
        "def f(solution_str, extra_info): return extra_info['level']", [{"prompt": "w6", "level": 3}]
    )
    assert listed(score("w7").reward) == [3]


@pytest.mark.parametrize(
    ("function", "contract"),
    [
        (lambda prompts, **kwargs: 0, "Trl"),
        (lambda completions, ground_truth, data_source: 0, "Trl"),
        (lambda prompts, completions, labels: 0, "Trl"),
        (lambda data_source, **kwargs: 0, "Verl"),
        (lambda *, solution_str: 0, "Verl"),
        (lambda queries, prompts, labels, /: 0, "OpenRlhf"),
    ],
)
def test_recognition(function, contract):
    assert type(recognise(function, "f")).__name__ == contract


@pytest.mark.parametrize(
    "function",
    [lambda: 0, lambda **kwargs: 0, lambda text, answer: 0, lambda queries: 0, lambda solution_str, /: 0, 7],
)
def test_what_fits_no_contract_is_shown_the_forms(function):
    with pytest.raises(UserError, match=r"(?s)verl.*TRL.*OpenRLHF"):
        recognise(function, "f")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (None, {}, "no reward"),
        (None, {"rows": VERL}, "no built-in grader for the data_source 'a' .*line 1"),
        (None, {"fn": "absent.py:f"}, "no Python file .*absent.py"),
        (None, {"fn": "gsm8"}, "Did you mean gsm8k"),
        (None, {"fn": "absent.module:f"}, "No module named 'absent'"),
        (None, {"fn": "gsm8k", "rows": [{"prompt": "w6", "label": 1}]}, "line 1 has none.*answer_key.*label"),
        (None, {"fn": "regex"}, "Set reward.kwargs.pattern"),
        (None, {"fn": "regex", "kwargs": {"pattern": "("}}, "no regular expression"),
        ("def g(solution_str): ...", {}, "no f in plugin.py. It defines: g"),
        ("def f(text): ...", {}, r"reward.fn: plugin.py:f: f\(text\)"),
        ("x = 1\n1 / 0", {}, '(?s)plugin.py", line 2.*ZeroDivisionError'),
        ("def f(:", {}, "SyntaxError"),
        ("import os; os._exit(3)", {}, "reward.fn: .*status 3"),
        ("def f(completions, solution): ...", {}, "parameter 'solution'.*columns: answer"),
        ("def f(solution_str, scale=1): ...", {"kwargs": {"scal": 2}}, "reward.kwargs.scal .*scale"),
    ],
)
def test_mistakes_are_refused_on_entering(judge, source, keys, message):
    with pytest.raises(UserError, match=message):
        judge(source, **keys)


def test_the_examples(judge):
    folder = ROOT / "examples/rewards"
    expected = {
        "verl_style.py:compute_score": [1, 0.1, 0],
        "verl_style.py:compute_scores": [1, 0.1, 0],
        "trl_style.py:brevity": [0.5, 0.5, 1],
        "trl_style.py:mentions_answer": [1, 0, 0],
        "openrlhf_style.py:reward_func": [1, 0, 0],
        "async_style.py:compiles": [1, 1, 0],
    }
    assert {name.partition(":")[0] for name in expected} | {"server.py"} == {
        p.name for p in folder.glob("*.py")
    }
    names = [f"{folder}/{name}" for name in expected]
    score = judge(
        None, [{"prompt": "q", "answer": 7}], ["####", "7", "8", "(", "q"], fn=names, kwargs={"target": 1}
    )
    parts = score("#### 7", "#### 8", "(").parts
    for name, values in expected.items():
        assert parts[name.partition(":")[2]].tolist() == pytest.approx(values)


EARLY_VERL = """
def f(solution_str, ground_truth):
    _, marker, response = solution_str.partition("Assistant:")
    return float(response.split() == [ground_truth, "</s>"])
"""
ASKED = [{"prompt": "w6 Assistant:", "answer": "w7"}]


def test_a_reward_for_an_early_verl_fork_can_be_given_the_prompt(judge, listed):
    score = judge(EARLY_VERL, ASKED, fn=["plugin.py:f", "exact_match"], include_prompt=True)
    assert listed(score("w7 </s>", "w8 </s>").reward) == [2, 0]


def test_including_the_prompt_needs_a_verl_function_of_the_users(judge):
    with pytest.raises(UserError, match=r"reward\.include_prompt would have no effect"):
        judge(fn="exact_match", include_prompt=True)
