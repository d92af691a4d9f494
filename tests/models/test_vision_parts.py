"""From an image to its tokens, pixels, positions and features, in one process."""

import json
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, GradientCheckpointingLayer

from models.errors import UserError
from models.families import blueprint_of
from models.images import Image, ImageSpan
from models.kernels import blockwise
from models.kernels.sdpa import CpuAttention
from models.parallel import tree_attention
from models.parallel.segments import Segments
from models.settings import ModelSettings
from models.vision import features, tower
from models.vision.positions import mrope_positions
from rlhf.cli import main
from rlhf.config.schemas import ReferenceSettings
from rlhf.roles.policy import Policy
from rlhf.roles.selection import reference_role
from tests import dense, oracle, updates, vision_oracle
from tests.tiny import write_jsonl
from tests.tiny_vision import png, tiny_image, write_vision_model
from tests.vision_oracle import SMALL, TALL, TWIN, WIDE
from workers.layout import check_layout
from workers.memory.phases import estimate
from workers.memory.state import ByteCounter
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec
from workers.training.image_checks import check_images


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_vision_model(tmp_path_factory.mktemp(family), family))


def policy_of(folder, **settings):
    return Policy.open(ModelSettings(path=str(folder), **settings))


CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 6, "pan_and_scan_max_num_crops": 3}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen2_5_vl", {}),
        ("qwen2_5_vl", {"min_pixels": 200, "max_pixels": 900}),
        ("gemma3", {}),
        ("gemma3", CROPS),
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 27}}),
        ("idefics3", {"size": {"longest_edge": 7}}),
        ("idefics3", {"do_image_splitting": False}),
    ],
    ids=str,
)
def test_an_images_size_gives_the_text_of_transformers_processor(family, overrides, folder_of):
    ours = policy_of(folder_of(family), image_processor=overrides).vision.processor
    theirs, draw = AutoProcessor.from_pretrained(folder_of(family)), random.Random(0)
    texts = set()
    for _ in range(25):
        image = tiny_image(draw.randint(4, 60), draw.randint(4, 60))
        expected = theirs(
            text=[ours.marker], images=[[image.open()]], return_text_replacement_offsets=True, **overrides
        )
        texts.add(text := ours.expand(image))
        assert text == expected["text_replacement_offsets"][0][0]["replacement"]
        for name, pixels in ours.pixels(image).items():
            oracle.assert_close(pixels, torch.stack(list(map(torch.as_tensor, expected[name]))), 0)
    assert len(texts) > 1 or overrides != CROPS


def test_an_images_own_bounds_apply_within_the_models(folder_of):
    processor = policy_of(folder_of("qwen2_5_vl")).vision.processor  # 32 to 320 pixels, 16 a token
    options = [{}, {"max_pixels": 64}, {"max_pixels": 10**6}, {"max_pixels": 1}]
    images = [Image.of(png(40, 40), each) for each in options] + [Image.of(png(8, 8), {"min_pixels": 144})]
    assert [processor.count(each) for each in images] == [16, 4, 16, 1, 9]
    assert [len(processor.pixels(each)["pixel_values"]) for each in images] == [64, 16, 64, 4, 36]
    with pytest.raises(UserError, match="402 x 2"):
        processor.expand(tiny_image(402, 2))


