"""Images in the data of every command, against transformers' processors."""

import io
import json
import pickle
import shutil
from base64 import b64encode
from http.server import BaseHTTPRequestHandler

import datasets
import numpy as np
import PIL.Image
import pyarrow.parquet
import pytest

import rlhf
from models.errors import UserError
from models.files.source import load_tokenizer
from models.images import Image
from rlhf.cli.check import check
from rlhf.config.data import DataSettings
from rlhf.config.python_object import PythonObject
from rlhf.data.images import _warn_of_unread, rules_of
from rlhf.data.prompts import load_prompts
from rlhf.job import Job
from rlhf.roles.policy import Policy
from rlhf.supervised.examples import batch_of, load_examples
from tests.rlhf.rewards.servers import serving
from tests.tiny import write_jsonl
from tests.tiny_vision import PLACEHOLDER, png, tiny_processor, write_vision_model

WIDE, TALL, OTHER = png(24, 8), png(8, 16, seed=1), png(8, 16, seed=2)
IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = "qwen3_vl", "gemma3", "idefics3"
    return {kind: write_vision_model(tmp_path_factory.mktemp(kind), kind) for kind in kinds}


@pytest.fixture(scope="module")
def policies(models):
    config = lambda folder: rlhf.load_config([f"model.path={folder}"]).model  # noqa: E731
    return {kind: Policy.open(config(folder)) for kind, folder in models.items()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/pictures").mkdir(parents=True)
    for name, content in {"wide": WIDE, "tall": TALL, "other": OTHER}.items():
        (tmp_path / f"data/pictures/{name}.png").write_bytes(content)
    return tmp_path / "data"


def read(policy, source, **keys):
    source = [PythonObject(source, "rows")] if not isinstance(source, str) else source
    settings = DataSettings(train=source, **keys)
    rules = rules_of(settings, policy.vision)
    return load_prompts(settings, "train", policy.tokenizer, 500, quiet=True, images=rules)


def opened(content):
    return PIL.Image.open(io.BytesIO(content))


def url(content):
    return f"data:image/png;base64,{b64encode(content).decode()}"


def text(words):
    return {"type": "text", "text": words}


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def reply(words):
    return {"role": "assistant", "content": words}


def expected_ids(kind, messages, contents, generation=True):
    processor = tiny_processor(kind)
    written = processor.apply_chat_template(messages, add_generation_prompt=generation, tokenize=False)
    return processor(text=[written], images=[list(map(opened, contents))], add_special_tokens=False)[
        "input_ids"
    ][0]


def shown(ids, spans):
    """The images' pixels. Their spans must cover the placeholders, and begin and end with one."""
    covered = {at for span in spans for at in range(span.start, span.stop)}
    assert covered >= set(np.flatnonzero(np.equal(ids, PLACEHOLDER)).tolist())
    assert all(ids[span.start] == ids[span.stop - 1] == PLACEHOLDER for span in spans)
    return [np.asarray(span.image.open()).tobytes() for span in spans]


def pixels_of(*contents):
    return [np.asarray(opened(each)).tobytes() for each in contents]


def test_every_format_gives_the_processors_ids(policies, folder):
    verl, trl = [user("w7 <image> w8 <image>")], [user(text("w7 "), IMAGE, text(" w8 "), IMAGE)]

    def inline(part):
        return {"prompt": [user(text("w7 "), part(WIDE), text(" w8 "), part(TALL))]}

    rows = [
        {"prompt": verl, "images": ["pictures/wide.png", f"file://{folder}/pictures/tall.png"]},
        {
            "prompt": verl,
            "images": [{"image": "pictures/wide.png"}, {"path": "pictures/tall.png", "bytes": None}],
        },
        {"prompt": verl, "images": ["pictures\\wide.png ", f"file://{folder}/pictures/t%61ll.png"]},
        {"prompt": json.dumps(trl), "Images": json.dumps([url(WIDE), b64encode(TALL).decode()])},
        inline(lambda x: {"type": "image", "image": url(x)}),
        inline(lambda x: {"type": "image_url", "image_url": {"url": url(x), "detail": "low"}}),
        inline(lambda x: {"type": "input_image", "image_url": url(x)}),
        inline(lambda x: {"type": "image", "source": {"type": "base64", "data": b64encode(x).decode()}}),
        inline(lambda x: {"type": "image", "data": b64encode(x).decode(), "mimeType": "image/png"}),
    ]
    stored = [{"bytes": each, "path": "elsewhere.png"} for each in (WIDE, TALL)]
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": [verl], "images": [stored]}), folder / "verl.parquet"
    )
    table = datasets.Dataset.from_list([{"prompt": trl, "images": [opened(WIDE), opened(TALL)]}])
    table.save_to_disk(folder / "saved")
    in_python = [
        {"prompt": trl, "images": [opened(WIDE), TALL]},
        inline(lambda x: IMAGE | {"image": opened(x)}),
    ]
    sources = [str(write_jsonl(folder / "a.jsonl", rows)), f"{folder}/verl.parquet", f"{folder}/saved"]
    for kind, policy in policies.items():
        expected = expected_ids(kind, trl, [WIDE, TALL])
        prompts = [each for source in (*sources, table, in_python) for each in read(policy, source)]
        assert len(prompts) == 14
        for prompt in prompts:
            assert prompt.ids == expected, (kind, prompt.where)
            assert shown(prompt.ids, prompt.images) == pixels_of(WIDE, TALL)
    assert isinstance(table[0]["images"][0], PIL.Image.Image)  # the user's own is as it was


