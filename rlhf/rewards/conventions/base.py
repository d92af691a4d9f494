"""The protocol of a reward function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, isawaitable
from numbers import Number
from typing import TYPE_CHECKING, Any, ClassVar

from rlhf.grade import BadReturn, Grade, numbers_in, plain
from rlhf.plugins.runner import Failure
from rlhf.rewards.conventions.pictures import Picture

if TYPE_CHECKING:  # a function's process imports nothing beyond the standard library
    from rlhf.episode import Episode
    from rlhf.rewards.context import Context

Arguments = dict[str, Any]
Outcome = list[Grade] | Failure  # a grade for each episode of a call


@dataclass(frozen=True)
class Reward(ABC):
    """How one function is called. The controller, which never imports the function, makes its `arguments`,
    and the function's own process then does the `call`."""

    name: str
    parameters: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool  # it has **kwargs
    # The controller adds these from the settings and the data.
    kwargs: Arguments = field(default_factory=dict)
    columns: Sequence[str] = ()  # of the data, which it is given
    sources: Sequence[str] | None = None  # whose rows it scores, if not all

    form: ClassVar[str]  # as users are shown it
    markers: ClassVar[tuple[str, ...]]  # a function with such a parameter follows this convention
    given: ClassVar[tuple[str, ...]]  # the parameters that the convention supplies
    batched: ClassVar[bool] = True  # a call gets all episodes of a prompt, and not just one
    takes_columns: ClassVar[bool] = False  # each column of the data is an argument too
    can_include_prompt: ClassVar[bool] = False  # `reward.include_prompt` changes what it is given

    @classmethod
    def of(cls, name: str, parameters: Sequence[Parameter]) -> Reward | None:
        """The reward for a function with these parameters, or None if it cannot be called in this way."""
        kinds = {each.kind for each in parameters}
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        required = tuple(each.name for each in named if each.default is each.empty)
        if Parameter.POSITIONAL_ONLY in kinds:
            return None
        return cls(name, tuple(each.name for each in named), required, Parameter.VAR_KEYWORD in kinds)

    def taken(self, arguments: Arguments) -> Arguments:
        """Those of the arguments that the function accepts."""
        return {name: each for name, each in arguments.items() if self.takes_any or name in self.parameters}

    def scores(self, source: str | None) -> bool:
        return not self.sources or source in self.sources

    def question(self, episodes: Sequence[Episode], context: Context) -> Arguments:
        """All that the function takes of what its convention offers, with its `columns` and `kwargs`.

        Any function with a parameter `images` gets those of the whole episode, unless a column has that name.
        """
        own = [
            ({"images": context.images(each)} if "images" in self.parameters else {})
            | {x: context.column(each, x) for x in self.columns}
            | self.arguments(each, context)
            for each in episodes
        ]
        offered = {name: [each[name] for each in own] for name in own[0]} if self.batched else own[0]
        taken = self.taken(offered | self.shared_arguments(context))
        return context.with_pictures(taken, episodes, Picture) | self.kwargs

    @abstractmethod
    def arguments(self, episode: Episode, context: Context) -> Arguments:
        """What the convention offers for one episode. A batched function gets a list for each of these."""

    def shared_arguments(self, context: Context) -> Arguments:
        """What it offers once for the whole call."""
        return {}

    @abstractmethod
    def call(self, function: Callable, arguments: Arguments, count: int) -> Outcome | Awaitable[Outcome]:
        """Call the function on `count` episodes, and read its result."""


def outcome_of(result: Any, read: Callable[[Any], list[Grade]]) -> Outcome | Awaitable[Outcome]:
    """The grades that `read` finds in a function's result, once that has been awaited if it must be."""

    async def later() -> Any:
        return outcome_of(await result, read)

    try:
        return later() if isawaitable(result) else read(result)
    except BadReturn as error:
        return Failure(str(error))


def one_for_each(values: Any, count: int) -> Sequence[Any]:
    values = plain(values)
    if count == 1 and isinstance(values, Number):
        return [values]
    if not isinstance(values, list | tuple) or len(values) != count:
        raise BadReturn(f"expected a list with one score for each of {count} samples, not {values!r:.200}")
    return values


def with_logs(grades: Sequence[Grade], logs: dict[str, Any]) -> list[Grade]:
    """The grades with further extras. A log has a value for each episode, or one for them all."""
    count = len(grades)
    columns = {
        name: log if isinstance(log := plain(value), list | tuple) and len(log) == count else [log] * count
        for name, value in logs.items()
    }
    return [
        grade._replace(extras=grade.extras | numbers_in({name: columns[name][at] for name in columns}))
        for at, grade in enumerate(grades)
    ]
