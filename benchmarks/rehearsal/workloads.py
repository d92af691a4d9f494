"""Workloads that are only rehearsed: an agent's long episodes, DeepSeek-V3, and linear attention."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import DeepseekV3Config, Qwen3_5TextConfig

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
