"""From rows to token ids, and their order."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from tokenizers.processors import TemplateProcessing

from models.errors import UserError
from rlhf.config.data import DataSettings
from rlhf.data.prompts import Prompt, Prompts, load_prompts
from tests.tiny import BOS, EOS, SHARED, needs_shared, tiny_tokenizer, write_jsonl

SYSTEM, USER, ASSISTANT = 3, 4, 5


def said(content, role="user"):
    return {"role": role, "content": content}


@pytest.fixture
def tokenizer():
    """Adds a start token to plain text, as Llama's does."""
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(*rows, split="train", room=20, **keys):
        path = str(write_jsonl(tmp_path / "a.jsonl", rows))
        return load_prompts(DataSettings(train=path, val=path, **keys), split, tokenizer, room)

    return load


WITH_SYSTEM = [SYSTEM, 9, EOS, USER, 7, EOS, ASSISTANT]


@pytest.mark.parametrize(
    ("row", "keys", "ids"),
    [
        ({"prompt": "w7 w8"}, {}, [BOS, 7, 8]),
        ({"prompt": "<s> w7"}, {}, [BOS, 7]),
        ({" Prompt": "w7"}, {}, [BOS, 7]),
        ({"a": {"B": "w7"}}, {"prompt_key": "a.b"}, [BOS, 7]),
        ({"prompt": [said("w7")]}, {}, [USER, 7, EOS, ASSISTANT]),
        ({"prompt": json.dumps([said("w7")])}, {}, [USER, 7, EOS, ASSISTANT]),
        ({"prompt": [said([{"type": "text", "text": "w7"}], "User")]}, {}, [USER, 7, EOS, ASSISTANT]),
        ({"prompt": [said("w7"), said("w8", "assistant")]}, {}, [USER, 7, EOS, ASSISTANT, 8]),
        ({"prompt": "w7"}, {"as_chat": True}, [USER, 7, EOS, ASSISTANT]),
        ({"prompt": "w7"}, {"system_prompt": "w9"}, [SYSTEM, 9, EOS, USER, 7, EOS, ASSISTANT]),
        (
            {"prompt": [said("w6", "system"), said("w7")]},
            {"system_prompt": "w9"},
            [SYSTEM, 9, EOS, USER, 7, EOS, ASSISTANT],
        ),
        ({"prompt": [said("w7")], "system": "w9"}, {}, WITH_SYSTEM),
        ({"prompt": "w7", "system": "w9"}, {"as_chat": True}, WITH_SYSTEM),
        ({"prompt": [said("w9", "system"), said("w7")], "system": "w9"}, {}, WITH_SYSTEM),
        ({"prompt": [said("w9", "developer"), said("w7")], "system": ""}, {}, WITH_SYSTEM),
        (
            {"prompt": [said("w6", "developer"), said("w7")], "system": "w8"},
            {"system_prompt": "w9"},
            WITH_SYSTEM,
        ),
        (
            {"prompt": "w7", "system": "w9"},
            {"as_chat": True, "prompt_template": "{system} {prompt}"},
            [USER, 9, 7, EOS, ASSISTANT],
        ),
        ({"q": "w7", "n": 9}, {"prompt_key": "q", "prompt_template": "{prompt} w{n}"}, [BOS, 7, 9]),
        ({"a": "w7", "b": "w8"}, {"prompt_template": "{b} {a}"}, [BOS, 8, 7]),
        ({"a": ["w7", "w8"]}, {"prompt_template": "{a}"}, [BOS, 7, 8]),
        (
            {"prompt": [said("w6"), said("w7")]},
            {"prompt_template": "{prompt} w9"},
            [USER, 6, EOS, USER, 7, 9, EOS, ASSISTANT],
        ),
    ],
)
def test_prompt_ids(load, row, keys, ids):
    assert load(row, **keys)[0].ids == ids


def test_strings_and_messages_mix_in_one_file(load):
    prompts = load({"prompt": "w6"}, {"prompt": [said("w7")]}, {"prompt": "w8"})
    assert [prompt.ids for prompt in prompts] == [[BOS, 6], [USER, 7, EOS, ASSISTANT], [BOS, 8]]


def test_a_template_leaves_other_braces_alone(load):
    prompts = load({"prompt": "{x}"}, prompt_template=r'{prompt} \boxed{} {"a": {"b": 1}} {{answer}}')
    assert prompts[0].text == r'{x} \boxed{} {"a": {"b": 1}} {answer}'


