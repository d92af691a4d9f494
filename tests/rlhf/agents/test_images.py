"""Images in the middle of an episode, and on their way to engines, batches, rewards and files."""

import io
import json
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from mcp import types

import rlhf
from models.trees import runs_of
from rlhf.agents.tools.mcp import output_of_mcp_result
from rlhf.chat.images import ImageReader, ImageRules
from rlhf.cli.report.page import report
from rlhf.cli.score import score
from rlhf.episode import Group, episodes_of
from rlhf.job import Job
from rlhf.rollout.backlog import Backlog
from rlhf.rollout.batching import batch_of
from rlhf.rollout.evaluation import evaluate
from rlhf.rollout.scheduler import run_segment
from rlhf.runs import thumbnails
from rlhf.runs.samples import sample_rows
from tests.fake_workers import FakeWorkers, keep_all
from tests.rlhf.agents.playing import PLUGINS, play_in_this_process
from tests.rlhf.agents.plugins.pictures import encoded, grey_of, picture
from tests.rlhf.agents.scripts import CHATML, END, byte_tokenizer, call_of
from tests.rlhf.rewards.servers import answering, completion
from tests.tiny import write_jsonl
from tests.tiny_vision import QWEN_TOKENS, write_vision_model

_PARTS = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
_PARTS += "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
_PARTS += "{% endfor %}{% endif %}"
TOKENIZER = byte_tokenizer(CHATML.replace("{{ m.content }}", _PARTS))
TOKENIZER.add_tokens(QWEN_TOKENS, special_tokens=True)
PAD = TOKENIZER.convert_tokens_to_ids("<|image_pad|>")
SHOWN = "<|vision_start|>" + 4 * "<|image_pad|>" + "<|vision_end|>"  # 8 x 8 pixels
FILE = PLUGINS / "pictures.py"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 4096}
    folder = write_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl", **sizes)
    TOKENIZER.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"image_token_id": PAD}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def url(grey):
    return f"data:image/png;base64,{encoded(grey)}"


def greys(spans):
    return [grey_of(span.image.open()) for span in spans]


@contextmanager
def running(model, folder, scripts, *overrides, columns={}, in_process=True):  # noqa: B006
    """Each script has a row whose picture is 7. Its nth reply answers a context with n - 1 replies."""

    def reply(request, seed):
        context = TOKENIZER.decode(request.prompt)
        assert all(list(request.prompt[x.start : x.stop]) == [PAD] * x.length for x in request.images)
        assert context.count("<|vision_start|>") == len(request.images)
        (script,) = [script for name, script in scripts.items() if f"({name})" in context]
        whole = TOKENIZER.encode(script[context.count("<|start|>assistant") - 1] + END)
        return whole[request.sampled :]

    rows = [{"prompt": f"({name})", "case": name, "image": url(7), **columns} for name in scripts]
    given = [
        f"model.path={model}",
        f"data.train={write_jsonl(folder / 'rows.jsonl', rows)}",
        "data.as_chat=true",
    ]
    given += ["rollout.max_response_tokens=900", "reward.processes=1", "data.shuffle=false", *overrides]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        if in_process:
            play_in_this_process(patch)
        job, workers = Job.of(rlhf.load_config(given)), FakeWorkers(reply)
        workers.weights.deliver()
        with job.running(folder):
            yield job, workers


def played(*arguments, **options):
    with running(*arguments, **options) as (job, workers):
        groups = evaluate(job, workers, list(job.prompts), 1)[0]
    return SimpleNamespace(groups=groups, episodes=episodes_of(groups), requests=workers.requests, job=job)


def branches_of(batch):
    """Each path from a prompt's start to a leaf, as its ids and its images."""
    for row, (group, ids) in enumerate(
        zip(batch.group.tolist(), batch.split(batch.response_ids), strict=True)
    ):
        prompt = batch.prompts()[group].tolist()
        tokens = np.array(prompt + ids.tolist())
        images = {x.start: x for x in batch.prompt_images[group]}
        images |= {x.start + len(prompt): x for x in batch.response_images[row]}
        after = np.append(np.arange(-1, len(prompt) - 1), batch.split(batch["after"])[row])
        for ancestors, run in runs_of(0, len(tokens), after):
            path = [*ancestors, *run]
            spans = [images[at]._replace(start=index) for index, at in enumerate(path) if at in images]
            yield tokens[path].tolist(), spans


def assert_trained_as_sampled(run):
    branches = list(branches_of(batch_of(run.groups)))
    for request in run.requests:
        length = len(request.prompt)
        starts = [(ids[:length], [x for x in spans if x.start < length]) for ids, spans in branches]
        assert (list(request.prompt), list(request.images)) in starts


