"""Whatever a conversation holds can be written to `samples/` and to a checkpoint, and read back."""

import json

import numpy as np
import torch

from rlhf import secrets
from rlhf.agents.episodes import Played
from rlhf.agents.tree import Tree
from rlhf.cli.report.samples import extremes
from rlhf.data.prompts import Prompt
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Conversation
from rlhf.rollout.episode import Episode, Group, batch_of
from rlhf.rollout.stored import episode_from, stored_episode
from rlhf.runs.samples import SampleFolder, sample_rows
from tests.tiny import read_jsonl, tiny_tokenizer
from workers.spec import Sampling

SECRET = "sesame-0123456789"


def test_half_an_emoji_deep_brackets_and_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    secrets.learn({"api_key": SECRET})
    arguments = {"\ud83d": "a\ud83d", "deep": json.loads("[" * 600 + "]" * 600), "number": float("nan")}
    failure = Failure(f"KeyError: \ud83d with {SECRET}")
    messages = [{"role": "assistant", "arguments": arguments}, {"role": "tool", "content": SECRET}]
    talk = Conversation(messages, 0, [7], grade=failure)
    group = Group(Prompt([6], "w6"), Sampling(1, 4, ()), seed=0, step=1)
    group.episodes = [Episode.of_agent(Played(None, talk))]
    batch = batch_of([group]).with_per_response(raw_reward=torch.zeros(1))

    rows = sample_rows([group.prompt], batch, tiny_tokenizer(), 1, [np.empty(0)], [failure], {0: talk})
    SampleFolder(tmp_path, 1e6).write(1, rows)
    (row,) = read_jsonl(tmp_path / "step_1.jsonl")
    assert row["messages"][0]["arguments"][r"\ud83d"] == r"a\ud83d"
    assert (row["messages"][1]["content"], row["error"]) == ("***", r"KeyError: \ud83d with ***")

    stored = episode_from(json.loads(json.dumps(group.episodes[0], default=stored_episode)))
    assert stored.played.conversation.messages[0]["arguments"]["\ud83d"] == "a\ud83d"
    assert stored.played.conversation.messages[1]["content"] == "***"
    assert stored.played.conversation.grade.text == row["error"]


def test_the_report_does_not_decode_ids_that_spell_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    secrets.learn({"api_key": SECRET})
    tokenizer, talk = tiny_tokenizer(["ask", "call", SECRET]), Conversation([], 0, [7, 8])
    mask, after = np.array([False, True, False]), np.arange(-1, 2, dtype=np.int32)
    tree = Tree(np.array([6, 7, 8], np.int32), mask, after, np.zeros(3, np.float32), 1)
    group = Group(Prompt([6], "ask"), Sampling(1, 4, ()), seed=0, step=1)
    group.episodes = [Episode.of_agent(Played(tree, talk))]
    batch = batch_of([group]).with_per_response(raw_reward=torch.zeros(1))
    rows = sample_rows([group.prompt], batch, tokenizer, 1, [np.zeros(1)], [None], {0: talk})
    SampleFolder(tmp_path / "samples", 1e6).write(1, rows)
    (step,) = extremes(tmp_path, [], tokenizer.backend_tokenizer)
    assert step["best"][0]["tokens"] == [("call ***", None)]
