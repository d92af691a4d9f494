"""The built-in graders and the judge. They are verl functions that read the final answer alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlhf.rewards.conventions.base import Arguments
from rlhf.rewards.conventions.verl import Verl

if TYPE_CHECKING:
    from rlhf.episode import Episode
    from rlhf.rewards.context import Context

BUILT_IN = {
    "gsm8k": "rlhf.rewards.graders:gsm8k",
    "math": "rlhf.rewards.math_grader:math",
    "exact_match": "rlhf.rewards.graders:exact_match",
    "regex": "rlhf.rewards.graders:regex",
    "code": "rlhf.rewards.code.grader:code",
}
JUDGE = "judge"


class BuiltIn(Verl):
    can_include_prompt = False

    def arguments(self, episodes: Sequence[Episode], context: Context) -> Arguments:
        (episode,) = episodes
        own = {"solution_str": self._answer(episode), "prompt": _before_the_answer(episode)}
        return super().arguments(episodes, context) | own

    def _answer(self, episode: Episode) -> str:
        if episode.messages is not None:  # a tool's result must not pass for the answer
            return episode.last_reply
        # Some templates write `<think>` for the model. A response that never closes it is all reasoning.
        is_open = self.name == "math" and episode.prompt.text.rstrip().endswith("<think>")
        return f"<think>{episode.text}" if is_open else episode.text


def _before_the_answer(episode: Episode) -> Any:
    """The prompt as messages or text, or an agent's conversation up to its last reply."""
    if episode.messages is None:
        return episode.prompt.messages or episode.prompt.text
    replies = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return episode.messages[: max(replies, default=len(episode.messages))]