def test_images_without_places_come_first_and_a_marker_without_an_image_is_text(policies):
    policy, system = policies["idefics3"], {"role": "system", "content": "w9"}
    rows = [
        {"prompt": [system, user("w7")], "image": WIDE},
        {"prompt": [user("w7 <image>")], "images": [], "image": None},
        {"prompt": [user(text("<image> w7"), IMAGE)], "image": TALL},
        {"prompt": [user("w7")], "image": "python:3.12"},
    ]
    first, plain, both, container = read(policy, rows)
    assert first.ids == expected_ids("idefics3", [system, user(IMAGE, text("w7"))], [WIDE])
    assert not plain.images and plain.ids.count(PLACEHOLDER) == 1
    assert both.ids[:1] + both.ids[2:] == expected_ids("idefics3", [user(text("w7"), IMAGE)], [TALL])
    assert both.ids[1] == PLACEHOLDER and both.images[0].start > 2
    assert not container.images and container.columns["image"] == "python:3.12"


def test_a_column_that_is_passed_over_is_warned_of_once(policies, monkeypatch):
    monkeypatch.setattr(rlhf.console, "warn", (warnings := []).append)
    _warn_of_unread.cache_clear()
    rows = [{"prompt": [user("w7")], "image": each} for each in ("docker://python:3.12", "scans/0017")]
    assert not read(policies["gemma3"].without_images(), rows).with_images and not warnings
    assert not read(policies["gemma3"], rows).with_images
    assert ["data.image_key" in each for each in warnings] == [True]


def test_a_pillow_image_looks_as_its_file_does(policies):
    (exif := PIL.Image.Exif())[0x0112] = 6
    for mode, options in ("CMYK", {"exif": exif}), ("RGB", {"xmp": b'<x tiff:Orientation="6"/>'}):
        opened(WIDE).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        given = opened(file.getvalue())
        (prompt,) = read(policies["gemma3"], [{"prompt": [user("w7")], "image": given}])
        upright = opened(file.getvalue()).convert("RGB").rotate(-90, expand=True)
        assert np.array_equal(prompt.images[0].image.open(), upright) and given.size == (24, 8)


def test_the_processors_template_replaces_a_tokenizers_that_knows_no_images(models, policies, tmp_path):
    folder, template = (
        shutil.copytree(models["qwen3_vl"], tmp_path / "model"),
        policies["qwen3_vl"].tokenizer.chat_template,
    )
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    stored = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(stored | {"chat_template": "{{ 'w5 ' + messages[0].content }}"}))
    policy, messages = (
        Policy.open(rlhf.load_config([f"model.path={folder}"]).model),
        [user(IMAGE, text("w7"))],
    )
    (prompt,) = read(policy, [{"prompt": messages, "image": WIDE}])
    assert prompt.ids == expected_ids("qwen3_vl", messages, [WIDE])
    (folder / "chat_template.jinja").write_text("the user's own")
    assert load_tokenizer(folder, "model.path").chat_template == "the user's own"


def test_a_template_that_takes_only_parts_gets_them_and_one_that_drops_an_image_is_refused(policies):
    policy, rows = (
        policies["idefics3"],
        [{"prompt": [user("w7 <image>"), reply("w8"), user("w9")], "image": WIDE}],
    )
    template = "{% for m in messages %}{% for p in m.content %}{{ MARK if p.type == 'image' else p.text }} "
    template += "{% endfor %}{% endfor %}"
    (prompt,) = read(
        policy, rows, chat_template_kwargs={"chat_template": template.replace("MARK", "'<image>'")}
    )
    assert prompt.text.split() == ["w7", "<image>", "w8", "w9"]
    with pytest.raises(UserError, match=r"row 1.*chat_template"):
        read(policy, rows, chat_template_kwargs={"chat_template": template.replace("MARK", "''")})


def test_an_images_own_bounds_change_its_tokens(policies):
    rows = [{"prompt": [user("<image>")], "images": [{"bytes": WIDE, "max_pixels": x}]} for x in (None, 48)]
    whole, small = (each.images[0] for each in read(policies["qwen3_vl"], rows))
    assert (whole.length, small.length) == (12, 3) and whole.image != small.image


