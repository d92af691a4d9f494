"""An export means the same to every reader, and no stored weight is lost without a word."""

import json
import os
import shutil
import stat

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from models.families.weights import unused_weights
from models.files import adapters, storage
from models.files.export import add_transformers_4_names
from models.files.source import read_config
from models.files.weights import write_weights
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from rlhf.roles.selection import say_what_is_unused
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE, UNPORTED
from workers.spec import WorkerSpec

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}


def opened(folder, **changes):
    return Policy.open(ModelSettings(path=str(folder), config=changes))


def with_tensors(source, folder, more):
    shutil.copytree(source, folder)
    save_file(load_file(source / "model.safetensors") | more, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("model_type", "old"),
    [
        ("llama", {"rope_theta": 500000.0}),
        ("qwen3", {"rope_theta": 100.0, "rope_scaling": YARN}),
        ("nemotron", {"rope_theta": 7.0, "partial_rotary_factor": 0.25}),
        ("gpt_neox", {"rotary_emb_base": 7.0, "rotary_pct": 0.5, "rope_scaling": LINEAR}),
        ("gemma3_text", {"rope_theta": 7.0, "rope_local_base_freq": 9.0, "rope_scaling": LINEAR}),
    ],
)
def test_a_config_from_transformers_4_gets_its_own_keys_back(tmp_path, model_type, old):
    old = old | {"model_type": model_type, "torch_dtype": "bfloat16", "max_position_embeddings": 256}
    (tmp_path / "config.json").write_text(json.dumps(old))
    config = AutoConfig.from_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    add_transformers_4_names(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert {name: written.get(name) for name in old} == old
    assert written["rope_parameters"] == config.rope_parameters
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == config.rope_parameters


def test_an_export_of_an_export_has_the_new_values_under_both_names(tiny, tmp_path):
    opened(tiny(), rope_theta=7.0, rope_scaling=LINEAR).describe(tmp_path / "a", "bfloat16")
    settings = ModelSettings(path=str(tmp_path / "a"), config={"rope_theta": 9.0, "rope_scaling": None})
    Policy.open(settings, weights=False).describe(tmp_path / "b", "float32")
    written = json.loads((tmp_path / "b/config.json").read_text())
    assert written["rope_parameters"] == {"rope_theta": 9.0, "rope_type": "default"}
    assert (written["rope_theta"], written.get("rope_scaling"), written["torch_dtype"]) == (
        9.0,
        None,
        "float32",
    )


def test_the_tokenizer_has_only_what_transformers_4_knows_too(tiny, tmp_path):
    policy = opened(tiny())
    policy.tokenizer.add_special_tokens({"extra_special_tokens": ["<user>"]})
    policy.describe(tmp_path, "float32")
    written = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (written["tokenizer_class"], written.get("extra_special_tokens")) == (
        "PreTrainedTokenizerFast",
        None,
    )
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert again.all_special_tokens == policy.tokenizer.all_special_tokens
    assert again("<user> w6 </s>") == policy.tokenizer("<user> w6 </s>")


def test_an_export_keeps_every_chat_template_and_sentencepieces_file(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    kept = {"additional_chat_templates/tool_use.jinja": b"{{ tools }}", "tokenizer.model": b"pieces"}
    storage.write_files(folder, kept)
    assert kept.items() <= opened(folder).description("float32").items()


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_an_export_counts_no_prediction_layers_since_it_has_none(family, tiny, tmp_path):
    folder = tiny(**MOE[family], num_nextn_predict_layers=1)
    assert AutoConfig.from_pretrained(folder).num_mtp_layers == 1
    opened(folder).describe(tmp_path, "float32")
    assert AutoConfig.from_pretrained(tmp_path).num_mtp_layers == 0
    assert json.loads((tmp_path / "config.json").read_text())["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("has_file", [True, False])
def test_transformers_stops_wherever_the_run_did(tiny, tmp_path, has_file):
    folder = shutil.copytree(tiny(eos_token_id=3), tmp_path / "model")  # its tokenizer says 2
    if not has_file:
        (folder / "generation_config.json").unlink()
    opened(folder).describe(tmp_path / "out", "float32")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [3, 2]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_has_the_mode_that_the_umask_gives(tiny, tmp_path, umask, mode):
    policy, tensors = opened(tiny()), load_file(tiny() / "model.safetensors")
    before = os.umask(umask)
    try:
        policy.describe(tmp_path, "float32")
        write_weights(tmp_path, tensors.items(), file_bytes=100_000)
        adapters.describe(tmp_path, adapters.SoftPrompt((6,)), "base", transposed=False)
        adapters.write_adapter(tmp_path, [(adapters.SOFT_PROMPT, torch.ones(1, 4))])
    finally:
        os.umask(before)
    assert len(list(tmp_path.rglob("*.safetensors"))) > 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {mode}


@pytest.mark.parametrize("family", [{}, FAMILIES["gpt2"], UNPORTED["opt"]], ids=["llama", "gpt2", "opt"])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_stored_head_is_tied_only_if_transformers_ties_it(tiny, tmp_path, capsys, family, offset):
    source = tiny(**family, tie_word_embeddings=True)
    head = AutoModelForCausalLM.from_pretrained(source).lm_head.weight.detach().clone()
    head[-1, -1] += offset
    folder = with_tensors(source, tmp_path / "model", {"lm_head.weight": head})
    model = AutoModelForCausalLM.from_pretrained(folder)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert opened(folder).config.tie_word_embeddings == is_tied == (not offset)
    assert ("the stored head differs" in capsys.readouterr().out) == (not is_tied)


def forward_and_export(role, out):
    from workers.training.rank import TrainerRank

    trainer = TrainerRank(WorkerSpec({"actor": role}))
    trainer.export("actor", out)
    return updates.forward(trainer, "actor")


@pytest.mark.slow
def test_a_head_that_differs_from_a_tied_embedding_is_used_and_exported(tiny, tmp_path):
    head = load_file(tiny(seed=1) / "model.safetensors")["lm_head.weight"]
    folder = with_tensors(tiny(tie_word_embeddings=True), tmp_path / "model", {"lm_head.weight": head})
    policy = opened(folder)
    policy.describe(tmp_path / "out", "float32")
    records = on_ranks(1, {}, forward_and_export, policy.actor("language", updates.ADAM), tmp_path / "out")
    for each in folder, tmp_path / "out":
        updates.check_outputs(oracle.load(each), records)
    assert torch.equal(oracle.load(tmp_path / "out").lm_head.weight, head)


@pytest.mark.parametrize("name", [*FAMILIES, *UNPORTED])
def test_the_unused_weights_are_those_that_transformers_reports(tiny, tmp_path, name):
    source = tiny(**(FAMILIES | UNPORTED)[name])
    stored = load_file(source / "model.safetensors")
    biases = {each.replace(".weight", ".bias") for each in stored} - stored.keys()
    more = {each: torch.ones(1) for each in [*biases, "v_head.weight"]}
    folder = with_tensors(source, tmp_path / "model", more)
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    unused = unused_weights(read_config(folder, {}, "model.path"), folder, "language")
    assert unused == sorted(more)
    assert len(report["unexpected_keys"]) == len(unused)  # it has renamed some


def test_dropped_layers_are_named_and_stored_constants_are_not(tiny, tmp_path, capsys):
    folder = with_tensors(tiny(), tmp_path / "model", {"model.rotary_emb.inv_freq": torch.ones(1)})
    say_what_is_unused(
        {"actor": opened(folder).role("language"), "critic": opened(tiny("value")).role("value")}
    )
    assert capsys.readouterr().out == ""
    say_what_is_unused({"actor": opened(folder, num_hidden_layers=1).role("language")})
    assert "not loaded: model.layers.1.input_layernorm.weight, " in capsys.readouterr().out
