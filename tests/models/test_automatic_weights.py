"""Without a port: fused experts, assembled weights, buffers and scalars, from the files to the export."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from models.errors import UserError
from models.families.stored import stored_form, trainers_weights
from models.settings import LoraSettings
from tests import exports, oracle, updates
from tests.every_family import write_family
from tests.ranks import on_ranks
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

pytestmark = pytest.mark.slow

LAYOUT = {"tp": 2, "recompute": True}
TWO = {"num_hidden_layers": 2}
# By model_type, each with what it is here for.
FAMILIES = {
    "hy_v3": TWO | {"num_experts": 5, "num_local_experts": 5},  # a renamed buffer, and uneven shares
    "deepseek_v4": TWO
    | {"mlp_layer_types": ["hash_moe", "moe"], "num_experts_per_tok": 1}  # buffers
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]},
    "apertus": {"num_hidden_layers": 1},  # scalars
}
CONSTANT = ("gate.bias", "expert_bias", "tid2eid", "act_fn.beta", "act_fn.eps")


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
    spec = WorkerSpec({"actor": roles["hy_v3"]}, layout, **updates.engine(2))
    return records | {"gaps": updates.sampler_gaps(spec)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("automatic")
    folders = {name: write_family(out / name / "base", name, **changes) for name, changes in FAMILIES.items()}
    roles = {name: exports.described(folder, out / name) for name, folder in folders.items()}
    roles["lora"] = exports.described(folders["hy_v3"], out / "lora", lora=LoraSettings(rank=4))
    return roles, on_ranks(2, LAYOUT, train_all, roles, out), out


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


def test_each_rank_holds_a_share_of_the_experts(trained):
    assert [rank["hy_v3"]["experts"] for rank in trained[1]] == [{3}, {2}]


def test_the_sampler_follows_an_update(trained):
    gaps = trained[1][0]["gaps"]
    assert max(gaps["fresh"], gaps["one token"]) < 1e-4 < 1e-2 < gaps["stale"]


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


def test_weights_that_are_cut_from_one_tensor_join_again_across_buckets(tmp_path):
    folder = write_family(tmp_path, "hrm_text", num_hidden_layers=1)
    config, expected = oracle.role_of(folder).config, oracle.load(folder).state_dict()
    as_stored, buffer, joined = stored_form(config), torch.empty(2**15), {}
    for name, stored in trainers_weights(config, folder).items():
        oracle.assert_close(stored[slice(5, 9),], expected[name][5:9], 0)
        bucket = [(name, buffer[: expected[name].numel()].view(stored.get_shape()).copy_(stored[()]))]
        joined |= {key: tensor.clone() for key, tensor in as_stored(bucket)}
    oracle.assert_close(joined, load_file(folder / "model.safetensors"), 0)
