"""The calling conventions of verl, TRL and OpenRLHF: how each is recognised, called and read."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from numbers import Number
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from rlhf.data.columns import find, listed, spelling
from rlhf.plugins.runner import Failure
from rlhf.rewards.early_verl import assistant_marker_in

if TYPE_CHECKING:
    from rlhf.data.prompts import Prompt

type Arguments = dict[str, Any]
type Grade = tuple[float | None, dict[str, float]]  # a score (None: does not apply) and extra numbers

FORMS = """\
  verl:           def f(data_source, solution_str, ground_truth, extra_info)
  verl, batched:  def f(data_sources, solution_strs, ground_truths, extra_infos)
  TRL:            def f(prompts, completions, **kwargs)
  OpenRLHF:       def f(queries, prompts, labels)"""


class BadReturn(Exception):
    """The function returned something that its contract does not allow."""


@dataclass(frozen=True)
class Conversation:
    """What an agent's episode gives its rewards."""

    messages: list[dict[str, Any]]
    prompt_messages: int  # how many of them came before the model's first reply
    ids: list[int]  # of what follows the prompt, tool results included
    grade: Grade | Failure | None = None  # the agent's or the environment's own
    is_final: bool = False  # that grade is the whole reward
    tool_rewards: list[float] = field(default_factory=list)
    live_grades: dict[int, Grade | Failure] = field(default_factory=dict)  # see `LiveRewards`

    @property
    def last_reply(self) -> str:
        return next((each["content"] for each in reversed(self.messages) if each["role"] == "assistant"), "")


@dataclass(frozen=True)
class Sample:
    prompt: "Prompt"
    ids: list[int]
    text: str  # without special tokens
    continuation: Callable[[bool], str]  # what follows the prompt's text, with special tokens or without
    conversation: Conversation | None = None


@dataclass(frozen=True)
class Signature:
    """What the controller knows of a function, which it never imports."""

    name: str
    contract: str
    is_async: bool
    parameters: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool
    assistant_marker: str | None = None  # one that a verl function seems to look for in `solution_str`
    needs_environments: bool = False  # a TRL function that reads them

    def accepts(self, name: str) -> bool:
        return self.takes_any or name in self.parameters


@dataclass(frozen=True)
class Context:
    columns: Sequence[str]  # of the data
    trainer_state: SimpleNamespace
    include_prompt: bool = False  # in `solution_str`


def _verl(samples: Sequence[Sample], context: Context) -> Arguments:
    (sample,) = samples
    return {
        "data_source": sample.prompt.source,
        "solution_str": _query(sample) if context.include_prompt else sample.text,
        "ground_truth": sample.prompt.answer,
        "extra_info": _extra_info(sample),
    }


def _query(sample: Sample) -> str:
    """The prompt and the response, with special tokens."""
    return sample.prompt.text + sample.continuation(True)


def _extra_info(sample: Sample) -> Any:
    # Data that is not in verl's layout has no other way to hand its columns to a verl function.
    info = find(sample.prompt.columns or {}, "extra_info", sample.prompt.columns) or {}
    if not (sample.conversation and isinstance(info, dict)):
        return info
    # verl counts the prompt, each reply, and each answer to a reply, however many tools gave it.
    later = sample.conversation.messages[sample.conversation.prompt_messages :]
    turns = 1 + len(list(groupby(each["role"] == "assistant" for each in later)))
    return info | {"num_turns": turns, "tool_rewards": sample.conversation.tool_rewards}


def _verl_batched(samples: Sequence[Sample], context: Context) -> Arguments:
    each = [_verl([sample], context) for sample in samples]
    return {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}


def _trl(samples: Sequence[Sample], context: Context) -> Arguments:
    columns = {name: [find(each.prompt.columns, name, None) for each in samples] for name in context.columns}
    prompts, completions = zip(*map(_prompt_and_completion, samples), strict=True)
    return columns | {
        "prompts": list(prompts),
        "completions": list(completions),
        "completion_ids": [each.ids for each in samples],
        "trainer_state": context.trainer_state,
    }


def _prompt_and_completion(sample: Sample) -> tuple[Any, Any]:
    if talk := sample.conversation:
        return talk.messages[: talk.prompt_messages], talk.messages[talk.prompt_messages :]
    if sample.prompt.messages:
        return sample.prompt.messages, [{"role": "assistant", "content": sample.text}]
    return sample.prompt.text, sample.text


def _openrlhf(samples: Sequence[Sample], context: Context) -> Arguments:
    return {
        "queries": [_query(each) for each in samples],
        "prompts": [each.prompt.text for each in samples],
        "labels": ["" if each.prompt.answer is None else each.prompt.answer for each in samples],
    }


