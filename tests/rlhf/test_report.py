"""The report, as a browser without a network shows it."""

import json
import random
import shutil
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from rlhf.cli import main
from rlhf.cli.report.curves import phases
from rlhf.cli.report.samples import pieces
from tests.browser import browser
from tests.rlhf.agents import scripts
from tests.runs import metrics
from tests.tiny import read_jsonl, tiny_config, write_jsonl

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
        tokens = page.locator(f"[data-kind={side}] .response").first.locator("span")
        words = [word.strip() for word in tokens.all_text_contents() if "<" not in word]
        assert words == sample["response"].split()
        titles = tokens.evaluate_all("spans => spans.map(span => Number(span.title.split(' ')[1]))")
        assert titles == pytest.approx(sample["advantages"], rel=5e-3)

    page.click("#more summary")
    page.wait_for_selector("#more .plot svg")
    assert page.locator("#more figure").count() == len(rows[0]) - 1
    assert troubles == []


def write_model_that_calls_a_tool(folder):
    """Whatever it reads, its next token is a whole call of `add`, "ab" or the end of its turn."""
    call = '<tool_call>{"name":"add","arguments":{"a":20,"b":22}}</tool_call>'
    core = json.loads(scripts.byte_tokenizer().backend_tokenizer.to_str())
    core["model"]["vocab"][call] = core["model"]["vocab"].pop("~")
    core = Tokenizer.from_str(json.dumps(core))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=scripts.END, chat_template=scripts.CHATML
    )
    config = tiny_config(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=1024
    )
    model = AutoModelForCausalLM.from_config(config)
    model.model.embed_tokens.weight.data[:, 0] = 100
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids([call, "ab", scripts.END]), 0] = 3
    for each in model, tokenizer:
        each.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_real_tool_calling_runs_page_sets_the_episode_apart_from_its_prompt(cluster, visit, tmp_path):
    example = [("system", "Use add. " * 40), ("user", "1 + 1?"), ("assistant", "2"), ("user", "20 + 22?")]
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [{"role": x, "content": y} for x, y in example]}])
    (tmp_path / "reward.py").write_text("def compute_score(solution_str): return solution_str.count('42')")
    given = [f"model.path={write_model_that_calls_a_tool(tmp_path / 'model')}", "data.train=rows.jsonl"]
    given += [f"agent.tools={Path(scripts.__file__).parent}/plugins/tools.py:add", "reward.fn=reward.py"]
    given += ["algorithm=dr_grpo", "batch.prompts=1", "rollout.max_response_tokens=400", "agent.max_turns=3"]
    given += ["reward.processes=1", "cluster.workers=1"]
    cluster.run("train", *given, "run.dir=run", "run.steps=1", cwd=tmp_path)
    page, troubles = visit(report(tmp_path / "run"))

    best = max(read_jsonl(tmp_path / "run/samples/step_1.jsonl"), key=lambda each: each["reward"])
    card = page.locator("[data-kind=best] .sample").first
    assert card.locator(".opening .message:visible").all_text_contents() == ["user: 20 + 22?"]
    turns = card.locator(".turns .message").all_text_contents()
    assert [each.partition(":")[0] for each in turns] == [each["role"] for each in best["messages"][4:]]
    assert '"add"' in turns[0] and turns[1] == "tool: 42"
    (end,) = card.locator(".prompt:visible").all_text_contents()
    assert "20 + 22?" in end and "Use add" not in end
    assert "".join(card.locator(".prompt").all_text_contents()).count("Use add") == 40
    assert card.locator(".trained").count() == sum(best["mask"])
    card.locator(".opening summary").press("Enter")
    assert card.locator(".opening .message:visible").count() == 4
    assert troubles == []


DIVERGING = """
def reward_func(completions, trainer_state):
    step = trainer_state.global_step + 1
    if step == 2:
        raise ValueError("<b>no such answer</b>")
    return [(3e38 if step == 3 else 1) * (len(text) % 2 - 0.5) * 2 for text in completions]
"""


