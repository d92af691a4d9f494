"""A tiny model of each family that reads images, with its processor, and pictures for it."""

import io
from copy import deepcopy

import numpy as np
import PIL.Image
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from models.images import Image, ImageSpan
from tests.tiny import FAMILIES, MOE, VOCAB, tiny_config, tiny_tokenizer, write_tiny_model

# These follow `tiny_tokenizer`'s words, so a random id below VOCAB is never a placeholder.
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
GEMMA_TOKENS |= {"image_token": "<image_soft_token>"}
SMOL_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
PLACEHOLDER, VISION_VOCAB = VOCAB + 2, VOCAB + 10

_TEMPLATE = (
    "{% for m in messages %}<{{ m['role'] }}> {% if m['content'] is string %}{{ m['content'] }} {% else %}"
    "{% for part in m['content'] %}{% if part['type'] == 'image' %}IMAGE{% else %}{{ part['text'] }}"
    "{% endif %} {% endfor %}{% endif %}</s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_QWEN_IDS = {"vision_start_token_id": VOCAB, "vision_end_token_id": VOCAB + 1, "video_token_id": VOCAB + 3}
_QWEN_IDS |= {"image_token_id": PLACEHOLDER}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 24, "num_heads": 2, "patch_size": 2}
_QWEN3 = _QWEN | {"out_hidden_size": 48, "num_position_embeddings": 16}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 8, "patch_size": 2}


def _mrope(*section, interleaved=True, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(section), **more}
    return {"rope_parameters": rope | ({"mrope_interleaved": True} if interleaved else {})}


_PARTIAL = _mrope(2, 1, 1, partial_rotary_factor=0.25)
_QWEN3_MOE = {
    key: MOE["qwen3_moe"][key] for key in ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
}
# For each family: its language model's settings, its tower's, and the rest of its config.
VISION = {
    "qwen2_5_vl": (
        {"model_type": "qwen2_5_vl_text", "head_dim": ..., "hidden_size": 128}
        | _mrope(4, 6, 6, interleaved=False),
        _QWEN | {"out_hidden_size": 128, "window_size": 8, "fullatt_block_indexes": [1]},
        _QWEN_IDS,
    ),
    "qwen3_vl": (
        {"model_type": "qwen3_vl_text", "num_hidden_layers": 4, **_mrope(6, 5, 5)},
        _QWEN3 | {"deepstack_visual_indexes": [0, 1]},
        _QWEN_IDS | {"tie_word_embeddings": True},
    ),
    "qwen3_vl_moe": (
        {"model_type": "qwen3_vl_moe_text", "tie_word_embeddings": False, **_QWEN3_MOE, **_mrope(6, 5, 5)},
        _QWEN3 | {"deepstack_visual_indexes": [0]},
        _QWEN_IDS,
    ),
    "qwen3_5": (FAMILIES["qwen3_5_text"] | _PARTIAL, _QWEN3, _QWEN_IDS),
    "qwen3_5_moe": (MOE["qwen3_5_moe_text"] | _PARTIAL, _QWEN3, _QWEN_IDS),
    "gemma3": (  # an image's 4 tokens fit into the window of 5
        FAMILIES["gemma3_text"],
        _SIGLIP | {"vision_use_head": False},
        {"mm_tokens_per_image": 4, "boi_token_index": VOCAB, "eoi_token_index": VOCAB + 1}
        | {"image_token_index": PLACEHOLDER},
    ),
    "idefics3": ({}, _SIGLIP, {"scale_factor": 2, "image_token_id": PLACEHOLDER, "pad_token_id": None}),
}


def write_vision_model(folder, model_type, seed=0, **changes):
    """`changes` are for its language model's config."""
    text, vision, rest = deepcopy(VISION[model_type])
    text = tiny_config(**text | {"vocab_size": VISION_VOCAB} | changes).to_dict()
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **rest)
    folder = write_tiny_model(folder, AutoModelForImageTextToText, seed, config=config)
    tiny_processor(model_type).save_pretrained(folder)
    return folder


def tiny_processor(model_type):
    """transformers' own. Qwen has a token for each 4 x 4 pixels, from 2 to 20. The others have 4 a tile."""
    tokenizer = tiny_tokenizer()
    if model_type == "gemma3":
        tokenizer.add_tokens(list(GEMMA_TOKENS.values()), special_tokens=True)
        tokenizer._set_model_specific_special_tokens(GEMMA_TOKENS)
        images = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
        kind, marker, more = transformers.Gemma3Processor, "<start_of_image>", {"image_seq_length": 4}
    elif model_type == "idefics3":
        tokenizer.add_tokens(SMOL_TOKENS, special_tokens=True)
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 16}, max_image_size={"longest_edge": 8}
        )
        kind, marker, more = transformers.Idefics3Processor, "<image>", {"image_seq_len": 4}
    else:
        tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
        images = transformers.Qwen2VLImageProcessor(
            patch_size=2, size={"shortest_edge": 32, "longest_edge": 320}
        )
        kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
        if model_type == "qwen2_5_vl":
            kind, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
        marker, more = (
            "<|vision_start|><|image_pad|><|vision_end|>",
            {"video_processor": videos(patch_size=2)},
        )
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", marker)
    return kind(image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **more)


def png(width, height, seed=0):
    """A file's bytes, of random pixels."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tiny_image(width, height, seed=0):
    return Image.of(png(width, height, seed))


def with_images(processor, tokenizer, parts):
    """The ids and the spans of a sequence. Each part is a list of ids, or an `Image`."""
    ids, spans = [], []
    for part in parts:
        if isinstance(part, Image):
            text = processor.expand(part)
            text = f"<|vision_start|>{text}<|vision_end|>" if processor.family.grid else text
            own = tokenizer.encode(text, add_special_tokens=False)
            first, last = np.flatnonzero(np.array(own) == processor.token_id)[[0, -1]].tolist()
            spans.append(ImageSpan(part, len(ids) + first, last + 1 - first))
            part = own
        ids += part
    return ids, tuple(spans)
