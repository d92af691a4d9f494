"""`check`, `score` and `eval`."""

import os
import re
import shutil

import pytest
import torch

from rlhf.cli import main
from tests import oracle
from tests.runs import metrics
from tests.tiny import EOS, read_jsonl, tiny_tokenizer, write_jsonl


@pytest.fixture
def rlhf(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "")

    def run(*arguments, status=0):
        code = main(list(map(str, arguments)))
        output = "".join(capfd.readouterr())
        assert code == status, output
        return output

    return run


def test_check_needs_no_weights_and_says_how_a_step_splits(rlhf, task, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = ["batch.prompts_per_update=3", "batch.passes=2", "cluster.workers=4", "parallel.tp=2"]
    output = rlhf(
        "check", *task, f"model.path={model}", *sizes, "data.max_prompt_tokens=8", "data.as_chat=true"
    )
    assert "4 prompts, and 4 more that are too long and left out. Tokens: shortest 5, median 7" in output
    assert "<user> w6 w9 </s> <assistant>" in output
    assert "line 1: reward 0.25  compute_score 0.25  '<user> w6 w9 <assistant>'" in output
    assert "12 samples, on 4 engine(s)" in output
    assert "4 update(s) in 2 pass(es), each from up to 9 samples" in output
    assert "2 data-parallel replica(s) of 2 worker(s)" in output
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_reward_that_always_fails_is_found_before_any_worker_starts(rlhf, command, task, tmp_path):
    (tmp_path / "broken.py").write_text("def compute_score(solution_str):\n    return {}['oops']\n")
    assert "KeyError: 'oops'" in rlhf(command, *task, "reward.fn=broken.py", "run.dir=run", status=2)
    assert not (tmp_path / "run").exists()


def test_check_refuses_a_profile_of_a_step_that_the_run_never_reaches(rlhf, task):
    assert "run.profile" in rlhf("check", *task, "run.steps=2", "run.profile=3", status=2)


def test_score_grades_handwritten_rows_without_a_model(rlhf, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\ndef compute_score(solution_str):\n"
        "    return {'score': len(solution_str), 'group': os.getpgrp() % 1000}\n"
    )
    (tmp_path / "answers.csv").write_text(
        "Prompt,Answer,Response\n6x7?,42,#### 42\n6x7?,42,[red]é \x1b[2J\n6x7?,42,\n"
    )
    output = rlhf("score", "answers.csv", "reward.fn=[gsm8k,mine.py]", "reward.weights=[10,1]")
    group = os.getpgrp() % 1000  # that of the terminal, which a debugger must read
    assert f"line 2: reward 17  gsm8k 1  compute_score 7  compute_score/group {group}  '#### 42'" in output
    assert "line 3: reward 11  gsm8k 0" in output
    assert "'[red]é \\x1b[2J'" in output
    assert "line 4: reward 0" in output
    assert "reward/mean 9.333" in output


@pytest.mark.parametrize("limit", ["data.max_train_rows=1", "data.max_prompt_tokens=3"])
def test_score_grades_every_row_of_a_file_that_has_its_own_answers(rlhf, tmp_path, limit):
    rows = [{"prompt": text, "answer": "42", "response": "#### 42"} for text in ("6x7", "Six sevens?")]
    output = rlhf("score", write_jsonl(tmp_path / "rows.jsonl", rows), "reward.fn=gsm8k", limit)
    assert re.findall(r"line \d+: reward (\S+)", output) == ["1", "1"]


@torch.no_grad()
def test_score_runs_a_reward_model_on_the_text(rlhf, tiny, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "w6 w7", "response": " w8"}])
    expected = oracle.load(tiny("value"), "value")(torch.tensor([[6, 7, 8]])).logits.item()
    output = rlhf("score", file, f"reward.model={tiny('value')}")
    assert float(re.search(r"line 1: reward (\S+)", output)[1]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_score_regrades_a_runs_samples_with_that_runs_settings(rlhf, unbroken):
    file = unbroken / "samples/step_2.jsonl"
    again = re.findall(r"line \d+: reward (\S+)", rlhf("score", file))
    assert list(map(float, again)) == pytest.approx([row["reward"] for row in read_jsonl(file)], abs=1e-5)
    other = re.findall(
        r"line \d+: reward (\S+)", rlhf("score", file, "reward.fn=regex", "reward.kwargs.pattern=w1")
    )
    assert other == [str(int("w1" in row["response"])) for row in read_jsonl(file)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score rows.jsonl reward.fn=gsm8k", "line 2: there is no column 'response'"),
        ("score rows.jsonl actor.lr=1", "actor.lr would have no effect: rlhf score only grades"),
        ("eval model.path=m", "data.val is required"),
        ("eval model.path=m data.val=v rollout.temperature=2", "val.temperature"),
    ],
)
def test_a_mistake_is_named(rlhf, tmp_path, arguments, message):
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}, {"prompt": "a"}])
    assert message in rlhf(*arguments.split(), status=2)


@pytest.mark.slow
def test_eval_answers_every_row_once_as_transformers_does(rlhf, cluster, tiny, tmp_path):
    """Five rows on two workers, of which four hold the model's own greedy answer."""
    model, rows = oracle.load(tiny()), []
    for first in range(6, 11):
        ids = model.generate(torch.tensor([[first, 30]]), max_new_tokens=4, do_sample=False, pad_token_id=EOS)
        answer = tiny_tokenizer().decode(ids[0, 2:], skip_special_tokens=True) if first < 10 else "wrong"
        rows.append({"prompt": f"w{first} w30", "answer": answer, "data_source": "ab"[first > 8]})
    given = ["eval", f"model.path={tiny()}", "reward.fn=exact_match", "rollout.max_response_tokens=4"]
    given += [f"data.val={write_jsonl(tmp_path / 'rows.jsonl', rows)}", f"run.dir={tmp_path}/out"]
    assert "val/reward  0.8\n" in cluster.run(*given, "cluster.workers=2")
    (result,) = metrics(tmp_path / "out")
    assert (result["val/a/reward"], result["val/b/reward"], result["val/failed"]) == (1, 0.5, 0)
    assert len(read_jsonl(tmp_path / "out/samples/step_0.jsonl")) == 5
    assert "run.dir" in rlhf(*given, status=2)

    write_jsonl(tmp_path / "rows.jsonl", rows[:1])
    assert "val/reward  1\n" in cluster.run(*given, "cluster.workers=2", f"run.dir={tmp_path}/one")