def _plain(value: Any) -> Any:
    """Tensors, arrays and their scalars as lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> float | None:
    value = _plain(value)
    if isinstance(value, list) and len(value) == 1:
        value = _plain(value[0])
    return float(value) if isinstance(value, Number) else None  # type: ignore[arg-type]


def _score(value: Any) -> float:
    if (number := _number(value)) is None:
        raise BadReturn(f"a score must be a number, not {value!r:.200}")
    return number


def _each(values: Any, count: int) -> Sequence[Any]:
    values = _plain(values)
    if count == 1 and isinstance(values, Number):
        return [values]
    if not isinstance(values, list | tuple) or len(values) != count:
        raise BadReturn(f"expected a list with one score for each of {count} samples, not {values!r:.200}")
    return values


def _numbers(values: dict[Any, Any]) -> dict[str, float]:
    named = {str(name).encode(errors="replace").decode(): _number(value) for name, value in values.items()}
    return {name: number for name, number in named.items() if number is not None}


def verl_grade(value: Any) -> Grade:
    if not isinstance(value, dict):
        return _score(value), {}
    if "score" not in value:
        raise BadReturn(f"the dict needs the key 'score', and has: {listed(map(str, value))}")
    return _score(value["score"]), _numbers({name: value[name] for name in value if name != "score"})


def _with_logs(scores: Sequence[float | None], logs: dict[str, Any]) -> list[Grade]:
    """A log has a value for each sample, or one for them all."""
    count = len(scores)
    columns = {
        name: log if isinstance(log := _plain(value), list | tuple) and len(log) == count else [log] * count
        for name, value in logs.items()
    }
    return [
        (score, _numbers({name: columns[name][at] for name in columns})) for at, score in enumerate(scores)
    ]


def _trl_grades(value: Any, count: int, logs: Arguments) -> list[Grade]:
    return _with_logs([None if each is None else _score(each) for each in _each(value, count)], logs)


def _openrlhf_grades(value: Any, count: int, logs: Arguments) -> list[Grade]:
    value = value if isinstance(value, dict) else {"rewards": value}
    if "rewards" not in value:
        raise BadReturn(f"the dict needs the key 'rewards', and has: {listed(map(str, value))}")
    logs = {"scores": value.get("scores"), **(value.get("extra_logs") or {})}
    return _with_logs([_score(each) for each in _each(value["rewards"], count)], logs)


@dataclass(frozen=True)
class Contract:
    given: tuple[str, ...]  # the arguments; the first is the parameter that marks the contract
    arguments: Callable[[Sequence[Sample], Context], Arguments]
    grades: Callable[[Any, int, Arguments], list[Grade]]  # from the return value, count and logs
    batched: bool = True


CONTRACTS = {
    "trl": Contract(
        ("completions", "completion_ids", "prompts", "trainer_state", "log_extra", "log_metric"),
        _trl,
        _trl_grades,
    ),
    "openrlhf": Contract(("queries", "prompts", "labels"), _openrlhf, _openrlhf_grades),
    "verl_batched": Contract(
        ("solution_strs", "data_sources", "ground_truths", "extra_infos"),
        _verl_batched,
        lambda value, count, logs: [verl_grade(each) for each in _each(value, count)],
    ),
    "verl": Contract(
        ("solution_str", "data_source", "ground_truth", "extra_info"),
        _verl,
        lambda value, count, logs: [verl_grade(value)],
        batched=False,
    ),
}


def recognise(function: Any, name: str) -> Signature:
    """The function's signature, with the contract that its parameters' names choose."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise UserError(f"it is not a function. The accepted forms are:\n{FORMS}") from None
    kinds = [each.kind for each in signature.parameters.values()]
    named = [each for each in signature.parameters.values() if not each.kind.name.startswith("VAR")]
    names = [each.name for each in named]
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    fits = [key for key, contract in CONTRACTS.items() if contract.given[0] in names]
    if "completion_ids" in names or "environments" in names:
        fits.append("trl")
    if not fits and takes_any:  # the response may be read from **kwargs
        fits = [key for key, each in CONTRACTS.items() if names and names[0] in each.given]
    if fits[:1] == ["openrlhf"]:
        # Its arguments go by position, whatever they are called.
        placed = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        fits = fits if names[0] == "queries" and placed >= 3 else []
        names[:3] = CONTRACTS["openrlhf"].given
    elif inspect.Parameter.POSITIONAL_ONLY in kinds or inspect.isclass(function):
        fits = []
    if not fits:
        raise UserError(
            f"{name}{signature} fits no contract. The accepted forms, each also async, are:\n{FORMS}"
        )
    required = tuple(key for key, each in zip(names, named, strict=True) if each.default is each.empty)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    marker = assistant_marker_in(function) if fits[0].startswith("verl") else None
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())  # as in kwargs["environments"]
    live = fits[0] == "trl" and ("environments" in names or (takes_any and "environments" in constants))
    return Signature(name, fits[0], is_async, tuple(names), required, takes_any, marker, live)


def columns_for(signature: Signature, columns: Sequence[str]) -> list[str]:
    """The data's columns that a function is given, spelled as its parameters are."""
    if signature.contract != "trl":
        return []
    named = [name for name in signature.parameters if spelling(name, columns)]
    return list(dict.fromkeys([*named, *(columns if signature.takes_any else ())]))


def call(function: Callable[..., Any], signature: Signature, arguments: Arguments, logs: Arguments) -> Any:
    """`logs` receives what a TRL function logs."""
    placed = []
    if signature.contract == "openrlhf":
        placed = [arguments.pop(name) for name in CONTRACTS["openrlhf"].given]
    elif signature.contract == "trl":

        def log_extra(column: str, values: Any) -> None:
            logs[column] = values

        def log_metric(name: str, value: Any) -> None:
            logs[name] = value

        arguments |= {"log_extra": log_extra, "log_metric": log_metric}
    return function(*placed, **{name: arguments[name] for name in arguments if signature.accepts(name)})