@pytest.mark.slow
def test_a_real_diverged_runs_page_has_gaps_and_the_failed_samples(cluster, task, visit, tmp_path):
    (tmp_path / "diverging.py").write_text(DIVERGING)
    given = [*task, "reward.fn=diverging.py", "reward.max_failed=1", "run.dir=run", "run.steps=4"]
    cluster.run("train", *given, cwd=tmp_path)
    rows, run = metrics(tmp_path / "run"), tmp_path / "run"
    assert rows[2]["actor/skipped"] == 1
    assert any(None in each["advantages"] for each in read_jsonl(run / "samples/step_3.jsonl"))
    page, troubles = visit(report(run))

    assert traces(page, "Gradient norm") == [[[1, 2, 3, 4], [row.get("actor/grad_norm") for row in rows]]]
    assert traces(page, "Failed samples") == [[[1, 2, 3, 4], [0, 12, 0, 0]], [[1, 2, 3, 4], [0, 0, 0, 0]]]
    page.select_option("#step", label="step 3")
    assert page.locator(".not-finite").count()
    page.select_option("#step", label="step 2")
    errors = page.locator("#failed [data-kind=code] .error").all_text_contents()
    assert len(errors) == 3 and all("<b>no such answer</b>" in each for each in errors)

    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#step") == "step 2" and page.locator("#failed .error").count() == 3
    assert troubles == []


@pytest.mark.slow
def test_failures_conversations_and_long_episodes_are_shown(visit, tmp_path):
    """One page, with a step for each, since a page takes seconds to load."""
    metric = {"step": 1, "reward/failed": 3, "reward/outages": 1}
    run = write_run(tmp_path, [metric], [("fine", 1), ("crash", 0), ("hang", 0), ("away", None)])
    rows = list(map(json.loads, (run / "samples/step_1.jsonl").read_text().splitlines()[:4]))
    kinds = [{}, *({"failure": kind, "error": HOSTILE} for kind in ("code", "code", "outage"))]
    write_jsonl(run / "samples/step_1.jsonl", [x | y for x, y in zip(rows, kinds, strict=True)])
    call = {"function": {"name": HOSTILE, "arguments": {}}}
    talk = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": HOSTILE}]
    tree = rows[0] | {
        "prompt_ids": byte_tokenizer().encode("?").ids,
        "mask": [1, 0, 1, 1],
        "after": [0, 1, 0, 3],
    }
    write_jsonl(run / "samples/step_2.jsonl", [tree | {"messages": talk}])
    for count in 87, 1000:
        messages = [{"role": "assistant", "content": str(at)} for at in range(count)]
        write_jsonl(run / f"samples/step_{count}.jsonl", [tree | {"messages": messages}])
    page, troubles = visit(report(run))

    page.select_option("#step", label="step 1")
    parts = "#ranked", "[data-kind=code]", "[data-kind=outage]"
    responses = [page.locator(f"{part} .response").all_text_contents() for part in parts]
    assert responses == [["fine"], ["crash", "hang"], ["away"]]
    assert page.locator(".error").all_text_contents() == [HOSTILE] * 3
    assert traces(page, "Failed samples") == [[[1], [2]], [[1], [1]]]

    page.select_option("#step", label="step 2")
    said, result = page.locator("[data-kind=best] .message").all_text_contents()
    assert json.loads(said.removeprefix("assistant: ")) == call["function"] and result == f"tool: {HOSTILE}"
    assert page.locator("[data-kind=best] .trained").all_text_contents() == ["f", "n", "e"]
    assert page.locator("[data-kind=best] .response").text_content() == "fi\n[a branch after token 1]\nne"

    for count, shown in (87, 87), (1000, 128):
        page.select_option("#step", label=f"step {count}")
        texts = page.locator(".turns .message span").all_text_contents()
        assert (len(texts), texts[0], texts[-1]) == (shown, "0", str(count - 1))
        marks = page.locator(".turns .note").all_text_contents()
        assert [str(count - shown) in each for each in marks] == [True] * (shown < count)
    assert (page.evaluate("window.ran"), troubles) == (None, [])


