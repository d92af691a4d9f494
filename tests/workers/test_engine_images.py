"""An engine samples from prompts with images as the trainer and transformers read them."""

from dataclasses import dataclass, field

import pytest
import torch

from models.errors import UserError
from models.files.storage import write_files
from models.files.tower import is_tower, tower_weights
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.sampling import write_draft_heads
from tests.tiny import write_tiny_model
from tests.tiny_vision import VISION, VISION_VOCAB, write_vision_model
from tests.vision_sampling import TALL, TEMPERATURE, TWIN, WIDE, Reader, around_an_update, sample
from workers.launch import build_rank
from workers.settings import ParallelSettings, RolloutSettings
from workers.spec import WorkerSpec
from workers.weight_sync import load_engine

pytestmark = pytest.mark.slow

# A budget that would cut every image. The last prompts find theirs in vLLM's cache of features.
CHUNKED = {"engine": {"enable_chunked_prefill": True, "max_num_batched_tokens": 7, "max_num_seqs": 4}}
CRAMPED = {"engine": {"num_gpu_blocks_override": 30}}  # so that requests are preempted
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}
CROPS |= {"pan_and_scan_min_ratio_to_activate": 1.2}
FROZEN = {"vision": "frozen"}


@dataclass
class Case:
    family: str
    rollout: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)  # settings
    config: dict = field(default_factory=dict)  # of its language model
    context: int = 128


USUAL = {family: Case(family, CHUNKED if family in ("gemma3", "qwen3_vl") else {}) for family in VISION}
FURTHER = {
    "tp": Case("qwen3_vl_moe", {"tp": 2, "replay_routes": True}),
    "tp-gemma": Case("gemma3", {"tp": 2}),
    "lora": Case("qwen3_vl", model={"lora": {"rank": 4}}),
    "soft-prompt": Case("qwen3_vl", model={"soft_prompt": {"tokens": 3}} | FROZEN),
    "soft-prompt-gemma": Case("gemma3", CHUNKED, {"soft_prompt": {"tokens": 3}} | FROZEN),
    "preempted": Case("qwen3_vl", CRAMPED, context=56),
    "ngram": Case("qwen3_vl", {"speculate": "ngram"}),
    "ngram-gemma": Case("gemma3", {"speculate": "ngram"}),
    "medusa": Case("qwen3_vl", {"speculate": "medusa"}),
    "eagle": Case("qwen3_vl", {"speculate": "eagle"}),
    "yarn": Case("qwen3_vl", config={"rope_parameters": VISION["qwen3_vl"][0]["rope_parameters"] | YARN}),
    "narrow-window": Case("gemma3", config={"sliding_window": 3}),
    "crops": Case("gemma3", model={"image_processor": CROPS}),
}
IN_MAKE_TEST = ("qwen3_vl", "qwen3_5", "gemma3")  # SmolVLM and Qwen2.5-VL come below, and in a whole run


def draft_heads(folder):
    """For a tiny Qwen3-VL."""
    (text := folder / "text").mkdir()
    return write_draft_heads(folder, write_tiny_model(text, vocab_size=VISION_VOCAB))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in IN_MAKE_TEST else pytest.mark.sweep) for name in USUAL | FURTHER],
)
def test_the_samplers_gap_after_an_update(name, tmp_path):
    case, export = (USUAL | FURTHER)[name], tmp_path / "export"
    folder = write_vision_model(tmp_path / "model", case.family, **case.config)
    settings = ModelSettings(path=str(folder), **{"vision": "train"} | case.model)
    policy, rollout = Policy.open(settings), RolloutSettings(**case.rollout)
    if rollout.speculate in ("medusa", "eagle"):
        rollout = RolloutSettings(speculate=draft_heads(tmp_path)[rollout.speculate])
    write_files(export, policy.description("float32"))
    roles, layout = {"actor": policy.actor("language", updates.ADAM)}, {"tp": rollout.tp}
    spec = WorkerSpec(roles, ParallelSettings(**layout), rollout=rollout, context=case.context)
    batches, scored = on_ranks(rollout.tp, layout, around_an_update, spec, policy.tokenizer, export)[0]

    stale, fresh = (
        (x["logprobs"] - batch["sampler_logprobs"]).abs().max()
        for x, batch in zip(scored, batches, strict=True)
    )
    assert fresh < 1e-4 < 1e-2 < stale
    if settings.vision == "train":  # a soft prompt is not, and transformers would need PEFT for it
        assert Reader(folder, **settings.image_processor).gap(batches[0]) < 1e-4
        assert Reader(export, **settings.image_processor).gap(batches[1]) < 1e-4
        before, after = tower_weights(folder), tower_weights(export)
        patches = next(name for name in before if "patch_embed" in name)
        assert not torch.equal(before[patches][...], after[patches][...])


