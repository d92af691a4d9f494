"""Tiny models and tokenizers, and where the public data lies."""

import json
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


def write_tiny_model(folder, kind=AutoModelForCausalLM, seed=0, std=0.15, **changes):
    """Weights are large enough, and norms uneven enough, for mistakes in RoPE or QKV to show."""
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
    model = kind.from_config(AutoConfig.for_model(**settings | changes))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name.lower() and "weight" in name), std, generator=generator)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read_jsonl(path):
    with Path(path).open() as lines:
        return [json.loads(line) for line in lines]
