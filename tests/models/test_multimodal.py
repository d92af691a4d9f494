"""A multimodal checkpoint trains its language model, and its export is the original class again."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from models.errors import UserError
from models.families.weights import unused_weights
from models.files.storage import write_files
from models.files.tower import tower_name
from models.settings import LoraSettings, ModelSettings
from rlhf.roles.policy import Policy
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import MULTIMODAL, write_multimodal_model
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

CASES = [*MULTIMODAL, "gemma3-lora"]


def update_and_export(roles, out):
    from workers.training.rank import TrainerRank

    records = {}
    for name, role in roles.items():
        worker = TrainerRank(WorkerSpec({"actor": role}, ParallelSettings(tp=2)))
        before = updates.update(worker, "actor")
        worker.export("actor", out / name)
        records[name] = before, updates.forward(worker, "actor")
    return records


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: write_multimodal_model(tmp_path_factory.mktemp(name), name) for name in MULTIMODAL}
    for folder in folders.values():
        (folder / "preprocessor_config.json").write_text('{"size": 8}')
    return folders | {"gemma3-lora": folders["gemma3"]}


@pytest.fixture(scope="module")
def trained(folders, tmp_path_factory):
    out, roles = tmp_path_factory.mktemp("exports"), {}
    for name, folder in folders.items():
        policy = Policy.open(ModelSettings(path=str(folder), lora=LoraSettings(rank=4 * ("lora" in name))))
        write_files(out / name, policy.description("float32"))
        roles[name] = policy.actor("language", updates.ADAM)
    return on_ranks(2, {"tp": 2}, update_and_export, roles, out), out


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_text_trains_and_the_rest_passes_into_the_export(name, folders, trained):
    (ranks, out), original = trained, oracle.load(folders[name])
    before, after = ([rank[name][at] for rank in ranks] for at in (0, 1))
    exported = oracle.load(out / name)
    assert type(exported) is type(original)
    updates.check_outputs(exported, after)
    stored, written = (load_file(each / "model.safetensors") for each in (folders[name], out / name))
    stored, written = ({tower_name(key): x for key, x in each.items()} for each in (stored, written))
    others = [key for key in stored if "language_model" not in key and "lm_head" not in key]
    assert others and all(torch.equal(stored[key], written[key]) for key in others)
    assert (out / name / "preprocessor_config.json").read_text() == '{"size": 8}'
    if "lora" in name:
        updates.check_outputs(PeftModel.from_pretrained(original, out / name / "adapter"), after)
    else:
        updates.check_update(original, before)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_no_weight_of_the_language_model_is_unused(name, folders):
    policy = Policy.open(ModelSettings(path=str(folders[name])))
    assert unused_weights(policy.config, policy.folder, "language") == []


def test_a_reward_model_is_the_language_model_alone(folders, tmp_path):
    policy = Policy.open(ModelSettings(path=str(folders["mistral3"])))
    policy.config.update({"architectures": ["MistralForSequenceClassification"], "num_labels": 1})
    policy.describe(tmp_path, "float32")
    config = type(policy.config).from_pretrained(tmp_path)
    assert AutoModelForSequenceClassification.from_config(config).score.out_features == 1
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "mistral"


def test_other_multimodal_models_are_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    with pytest.raises(UserError, match="'llava' is multimodal, and of those only gemma3"):
        Policy.open(ModelSettings(path=str(tmp_path)), weights=False)