def test_chat_template_variables(load, tokenizer):
    tokenizer.chat_template += "{% if think %}w9{% endif %}"
    assert load({"prompt": [said("w7")]}, chat_template_kwargs={"think": True})[0].ids[-1] == 9


def test_arrows_nulls_do_not_reach_the_template(tmp_path, tokenizer):
    rows = [{"prompt": [said("w7") | {"name": "n"}, said("w8")]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    tokenizer.chat_template = "{% for m in messages %}{{ 'w9' if 'name' in m else 'w6' }} {% endfor %}"
    assert load_prompts(DataSettings(train=str(tmp_path)), "train", tokenizer, 9)[0].ids == [9, 6]


def test_answers_and_sources(load):
    verl = {"prompt": "w6", "reward_model": {"ground_truth": "007"}, "answer": "x", "data_source": "s "}
    first, second, third = load(verl, {"prompt": "w6", "Answer": 0}, {"prompt": "w6"})
    assert (first.answer, first.source, second.answer, second.source, third.answer) == (
        "007",
        "s",
        0,
        None,
        None,
    )
    assert load(verl, answer_key="ANSWER")[0].answer == "x"


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        (
            {"question": "w7", "id": 1},
            {},
            r"line 1: .*no column 'prompt' \(data.prompt_key\).*: question, id",
        ),
        ({"prompt": "w7"}, {"answer_key": "label"}, "line 1: .*no column 'label'"),
        ({"Prompt": "w7", "PROMPT": "w8"}, {}, "line 1: .*'Prompt' and 'PROMPT'"),
        ({"prompt": None}, {}, "line 1: .*is empty"),
        ({"prompt": " "}, {}, "line 1: .*is empty"),
        ({"prompt": 7}, {}, "line 1: .*text or a list of messages"),
        ({"prompt": [{"speaker": "human", "text": "w7"}]}, {}, "line 1: .*needs a role"),
        ({"prompt": [said("w6", "system"), said("w7")], "system": "w9"}, {}, "line 1: the column 'system'"),
        ({"prompt": [{"from": "alice", "value": "w7"}]}, {}, "line 1: .*is from 'alice'; it can be system"),
        ({"prompt": str([{"from": "human", "value": "w7"}])}, {}, "line 1: .*not JSON"),
        ({"prompt": [said([{"type": "audio"}])]}, {}, "line 1: .*as its content"),
        ({"prompt": str([said("w7")])}, {}, "line 1: .*not JSON"),
        ({"prompt": "w7 \ud83d"}, {}, "line 1: .*half a character"),
        ({"prompt": "w" * 4_000_001}, {}, "line 1: .*4,000,000 characters"),
        ({"prompt": "w7"}, {"prompt_template": r"{prompt} \boxed{x}"}, r"no column 'x'.*\{\{x\}\}"),
        (
            {"prompt": "w7", "answer": "1"},
            {"prompt_template": r"{prompt} \boxed{answer}"},
            "show .* the answer",
        ),
        ({"prompt": [said("w7")]}, {"chat_template_kwargs": {"think": 1}}, "no such variable"),
        (
            {"prompt": "w7"},
            {"chat_template_kwargs": {"chat_template": "x"}},
            "data.chat_template_kwargs has no effect",
        ),
        ({"prompt": "w7"}, {"max_prompt_tokens": 21}, "context leaves 20"),
        ({"prompt": "w7 w8"}, {"max_prompt_tokens": 2}, "all 1 rows are too long for 2 tokens"),
        (
            {"prompt": "w7 w8"},
            {"max_prompt_tokens": 2, "overlong": "error"},
            "line 1: the prompt has 3 tokens",
        ),
    ],
)
def test_mistakes_are_named(load, row, keys, message):
    with pytest.raises(UserError, match=message):
        load(row, **keys)


