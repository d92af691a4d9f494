"""OpenRLHF's `reward_func`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from rlhf.grade import BadReturn, Grade, score_of
from rlhf.rewards.conventions.base import Arguments, Reward, one_for_each, outcome_of, with_logs

if TYPE_CHECKING:
    from rlhf.episode import Episode
    from rlhf.rewards.context import Context


class OpenRlhf(Reward):
    form = "OpenRLHF:       def f(queries, prompts, labels)"
    markers = ("queries",)
    given = ("queries", "prompts", "labels")

    @classmethod
    def of(cls, name: str, parameters: Sequence[Parameter]) -> Reward | None:
        """Its three arguments go by position, whatever the last two are called."""
        placed = [each.name for each in parameters if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        if len(placed) < 3 or placed[0] != "queries":
            return None
        first = [Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in cls.given]
        return super().of(name, [*first, *parameters[3:]])

    def arguments(self, episode: Episode, context: Context) -> Arguments:
        label = "" if episode.prompt.answer is None else episode.prompt.answer
        return {"queries": context.with_prompt(episode), "prompts": episode.prompt.text, "labels": label}

    def call(self, function: Callable, arguments: Arguments, count: int) -> Any:
        def read(value: Any) -> list[Grade]:
            value = value if isinstance(value, dict) else {"rewards": value}
            if "rewards" not in value:
                raise BadReturn(f"the dict needs the key 'rewards', and has: {list(value)!r:.200}")
            logs = {"scores": value.get("scores"), **(value.get("extra_logs") or {})}
            return with_logs([Grade(score_of(each)) for each in one_for_each(value["rewards"], count)], logs)

        placed = [arguments.pop(name) for name in self.given]
        return outcome_of(function(*placed, **arguments), read)
