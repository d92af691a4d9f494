"""A folder gives the rows that its owner means, and every file is accounted for."""

import json

import datasets
import pyarrow as pa
import pytest

from models.errors import UserError
from rlhf.data.rows import read_rows


def prompts(source, key="data.train"):
    return [row["prompt"] for _, row in read_rows(str(source), key, "prompt")]


def fill(folder, *names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"prompt": name}))
    return folder


def data_set(*texts):
    return datasets.Dataset.from_dict({"prompt": list(texts)})


def test_a_saved_data_set_gives_what_datasets_loads(tmp_path, capsys):
    data_set(*"uvwxyz").save_to_disk(tmp_path, num_shards=3)
    data_set(*"abcd").save_to_disk(tmp_path, num_shards=2)
    loaded = datasets.load_from_disk(tmp_path)
    loaded.map(lambda row: {"prompt": row["prompt"] * 2}).filter(lambda row: row["prompt"] > "b")
    assert len(list(tmp_path.glob("*.arrow"))) == 7
    assert prompts(tmp_path) == prompts(tmp_path / "*.arrow") == list(loaded["prompt"]) == list("abcd")
    output = capsys.readouterr().out
    assert all(path.name in output for path in tmp_path.glob("*.arrow"))

    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"cannot read .*data-00001-of-00002"):
        prompts(tmp_path)


def test_a_saved_dict_gives_one_split(tmp_path):
    datasets.DatasetDict(train_old=data_set("old")).save_to_disk(tmp_path / "a")
    datasets.DatasetDict(train=data_set("a"), test=data_set("b")).save_to_disk(tmp_path / "a")
    assert (prompts(tmp_path / "a"), prompts(tmp_path / "a", "data.val")) == (["a"], ["b"])
    datasets.DatasetDict(easy=data_set("a"), hard=data_set("b")).save_to_disk(tmp_path / "b")
    with pytest.raises(UserError, match="has the splits easy, hard"):
        prompts(tmp_path / "b")


@pytest.mark.parametrize(
    ("train", "val", "neither"),
    [
        (["train.jsonl"], ["eval.jsonl"], ["test.jsonl"]),
        (["train.jsonl"], ["eval.jsonl"], []),
        (["a_train.jsonl", "b_train.jsonl"], ["a_test.jsonl"], []),
        (["train/0.jsonl", "train/unit_tests.jsonl"], ["dev/0.jsonl"], ["holdout/0.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/validation-00000-of-00001.jsonl"], ["README.md"]),
        (["training.jsonl"], ["testsplit.jsonl"], []),
        (["TrainSet.jsonl"], ["myTestSet.jsonl"], []),
    ],
)
def test_each_key_reads_its_own_split(tmp_path, train, val, neither):
    fill(tmp_path, *train, *val, *neither)
    assert (prompts(tmp_path), prompts(tmp_path, "data.val")) == (train, val)


@pytest.mark.parametrize("names", [["contest.jsonl", "medieval.jsonl"], ["test_1.jsonl", "test_2.jsonl"]])
def test_a_folder_of_one_split_is_read_whole(tmp_path, names):
    assert prompts(fill(tmp_path, *names)) == names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl", "test.jsonl"], "cannot tell which files"),
        (["train.jsonl", "trainval.jsonl"], "cannot tell which files"),
        (["dev.jsonl", "test.jsonl"], "cannot tell which files"),
        (["train.jsonl", "test.jsonl", "all.jsonl"], "cannot tell which files"),
        (["main/train.jsonl", "main/test.jsonl", "other/train.jsonl"], "several train splits"),
        (
            [f"{name}-00000-of-00001.jsonl" for name in ("train_a", "train_b", "test_a")],
            "several train splits",
        ),
        (["training_data/train.jsonl", "training_data/test.jsonl"], "named after two splits"),
        (["train/a_train.jsonl", "train/a_val.jsonl", "test/a.jsonl"], "named after two splits"),
        (["a.jsonl", "a.jsonl.gz"], "two versions"),
        (["a-00000-of-00001.jsonl", "a-00001-of-00002.jsonl"], "two versions"),
        (["train.csv", "notes.txt"], "mixes .csv and .txt"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=f"data.train: .*{tmp_path}.*{message}"):
        prompts(fill(tmp_path, *names))


def test_a_missing_shard_is_reported(tmp_path, capsys):
    assert len(prompts(fill(tmp_path, "a-00000-of-00003.jsonl", "a-00002-of-00003.jsonl"))) == 2
    assert "only 2 of the 3 shards of a" in capsys.readouterr().out
    prompts(fill(tmp_path, "a-00001-of-00003.jsonl"))
    assert "shards" not in capsys.readouterr().out


def test_every_file_is_read_or_named(tmp_path, capsys):
    folder = fill(tmp_path / "data", "a.jsonl", "c.jsonl.7z", "_d.jsonl")
    (folder / "b.jsonl.zst").write_bytes(pa.compress(b'{"prompt": "b"}\n' * 2, "zstd", asbytes=True))
    (folder / "linked").symlink_to(fill(tmp_path / "elsewhere", "e.jsonl"))
    (folder / "loop").symlink_to(folder)
    assert prompts(folder) == ["a.jsonl", "b", "b", "e.jsonl"]
    assert capsys.readouterr().out.replace(str(folder), "DATA").splitlines() == [
        "data.train: not read in DATA (hidden): _d.jsonl",
        "data.train: not read in DATA (no known format): c.jsonl.7z",
        "data.train: not read in DATA (a link to a folder that is read already): loop",
        "data.train: read 1 row from DATA/a.jsonl",
        "data.train: read 2 rows from DATA/b.jsonl.zst",
        "data.train: read 1 row from DATA/linked/e.jsonl",
    ]
