"""Workloads that are only rehearsed: an agent's long episodes, DeepSeek-V3, and recurrent layers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import (
    DeepseekV3Config,
    KimiLinearConfig,
    NemotronHConfig,
    Qwen3_5TextConfig,
    Qwen3NextConfig,
)

from benchmarks.rehearsal.vision import GEOMETRY
from benchmarks.workloads import WORKLOADS, Workload
from workers.batch import Batch

REASONING, ANSWER, RESULT = 400, 100, 400  # tokens in a turn
_PROMPT = ANSWER + RESULT


@dataclass(frozen=True)
class Episodes(Workload):
    """Each response is a tree, since the history keeps a turn's answer and drops its reasoning.

    An answer stands after its reasoning and again in the history, so a turn adds 1,000 tokens.
    """

    def batch(self) -> Batch:
        reply, history = REASONING + ANSWER, ANSWER + RESULT
        after = np.arange(_PROMPT - 1, _PROMPT - 1 + self.response_tokens)
        after[reply :: reply + history] -= reply  # the history goes on from before the reply
        sampled = np.arange(self.response_tokens) % (reply + history) < reply
        group = np.arange(self.prompts).repeat(self.samples)
        batch = Batch.of([[0] * _PROMPT] * self.prompts, [[0] * self.response_tokens] * len(group), group)
        columns = {"after": after, "mask": sampled}
        return batch.with_per_token(
            **{name: torch.tensor(x).repeat(len(group)) for name, x in columns.items()}
        )


def episodes(turns: int) -> Episodes:
    tokens = turns * (REASONING + 2 * ANSWER + RESULT) - _PROMPT
    return Episodes(WORKLOADS["yardstick"].config, (_PROMPT, _PROMPT), 2, 4, tokens, 1)


QWEN3_5_4B = Qwen3_5TextConfig(
    hidden_size=2560, intermediate_size=9216, num_hidden_layers=32, tie_word_embeddings=True
)
REHEARSED = WORKLOADS | {f"{turns}-turns": episodes(turns) for turns in (4, 8, 16, 32)}
REHEARSED["671b-moe"] = replace(WORKLOADS["yardstick"], config=DeepseekV3Config())  # DeepSeek-V3's sizes
REHEARSED["4b-linear"] = replace(WORKLOADS["yardstick"], config=QWEN3_5_4B, prompts=8)
# Some layers of Qwen3-Next-80B, Kimi-Linear-48B, Nemotron-3-Nano-30B and Nemotron-H-8B, with few experts.
_NANO = {"hidden_size": 2688, "mamba_num_heads": 64, "num_key_value_heads": 2, "num_experts_per_tok": 6}
_NANO |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "n_routed_experts": 16}
HYBRIDS = {
    "qwen3-next": Qwen3NextConfig(num_hidden_layers=8, num_experts=32),
    "kimi-linear": KimiLinearConfig(num_hidden_layers=8, num_experts=16, first_k_dense_replace=0),
    "nemotron-3": NemotronHConfig(hybrid_override_pattern="MEMEM*EMEMEM*E", **_NANO),
    "nemotron-h": NemotronHConfig(hybrid_override_pattern="M-M-M-M*-M-M-M"),
}
REHEARSED |= {name: replace(REHEARSED["4b-linear"], config=config) for name, config in HYBRIDS.items()}
REHEARSED |= {"3b-images": GEOMETRY, "3b-tower": replace(GEOMETRY, trained=True)}
