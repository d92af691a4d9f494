"""TRL's reward functions."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from rlhf.grade import Grade, grade_of
from rlhf.rewards.conventions.base import Arguments, Reward, one_for_each, outcome_of, with_logs

if TYPE_CHECKING:
    from rlhf.episode import Episode
    from rlhf.rewards.context import Context


class Trl(Reward):
    form = "TRL:            def f(prompts, completions, **kwargs)"
    markers = ("completions", "completion_ids", "environments")
    given = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
    takes_columns = True

    def arguments(self, episode: Episode, context: Context) -> Arguments:
        prompt: Any = episode.prompt.messages or episode.prompt.text
        completion: Any = (
            [{"role": "assistant", "content": episode.text}] if episode.prompt.messages else episode.text
        )
        if (messages := episode.messages) is not None:
            prompt, completion = messages[: episode.prompt_messages], messages[episode.prompt_messages :]
            completion = [own for each in completion for own in context.with_parts([each], episode)]
        if not isinstance(prompt, str):
            prompt = context.with_parts(prompt, episode)
        return {"prompts": prompt, "completions": completion, "completion_ids": episode.response_ids.tolist()}

    def shared_arguments(self, context: Context) -> Arguments:
        state = SimpleNamespace(global_step=max(context.step - 1, 0), max_steps=context.steps)  # steps done
        return {"trainer_state": state} | ({"environments": _Elsewhere()} if context.has_environments else {})

    def call(self, function: Callable, arguments: Arguments, count: int) -> Any:
        logs: dict[str, Any] = {}

        def log_extra(column: str, values: Any) -> None:
            logs[column] = values

        def log_metric(name: str, value: Any) -> None:
            logs[name] = value

        def read(value: Any) -> list[Grade]:
            grades = [Grade() if each is None else grade_of(each) for each in one_for_each(value, count)]
            return with_logs(grades, logs)

        loggers = self.taken({"log_extra": log_extra, "log_metric": log_metric})
        return outcome_of(function(**arguments | loggers), read)


class _Elsewhere:
    """`kwargs["environments"]` of a function that does not run beside them. Any use of it says so."""

    def __getitem__(self, _: object = None) -> NoReturn:
        raise TypeError("a reward function gets the environments only in a parameter named `environments`")

    __len__ = __getitem__
