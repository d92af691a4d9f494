"""Tiny models and tokenizers, and where the public data lies."""

import json
from copy import copy
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data in ../shared is absent")

VOCAB = 61  # divides by no tensor-parallel size
BOS, EOS = 1, 2
TEMPLATE = (
    "{% for m in messages %}<{{ m['role'] }}> {{ m['content'] }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def tiny_tokenizer(words=None):
    """One token a word: six special ones, then `w6` to `w60`. Padding is EOS, as in SmolLM2."""
    special = ["<unk>", "<s>", "</s>", "<system>", "<user>", "<assistant>"]
    names = special + (words or [f"w{index}" for index in range(len(special), VOCAB)])
    core = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE,
    )


def _only(model_type, **settings):
    """Without the Llama keys that this family spells otherwise or derives."""
    return {"model_type": model_type, "head_dim": ..., "num_key_value_heads": ..., **settings}


# What `write_tiny_model` needs for each family, with the family's own options switched on.
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5}
FAMILIES = {
    "qwen2": {"model_type": "qwen2", "head_dim": ..., "hidden_size": 128, "tie_word_embeddings": True},
    "qwen3-yarn": {"model_type": "qwen3", "rope_parameters": _YARN},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "granite": {
        "model_type": "granite",
        "head_dim": ...,
        "hidden_size": 128,
        "logits_scaling": 2.0,
        **_MULTIPLIERS,
    },
    "nemotron": {"model_type": "nemotron", "attention_bias": True, "std": 0.1},
    "gpt2": _only("gpt2", hidden_size=128, intermediate_size=..., n_inner=80),
    "gpt_neox": _only("gpt_neox", hidden_size=128),
}
# Families without a port.
UNPORTED = {
    "opt": _only("opt", hidden_size=128, intermediate_size=..., ffn_dim=80, word_embed_proj_dim=128),
    "phi3": {"model_type": "phi3", "head_dim": ..., "hidden_size": 128, "pad_token_id": 0},
}


def write_tiny_model(folder, kind=AutoModelForCausalLM, seed=0, std=0.15, **changes):
    """Weights are large enough, and norms uneven enough, for mistakes in RoPE or QKV to show.

    A change to `...` leaves that key out.
    """
    settings = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "head_dim": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    stated = {key: copy(value) for key, value in (settings | changes).items() if value is not ...}
    model = kind.from_config(AutoConfig.for_model(**stated))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        gain = ("norm" in name.lower() or ".ln_" in name) and "weight" in name
        parameter.data.normal_(float(gain), std, generator=generator)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read_jsonl(path):
    with Path(path).open() as lines:
        return [json.loads(line) for line in lines]