def encodings_in_two_steps(spec, tokenizer):
    from models.vision.tower import Tower

    encoded, forward = [], Tower.forward
    Tower.forward = lambda self, image: encoded.append(image) or forward(self, image)
    trainer, engine = build_rank(spec)
    for version in 0, 1:
        load_engine(trainer, engine, version)
        batch = sample(engine, spec.roles["actor"].vision.processor, tokenizer, samples=3)
        scored = {role: trainer.forward(role, batch, TEMPERATURE)["logprobs"] for role in spec.roles}
        weighted = batch.with_per_token(first=scored["actor"], second=scored["reference"])
        updates.train(trainer, "actor", weighted, oracle.weighted_sum, updates.LR, TEMPERATURE)
    return encoded, (scored["actor"] - batch["sampler_logprobs"]).abs().max()


def test_a_frozen_tower_encodes_an_image_once_for_the_engine_and_all_roles(tmp_path):
    policy = Policy.open(ModelSettings(path=str(write_vision_model(tmp_path, "idefics3"))))
    roles = {"actor": policy.actor("language", updates.ADAM), "reference": policy.reference()}
    spec = WorkerSpec(roles, rollout=RolloutSettings(), context=128)
    ((encoded, gap),) = on_ranks(1, {}, encodings_in_two_steps, spec, policy.tokenizer)
    assert encoded == [WIDE, TALL, TWIN] and gap < 1e-4


def refusals(spec, tokenizer):
    from workers.rollout.arguments import engine_arguments

    actor = spec.roles["actor"]
    with pytest.raises(UserError, match=r"rollout\.engine\.limit_mm_per_prompt"):
        settings = RolloutSettings(engine={"limit_mm_per_prompt": {"image": 1}})
        engine_arguments(actor.config, settings, torch.float32, 100, 0, vision=actor.vision)
    trainer, engine = build_rank(spec)
    with pytest.raises(RuntimeError, match=r"tower\.vision_tower"):
        engine.load(trainer.whole_tensors("actor", lambda name: not is_tower(name)))
    load_engine(trainer, engine, 0)
    with pytest.raises(UserError, match="max_num_batched_tokens"):
        sample(engine, actor.vision.processor, tokenizer)


def test_what_cannot_work_is_refused_by_name(tmp_path):
    policy = Policy.open(ModelSettings(path=str(write_vision_model(tmp_path, "gemma3")), vision="train"))
    rollout = RolloutSettings(engine=CHUNKED["engine"] | {"max_num_batched_tokens": 3, "max_num_seqs": 2})
    spec = WorkerSpec({"actor": policy.actor("language", updates.ADAM)}, rollout=rollout, context=128)
    on_ranks(1, {}, refusals, spec, policy.tokenizer)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "idefics3"])
def test_without_images_the_engine_has_the_language_model_alone(family, tmp_path):
    actor = oracle.role_of(write_vision_model(tmp_path, family), optimizer=updates.ADAM)
    (gaps,) = on_ranks(1, {}, updates.sampler_gaps, WorkerSpec({"actor": actor}, **updates.engine()))
    assert max(gaps["fresh"], gaps["one token"]) < 1e-4 < gaps["stale"]
