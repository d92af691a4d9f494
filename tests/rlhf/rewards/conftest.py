from contextlib import ExitStack
from textwrap import dedent

import pytest

from rlhf.config.data import DataSettings
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import load_prompts
from rlhf.rewards.scoring import Rewards
from tests.rlhf.rewards.scored import Scored, config_of, episode
from tests.tiny import tiny_tokenizer, write_jsonl


def pytest_itemcollected(item):
    if "judge" in item.fixturenames:  # which starts a process
        item.add_marker(pytest.mark.slow)


class Judge:
    """Running Rewards and their prompts. Call it with responses, as text in the tiny tokenizer's words."""

    def __init__(self, rewards, prompts, tokenizer, close):
        self.rewards, self.prompts, self.tokenizer, self.close = rewards, list(prompts), tokenizer, close

    def __call__(self, *responses, group=None, step=1, classify=None):
        episodes = [
            episode(self.prompts[at], self.tokenizer(text)["input_ids"], truncated=not text.endswith("</s>"))
            for at, text in zip(group or [0] * len(responses), responses, strict=True)
        ]
        return Scored(self.rewards, episodes, step, classify)


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Works in a folder of its own, where `source` becomes plugin.py. Responses have up to 10 tokens."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(source=None, rows=({"prompt": "w6", "answer": "w7"},), words=None, debug=False, **keys):
            if source:
                (tmp_path / "plugin.py").write_text(dedent(source))
                keys.setdefault("fn", "plugin.py:f")
            tokenizer = tiny_tokenizer(words)
            prompts = load_prompts(
                DataSettings(train=write_jsonl("a.jsonl", rows).name), "train", tokenizer, 99
            )
            keys = {"processes": 1, "on_failure": None} | keys  # so that a failure shows as NaN
            rewards = Rewards(config_of(10, reward=RewardSettings(**keys)), [prompts], tokenizer)
            rewards.steps, own = 50, stack.enter_context(ExitStack())
            own.enter_context(rewards.running(tmp_path / "rewards.log", debug=debug))
            return Judge(rewards, prompts, tokenizer, own.close)

        yield start


@pytest.fixture
def listed():
    """A tensor as a list, with None for NaN, which equals nothing."""
    return lambda values: [None if value != value else round(value, 6) for value in values.tolist()]