def test_the_older_file_of_qwens_processor_is_read(folder_of, tmp_path):
    for file in folder_of("qwen2_5_vl").iterdir():
        if file.name != "processor_config.json":
            (tmp_path / file.name).symlink_to(file)
    assert policy_of(tmp_path).vision is None
    published = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(published))
    photo = Image("", width=2800, height=1400)
    assert policy_of(tmp_path).vision.processor.grid(photo) == (50, 100)
    smaller = policy_of(tmp_path, image_processor={"size": {"longest_edge": 200 * 28 * 28}})
    assert smaller.vision.processor.grid(photo) == (10, 20)


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("qwen2_5_vl", {"image_processor": {"patch_size": 4}}, "model.image_processor.patch_size"),
        ("qwen2_5_vl", {"image_processor": {"max_pixels": "many"}}, "model.image_processor.max_pixels"),
        ("qwen2_5_vl", {"image_processor": {"max_pixels": 0}}, "model.image_processor.max_pixels"),
        ("gemma3", {"image_processor": {"max_pixels": 64}}, "model.image_processor.max_pixels"),
        ("idefics3", {"image_processor": {"size": 16}}, "model.image_processor.size"),
        ("idefics3", {"image_processor": {"do_image_splitting": 0}}, "image_processor.do_image_splitting"),
        (None, {"image_processor": {"max_pixels": 64}}, "model.image_processor"),
        ("gemma3", {"vision": "train", "config": {"attn_logit_softcapping": 5.0}}, "model.vision"),
        (None, {"vision": "train"}, "model.vision"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(family, settings, key, folder_of, tiny):
    with pytest.raises(UserError, match=key):
        policy_of(folder_of(family) if family else tiny(), **settings)


def test_a_run_without_images_has_no_tower_to_train(folder_of):
    assert policy_of(folder_of("gemma3")).without_images().role("language").vision is None
    with pytest.raises(UserError, match=r"model\.vision"):
        policy_of(folder_of("gemma3"), vision="train").without_images()


def test_only_a_reference_that_is_reset_follows_the_trained_tower(folder_of):
    policy = policy_of(folder_of("gemma3"), vision="train")
    roles = [reference_role(ReferenceSettings(reset_every=every), policy, True) for every in (0, 2)]
    assert [role.vision.trained for role in (*roles, policy.role("value"))] == [False, True, False]


def test_another_model_reads_the_policys_images_only_if_they_become_the_same_tokens(folder_of):
    policy = policy_of(folder_of("qwen2_5_vl"), image_processor={"max_pixels": 64})
    batch = vision_oracle.batch_of(policy.role("language"), vision_oracle.FLAT)
    alike = reference_role(ReferenceSettings(path=str(folder_of("qwen3_vl"))), policy, True)
    check_images(batch, alike)
    other = reference_role(
        ReferenceSettings(path=str(folder_of("gemma3"))), replace(policy, tokenizer=None), True
    )
    with pytest.raises(UserError, match=r"reference\.path"):
        check_images(batch, other)


def test_a_prompt_that_is_cut_within_an_image_is_refused(folder_of):
    role = vision_oracle.role_of(folder_of("qwen2_5_vl"))
    batch = vision_oracle.batch_of(role, vision_oracle.FLAT[:1])
    check_images(batch, role)
    with pytest.raises(UserError, match="prompt 0"):
        check_images(replace(batch, prompt_ids=batch.prompt_ids[:6], prompt_lengths=torch.tensor([6])), role)


def test_the_first_stage_must_have_deepstacks_layers(folder_of):
    role = vision_oracle.role_of(folder_of("qwen3_vl"))
    check_layout(WorkerSpec({"actor": role}, ParallelSettings(pp=3)), 3)
    check_layout(WorkerSpec({"actor": replace(role, vision=None)}, ParallelSettings(pp=4)), 4)
    with pytest.raises(UserError, match=r"parallel\.pp"):
        check_layout(WorkerSpec({"actor": role}, ParallelSettings(pp=4)), 4)


def test_a_branch_goes_on_from_its_parents_next_position(folder_of):
    """A token, an image of 2 x 3 tokens and a token; then a run after the last, and one after the first."""
    processor = vision_oracle.role_of(folder_of("qwen2_5_vl")).vision.processor
    found = mrope_positions(processor, [ImageSpan(tiny_image(12, 8), 1, 6)], [8, 2, 1], [-1, 7, 0])
    assert found.T.tolist() == [
        [0, 1, 1, 1, 1, 1, 1, 4, 5, 6, 1],
        [0, 1, 1, 1, 2, 2, 2, 4, 5, 6, 1],
        [0, 1, 2, 3, 1, 2, 3, 4, 5, 6, 1],
    ]


@pytest.mark.parametrize("kernel", [CpuAttention, blockwise.Blockwise])
@pytest.mark.parametrize("window", [None, 3])
def test_an_images_tokens_see_each_other_and_no_later_image(kernel, window, monkeypatch):
    monkeypatch.setattr(tree_attention, "attention_kernel", lambda *_: kernel)
    monkeypatch.setattr(blockwise, "BLOCK", 4)
    chain = Segments([9] * 12, [-1, *range(4, 100, 9)])  # it takes several calls of the kernel
    for segments in map(dense.with_images, [chain, Segments([3, 17, 1], [-1] * 3), dense.random_forest(0)]):
        ours, expected = (
            dense.output_and_gradients(attend, segments, (6, 2), (8, 8), window, torch.float32, scale=0.7)
            for attend in (tree_attention.attend_to_ancestors, dense.attention)
        )
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_the_gpus_call_for_all_windows_at_once_gives_the_same_features(family, folder_of, monkeypatch):
    def by_run(query, key, value, starts, _, longest, __, scale):
        assert longest == starts.diff().max()
        runs = zip(
            *(x.transpose(0, 1).split(starts.diff().tolist(), 1) for x in (query, key, value)), strict=True
        )
        calls.append(len(starts) - 1)
        return torch.cat([F.scaled_dot_product_attention(*run, scale=scale) for run in runs], 1).transpose(
            0, 1
        )

    vision, calls = vision_oracle.role_of(folder_of(family)).vision, []
    module = tower.Tower.load(vision, folder_of(family), torch.float32)
    expected = module(WIDE)
    monkeypatch.setattr(tower.varlen, "varlen_attn", by_run)
    module.use_flash_attention()
    oracle.assert_close(module(WIDE), expected, 1e-5)
    assert calls == ([3, 1] if family == "qwen2_5_vl" else [1, 1])


def test_a_process_has_one_frozen_tower_which_forgets_its_oldest_images(folder_of, monkeypatch):
    folder, encoded = folder_of("gemma3"), []
    monkeypatch.setattr(features, "_towers", {})
    monkeypatch.setattr(features, "CACHE_BYTES", 3 * 4 * 48 * 4)  # three images
    shared, again, cropping = (
        features.frozen_tower(vision_oracle.role_of(folder, **own).vision, folder, torch.float32)
        for own in ({}, {}, CROPS)
    )
    assert shared is again is not cropping
    shared.load().register_forward_pre_hook(lambda _, given: encoded.append(given[0]))
    with torch.inference_mode():
        assert not shared(WIDE).is_inference()
    for image in TALL, Image.of(WIDE.read()), SMALL, TWIN, WIDE, TALL:
        shared(image)
    assert encoded == [WIDE, TALL, SMALL, TWIN, TALL]
    assert len(cropping(WIDE)) == 12


def test_a_tower_is_read_under_transformers_4s_names_and_must_be_whole(folder_of, tmp_path):
    folder = folder_of("gemma3")
    vision, stored = vision_oracle.role_of(folder).vision, load_file(folder / "model.safetensors")
    older = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in stored.items()}
    save_file(older, tmp_path / "model.safetensors")
    oracle.assert_close(
        *(tower.Tower.load(vision, each, torch.float32)(WIDE) for each in (tmp_path, folder)), 0
    )
    del older["multi_modal_projector.mm_input_projection_weight"]
    save_file(older, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="mm_input_projection_weight"):
        tower.Tower.load(vision, tmp_path, torch.float32)