@pytest.mark.parametrize(
    ("row", "keys", "named"),
    [
        ({"image": "pictures/lost.png"}, {}, "lost.png"),
        ({"prompt": [user(f"<image:{'0' * 64}> w7")]}, {}, "0" * 64),
        ({"image": "pictures/phone.HEIC"}, {}, "phone.HEIC"),
        ({"images": "['pictures/wide.png', 'pictures/tall.png']"}, {}, "wide.png"),  # a list in pandas' CSV
        ({"prompt": [user("<video> w7")], "videos": [{"video": "a.mp4"}]}, {}, "'videos'"),
        ({"image": "a.jsonl", "prompt": [user("<image>")]}, {}, "a.jsonl"),
        ({"image": url(WIDE[:90])}, {}, "'image'"),
        ({"image": "data:image/png;base64,A"}, {}, "'image'"),
        ({"image": url(png(600, 2))}, {}, "'image'"),
        ({"image": "pictures/wide.png"}, {"max_image_pixels": 191}, "data.max_image_pixels"),
        ({"images": [url(WIDE)], "prompt": [user("<image><image>")]}, {}, "data.image_key"),
        ({"prompt": [user(IMAGE)]}, {}, "data.image_key"),
        ({"image": url(WIDE), "prompt": "w7"}, {}, "data.as_chat"),
        ({"images": [{"image": url(WIDE), "min_pixels": "many"}]}, {}, "min_pixels"),
        ({"prompt": [user("w7"), reply([IMAGE]), user("w7")], "image": url(WIDE)}, {}, "assistant"),
    ],
)
def test_a_bad_image_names_its_row(policies, folder, row, keys, named):
    path = write_jsonl(folder / "a.jsonl", [{"prompt": [user("w7")]}, {"prompt": [user("w7")], **row}])
    with pytest.raises(UserError) as error:
        read(policies["qwen3_vl"], str(path), **keys)
    assert named in str(error.value).partition("a.jsonl, line 2")[2]


def test_a_model_of_text_alone_refuses_images(policies):
    policy, rows = policies["qwen3_vl"].without_images(), [{"prompt": [user("w7")], "image": WIDE}]
    with pytest.raises(UserError, match=r"row 1.*model\.path"):
        read(policy, rows)
    assert not read(policy, rows, image_key=None).with_images


def test_a_url_is_fetched_only_if_that_is_allowed(policies):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.append(self.path)
            self.send_response(200 if self.path == "/wide" else 404)
            self.end_headers()
            self.wfile.write(WIDE)

        def log_message(self, *_):
            pass

    policy = policies["gemma3"]
    with serving(Handler) as server:
        rows = [{"prompt": [user("w7")], "image": f"http://{server.host}/wide"}]
        table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
        for source in rows, table:
            with pytest.raises(UserError, match=r"row 1.*data\.allow_image_urls"):
                read(policy, source)
        assert not server.seen
        prompts = read(policy, table, allow_image_urls=True)
        with pytest.raises(UserError, match=r"row 1.*404"):
            read(policy, [rows[0] | {"image": f"http://{server.host}/lost"}], allow_image_urls=True)
    assert prompts[0].images[0].image.read() == WIDE and server.seen == ["/wide", "/lost"]


def test_a_row_holds_no_bytes_until_it_is_sent(policies, folder):
    large = png(300, 300)
    rows = {"prompt": [[user("w7")]] * 3, "image": [{"bytes": large, "path": None}] * 3}
    pyarrow.parquet.write_table(pyarrow.table(rows), folder / "a.parquet")
    by_path = write_jsonl(folder / "b.jsonl", [{"prompt": [user("w7")], "image": "pictures/wide.png"}])
    prompts = [each for x in (folder / "a.parquet", by_path) for each in read(policies["gemma3"], str(x))]
    (folder / "a.parquet").unlink()
    for prompt, content in zip(prompts, [large] * 3 + [WIDE], strict=True):
        records = prompt.images[0].image, *prompt.message_images, prompt.columns["image"]
        assert not any(isinstance(each.source, bytes) for each in records)
        assert pickle.loads(pickle.dumps(prompt)).images[0].image.source == content
    assert len(pickle.dumps(prompts[0])) < 1.1 * len(large)


def test_the_fingerprint_covers_the_images_and_not_their_place(policies, folder):
    def fingerprint(image):
        rows = [{"prompt": [user(IMAGE | {"image": image})]}]
        return read(policies["gemma3"], rows).fingerprint

    assert fingerprint(TALL) == fingerprint(f"{folder}/pictures/tall.png") != fingerprint(OTHER)
    assert fingerprint(opened(TALL)) == fingerprint(opened(TALL))


