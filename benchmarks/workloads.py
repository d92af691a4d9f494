"""Workloads: a model with random weights, random prompts, and a reward. Nothing is downloaded."""

import json
import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    Qwen3MoeConfig,
)

from benchmarks import pictures

EPOCH_STEPS = 8  # after so many, the prompts come again


def _llama(
    vocab: int, hidden: int, width: int, layers: int, heads: int, kv_heads: int, **more: Any
) -> LlamaConfig:
    sizes = {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 8192}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return LlamaConfig(**sizes | tokens | attention | {"tie_word_embeddings": True} | more, rms_norm_eps=1e-5)


def _qwen3_moe(experts: int, chosen: int, *sizes: int, head_dim: int = 128) -> Qwen3MoeConfig:
    """`sizes` are `_llama`'s, with the width of an expert."""
    kept = ("_size", "_layers", "_heads", "_token_id", "max_position_embeddings")
    dense = {key: value for key, value in _llama(*sizes).to_dict().items() if key.endswith(kept)}
    mixture = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": sizes[2]}
    return Qwen3MoeConfig(**dense | mixture, head_dim=head_dim, norm_topk_prob=True)


_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA_3_2_1B = _llama(128256, 2048, 8192, 16, 32, 8, rope_parameters=_ROPE, max_position_embeddings=131072)
LLAMA_3_2_3B = _llama(128256, 3072, 8192, 28, 24, 8, rope_parameters=_ROPE, max_position_embeddings=131072)
LLAMA_3_70B = _llama(128256, 8192, 28672, 80, 64, 8, tie_word_embeddings=False)
SMOLLM2_135M = _llama(49152, 576, 1536, 30, 9, 3)
QWEN3_30B_A3B = _qwen3_moe(128, 8, 151936, 2048, 768, 48, 32, 4)
QWEN3_235B_A22B = _qwen3_moe(128, 8, 151936, 4096, 1536, 94, 64, 4)
TINY = _llama(64, 32, 64, 2, 4, 2)
SMOLVLM_256M_TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
SMOLVLM_256M_TOWER |= {"num_attention_heads": 12, "image_size": 512, "patch_size": 16}
_TINY_TOWER = dict(zip(SMOLVLM_256M_TOWER, (16, 32, 1, 2, 32, 4), strict=True))


