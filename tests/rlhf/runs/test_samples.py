"""Whatever a conversation holds can be written to `samples/` and to a checkpoint, and read back."""

import json
from dataclasses import replace

from rlhf import secrets
from rlhf.agents.tree import episode_of
from rlhf.cli.report.samples import extremes
from rlhf.config.run import RunSettings
from rlhf.episode import Episode, Score
from rlhf.plugins.runner import Failure
from rlhf.rollout.batching import batch_of
from rlhf.rollout.stored import as_json, from_json, restore_group, stored_group
from rlhf.runs.files import by_step
from rlhf.runs.folder import RunFolder
from rlhf.runs.samples import sample_rows
from tests.episodes import PROMPT, group_of, turn_of
from tests.tiny import EOS, read_jsonl, tiny_tokenizer

SECRET = "sesame-0123456789"


def record(run, rows, steps=(1,), **settings):
    """Write these samples for each step, as a launch that begins with the first of them does."""
    folder = RunFolder(RunSettings(dir=str(run), **settings))
    with folder.locked():
        folder.rewind(steps[0] - 1)
        for step in steps:
            folder.record_samples(step, rows)
    return list(by_step(run / "samples", ".jsonl"))


def test_beyond_the_cap_the_oldest_samples_go_except_the_first(tmp_path):
    rows = [{"response": "w" * 100_000}]
    assert record(tmp_path, rows, range(1, 7), samples_mb=0.4) == [1, 4, 5, 6]
    assert record(tmp_path, rows, [5], samples_mb=0.4) == [1, 4, 5]
    assert record(tmp_path, rows, [6], samples_mb=0.01) == [1, 6]


def test_half_an_emoji_deep_brackets_and_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    secrets.learn({"api_key": SECRET})
    arguments = {"\ud83d": "a\ud83d", "deep": json.loads("[" * 600 + "]" * 600), "number": float("nan")}
    failure = Failure(f"KeyError: \ud83d with {SECRET}")
    messages = [{"role": "assistant", "arguments": arguments}, {"role": "tool", "content": SECRET}]
    episode = replace(Episode.left_out(PROMPT, failure), messages=messages, score=Score(0, 0, {}, failure))
    group = group_of(episode)

    rows = sample_rows(batch_of([group]), tiny_tokenizer(), 1)
    record(tmp_path, rows)
    (row,) = read_jsonl(tmp_path / "samples/step_1.jsonl")
    assert row["messages"][0]["arguments"][r"\ud83d"] == r"a\ud83d"
    assert (row["messages"][1]["content"], row["error"]) == ("***", r"KeyError: \ud83d with ***")

    restore_group(group, from_json(as_json(stored_group(group))), 4)
    (stored,) = group.episodes
    assert stored.messages[0]["arguments"]["\ud83d"] == "a\ud83d"
    assert (stored.messages[1]["content"], stored.grade.text) == ("***", row["error"])


def test_the_report_does_not_decode_ids_that_spell_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    secrets.learn({"api_key": SECRET})
    tokenizer, turns = tiny_tokenizer(["ask", "call", SECRET]), [turn_of([6], [7]), turn_of([6, 7, 8], [EOS])]
    episode = episode_of(PROMPT, turns, messages=[], transcript=[7, 8], score=Score(0, 0))
    record(tmp_path, sample_rows(batch_of([group_of(episode)]), tokenizer, 1))
    (step,) = extremes(tmp_path, [], tokenizer.backend_tokenizer)
    assert step["cards"]["best"][0]["tokens"] == [("call ***", None)]
