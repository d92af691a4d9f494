"""Without a port: fused experts, assembled weights, buffers and scalars, from the files to the export."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from models.errors import UserError
from models.families.stored import trainers_weights
from models.settings import LoraSettings
from tests import exports, oracle, updates
from tests.every_family import write_family
from tests.ranks import on_ranks
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

pytestmark = pytest.mark.slow

LAYOUT = {"tp": 3, "recompute": True}  # 4 experts, so the ranks' shares differ
TWO = {"num_hidden_layers": 2}
# By model_type, each with what it is here for.
FAMILIES = {
    "ernie4_5_moe": TWO,  # a frozen parameter that is stored under another name
    "deepseek_v4": TWO
    | {"mlp_layer_types": ["hash_moe", "moe"], "num_experts_per_tok": 1}  # buffers
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]},
    "apertus": TWO,  # scalars
    "hrm_text": {"num_hidden_layers": 1},  # weights that are cut from one tensor, and a prefix
    "llama4_text": TWO,  # experts that all get every token
}
CONSTANT = ("e_score_correction_bias", "tid2eid", "act_fn.beta", "act_fn.eps", "z_L_init")


def train_all(roles, out):
    records, layout = {}, ParallelSettings(**LAYOUT)
    for name, role in roles.items():
        worker, record = exports.update_and_store(role, out / name, layout)
        parameters = dict(worker.models["actor"].stages[0].model.named_parameters())
        record["experts"] = {len(each) for name, each in parameters.items() if ".experts." in name}
        for parameter in parameters.values() if not role.adapter else ():
            parameter.data.zero_()
        worker.load("actor", out / name / "checkpoint" / "actor")
        records[name] = record | {"resumed": updates.forward(worker, "actor")}
    return records


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("automatic")
    folders = {name: write_family(out / name / "base", name, **changes) for name, changes in FAMILIES.items()}
    roles = {name: exports.described(folder, out / name) for name, folder in folders.items()}
    roles["lora"] = exports.described(folders["ernie4_5_moe"], out / "lora", lora=LoraSettings(rank=4))
    return roles, on_ranks(3, LAYOUT, train_all, roles, out), out


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_resumes_and_is_exported_as_it_was_stored(name, trained):
    roles, ranks, out = trained
    before, after, resumed = ([rank[name][key] for rank in ranks] for key in ("before", "after", "resumed"))
    updates.check_update(oracle.load(roles[name].folder), before)
    for records in after, resumed:
        updates.check_outputs(oracle.load(out / name / "export"), records)
    stored, exported = (
        load_file(roles[name].folder / "model.safetensors"),
        exports.both_exports(roles[name], out / name),
    )
    assert {key: x.shape for key, x in exported.items()} == {key: x.shape for key, x in stored.items()}
    for key in (key for key in stored if key.endswith(CONSTANT)):
        assert stored[key].any() and torch.equal(exported[key], stored[key])
    if any(".experts." in key for key in stored):
        assert [rank[name]["experts"] for rank in ranks] == [{2}, {1}, {1}]


def test_lora_leaves_the_experts_frozen_and_its_export_has_them(trained):
    roles, ranks, out = trained
    after, base = [rank["lora"]["after"] for rank in ranks], roles["lora"].folder
    updates.check_outputs(PeftModel.from_pretrained(oracle.load(base), out / "lora/export/adapter"), after)
    updates.check_outputs(oracle.load(out / "lora" / "export"), after)
    merged = load_file(out / "lora" / "export" / "model.safetensors")
    oracle.assert_close(exports.export_checkpoint(roles["lora"], out / "lora"), merged, 1e-6)


def test_a_missing_expert_is_refused_by_its_layer(tmp_path):
    folder = write_family(tmp_path, "olmoe", num_hidden_layers=1)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.2.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        trainers_weights(oracle.role_of(folder).config, folder)


def gaps_of(folder):
    role = oracle.role_of(folder, optimizer=updates.ADAM)
    return updates.sampler_gaps(WorkerSpec({"actor": role}, ParallelSettings(tp=2), **updates.engine(2)))


def test_the_sampler_follows_an_update_of_assembled_experts(tmp_path):
    folder = write_family(tmp_path, "hy_v3", **TWO)  # with a buffer, and other names in its files
    gaps = on_ranks(2, {"tp": 2}, gaps_of, folder)[0]
    assert max(gaps["fresh"], gaps["one token"]) < 1e-4 < 1e-2 < gaps["stale"]