@pytest.fixture(scope="module")
def with_tools(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    picture(5).save(folder / "private.png")
    schema = {"type": "function", "function": {"name": "brighten", "parameters": {"type": "object"}}}
    tools = [{"class_name": f"{PLUGINS}/pictures_for_verl.py.Brighten", "tool_schema": schema}]
    (folder / "verl.yaml").write_text(json.dumps({"tools": tools}))
    scripts = {
        "trl": [call_of("look", how="bare"), call_of("look", how="parts"), "<|image_pad|>"],
        "verl": [call_of("brighten"), call_of("brighten"), "end"],
        "bad": [call_of("look", how="thin"), call_of("look", how=f"{folder}/private.png"), "end"],
    }
    given = [f"agent.tools=[{FILE}:look,{folder}/verl.yaml]", "agent.max_tool_output_tokens=100"]
    return played(model, folder, scripts, *given, f"reward.fn=[{FILE}:greys,{FILE}:for_verl]")


def test_tools_show_images_and_the_trainer_reads_what_the_engine_did(with_tools):
    trl, verl, bad = with_tools.episodes
    assert [greys(each.images) for each in with_tools.episodes] == [[7, 1, 2], [7, 8, 9], [7]]
    assert f"tool\n{SHOWN}done{END}" in TOKENIZER.decode(verl.ids)
    assert f"[...]\n{'ab' * 50}{SHOWN}{END}" in TOKENIZER.decode(trl.ids)  # only the text is shortened
    assert trl.ids[trl.mask].tolist().count(PAD) == 1  # the one that it has sampled, which is in no span
    assert [each["content"].startswith("{'error") for each in bad.messages[2::2]] == [True, True]
    assert_trained_as_sampled(with_tools)


def test_rewards_get_the_images_as_their_conventions_pass_them(with_tools):
    parts = with_tools.episodes[0].score.parts
    assert [parts[f"greys/{name}"] for name in ("prompt", "completion", "column", "all")] == [7, 12, 7, 712]
    assert parts["for_verl"] == 3


def test_samples_and_the_report_have_small_copies_within_a_cap(with_tools, tmp_path, monkeypatch):
    batch = batch_of(with_tools.groups)
    rows = sample_rows(batch, TOKENIZER, 9)
    jpegs = [each["jpeg"] for row in rows for each in row["thumbnails"] if "jpeg" in each]
    found = [grey_of(PIL.Image.open(io.BytesIO(b64decode(each)))) for each in jpegs]
    assert found == [7, 1, 2, 8, 9]  # each once
    (tmp_path / "samples").mkdir()
    write_jsonl(tmp_path / "samples/step_1.jsonl", rows)
    (tmp_path / "config.yaml").write_text(f"model: {{path: {with_tools.job.policy.path}}}\n")
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 1, "reward/mean": 0}])
    page = report([str(tmp_path)]).read_text()
    assert all(each in page.replace("\\/", "/") for each in jpegs) and "an image of 4 tokens" in page
    monkeypatch.setattr(thumbnails, "STEP_BYTES", len(jpegs[0]) + 1)
    assert sum("jpeg" in x for row in sample_rows(batch, TOKENIZER, 9) for x in row["thumbnails"]) == 1


def test_an_mcp_servers_images_keep_their_places():
    blob = types.BlobResourceContents(uri="file:///a", blob=encoded(2), mime_type="image/png")
    blocks = [types.ImageContent(type="image", data=encoded(1), mime_type="image/png")]
    blocks += [
        types.TextContent(type="text", text="and"),
        types.EmbeddedResource(type="resource", resource=blob),
    ]
    reader = ImageReader(ImageRules(needs_processor=False))
    text = reader.text_of(output_of_mcp_result(types.CallToolResult(content=blocks)))
    first, second = reader.images.values()
    assert (grey_of(first.open()), grey_of(second.open())) == (1, 2)
    assert text == f"<image:{first.hash}>\nand\n<image:{second.hash}>"