@pytest.fixture(scope="module")
def long_runs(tmp_path_factory):
    """Two noisy runs, with a spike at step 3,000, a gap from 1,001 to 1,500, and one at 4,002."""
    noise, folder, runs = random.Random(0), tmp_path_factory.mktemp("long"), {}
    for name, slope in ("first", 1), ("second", 0.5):
        rows = [
            {
                "step": step,
                "reward/mean": slope * step / 5000 + noise.gauss(0, 0.3),
                "actor/entropy": 1 / step,
            }
            | {"time/step": 4, "time/generate": 3 if step <= 2500 else 1}
            for step in range(1, 5001)
        ]
        rows[2999]["reward/mean"] = 4
        for row in *rows[1000:1500], rows[4001]:
            row["reward/mean"] = None
        runs[write_run(folder / name, rows)] = [row["reward/mean"] for row in rows]
    return report(*runs), *runs.values()


@pytest.mark.slow
def test_a_long_run_is_smoothed_over_a_band_and_a_zoom_shows_its_true_values(long_runs, visit):
    (page, troubles), rewards = visit(long_runs[0]), long_runs[1]
    chart = page.locator("#curves figure", has_text="Reward")
    band, means = chart.locator(".plot").evaluate("plot => plot.data.map(({x, y, base}) => ({x, y, base}))")[
        :2
    ]
    assert max(map(sum, zip(band["base"], band["y"], strict=True))) == pytest.approx(4)
    points = list(zip(means["x"], means["y"], strict=True))
    assert fmean(abs(y - x / 5000) for x, y in points if x) < 0.06  # the values' own is 0.24
    assert not [1 for (a, _), (b, _) in pairwise(points) if a and b and (a < 1250 < b or a < 4002 < b < 4010)]
    words = chart.locator(".values div").first.text_content()
    assert (
        all(f"{each:.4g}" in words for each in (rewards[0], rewards[-1])) and "best 4 at step 3000" in words
    )

    page.locator("#from").press_sequentially("4000")
    page.keyboard.press("Tab")
    page.keyboard.type("4004\n")
    page.wait_for_function("() => document.querySelector('.plot').data[0].x.length === 7")
    assert traces(page, "Reward")[0] == [list(range(3999, 4006)), rewards[3998:4005]]
    assert f"first {rewards[3999]:.4g}" in chart.locator(".values").text_content()
    page.clock.set_fixed_time(10**9)  # Plotly itself allows 0.3 s between the two clicks
    chart.locator(".nsewdrag").dblclick(force=True)
    page.wait_for_function("() => document.querySelector('.plot').data.length === 4")
    page.clock.set_system_time(2 * 10**9)

    page.locator("#time .bars .point").first.hover(force=True)
    page.wait_for_selector("#time .hoverlayer .legendtext")
    assert "generate 3 s, 75%" in page.locator("#time .hoverlayer .legendtext").all_text_contents()
    page.emulate_media(color_scheme="dark")
    for part, fill in (".bg", "rgb(20, 24, 30)"), (".legendtext", "rgb(227, 232, 239)"):
        assert (
            page.locator(f"#time .hoverlayer {part}").first.evaluate("x => getComputedStyle(x).fill") == fill
        )
    assert troubles == []


