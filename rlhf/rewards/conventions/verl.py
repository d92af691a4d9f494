"""verl's `compute_score`, and its batched form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rlhf.grade import grade_of
from rlhf.rewards.conventions.base import Arguments, Reward, one_for_each, outcome_of

if TYPE_CHECKING:
    from rlhf.episode import Episode
    from rlhf.rewards.context import Context


class Verl(Reward):
    form = "verl:           def f(data_source, solution_str, ground_truth, extra_info)"
    markers = ("solution_str",)
    given = ("data_source", "solution_str", "ground_truth", "extra_info")
    batched = False
    can_include_prompt = True

    def arguments(self, episodes: Sequence[Episode], context: Context) -> Arguments:
        (episode,) = episodes
        return {
            "data_source": episode.prompt.source,
            "solution_str": context.with_prompt(episode) if context.include_prompt else episode.text,
            "ground_truth": episode.prompt.answer,
            "extra_info": _extra_info(episode, context),
        }

    def call(self, function: Callable, arguments: Arguments, count: int) -> Any:
        return outcome_of(function(**arguments), lambda value: [grade_of(value)])


class BatchedVerl(Verl):
    form = "verl, batched:  def f(data_sources, solution_strs, ground_truths, extra_infos)"
    markers = ("solution_strs",)
    given = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
    batched = True

    def arguments(self, episodes: Sequence[Episode], context: Context) -> Arguments:
        singles = [Verl.arguments(self, [episode], context) for episode in episodes]
        return {f"{name}s": [each[name] for each in singles] for name in Verl.given}

    def call(self, function: Callable, arguments: Arguments, count: int) -> Any:
        return outcome_of(function(**arguments), lambda value: [*map(grade_of, one_for_each(value, count))])


def _extra_info(episode: Episode, context: Context) -> Any:
    # Data that is not in verl's layout has no other way to hand its columns to a verl function.
    info = context.column(episode, "extra_info", episode.prompt.columns) or {}
    if episode.messages is None or not isinstance(info, dict):
        return info
    # verl counts the prompt, each reply, and each answer to a reply, however many tools gave it.
    later = episode.messages[episode.prompt_messages :]
    turns = 1 + len(list(groupby(each["role"] == "assistant" for each in later)))
    return info | {"num_turns": turns, "tool_rewards": episode.tool_rewards}
