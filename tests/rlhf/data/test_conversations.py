"""A conversation gives transformers' own prompt, whichever way its file stores it."""

import csv
import json
from datetime import datetime

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from models.errors import UserError
from rlhf.config.data import DataSettings
from rlhf.config.loading import load_config
from rlhf.data.prompts import load_prompts
from rlhf.job import Job
from rlhf.runs.checkpoints import Checkpoint
from rlhf.runs.step import Progress
from rlhf.supervised.methods import SupervisedJob
from tests.tiny import TEMPLATE, tiny_tokenizer, write_jsonl

WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson(sort_keys=true) }}{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}{{ call | tojson(sort_keys=true) }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}{% if brief %}!{% endif %}"
)


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def conversation(name, arguments):
    return [{"role": "user", "content": "w6"}, calling(name, arguments), {"role": "tool", "content": "w7"}]


ROWS = [
    {"prompt": conversation("weather", {"city": "Oslo"}), "tools": [tool("weather", "city")]},
    {"prompt": conversation("time", {"zone": "UTC"}), "tools": [tool("time", "zone"), tool("add", "x")]},
    {"prompt": [{"role": "user", "content": "w8"}], "tools": None},
]


def changed(change):
    return [{name: value and change(name, value) for name, value in row.items()} for row in ROWS]


def parquet(rows):
    return lambda folder: pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")


def as_csv(folder):
    with (folder / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "tools"])
        writer.writeheader()
        writer.writerows(changed(lambda _, value: json.dumps(value)))


def as_openai(message):
    function = message.get("tool_calls", [{}])[0].get("function")
    if not function:
        return message | {"tool_calls": None}
    return calling(function["name"], json.dumps(function["arguments"])) | {"content": None}


def as_sharegpt(message):
    if "tool_calls" in message:
        return {"from": "function_call", "value": json.dumps(message["tool_calls"][0]["function"])}
    return {"from": {"user": "human", "tool": "observation"}[message["role"]], "value": message["content"]}


def each_message(change):
    return changed(lambda name, value: list(map(change, value)) if name == "prompt" else json.dumps(value))


STORED = {
    "jsonl": lambda folder: write_jsonl(folder / "a.jsonl", ROWS),
    "parquet with its nulls": parquet(ROWS),
    "save_to_disk": lambda folder: datasets.Dataset.from_list(ROWS).save_to_disk(folder),
    "csv": as_csv,
    "text in any order": parquet(
        changed(lambda _, value: "\n" + json.dumps(value, indent=1, sort_keys=True))
    ),
    "text twice": parquet(changed(lambda name, x: json.dumps(json.dumps(x) if name == "prompt" else x))),
    "lists of text": parquet(changed(lambda _, value: list(map(json.dumps, value)))),
    "openai": parquet(each_message(as_openai)),
    "sharegpt": parquet(each_message(as_sharegpt)),
}


def texts(folder, template=WITH_TOOLS, **keys):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return [
        each.text for each in load_prompts(DataSettings(train=str(folder), **keys), "train", tokenizer, 99)
    ]


def expected(row, **variables):
    return tiny_tokenizer().apply_chat_template(
        row["prompt"], row.get("tools"), chat_template=WITH_TOOLS, tokenize=False, **variables
    )


@pytest.mark.parametrize("way", STORED)
def test_a_conversation_means_the_same_in_every_format(tmp_path, way):
    STORED[way](tmp_path)
    assert texts(tmp_path) == list(map(expected, ROWS))


def test_a_null_that_json_states_is_kept_and_a_row_has_its_own_variables(tmp_path):
    row = {"prompt": conversation("time", {"zone": None}), "chat_template_kwargs": {"brief": True}}
    assert texts(write_jsonl(tmp_path / "a.jsonl", [row])) == [expected(row, brief=True)]


def test_arguments_are_text_for_a_template_that_takes_only_that(tmp_path):
    template = (
        "{% for m in messages if m.tool_calls %}{{ '' + m.tool_calls[0].function.arguments }}{% endfor %}"
    )
    file = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": conversation("f", x)} for x in ('{"a":1}', {"a": 1})]
    )
    assert texts(file, template) == ['{"a":1}', '{"a": 1}']


def test_a_role_is_tidied_and_one_that_the_template_skips_is_refused(tmp_path):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    rows = [{"prompt": [{"role": role, "content": "w6"}]} for role in ("User:", "\uff55ser", "human")]
    assert texts(write_jsonl(tmp_path / "a.jsonl", rows[:2]), template) == ["w6", "w6"]
    with pytest.raises(UserError, match=r"line 3: .*leaves out a message with the role 'human'"):
        texts(write_jsonl(tmp_path / "a.jsonl", rows), template)