def test_truncation_takes_an_image_whole_or_not_at_all(policies):
    rows = [{"prompt": [user("w7 <image> w8 <image> w9")], "images": [WIDE, TALL]}]
    for policy in policies.values():
        (whole,), counts = read(policy, rows), set()
        for limit in range(3, len(whole.ids)):
            (cut,) = read(policy, rows, max_prompt_tokens=limit, overlong="truncate")
            assert len(cut.ids) <= limit and cut.ids == whole.ids[-len(cut.ids) :]
            assert shown(cut.ids, cut.images) == pixels_of(WIDE, TALL)[2 - len(cut.images) :]
            assert [x.length for x in cut.images] == [x.length for x in whole.images[2 - len(cut.images) :]]
            counts.add(len(cut.images))
        assert counts == {0, 1, 2}


def examples_of(policy, command, rows, folder, *keys):
    given = [f"model.path={policy.path}", f"data.train={write_jsonl(folder / 'rows.jsonl', rows)}", *keys]
    return load_examples(
        rlhf.load_config(given, command=command).data, "train", policy, masked=command != "rm"
    )


def sequences_of(batch):
    for row, (group, ids) in enumerate(
        zip(batch.group.tolist(), batch.split(batch.response_ids), strict=True)
    ):
        prompt = batch.prompts()[group].tolist()
        later = [x._replace(start=x.start + len(prompt)) for x in batch.response_images[row]]
        yield prompt + ids.tolist(), [*batch.prompt_images[group], *later]


def test_demonstrations_train_only_their_replies(policies, folder):
    messages = [user(IMAGE, text("w7")), reply("w8"), user(IMAGE, text("w9")), reply("w10")]
    turns = [("human", "<image> w7"), ("gpt", "w8"), ("human", "<image> w9"), ("gpt", "w10")]
    rows = [{"messages": messages}, {"conversations": [{"from": x, "value": y} for x, y in turns]}]
    rows = [each | {"images": ["pictures/wide.png", "pictures/tall.png"]} for each in rows]
    for kind, policy in policies.items():
        batch = batch_of(list(examples_of(policy, "sft", rows, folder)))
        for ids, spans in sequences_of(batch):
            assert ids == expected_ids(kind, messages, [WIDE, TALL], generation=False)
            assert shown(ids, spans) == pixels_of(WIDE, TALL)
        assert policy.tokenizer.decode(batch.response_ids[batch["mask"]]) == " ".join(
            ["w8 </s> w10 </s>"] * 2
        )
        within = f"data.max_tokens={spans[1].stop - 1}", "data.overlong=truncate"
        ((start, kept),) = sequences_of(batch_of(list(examples_of(policy, "sft", rows[:1], folder, *within))))
        assert start == ids[: spans[1].start] and kept == spans[:1]


@pytest.mark.parametrize("command", ["dpo", "rm"])
def test_a_pair_shares_its_prompts_image_and_no_other(policies, folder, command):
    def later(name):
        return [reply("w8"), user(IMAGE | {"image": f"pictures/{name}.png"}), reply("w9")]

    rows = [
        {
            "prompt": [user("w7")],
            "chosen": [reply("w8")],
            "rejected": [reply("w9")],
            "image": "pictures/wide.png",
        },
        {"prompt": [user("w7")], "chosen": later("tall"), "rejected": later("other")},
    ]
    batch = batch_of(list(examples_of(policies["qwen3_vl"], command, rows, folder)))
    assert [shown(*each) for each in sequences_of(batch)] == [pixels_of(x) for x in (WIDE, WIDE, TALL, OTHER)]
    assert [len(each) for each in batch.prompt_images] == [1, 0]


def test_check_shows_the_picture_and_a_run_without_images_has_no_tower(models, folder, capsys, monkeypatch):
    red = io.BytesIO()
    PIL.Image.new("RGB", (24, 8), (255, 0, 0)).save(red, "PNG")
    rows = [{"messages": [user("w7"), reply("w8")], "prompt": [user("w7")], "image": url(red.getvalue())}]
    given = [f"model.path={models['qwen3_vl']}", f"data.train={write_jsonl(folder / 'a.jsonl', rows)}"]
    monkeypatch.setattr(rlhf.console, "_console", rlhf.console.Console(color_system="truecolor"))
    check(rlhf.load_config([*given, f"run.dir={folder}/run"], command="sft"))
    output = capsys.readouterr().out
    assert "24 x 8" in output and "255;0;0m▀" in output
    given += ["reward.fn=regex", "rollout.max_response_tokens=4"]
    job = Job.of(rlhf.load_config(given))
    assert job.spec.roles["actor"].vision and job.prompts[0].images[0].image == Image.of(red.getvalue())
    assert not Job.of(rlhf.load_config([*given, "data.image_key=null"])).spec.roles["actor"].vision
