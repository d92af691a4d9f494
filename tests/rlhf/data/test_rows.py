"""Each format, as people really save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.errors import UserError
from rlhf.data import formats
from rlhf.data.rows import read_rows
from rlhf.packages import ROOT
from tests.tiny import write_jsonl

ROWS = [
    {"prompt": "Who is Bond?", "answer": "007"},
    {"prompt": 'Say "café",\nthen; stop\u2028here', "answer": "1/2"},
    {"prompt": "NA", "answer": "null"},
]
quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


CLEAN = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "csv": table(ROWS),
    "tsv": table(ROWS, delimiter="\t"),
    "txt": "Who is Bond?\ncafé\u2028au lait\n",
}
SAVED = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n{text}\n  \n".encode(),
    "gzipped under the same name": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "lz4": lambda text: pa.compress(text.encode(), "lz4", asbytes=True),
}


def rows_of(*paths):
    return [row for _, row in read_rows(list(map(str, paths)), "data.train", "prompt")]


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("ending", CLEAN)
@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, ending, way):
    expected = [{"prompt": "Who is Bond?"}, {"prompt": "café\u2028au lait"}] if ending == "txt" else ROWS
    assert rows_of(written(tmp_path / f"a.{ending}", SAVED[way](CLEAN[ending]))) == expected


@pytest.mark.parametrize(
    "text",
    [
        "prompt;answer\na, b;007\n",
        "sep=;\nprompt;answer\na, b;007\n",
        "prompt\tanswer\na, b\t007\n",
        'My prompts, version 2, final\n\nprompt,answer\n"a, b",007\n',
        'Prompt,\nprompt,answer\n"a, b",007\n',
        'prompt,answer\n,\n"a, b",007\n,\n',
        ',prompt,answer\n0,"a, b",007\n1,,\n',
        'prompt,answer,\n"a, b",007,\n',
        'prompt, answer\n"a, b", "007"\n',
        'prompt,answer\n\ufeffprompt,answer\n"a, b",007\n',
    ],
)
def test_tables_from_spreadsheets(tmp_path, text):
    assert rows_of(written(tmp_path / "a.csv", text)) == [{"prompt": "a, b", "answer": "007"}]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Hello"', "b"],
        ['"Hello, world"', 'x = ""'],
        ['"Hello" she said', "b"],
        ['"never closed', "b"],
        ['"opened here', "b", 'and 5"'],
        ['""', '"a ""b"" c" d'],
    ],
)
def test_a_tsv_cell_is_read_as_typed(tmp_path, cells):
    for names in ["prompt", "answer"], ["answer", "prompt"]:
        rows = [{"prompt": cell, "answer": "1"} for cell in cells]
        lines = [names, *([row[name] for name in names] for row in rows)]
        assert rows_of(written(tmp_path / "a.tsv", "".join("\t".join(line) + "\n" for line in lines))) == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("others", [{}, {"answer": "1"}])
@pytest.mark.parametrize("cell", ['"Hello"', 'say "x"', "a\nb", "a\tb", 'a\n"b"\nc'])
def test_a_tsv_from_a_csv_writer_loses_the_writers_quotes(tmp_path, cell, others, quoting):
    rows = [{"prompt": "plain"} | others, {"prompt": cell} | others]
    assert rows_of(written(tmp_path / "a.tsv", table(rows, delimiter="\t", quoting=quoting))) == rows


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (",prompt,kind\n0,a,prompt\n", [{"prompt": "a", "kind": "prompt"}]),
        (",prompt\n0,prompt\n1,b\n", [{"prompt": "prompt"}, {"prompt": "b"}]),
        ("prompt\na\nprompt\nb\n", [{"prompt": "a"}, {"prompt": "prompt"}, {"prompt": "b"}]),
        ("question\nprompt\nb\n", [{"question": "prompt"}, {"question": "b"}]),
        ("prompt\nprompt;a;b\nc\n", [{"prompt": "prompt;a;b"}, {"prompt": "c"}]),
        ('prompt,n\n"a\nb,prompt,c\n",1\n', [{"prompt": "a\nb,prompt,c\n", "n": "1"}]),
        ("q,kind\na,b\nc,prompt\n", [{"q": "a", "kind": "b"}, {"q": "c", "kind": "prompt"}]),
    ],
)
def test_a_cell_that_equals_the_columns_name_is_a_value(tmp_path, text, rows):
    assert rows_of(written(tmp_path / "a.csv", text)) == rows


@pytest.mark.parametrize("name", ["a.feather", "a.arrow"])
def test_feather(tmp_path, name):
    pyarrow.feather.write_feather(pa.Table.from_pylist(700 * ROWS), tmp_path / name, chunksize=1500)
    assert rows_of(tmp_path / name) == 700 * ROWS


@pytest.mark.parametrize(("content", "ending"), [("json", "jsonl"), ("jsonl", "json"), ("jsonl", "JSONL.gz")])
def test_json_under_another_ending(tmp_path, content, ending):
    data = CLEAN[content].encode()
    assert rows_of(written(tmp_path / f"a.{ending}", gzip.compress(data) if "gz" in ending else data)) == ROWS


def test_arrow_formats_give_plain_values(tmp_path):
    rows = [{"prompt": "a", "info": {"tests": [1, 2], "map": {"k": 0.5}}}, {"prompt": "b", "info": None}]
    info = pa.struct({"tests": pa.list_(pa.int32()), "map": pa.map_(pa.string(), pa.float64())})
    data = pa.Table.from_pylist(rows, pa.schema({"prompt": pa.string(), "info": info}))
    pq.write_table(data, tmp_path / "a.parquet")
    written(tmp_path / "b.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes()))
    written(tmp_path / "saved/state.json", "{}")
    with pa.ipc.new_stream(str(tmp_path / "saved/data-00000-of-00001.arrow"), data.schema) as writer:
        writer.write_table(data)
    assert rows_of(tmp_path / "a.parquet", tmp_path / "b.parquet.gz", tmp_path / "saved") == 3 * rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b}\n{"prompt": "c"}\n', "line 3: this row is not JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"', "line 2: .*ends too early"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"},', "line 2: .*ends too early"),
        ("a.jsonl", '{"prompt": "a"}\n"b"\n', "line 2: a row must be an object"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the name 'prompt' appears twice"),
        ("a.jsonl", '{}\n{"prompt": "é"}'.encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.csv", "prompt\na\né\n".encode("cp1252"), "line 3: the text is not UTF-8"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc, d,2\n', "line 4: the row has 3 cells where the header has 2"),
        ("a.csv", "prompt,answer\na,1\nTotal: 1\n", "line 3: the row has 1 cells"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: .*double quotes"),
        ("a.csv", "prompt,a,a\n1,2,3\n", "line 1: the name 'a' appears twice"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.parquet", "version https://git-lfs", "as parquet"),
        ("a.jsonl.gz", gzip.compress(CLEAN["jsonl"].encode(), mtime=0)[:-12], "as jsonl"),
        ("a.jsonl.zst", SAVED["zstd"](CLEAN["jsonl"])[:-12], "as jsonl"),
        ("a.jsonl.xz", SAVED["xz"](CLEAN["jsonl"])[:40] + 99 * b"x", "as jsonl"),
        ("a.xlsx", "PK", "no known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_is_broken_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"data.train: .*{name}.*{message}"):
        rows_of(written(tmp_path / name, content))


@pytest.mark.parametrize("depth", [100, 10_000, 1_000_000])
def test_deep_nesting_is_refused(tmp_path, depth):
    def nested(lists):
        return written(tmp_path / "a.jsonl", f'{{"a": {"[" * lists}{"]" * lists}}}')

    assert len(rows_of(nested(99))) == 1
    with pytest.raises(UserError, match=r"line 1: .*more than 100 levels"):
        rows_of(nested(depth))


@pytest.mark.parametrize("ending", ["jsonl", "csv", "txt"])
def test_an_endless_row_is_refused_before_its_end(tmp_path, ending):
    start = b'{}\n{"prompt": "' if ending == "jsonl" else b"prompt\n"
    # Were the file read to its end, the error would be about the junk there.
    content = gzip.compress(start) + 100 * gzip.compress(b"a" * 1_000_000) + b"junk"
    with pytest.raises(UserError, match="line 2: the row has more than 32,000,000 characters"):
        rows_of(written(tmp_path / f"a.{ending}.gz", content))


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_a_json_row_may_have_exactly_the_limit(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(formats, "_CHUNK", chunk)
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", len('{"prompt": "four"}'))
    rows = [{"prompt": text} for text in ("a", "four", "four")]
    assert rows_of(write_jsonl(tmp_path / "a.jsonl", rows)) == rows
    with pytest.raises(UserError, match=r"line 4: .*characters"):
        rows_of(write_jsonl(tmp_path / "a.jsonl", [*rows, {"prompt": "seven"}]))


def test_a_table_inside_a_code_fence_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 1: .*Markdown code fence"):
        rows_of(written(tmp_path / "a.csv", "```csv\nprompt\na\n```\n"))


def test_lists_globs_and_folders_keep_a_fixed_order(tmp_path):
    for name in "d/b.txt", "d/a.txt", "d/e/c.txt", "d/.cache/x.txt", "d/README.md", "f[1].txt":
        written(tmp_path / name, name)
    rows = rows_of(tmp_path / "f[1].txt", tmp_path / "d", tmp_path / "d/*.txt")
    assert [row["prompt"] for row in rows] == [
        "f[1].txt",
        "d/a.txt",
        "d/b.txt",
        "d/e/c.txt",
        "d/a.txt",
        "d/b.txt",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/trian.jsonl", "no file .*Did you mean data/train.jsonl"),
        ("data/*.parquet", "no file"),
        ("openai/gsm8k", "no file .*hf:OWNER/NAME"),
        ("hf:openai/gsm8k", "must have the form"),
    ],
)
def test_a_mistyped_name_never_reaches_the_hub(tmp_path, monkeypatch, name, message):
    written(tmp_path / "data/train.jsonl", "{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)  # importing it would raise
    with pytest.raises(UserError, match=message):
        rows_of(name)


@pytest.mark.slow
def test_hub_names_choose_config_and_split(tmp_path):
    """datasets takes a local folder of the same name for the hub's repository."""
    card = "---\nconfigs:\n"
    for config in "main", "other":
        card += f"- config_name: {config}\n  data_files:\n"
        for split in "train", "test":
            card += f"  - split: {split}\n    path: {config}_{split}.jsonl\n"
            (tmp_path / "me/set").mkdir(parents=True, exist_ok=True)
            write_jsonl(tmp_path / f"me/set/{config}_{split}.jsonl", [{"prompt": f"{config} {split}"}])
    written(tmp_path / "me/set/README.md", card + "---\n")
    script = "from rlhf.data.rows import read_rows\n"
    script += "for split in 'test', 'no': print(*read_rows(f'hf:me/set/other:{split}', 'k', '', quiet=True))"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True
    )
    assert result.stdout == "('hf:me/set/other:test, row 1', {'prompt': 'other test'})\n"
    assert "UserError: k: cannot load hf:me/set/other:no" in result.stderr


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@quick
@given(
    rows=st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), min_size=1, max_size=4),
    as_array=st.booleans(),
    indent=st.sampled_from([None, 1]),
    escaped=st.booleans(),
    chunk=st.integers(1, 40),
)
def test_json_survives_being_read_in_any_pieces(tmp_path_factory, rows, as_array, indent, escaped, chunk):
    dump = json.JSONEncoder(indent=indent, ensure_ascii=escaped).encode
    path = written(
        tmp_path_factory.getbasetemp() / "p.json", dump(rows) if as_array else "\n".join(map(dump, rows))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_CHUNK", chunk)
        places, found = zip(*read_rows(str(path), "data.train", "prompt"), strict=True)
    assert list(found) == rows
    if not as_array and not indent:
        assert list(places) == [f"{path}, line {number + 1}" for number in range(len(rows))]


cells = st.text(st.sampled_from('a7 é,;|\t"\n\\\u2028'), min_size=1).filter(str.strip)


@quick
@given(
    rows=st.lists(st.fixed_dictionaries({"id": cells, "prompt": cells}), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_tables_give_back_what_was_written(tmp_path_factory, rows, delimiter, quoting):
    text = table(rows, delimiter=delimiter, quoting=quoting)
    assert rows_of(written(tmp_path_factory.getbasetemp() / "p.csv", text)) == rows


@quick
@given(
    ending=st.sampled_from(sorted(CLEAN)), at=st.integers(0, 150), cut=st.integers(0, 150), junk=st.binary()
)
def test_damage_gives_rows_or_a_user_error(tmp_path_factory, ending, at, cut, junk):
    clean = CLEAN[ending].encode()
    path = written(tmp_path_factory.getbasetemp() / f"d.{ending}", clean[:at] + junk + clean[at + cut :])
    try:
        assert {type(row) for row in rows_of(path)} == {dict}
    except UserError as error:
        assert str(path) in str(error)
