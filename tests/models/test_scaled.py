"""Checkpoints in FP8 and MXFP4 against transformers' dequantisation, and what their exports keep."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from models.errors import UserError
from models.families.weights import unused_weights
from models.files.weights import open_weights
from tests import exports, oracle, updates
from tests.every_family import write_family
from tests.quantised import in_blocks, write_fp8, write_mxfp4, write_quantised
from tests.ranks import on_ranks
from tests.sampling import add_prediction_head
from tests.tiny import MOE, write_tiny_model
from workers.settings import ParallelSettings

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
INDICES = [(), (slice(3, 37),), (slice(None), slice(31, 67)), (slice(17, 18), slice(5, 64))]
LAYOUT = {"tp": 2}
HEAD = "model.layers.2."


def by_transformers(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def test_any_slice_of_fp8_equals_transformers(tiny, tmp_path):
    generator = torch.Generator().manual_seed(0)
    codes, scales = in_blocks(torch.randn(48, 96, generator=generator), (16, 32))
    exponents = torch.randint(120, 130, (48, 3), generator=generator).byte()
    fp4 = torch.randint(-128, 128, (48, 48), generator=generator).char()
    stored = {
        ("blocks.weight", "blocks.weight_scale_inv"): (codes, scales),
        ("exponents.weight", "exponents.scale"): (codes, exponents[:3].view(torch.float8_e8m0fnu)),
        ("fp4.weight", "fp4.scale"): (fp4, exponents),
        ("experts.up_proj", "experts.up_proj_scale_inv"): (
            codes.repeat(40, 1, 1),
            scales * torch.arange(40)[:, None, None],
        ),
    }
    expected = {name: by_transformers(*pair) for (name, _), pair in stored.items()}
    # transformers takes only whole blocks, which DeepSeek's 576 rows of latents are not.
    stored["cut.weight", "cut.weight_scale_inv"] = codes[:40, :70], scales
    expected["cut.weight"] = expected["blocks.weight"][:40, :70]
    tensors = {
        name: x.contiguous().clone()
        for names, pair in stored.items()
        for name, x in zip(names, pair, strict=True)
    }
    found = open_weights(
        write_quantised(tiny(), tmp_path, tensors | {"cut.input_scale": torch.ones(())}, FP8)
    )
    assert found.keys() == expected.keys()
    for name, whole in expected.items():
        assert tuple(found[name].get_shape()) == whole.shape
        for index in INDICES:
            oracle.assert_close(found[name][index], whole[index], 0)

    one_scale = {"a.weight": codes, "a.weight_scale_inv": torch.tensor(0.25)}
    found = open_weights(write_quantised(tiny(), tmp_path / "one", one_scale, {"quant_method": "fp8"}))
    oracle.assert_close(found["a.weight"][INDICES[2]], by_transformers(*one_scale.values())[INDICES[2]], 0)


def test_any_slice_of_mxfp4_equals_transformers(tiny, tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (20, 70, 3, 16), generator=generator).byte()
    scales = torch.randint(110, 140, (20, 70, 3), generator=generator).byte()
    tensors = {"up_proj_blocks": blocks, "up_proj_scales": scales}
    (found,) = open_weights(write_quantised(tiny(), tmp_path, tensors, {"quant_method": "mxfp4"})).values()
    whole = convert_moe_packed_tensors(blocks, scales)
    assert tuple(found.get_shape()) == whole.shape
    for index in [*INDICES, (slice(2, 4), slice(30, 35), slice(9, 11))]:
        oracle.assert_close(found[index], whole[index], 0)


@pytest.mark.parametrize(
    ("more", "quantization", "named"),
    [
        ({}, FP8, "a.weight"),
        ({"a.weight_scale_inv": torch.ones(3, 3)}, None, "a.weight"),
        ({"a.weight_scale_inv": torch.ones(3, 2)}, FP8, "weight_block_size"),
        ({"b_blocks": torch.ones(1, 2, 3, 16).byte()}, {"quant_method": "mxfp4"}, "b_scales"),
    ],
)
def test_codes_without_their_scales_are_refused(more, quantization, named, tiny, tmp_path):
    tensors = {"a.weight": torch.ones(48, 96).to(torch.float8_e4m3fn)} | more
    with pytest.raises(UserError, match=named):
        open_weights(write_quantised(tiny(), tmp_path, tensors, quantization))


def train_all(roles, out):
    layout = ParallelSettings(**LAYOUT)
    return {name: exports.update_and_store(role, out / name, layout)[1] for name, role in roles.items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("scaled")
    latent = write_tiny_model(out / "latent", **MOE["deepseek_v3"] | {"kv_lora_rank": 16})
    small = {"num_hidden_layers": 2}
    folders = {
        "ported": write_fp8(add_prediction_head(latent), out / "ported" / "base", [2, 4]),
        "assembled": write_fp8(
            write_family(out / "olmoe", "olmoe", **small), out / "assembled" / "base", [32, 32]
        ),
        "mxfp4": write_mxfp4(write_family(out / "gpt_oss", "gpt_oss", **small), out / "mxfp4" / "base"),
    }
    roles = {name: exports.described(folder, out / name) for name, folder in folders.items()}
    return roles, on_ranks(2, LAYOUT, train_all, roles, out), out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ported", "assembled", "mxfp4"])
def test_all_weights_train_and_the_export_is_a_plain_model(name, trained):
    roles, ranks, out = trained
    assert unused_weights(roles[name].config, roles[name].folder, "language") == []
    dequantised = oracle.load(roles[name].folder).float()  # as transformers does without a GPU
    updates.check_update(dequantised, [rank[name]["before"] for rank in ranks])
    updates.check_outputs(oracle.load(out / name / "export"), [rank[name]["after"] for rank in ranks])
    assert {each.dtype for each in exports.both_exports(roles[name], out / name).values()} == {torch.float32}
    assert "quantization_config" not in json.loads((out / name / "export" / "config.json").read_text())


@pytest.mark.slow
def test_an_export_keeps_the_prediction_head_while_the_base_model_is_there(trained, capsys):
    role, out = trained[0]["ported"], trained[2] / "ported"
    stored, exported = (
        load_file(role.folder / "model.safetensors"),
        exports.export_checkpoint(role, out, "kept"),
    )
    head = {
        name: by_transformers(each, stored[f"{name}_scale_inv"]) if each.itemsize == 1 else each
        for name, each in stored.items()
        if name.startswith(HEAD) and not name.endswith("_scale_inv")
    }
    oracle.assert_close({name: each for name, each in exported.items() if name.startswith(HEAD)}, head, 0)

    shutil.move(role.folder, out / "moved")
    try:
        assert exports.export_checkpoint(role, out, "lost").keys() == exported.keys() - head.keys()
    finally:
        shutil.move(out / "moved", role.folder)
    assert str(role.folder) in capsys.readouterr().out.replace("\n", "")
    configs = [json.loads((out / each / "config.json").read_text()) for each in ("export", "kept", "lost")]
    assert [each["num_nextn_predict_layers"] for each in configs] == [1, 1, 0]