@dataclass(frozen=True)
class Workload:
    config: PreTrainedConfig
    prompt_tokens: tuple[int, int]  # the shortest and the longest
    prompts: int  # in a step
    samples: int
    response_tokens: int  # the limit
    stop_one_in: int  # so many token ids hold one that ends a response, which makes lengths geometric
    algorithm: str = "grpo"
    kl_coef: float = 0.001
    lr: float = 1e-6
    endless_one_in: int = 0  # so many token ids hold one after which a response runs to the limit
    tower: dict[str, int] | None = None  # the sizes of a frozen vision tower. Each prompt then has an image

    def write(self, folder: Path) -> None:
        """`model/`, `prompts.jsonl` and `reward.py`."""
        torch.manual_seed(0)
        size, on_gpu = self.config.vocab_size, torch.cuda.is_available()
        kind, config = AutoModelForCausalLM, self.config
        if self.tower:
            kind, config = AutoModelForImageTextToText, pictures.smolvlm(self.config, self.tower)
        with torch.device("cuda" if on_gpu else "cpu"):
            model = kind.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
        model.generation_config.eos_token_id = list(range(2, size, self.stop_one_in))
        if self.endless_one_in:
            _make_endless(model, list(range(5, size, self.endless_one_in)))
        model.save_pretrained(folder / "model")

        special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
        markers = pictures.MARKERS if self.tower else []
        words = [*special.values(), *markers, *(f"w{index}" for index in range(4 + len(markers), size))]
        core = Tokenizer(models.WordLevel(dict(zip(words, range(size), strict=True)), unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        template = "{{ messages | map(attribute='content') | join(' ') }}"
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)
        (pictures.processor(tokenizer, config) if self.tower else tokenizer).save_pretrained(folder / "model")

        draw = random.Random(0)
        with (folder / "prompts.jsonl").open("w") as file:
            for number in range(EPOCH_STEPS * self.prompts):
                length = draw.randint(*self.prompt_tokens)
                prompt = " ".join(words[draw.randrange(4 + len(markers), size)] for _ in range(length))
                row = pictures.row(prompt, folder, number) if self.tower else {"prompt": prompt}
                print(json.dumps(row), file=file)
        shutil.copyfile(Path(__file__).with_name("reward.py"), folder / "reward.py")

    def overrides(self, folder: Path) -> list[str]:
        """For `rlhf train`."""
        return [
            *(f"model.path='{folder}/model'", f"data.train='{folder}/prompts.jsonl'"),
            *(f"reward.fn='{folder}/reward.py'", f"algorithm={self.algorithm}", f"actor.lr={self.lr}"),
            *(f"batch.prompts={self.prompts}", f"batch.samples_per_prompt={self.samples}"),
            *(f"rollout.max_response_tokens={self.response_tokens}", f"algorithm.kl_coef={self.kl_coef}"),
        ]

    def flops(self, prompt_tokens: float, response_tokens: float) -> float:
        """Of the matmuls in a forward pass that computes each prompt once, and no logits for it."""
        config = self.config
        heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
        width = config.intermediate_size * getattr(config, "num_experts_per_tok", 1)
        layer = config.hidden_size * (heads * config.head_dim + 3 * width)
        tokens = prompt_tokens / self.samples + response_tokens
        return 2 * (
            tokens * layer * config.num_hidden_layers
            + response_tokens * config.hidden_size * config.vocab_size
        )


@torch.no_grad()
def _make_endless(model: Any, tokens: list[int]) -> None:
    """Only these tokens follow one of them: the first hidden dimension marks them, and no layer writes it."""
    assert not set(tokens) & set(model.generation_config.eos_token_id)
    embedding = model.get_input_embeddings().weight  # tied to the output
    embedding[:, 0], embedding[tokens, 0] = 0, 20
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0


_YARDSTICK = Workload(LLAMA_3_2_1B, (128, 896), prompts=64, samples=8, response_tokens=1024, stop_one_in=400)
_TINY = Workload(TINY, (4, 12), prompts=4, samples=8, response_tokens=8, stop_one_in=64)
WORKLOADS = {
    "yardstick": _YARDSTICK,
    "yardstick-ppo": replace(_YARDSTICK, algorithm="ppo"),
    "short": replace(_YARDSTICK, prompt_tokens=(64, 136)),
    "long": replace(_YARDSTICK, prompt_tokens=(3900, 4100), prompts=16),
    "3b-ppo": replace(_YARDSTICK, config=LLAMA_3_2_3B, algorithm="ppo"),
    "70b": replace(_YARDSTICK, config=LLAMA_3_70B, prompts=8),
    "30b-moe": replace(_YARDSTICK, config=QWEN3_30B_A3B, prompts=8),
    "235b-moe": replace(_YARDSTICK, config=QWEN3_235B_A22B, prompts=32),
    "cpu-moe": Workload(_qwen3_moe(32, 4, 16384, 384, 192, 12, 6, 2, head_dim=64), (32, 96), 4, 8, 32, 400),
    "cpu": Workload(SMOLLM2_135M, (32, 96), prompts=4, samples=8, response_tokens=32, stop_one_in=400),
    "cpu-short": Workload(SMOLLM2_135M, (4, 8), prompts=8, samples=4, response_tokens=16, stop_one_in=400),
    "cpu-vision": Workload(SMOLLM2_135M, (16, 32), 1, 8, 32, stop_one_in=400, tower=SMOLVLM_256M_TOWER),
    # One response in 25 runs to the limit. The learning rate is too small to change that.
    "tail": replace(
        _YARDSTICK, prompts=32, response_tokens=4096, stop_one_in=200, lr=1e-9, endless_one_in=4800
    ),
    "cpu-tail": Workload(
        _llama(8192, 256, 768, 8, 4, 2), (8, 24), 8, 8, 512, stop_one_in=16, lr=1e-9, endless_one_in=384
    ),
    "tiny": _TINY,
    "tiny-long": Workload(_llama(256, 32, 64, 2, 4, 2), (4, 12), 32, 8, response_tokens=256, stop_one_in=128),
    "learn": replace(_TINY, config=_llama(64, 128, 256, 2, 2, 1), prompts=8, lr=1e-3),
    "tiny-vision": replace(_TINY, tower=_TINY_TOWER),
    "tiny-ppo": replace(_TINY, algorithm="ppo"),
}
