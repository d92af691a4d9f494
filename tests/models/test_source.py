"""A model's folder, config and stop tokens."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from models.errors import UserError
from models.files.weights import open_weights, write_weights
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from tests import oracle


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
        ({"vocab_size": 60}, "its tokenizer has 61 tokens"),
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
