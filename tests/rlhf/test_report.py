"""The report, as a browser without a network shows it."""

import json
import shutil

import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlhf.cli import main
from rlhf.cli.report.curves import MAX_POINTS, curves, phases
from rlhf.cli.report.samples import pieces
from tests.browser import browser
from tests.runs import metrics
from tests.tiny import read_jsonl, write_jsonl

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!-- $runs &lt; \u2028 é🙂"
TRACES = "figure => figure.querySelector('.plot').data.map(trace => [trace.x, trace.y])"


@pytest.fixture(scope="module")
def visit():
    with browser() as visit:
        yield visit


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return tokenizer


def write_run(folder, rows, responses=(), **settings):
    """A live run: no checkpoint yet, and a half-written line at the end of each file."""
    for name in "samples", "policy":
        (folder / name).mkdir(parents=True)
    (tokenizer := byte_tokenizer()).save(str(folder / "policy" / "tokenizer.json"))
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": {"path": f"{folder}/policy"}, **settings}))
    samples = [
        {"prompt": text, "response": text, "reward": reward, "truncated": False}
        | {"response_ids": (ids := tokenizer.encode(text).ids), "advantages": [reward or 0] * len(ids)}
        for text, reward in responses
    ]
    for file, lines in ("metrics.jsonl", rows), ("samples/step_1.jsonl", samples):
        with write_jsonl(folder / file, lines).open("a") as unfinished:
            unfinished.write('{"step": 9')
    return folder


def report(*runs):
    assert main(["report", *map(str, runs)]) == 0
    return runs[0] / "report.html"


def traces(page, title):
    return page.locator("#curves figure", has_text=title).evaluate(TRACES)