def test_messages_need_a_chat_template(load, tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(UserError, match="no chat template"):
        load({"prompt": [said("w7")]})
    own = {"chat_template": "{{ messages[0].content }} w9"}
    assert load({"prompt": [said("w7")]}, chat_template_kwargs=own)[0].ids == [7, 9]


def test_a_tokenizer_that_was_saved_to_truncate_and_pad_does_neither(load, tokenizer):
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding()
    prompts = load({"prompt": "w6"}, {"prompt": "w6 w7 w8 w9"})
    assert [each.ids for each in prompts] == [[BOS, 6], [BOS, 6, 7, 8, 9]]


def test_overlong_prompts(load):
    rows = {"prompt": "w6 w7"}, {"prompt": "w6 w7 w8 w9"}
    dropped = load(*rows, room=3)
    assert (dropped.lengths.tolist(), dropped.dropped) == ([3], 1)
    cut = load(*rows, max_prompt_tokens=3, overlong="truncate")
    assert (cut[1].ids, cut[1].text, cut.dropped) == ([BOS, 8, 9], "w8 w9", 0)


def test_a_validation_row_is_never_dropped(load):
    rows = {"prompt": "w6 w7"}, {"prompt": "w6 w7 w8 w9"}
    assert load(*rows, split="val", max_prompt_tokens=3).lengths.tolist() == [3, 5]
    with pytest.raises(UserError, match=r"data\.val: .*line 2: the prompt has 5 tokens"):
        load(*rows, split="val", room=4)


def test_the_fingerprint_follows_the_content_alone(load, tmp_path, tokenizer):
    a, b = {"prompt": "w6", "answer": "1", "id": "x"}, {"prompt": "w7", "answer": "2", "id": "y"}
    (tmp_path / "b.csv").write_text("id;answer;prompt\nx;1;w6\ny;2;w7\n")
    same = load_prompts(DataSettings(train=str(tmp_path / "b.csv")), "train", tokenizer, 20)
    assert same.fingerprint == load(a, b).fingerprint
    changed = [(b, a), (a,), *((a, b | {name: "w8"}) for name in b)]
    assert len({same.fingerprint, *(load(*rows).fingerprint for rows in changed)}) == 6


def numbered(rows, **keys):
    return Prompts((Prompt([index], "") for index in range(rows)), **keys)


def order(prompts, cursor, count, seed):
    return [prompt.ids[0] for prompt in prompts.take(cursor, count, seed)]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(rows=st.integers(1, 9), cursor=st.integers(0, 27), seed=st.integers(0, 2**63))
def test_any_cursor_continues_the_same_stream_of_whole_epochs(rows, cursor, seed):
    stream = order(numbered(rows), 0, 40 * rows, seed)
    assert order(numbered(rows), cursor, 11, seed) == stream[cursor : cursor + 11]
    assert all(sorted(stream[at : at + rows]) == list(range(rows)) for at in range(0, len(stream), rows))


def test_the_order_differs_by_seed_and_epoch_unless_told():
    prompts = numbered(20)
    assert len({tuple(order(prompts, 20 * epoch, 20, seed)) for epoch in (0, 1) for seed in (0, 1)}) == 4
    assert order(numbered(3, shuffle=False), 2, 5, 7) == [2, 0, 1, 2, 0]


def test_settings():
    assert DataSettings(train="a", val="b").idle_keys() == {}
    idle = DataSettings(train="a", prompt_template="{question}", system_prompt="s").idle_keys()
    assert list(idle) == ["max_val_rows", "prompt_key", "as_chat"]
    for keys in {"train": []}, {"train": ""}, {"train": "a", "prompt_template": "no placeholder {}"}:
        with pytest.raises(ValidationError):
            DataSettings(**keys)


@needs_shared
def test_gsm8k_raw_with_overrides_equals_verls_preprocessing(tokenizer):
    raw = DataSettings(
        train=str(SHARED / "data/gsm8k/test.jsonl.gz"),
        prompt_key="question",
        as_chat=True,
        prompt_template='{prompt} Let\'s think step by step and output the final answer after "####".',
    )
    verl = DataSettings(train=str(SHARED / "data/gsm8k/test_verl_format.parquet"))
    ours, theirs = (load_prompts(each, "train", tokenizer, 512) for each in (raw, verl))
    assert len(ours) == 1319
    assert [prompt.text for prompt in ours] == [prompt.text for prompt in theirs]
    assert (theirs[0].answer, theirs[0].source) == ("18", "openai/gsm8k")


def test_only_the_first_rows_are_read_under_a_limit(tmp_path):
    file = str(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "w6"}, {"prompt": "w7"}, {"no prompt": 1}]))
    settings = DataSettings(train=file, val=file, max_train_rows=2, max_val_rows=1)
    read = [load_prompts(settings, split, tiny_tokenizer(), 9) for split in ("train", "val")]
    assert [[each.text for each in prompts] for prompts in read] == [["w6", "w7"], ["w6"]]
