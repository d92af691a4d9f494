"""A model's folder, config and stop tokens."""

import json
import shlex
import shutil
import sys

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file

from models.errors import UserError
from models.files.weights import open_weights, write_weights
from models.settings import ModelSettings
from rlhf import load_config
from rlhf.job import Job
from rlhf.roles.policy import Policy
from rlhf.supervised.methods import SupervisedJob
from tests import oracle
from tests.tiny import write_jsonl


def test_every_named_end_stops_and_the_export_keeps_the_list(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    policy = Policy.open(ModelSettings(path=str(folder)))
    assert policy.stop_ids == (2, 3)
    policy.describe(tmp_path / "out", "float32")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [2, 3]


def test_overrides_of_rope_act_in_the_old_spelling_too(tiny):
    changes = {"rope_theta": 7.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    rope = Policy.open(ModelSettings(path=str(tiny()), config=changes)).config.rope_parameters
    assert rope == {"rope_theta": 7.0, "rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic' is not supported"),
        ({"hiden_size": 3}, "model.config.hiden_size"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tiny, changes, message):
    with pytest.raises(UserError, match=message):
        Policy.open(ModelSettings(path=str(tiny()), config=changes))


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no safetensors"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_a_missing_file_is_named(tiny, tmp_path, missing, message):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / missing).unlink()
    with pytest.raises(UserError, match=f"model.path: .*{message}"):
        Policy.open(ModelSettings(path=str(folder)))


def test_transformers_reads_weights_that_were_written_in_several_files(tiny, tmp_path):
    tensors = load_file(tiny() / "model.safetensors")
    shutil.copy(tiny() / "config.json", tmp_path)
    write_weights(tmp_path, tensors.items(), file_bytes=50_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    torch.testing.assert_close(oracle.load(tmp_path).state_dict(), tensors, atol=0, rtol=0)
    next(tmp_path.glob("model-00002*")).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"cannot read the weights in .*model-00002"):
        open_weights(tmp_path)


def test_a_tokenizer_beyond_the_embedding_serves_until_such_a_token_comes(tiny, tmp_path):
    rows = [{"prompt": "w7 w59", "completion": " w8"}, {"prompt": "w60 w7", "completion": " w8"}]
    keys = [f"model.path={tiny(vocab_size=60)}", f"data.train={tmp_path}/rows.jsonl"]
    rl, sft = load_config([*keys, "rollout.max_response_tokens=4"]), load_config(keys, command="sft")
    write_jsonl(tmp_path / "rows.jsonl", rows[:1])
    assert Job.of(rl).prompts[0].ids == [7, 59] and len(SupervisedJob.of(sft).prompts) == 1
    write_jsonl(tmp_path / "rows.jsonl", rows)
    for start in lambda: Job.of(rl), lambda: SupervisedJob.of(sft):
        with pytest.raises(UserError, match=r"rows.jsonl.* 2: .*'w60' with the id 60.* only 60 tokens"):
            start()


def test_a_sentencepiece_model_is_a_tokenizer_once_its_class_is_named(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a rat ate the hat"]),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=30,
    )
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode("the rat sat")
    with pytest.raises(UserError, match="does not name its tokenizer's class") as refusal:
        Policy.open(ModelSettings(path=str(folder)))
    _, _, script, path = shlex.split(str(refusal.value).splitlines()[1])
    monkeypatch.setattr(sys, "argv", ["-c", path])
    exec(script)
    for _ in "with tokenizer.json", "without it":
        tokenizer = Policy.open(ModelSettings(path=str(folder))).tokenizer
        assert tokenizer.encode("the rat sat", add_special_tokens=False) == expected
        (folder / "tokenizer.json").unlink(missing_ok=True)


def test_the_command_that_is_given_converts_pickled_weights(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny(), tmp_path / "my model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(tiny() / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"set model\.path=converted") as refusal:
        Policy.open(ModelSettings(path=str(folder)))
    _, _, script, *arguments = shlex.split(str(refusal.value).splitlines()[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(script, {})
    converted = Policy.open(ModelSettings(path="converted")).folder
    torch.testing.assert_close(load_file(converted / "model.safetensors"), tensors, atol=0, rtol=0)


def test_a_processors_chat_template_serves_a_tokenizer_without_one(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "w7 {{ messages[0].content }}"}))
    tokenizer = Policy.open(ModelSettings(path=str(folder))).tokenizer
    assert tokenizer.apply_chat_template([{"role": "user", "content": "w8"}], tokenize=False) == "w7 w8"