def test_an_environment_shows_its_screens_and_the_judge_sees_them(model, tmp_path):
    with answering(lambda request: completion("Score: 5")) as server:
        judge = ["reward.fn=judge", f"reward.judge.url=http://{server.host}", "reward.judge.model=m"]
        given = [f"agent.env={FILE}:Screen", *judge, "reward.judge.rubric=Look."]
        run = played(model, tmp_path, {"env": ["3", "9"]}, *given)
    (episode,), (request,) = run.episodes, server.seen
    assert greys(episode.images) == [7, 8, 3] and f"{SHOWN}go{END}" in TOKENIZER.decode(episode.context)
    assert [grey_of(each.open()) for each in episode.message_images] == [7, 8, 3, 9]
    assert_trained_as_sampled(run)
    *parts, material = request.body["messages"][1]["content"]
    sent = [b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts[1::2]]
    assert [grey_of(PIL.Image.open(io.BytesIO(each))) for each in sent] == [7, 8, 3]
    assert json.loads(material["text"])["prompt"][2]["content"] == "[image 3]"


@pytest.mark.slow
def test_every_api_takes_images_and_never_a_path_or_a_url(model, tmp_path, bare_python):
    """Under another interpreter, and beside a package `models` of the user's."""
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").touch()
    picture(5).save(tmp_path / "private.png")
    columns = {"later": [url(1), url(2)], "file": f"{tmp_path}/private.png"}
    given = [f"agent.fn={FILE}:play", f"agent.python={bare_python.path}", "agent.processes=1"]
    scripts = {name: ["x"] for name in ("chat", "responses", "messages")}
    run = played(model, tmp_path, scripts, *given, columns=columns, in_process=False)
    for episode in run.episodes:
        assert (episode.score.reward, episode.score.parts["agent/same"]) == (3, 1)
        assert sorted(greys(episode.images)) == [1, 2, 7]  # equal ids, and still a branch for each image
    assert len({request.seed for request in run.requests}) == len(run.requests) == 6
    assert_trained_as_sampled(run)


def test_a_checkpoint_keeps_the_images_of_its_episodes(model, tmp_path):
    scripts = {
        "short": [call_of("look", how="bare"), "end"],
        "long": [call_of("look", how="bare"), "x" * 500],
    }
    given = [
        f"agent.tools={FILE}:look",
        f"reward.fn={FILE}:for_verl",
        "rollout.segments=3",
        "batch.prompts=2",
    ]
    given += ["batch.samples_per_prompt=2"]
    with running(model, tmp_path, scripts, *given) as (job, workers):
        (backlog := Backlog(job, keep_all)).admit(1, 0)
        run_segment(job, workers.engines, backlog.groups, 300)
        stored = backlog.snapshot()()
        job.agents.give_up()
    assert len(json.loads(stored)["images"]) == 1  # the tool's, once. The data has its own
    with running(model, tmp_path, scripts, *given) as (job, workers):
        (resumed := Backlog(job, keep_all)).restore(stored)
        ended, waiting = (group.episodes[0] for group in resumed.groups)
        assert ended.images == backlog.groups[0].episodes[0].images and greys(ended.images) == [7, 1]
        assert greys(waiting.turns[-1].images) == [7, 1] and len(ended.message_images) == 2
        run_segment(job, workers.engines, resumed.groups, 600)
    assert waiting.has_ended and greys(waiting.images) == [7, 1]
    assert [(greys(x.images), x.sampled > 0) for x in workers.requests] == [([7, 1], True)] * 2


def test_single_responses_carry_their_image_through_segments_and_to_rlhf_score(model, tmp_path, capsys):
    given = [f"reward.fn={FILE}:greys"]
    with running(model, tmp_path, {"a": ["x" * 20]}, *given) as (job, workers):
        other = replace(job.prompts[0], images=(job.prompts[0].images[0]._replace(image=_image(8)),))
        groups = [Group(each, replace(job.sampling, samples=2)) for each in (job.prompts[0], other)]
        for _ in range(2):
            run_segment(job, workers.engines, groups, 15)
        job.rewards.finish(groups, None)
    assert sorted(greys(each.images) for each in workers.requests) == [[7]] * 3 + [[8]] * 3
    batch = batch_of(groups)
    assert list(map(greys, batch.prompt_images)) == [[7], [8]] and not any(batch.response_images)
    samples = write_jsonl(tmp_path / "samples.jsonl", sample_rows(batch, TOKENIZER, 1))
    given += [f"data.train={tmp_path}/rows.jsonl", "data.as_chat=true"]
    by_hand = write_jsonl(tmp_path / "own.jsonl", [{"prompt": "(a)", "response": "x"}])
    for file, keys in (samples, [*given, f"model.path={model}"]), (by_hand, given):
        capsys.readouterr()
        score(str(file), rlhf.load_config(keys, command="score"))
        assert "greys/prompt 7" in capsys.readouterr().out


def _image(grey):
    return ImageReader(ImageRules(needs_processor=False)).read(picture(grey))