@pytest.mark.slow
def test_a_real_runs_page_shows_its_numbers_and_samples(unbroken, visit, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    page, troubles = visit(report(run))
    rows = metrics(run)
    shown = {"Reward": "reward/mean", "KL": "actor/ref_kl", "Entropy": "actor/entropy"}
    shown |= {"Response length": "response/mean_tokens", "Sampler's gap": "rollout/logprob_gap"}
    for title, metric in shown.items():
        assert traces(page, title) == [[[1, 2, 3, 4, 5, 6], [row[metric] for row in rows]]]
    assert page.locator("#curves path.js-line").count() == 6
    stacked = [
        sum(each) for each in zip(*(y for _, y in page.locator("#time figure").evaluate(TRACES)), strict=True)
    ]
    assert stacked == pytest.approx([row["time/step"] for row in rows])

    page.select_option("#step", label="step 2")
    samples = [each for each in read_jsonl(run / "samples" / "step_2.jsonl") if each["reward"] is not None]
    for side, sample in (
        ("best", max(samples, key=lambda each: each["reward"])),
        ("worst", min(reversed(samples), key=lambda each: each["reward"])),
    ):
        tokens = page.locator(f"#{side} .response").first.locator("span")
        words = [word.strip() for word in tokens.all_text_contents() if "<" not in word]
        assert words == sample["response"].split()
        titles = tokens.evaluate_all("spans => spans.map(span => Number(span.title.split(' ')[1]))")
        assert titles == pytest.approx(sample["advantages"], rel=5e-3)

    page.click("#more summary")
    page.wait_for_selector("#more .plot svg")
    assert page.locator("#more figure").count() == len(rows[0]) - 1
    assert troubles == []


@pytest.mark.slow
def test_text_from_a_run_stays_text(visit, tmp_path):
    name = "<a href='x'>a<b>"
    rows = [{"step": 1, "reward/mean": 1, f"reward/{HOSTILE}": 2, "time/step": 2, f"time/{name}": 1}]
    responses = [("so-so", 0), (HOSTILE, 1), ("bad", -1), ("unscored", None)]
    reward = {"kwargs": {"note": HOSTILE, "key": "${oc.env:HOME}"}, "fn": "http://me:sesame@127.0.0.1:1"}
    run = write_run(tmp_path / name, rows, responses, reward=reward)
    page, troubles = visit(report(run, write_run(tmp_path / "other", [])))
    page.click("#more summary")
    page.wait_for_selector("#more .plot svg")

    assert page.locator("#best .response").all_text_contents() == [HOSTILE, "so-so"]
    assert page.locator("#best .prompt").first.text_content() == HOSTILE
    assert page.locator("#worst .response").all_text_contents() == ["bad"]
    assert f"reward/{HOSTILE}" in page.locator("#more figcaption").all_text_contents()
    assert f"{name} 50%" in page.locator("#time .legendtext").all_text_contents()
    assert page.locator("h1 > span").first.text_content().startswith(name)
    assert page.evaluate("window.ran") is None
    assert (page.locator("img, a").count(), page.locator("script").count(), troubles) == (0, 3, [])

    colour = "span => getComputedStyle(span).backgroundColor"
    best, worst = (
        page.locator(f"#{side} .response span").first.evaluate(colour) for side in ("best", "worst")
    )
    assert (best, worst) == ("rgba(40, 130, 240, 0.55)", "rgba(245, 120, 20, 0.55)")
    settings = page.locator("#settings").text_content()
    assert "${oc.env:HOME}" in settings and "127.0.0.1" in settings
    assert "sesame" not in (run / "report.html").read_text()


@pytest.mark.slow
def test_an_episode_shows_its_conversation_and_its_trained_tokens(visit, tmp_path):
    run, call = write_run(tmp_path, [], [("abcd", 1)]), {"function": {"name": HOSTILE, "arguments": {}}}
    row = json.loads((file := run / "samples/step_1.jsonl").read_text().splitlines()[0])
    row["messages"] = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    row["messages"].append({"role": "tool", "content": HOSTILE})
    row |= {"prompt_ids": byte_tokenizer().encode("?").ids, "mask": [1, 0, 1, 1], "after": [0, 1, 0, 3]}
    write_jsonl(file, [row])
    page, troubles = visit(report(run))
    said, result = page.locator("#best .message").all_text_contents()
    assert json.loads(said.removeprefix("assistant: ")) == call["function"] and result == f"tool: {HOSTILE}"
    assert page.locator("#best .trained").all_text_contents() == ["a", "c", "d"]
    assert page.locator("#best .response").text_content() == "ab\n[a branch after token 1]\ncd"
    assert (page.evaluate("window.ran"), troubles) == (None, [])


@pytest.mark.slow
def test_runs_overlay_with_their_warnings_and_differences(visit, tmp_path):
    first, second = (
        write_run(
            tmp_path / folder / "run",
            [{"step": step, "reward/mean": lr * step, "response/truncated": lr - 1} for step in range(1, 4)],
            actor={"lr": lr, "warmup_steps": 0},
        )
        for folder, lr in (("a", 1), ("b", 2))
    )
    page, troubles = visit(report(first, second))
    assert traces(page, "Reward") == [[[1, 2, 3], [1, 2, 3]], [[1, 2, 3], [2, 4, 6]]]
    (warning,) = page.locator(".warning").all_text_contents()
    assert warning.startswith("b/run, step 3: most responses are truncated")
    assert page.locator(".differs td:first-child").all_text_contents() == ["actor.lr", "model.path"]
    assert troubles == []


def test_a_long_run_is_thinned_and_keeps_its_spikes():
    rows = [{"step": step, "kl": step % 7, "time/step": 3, "time/generate": 2} for step in range(1, 50_001)]
    rows[31_415]["kl"], rows[123]["kl"], rows[5]["kl"] = 99, -5, None
    curve = curves(rows)["kl"]
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(points) <= MAX_POINTS and curve["x"] == sorted(points)
    assert {1: 1, 124: -5, 31_416: 99, 50_000: 6}.items() <= points.items()
    assert phases(rows) == {
        "x": list(range(500, 50_001, 500)),
        "seconds": [("generate", [2] * 100), ("other", [1] * 100)],
    }


def test_only_some_steps_samples_are_on_the_page(tmp_path):
    run = write_run(tmp_path, [], [("x" * 9000, 1)])
    for step in range(2, 101):
        shutil.copy(run / "samples" / "step_1.jsonl", run / "samples" / f"step_{step}.jsonl")
    data = report(run).read_text().partition('type="application/json">')[2].partition("</script>")[0]
    samples = json.loads(data)[0]["samples"]
    assert (len(samples), samples[0]["step"], samples[-1]["step"]) == (20, 1, 100)
    assert ["\n[4,904 tokens left out]\n", None] in samples[0]["best"][0]["tokens"]


def test_a_character_of_several_tokens_is_shown_whole():
    tokenizer = byte_tokenizer()
    assert list(pieces(tokenizer, tokenizer.encode("é a🙂").ids)) == ["", "é", " ", "a", "", "", "", "🙂"]


def test_without_a_tokenizer_the_responses_are_plain(tmp_path, capsys):
    run = write_run(tmp_path, [], [("hello", 1)])
    shutil.rmtree(run / "policy")
    assert '[["hello",null]]' in report(run).read_text()
    assert "tokens are not coloured" in capsys.readouterr().out


def test_a_folder_of_runs_is_answered_with_one_of_them(tmp_path, capsys):
    run = write_run(tmp_path / "run", [])
    assert main(["report", str(tmp_path)]) == 2
    assert f"is no run folder, since it has no metrics.jsonl. Did you mean {run}?" in capsys.readouterr().err
