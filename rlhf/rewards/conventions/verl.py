"""verl's `compute_score`, its batched form, and the form of our own graders."""

from __future__ import annotations

from collections.abc import Callable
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

    def arguments(self, episode: Episode, context: Context) -> Arguments:
        solution = context.with_prompt(episode) if context.include_prompt else episode.text
        values = episode.prompt.source, solution, episode.prompt.answer, _extra_info(episode, context)
        return dict(zip(self.given, values, strict=True))

    def call(self, function: Callable, arguments: Arguments, count: int) -> Any:
        return outcome_of(function(**arguments), lambda value: [grade_of(value)])


class BatchedVerl(Verl):
    form = "verl, batched:  def f(data_sources, solution_strs, ground_truths, extra_infos)"
    markers = ("solution_strs",)
    given = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
    batched = True

    def call(self, function: Callable, arguments: Arguments, count: int) -> Any:
        return outcome_of(function(**arguments), lambda value: [*map(grade_of, one_for_each(value, count))])


class BuiltIn(Verl):
    """A built-in grader or the judge. It reads the final answer alone, and may take what came before."""

    can_include_prompt = False

    def arguments(self, episode: Episode, context: Context) -> Arguments:
        answer, before = episode.text, episode.prompt.messages or episode.prompt.text
        if episode.messages is not None:  # a tool's result must not pass for the answer
            replies = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
            answer = episode.messages[replies[-1]]["content"] if replies else ""
            before = episode.messages[: max(replies, default=None)]
        elif self.name in ("math", "code") and episode.prompt.text.rstrip().endswith("<think>"):
            answer = f"<think>{answer}"  # the template wrote it. If it is never closed, all is reasoning
        if not isinstance(before, str) and (episode.message_images or episode.prompt.message_images):
            before = [own for each in before for own in context.with_parts([each], episode)]
        return super().arguments(episode, context) | {"solution_str": answer, "prompt": before}


def _extra_info(episode: Episode, context: Context) -> Any:
    # Data that is not in verl's layout has no other way to hand its columns to a verl function.
    info = context.column(episode, "extra_info", episode.prompt.columns) or {}
    if episode.messages is None or not isinstance(info, dict):
        return info
    # verl counts the prompt, each reply, and each answer to a reply, however many tools gave it.
    later = episode.messages[episode.prompt_messages :]
    turns = 1 + len(list(groupby(each["role"] == "assistant" for each in later)))
    return info | {"num_turns": turns, "tool_rewards": episode.tool_rewards}