def test_an_agents_process_expands_an_image_without_torch():
    program = "import sys, models.vision.processor; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("trained", [False, True])
def test_the_plan_counts_a_tower_once_if_it_is_frozen_and_else_with_the_actor(trained, folder_of):
    policy = policy_of(folder := folder_of("qwen3_vl"), vision="train" if trained else "frozen")
    roles = {"actor": policy.actor("language", updates.ADAM), "reference": policy.reference()}
    roles["critic"] = policy.role("value", updates.ADAM)
    blind, counter = {name: replace(role, vision=None) for name, role in roles.items()}, ByteCounter(2)
    without, plan = (estimate(WorkerSpec(each, context=64), 1, 2**40, counter) for each in (blind, roles))
    count = oracle.load(folder).model.visual.num_parameters()
    added = [
        ours - theirs
        for ours, theirs in zip(*(x.phases["update actor"][:3] for x in (plan, without)), strict=True)
    ]
    # Weights, gradients, and a master with two moments. Megatron pads its buffers.
    assert added == pytest.approx(
        [4 * count, 4 * count, 12 * count] if trained else [2 * count, 0, 0], rel=0.03
    )


def test_the_plan_names_the_tower_unless_it_finds_no_image_in_the_data(folder_of, tmp_path, capsys):
    folder, data = (
        folder_of("idefics3"),
        write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "w7", "answer": "w8"}] * 2),
    )
    command = ["plan", f"model.path={folder}", "cluster.gpu=H100", "rollout.max_response_tokens=8"]
    model = oracle.load(folder).model
    count = sum(x.numel() for part in (model.vision_model, model.connector) for x in part.parameters())
    assert main(command) == 0
    assert re.search(rf"\b20 .*tokens.* {count:,} ", capsys.readouterr().out)  # 2 x 2 tiles and the whole
    assert main([*command, f"data.train={data}", "reward.fn=exact", "batch.prompts=2"]) == 0
    assert f"{count:,}" not in capsys.readouterr().out


def test_qwens_published_config_is_read_and_its_export_keeps_mrope_for_transformers_4(folder_of, tmp_path):
    """That config is flat, and calls its RoPE `mrope`."""
    source, old = folder_of("qwen2_5_vl"), shutil.copytree(folder_of("qwen2_5_vl"), tmp_path / "old")
    config = json.loads((source / "config.json").read_text())
    flat = config.pop("text_config") | config | {"rope_theta": 100.0}
    del flat["rope_parameters"]
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": [4, 6, 6]}
    (old / "config.json").write_text(json.dumps(flat))
    policy_of(old).describe(new := tmp_path / "new", "float32")
    shutil.copy(source / "model.safetensors", new)
    for policy in policy_of(old), policy_of(new):
        assert blueprint_of(policy.config) == blueprint_of(policy_of(source).config)
        assert policy.config.rope_parameters["rope_theta"] == 100 and policy.vision.width == 128
    written = json.loads((new / "config.json").read_text())["text_config"]
    assert written["rope_scaling"]["mrope_section"] == [4, 6, 6]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3"])
def test_a_towers_layers_can_be_computed_again(family, folder_of):
    module = tower.Tower.load(
        vision_oracle.role_of(folder_of(family)).vision, folder_of(family), torch.float32
    )
    block, calls = next(x for x in module.modules() if isinstance(x, GradientCheckpointingLayer)), []
    block.mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    expected = torch.autograd.grad(module(WIDE).square().sum(), list(module.parameters()))
    module.recompute_layers()
    oracle.assert_close(torch.autograd.grad(module(WIDE).square().sum(), list(module.parameters())), expected)
    assert len(calls) == 1 + 2