def test_a_developer_turn_keeps_its_role_only_where_the_template_names_it(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": [{"role": "developer", "content": "w7"}]}])
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}{% endfor %}"
    assert texts(file, template) == ["system w7"]
    assert texts(file, template + "{# developer #}") == ["developer w7"]


def test_nothing_of_a_conversation_is_lost(tmp_path):
    template = "{% for m in messages if m.role in ('user', 'assistant') %}<{{ m.content }}>{% endfor %}"
    roles = "system", "user", "assistant", "tool", "tool"
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcde", strict=True)]
    assert texts(write_jsonl(tmp_path / "a.jsonl", [{"prompt": messages}]), template) == [
        "<a\n\nb><c><d\n\ne>"
    ]
    messages[1]["content"] = [{"type": "thinking", "text": "w8"}, {"type": "text", "text": "w6"}]
    with pytest.raises(UserError, match="line 1"):
        texts(write_jsonl(tmp_path / "a.jsonl", [{"prompt": messages}]), template)


@pytest.mark.parametrize("text", ['[{"from": "Oslo", "value": 3}]', '{"role": "admin"}', "[1, 2]", "{ w6"])
def test_other_json_stays_text(tmp_path, text):
    assert texts(write_jsonl(tmp_path / "a.jsonl", [{"prompt": text}])) == [text]


def test_tools_that_cannot_be_shown_are_reported(tmp_path, capsys):
    texts(write_jsonl(tmp_path / "a.jsonl", ROWS), TEMPLATE)
    assert capsys.readouterr().out.count("no place for tools") == 1
    with pytest.raises(UserError, match=r"line 1: .*list of JSON schemas"):
        texts(write_jsonl(tmp_path / "a.jsonl", [ROWS[2] | {"tools": ["python"]}]))


def test_a_nested_answer_is_found_in_a_cell(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,reward_model\nw6,"{""ground_truth"": ""007""}"\n')
    assert load_prompts(DataSettings(train=str(tmp_path)), "train", tiny_tokenizer(), 9)[0].answer == "007"


@pytest.mark.parametrize("command", ["train", "sft"])
def test_a_resumed_run_keeps_its_date_and_a_new_one_has_todays(tiny, tmp_path, command):
    turns = [{"role": "user", "content": "w6"}, {"role": "assistant", "content": "w7"}]
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": turns[:1], "completion": turns[1:]}])
    (tmp_path / "dated.jinja").write_text("w{{ strftime_now('%d') | int + 10 }} " + TEMPLATE)
    overrides = [f"model.path={tiny()}", f"data.train={file}", f"run.dir={tmp_path}/run"]
    overrides += [f"data.chat_template_kwargs.chat_template={tmp_path}/dated.jinja"]
    overrides += ["rollout.max_response_tokens=9"] if command == "train" else []

    def day():
        config = load_config(overrides, command=command)
        return (Job.of(config).prompts if command == "train" else SupervisedJob.of(config).prompts)[0].ids[
            0
        ] - 10

    before, told, after = datetime.now().day, day(), datetime.now().day
    assert told in (before, after)
    for step, started in enumerate([datetime(2020, 2, 3, 23, 59), datetime(2020, 2, 4)], 1):
        (folder := tmp_path / f"run/checkpoints/step_{step}").mkdir(parents=True)
        Checkpoint(folder, Progress(step), {}, {}, started).seal()
        assert day() == started.day


def test_templates_from_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompt.txt").write_bytes("\ufeffQ: {prompt}\r\nA:\r\n".encode())
    (tmp_path / "system.md").write_text("Be brief.\n")
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "w6"}])
    assert texts(file, prompt_template="prompt.txt", system_prompt="system.md") == [
        "<system>Be brief.<user>Q: w6\nA:"
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.prompt_template=missing.txt", "data.prompt_template: it names a file"),
        ("data.system_prompt=prompts/missing.txt", "data.system_prompt: it names a file"),
        ("data.chat_template_kwargs.chat_template=missing.jinja", "it names a file"),
        (r"data.prompt_template='{prompt}\nAnswer:'", "a backslash and an n"),
        (r"data.system_prompt='Think.\nnow'", "a backslash and an n"),
    ],
)
def test_a_template_that_is_not_what_was_meant_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_config(["model.path=m", "data.train=a", override])


@pytest.mark.parametrize("template", ["{prompt}\nAnswer:", r"{prompt} where a \neq \nu"])
def test_line_breaks_and_latex_pass_on_the_command_line(template):
    config = load_config(["model.path=m", "data.train=a", f"data.prompt_template='{template}'"])
    assert config.data.prompt_template == template