@pytest.mark.slow
def test_a_phone_in_the_dark_scrolls_filters_and_keeps_the_legend_in_view(long_runs, visit):
    phone = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
    page, troubles = visit(long_runs[0], color_scheme="dark", **phone)
    box, touch = page.locator(".nsewdrag").nth(1).bounding_box(), page.context.new_cdp_session(page)
    for kind, moved in ("touchStart", 0), *(("touchMove", 20 * at) for at in range(1, 7)), ("touchEnd", None):
        at = [] if moved is None else [{"x": box["x"] + 100 + moved / 4, "y": box["y"] + 130 - moved}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": at})
    page.wait_for_function("() => scrollY > 50")
    assert page.locator(".plot").nth(1).evaluate("plot => plot.layout.xaxis.autorange")
    assert page.locator("#runs").bounding_box()["y"] >= 0 and "second" in page.locator("#runs").text_content()
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    def style(part, name):
        return page.locator(part).first.evaluate(f"part => getComputedStyle(part).{name}")

    assert style("body", "backgroundColor") == "rgb(20, 24, 30)"
    assert style(".main-svg", "backgroundColor") == "rgba(255, 255, 255, 0)"
    assert style(".xtick text", "fill") == "rgb(160, 171, 186)"
    assert style(".ygrid", "stroke") == "rgb(50, 59, 71)"
    page.fill("#filter", "ENTR")
    assert page.locator("figure:visible figcaption").all_text_contents() == ["Entropy", "actor/entropy"]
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

    assert page.locator("[data-kind=best] .response").all_text_contents() == [HOSTILE, "so-so"]
    assert page.locator("[data-kind=best] .prompt").first.text_content() == HOSTILE
    assert page.locator("[data-kind=worst] .response").all_text_contents() == ["bad"]
    assert f"reward/{HOSTILE}" in page.locator("#more figcaption").all_text_contents()
    assert f"{name} 50%" in page.locator("#time .legendtext").all_text_contents()
    assert page.locator("h1 > span").first.text_content().startswith(name)
    assert page.evaluate("window.ran") is None
    assert (page.locator("img, a").count(), page.locator("script").count(), troubles) == (0, 4, [])

    colour = "span => getComputedStyle(span).backgroundColor"
    best, worst = (
        page.locator(f"[data-kind={side}] .response span").first.evaluate(colour)
        for side in ("best", "worst")
    )
    assert (best, worst) == ("rgba(40, 130, 240, 0.55)", "rgba(245, 120, 20, 0.55)")
    settings = page.locator("#settings").text_content()
    assert "${oc.env:HOME}" in settings and "127.0.0.1" in settings
    assert "sesame" not in (run / "report.html").read_text()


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
    assert page.locator("#scores tr").nth(1).locator("td").all_text_contents() == [
        *("b/run", "reward/mean", "6", "3", "6", "3")
    ]
    (warning,) = page.locator(".warning").all_text_contents()
    assert warning.startswith("b/run, step 3: most responses are truncated")
    assert page.locator(".differs td:first-child").all_text_contents() == ["actor.lr", "model.path"]
    assert troubles == []


def test_a_long_runs_time_is_shown_by_stretches():
    rows = [{"step": step, "time/step": 3, "time/generate": 2} for step in range(1, 50_001)]
    assert phases(rows) == {
        "x": list(range(500, 50_001, 500)),
        "steps_per_bar": 500,
        "seconds": [("generate", [2] * 100), ("other", [1] * 100)],
    }


def test_only_some_steps_samples_are_on_the_page(tmp_path):
    run = write_run(tmp_path, [], [("x" * 9000, 1)])
    for step in range(2, 101):
        shutil.copy(run / "samples" / "step_1.jsonl", run / "samples" / f"step_{step}.jsonl")
    data = report(run).read_text().partition('type="application/json">')[2].partition("</script>")[0]
    samples = json.loads(data)[0]["samples"]
    assert (len(samples), samples[0]["step"], samples[-1]["step"]) == (20, 1, 100)
    assert ["\n[4,904 tokens left out]\n", None] in samples[0]["cards"]["best"][0]["tokens"]


def test_a_character_of_several_tokens_is_shown_whole():
    tokenizer = byte_tokenizer()
    assert list(pieces(tokenizer, tokenizer.encode("é a🙂").ids)) == ["", "é", " ", "a", "", "", "", "🙂"]


def test_without_a_tokenizer_the_responses_are_plain(tmp_path, capsys):
    run = write_run(tmp_path, [], [("hello", 1)])
    shutil.rmtree(run / "policy")
    assert '[["hello",null]]' in report(run).read_text()
    assert "tokens are not coloured" in capsys.readouterr().out


def test_a_folder_of_runs_gets_a_table_of_their_best_scores(tmp_path, capsys):
    def validated(name, *scores, metric="val/reward", **run):
        rows = [{"step": step, "val/reward": 0, metric: score} for step, score in enumerate(scores)]
        write_run(tmp_path / name, rows, run=run)

    assert main(["report", str(tmp_path)]) == 2 and str(tmp_path) in capsys.readouterr().err
    validated("a", 1, 3, None, 2)
    validated("b", 0, 5, 5)
    validated("c", 9, 4, 6, metric="val/tokens", best_metric="val/tokens", best_mode="min")
    validated("failed")
    assert report(tmp_path).exists()
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:5]] == [
        ["b", "val/reward", "5", "1", "5", "2"],
        ["a", "val/reward", "3", "1", "2", "3"],
        ["c", "val/tokens", "4", "1", "6", "2"],
        ["failed", "0"],
    ]
