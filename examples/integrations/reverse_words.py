"""A small verifiers taskset, for verifiers_agent.py."""

from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["ReverseWords"]
WORDS = ["stone", "river", "cloud", "lamp", "garden", "winter", "paper", "moon"]


class Data(vf.TaskData):
    answer: str


class Task(vf.Task[Data]):
    @vf.reward
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()


class ReverseWords(vf.Taskset[Task]):
    def load(self):
        for word in WORDS:
            yield Task(Data(prompt=f"Spell '{word}' backwards.", answer=word[::-1]), self.config.task)
