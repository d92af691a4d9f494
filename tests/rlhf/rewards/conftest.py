from contextlib import ExitStack
from textwrap import dedent

import pytest
import torch

from rlhf.config.data import DataSettings
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import load_prompts
from rlhf.rewards.scoring import Rewards
from tests.tiny import tiny_tokenizer, write_jsonl
from workers.batch import Batch


class Judge:
    """Entered Rewards and their prompts. Call it with responses, as text in the tiny tokenizer's words."""

    def __init__(self, rewards, prompts, tokenizer):
        self.rewards, self.prompts, self.tokenizer = rewards, list(prompts), tokenizer

    def __call__(self, *responses, group=None, step=1, classify=None):
        ids = self.tokenizer(list(responses))["input_ids"]
        batch = Batch.of([prompt.ids for prompt in self.prompts], ids, group or [0] * len(ids))
        truncated = torch.tensor([not text.endswith("</s>") for text in responses])
        return self.rewards.score(self.prompts, batch.with_per_response(truncated=truncated), step, classify)


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Works in a folder of its own, where `source` becomes plugin.py. Responses have up to 10 tokens."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(
            source=None, rows=({"prompt": "w6", "answer": "w7"},), words=None, in_process=False, **keys
        ):
            if source:
                (tmp_path / "plugin.py").write_text(dedent(source))
                keys.setdefault("fn", "plugin.py:f")
            tokenizer = tiny_tokenizer(words)
            prompts = load_prompts(
                DataSettings(train=write_jsonl("a.jsonl", rows).name), "train", tokenizer, 99
            )
            keys = {"processes": 1, "on_failure": None} | keys  # so that a failure shows as NaN
            settings, log = RewardSettings(**keys), tmp_path / "rewards.log"
            rewards = Rewards(settings, [prompts], tokenizer, 10, log, steps=50, in_process=in_process)
            return Judge(stack.enter_context(rewards), prompts, tokenizer)

        yield start


@pytest.fixture
def listed():
    """A tensor as a list, with None for NaN, which equals nothing."""
    return lambda values: [None if value != value else round(value, 6) for value in values.tolist()]
