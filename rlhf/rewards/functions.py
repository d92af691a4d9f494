"""The reward functions of a run: which they are, whether the data suits them, and what each is given."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from models.errors import UserError
from rlhf import console
from rlhf.config.reward import RewardSettings
from rlhf.config.schemas import Config
from rlhf.data.columns import listed, spelling
from rlhf.data.prompts import Prompts
from rlhf.episode import Episode
from rlhf.plugins.placement import Placement
from rlhf.plugins.pool import Pool
from rlhf.rewards.code.grader import require_gradable
from rlhf.rewards.conventions.base import Arguments, Reward
from rlhf.rewards.conventions.loading import BUILT_IN
from rlhf.rewards.graders import grader_for
from rlhf.rewards.sources import start_pools

_RESERVED = (
    "mean",
    "std",
    "min",
    "max",
    "failed",
    "outages",
    "model",
    "length_penalty",
)  # other names under reward/


@dataclass(frozen=True, eq=False)
class Function:
    entry: str
    name: str  # of its part of the reward
    weight: float
    reward: Reward
    pool: Pool
    index: int  # in that pool
    is_default: bool  # a `data_source` has chosen it, so it gives way to an agent's own grade
    is_live: bool  # it runs in the agent's process; see `LiveRewards`

    def applies(self, episode: Episode) -> bool:
        if self.is_live or episode.is_final or (self.is_default and episode.grade):
            return False
        return self.reward.scores(episode.prompt.source)


def start_functions(
    config: Config, data: Sequence[Prompts], log: Path | None, placement: Placement, pools: ExitStack
) -> list[Function]:
    """Those of `reward.fn`, or else the graders that the data's sources choose. They end with `pools`."""
    settings, user = config.reward, config.user
    found = {source: prompts[at].where for prompts in data for source, at in prompts.sources.items()}
    if not settings.fn:
        settings = _with_graders(settings, found)
    entries, sources = settings.functions, _sources_of_each(settings, found)
    places = start_pools(settings, log, placement, pools)
    rewards: list[Reward] = [pool.descriptions[index] for pool, index in places]
    if settings.include_prompt and not any(each.can_include_prompt for each in rewards):
        raise UserError("reward.include_prompt would have no effect: no function of yours has solution_str")
    names, kwargs = _part_names(rewards), _share_kwargs(settings, rewards)
    all_columns = list({name: None for prompts in data for name in prompts.columns})
    functions = []
    for at, reward in enumerate(rewards):
        columns = _columns_for(reward, all_columns)
        if user and "user" in reward.parameters and "user" not in columns:
            kwargs[at].setdefault("user", user)
        function = Function(
            entries[at],
            names[at],
            settings.weights[at] if settings.weights else 1.0,
            replace(reward, kwargs=kwargs[at], columns=columns, sources=sources[at]),
            *places[at],
            is_default=not config.reward.fn,
            is_live=bool(config.agent.env) and "environments" in reward.parameters,
        )
        if function.is_live and settings.python:
            raise UserError(f"reward.python: {entries[at]} takes `environments`, so it runs beside agent.env")
        _check_arguments(function, data)
        functions.append(function)
    return functions


def has_graders(data: Sequence[Prompts]) -> bool:
    """Whether every row's `data_source` chooses one."""
    return all(source and grader_for(source) for prompts in data for source in prompts.sources)


def _with_graders(settings: RewardSettings, found: dict[str | None, str]) -> RewardSettings:
    """The settings as if they named the built-in graders that these sources choose."""
    graders: dict[str, list[str]] = {}
    cure = f"Set reward.model, or reward.fn to file.py:name, a URL or one of {listed(BUILT_IN)}"
    for source, where in found.items():
        if source is None:
            raise UserError(f"There is no reward, and no data_source to choose a grader by ({where}). {cure}")
        if (grader := grader_for(source)) is None:
            raise UserError(f"There is no built-in grader for the data_source {source!r} ({where}). {cure}")
        graders.setdefault(grader, []).append(source)
    if not graders:
        raise UserError(f"There is no reward. {cure}")
    names = sorted(graders)
    sources, weights = [graders[name] for name in names], settings.weights and settings.weights * len(names)
    return settings.model_copy(update={"fn": names, "sources": sources, "weights": weights})


def _sources_of_each(settings: RewardSettings, found: dict[str | None, str]) -> Sequence[list[str] | None]:
    """`reward.sources`, once every source in the data is known to have a reward."""
    chosen = [[each] if isinstance(each, str) else each for each in settings.sources or ()]
    if chosen and None not in chosen and not settings.model:
        for source in (source for source in found if not any(source in (each or ()) for each in chosen)):
            raise UserError(f"reward.sources gives no function to the source {source!r} ({found[source]})")
    for source in (source for each in chosen for source in each or () if source not in found):
        console.warn(f"reward.sources: no row is of the source {source!r}. There are: {listed(found)}")
    return chosen or [None] * len(settings.functions)


def _part_names(rewards: Sequence[Reward]) -> list[str]:
    names: list[str] = []
    for reward in rewards:
        name, count = reward.name, 1
        while name in names or name in _RESERVED:
            count += 1
            name = f"{reward.name}_{count}"
        names.append(name)
    return names


def _share_kwargs(settings: RewardSettings, rewards: Sequence[Reward]) -> list[Arguments]:
    """Each function's own keyword arguments. One that would reach no function is refused."""
    kwargs = settings.kwargs
    offers = kwargs if isinstance(kwargs, list) else [kwargs] * len(rewards)
    shares = [
        reward.taken({name: offer[name] for name in offer if name not in reward.given})
        for reward, offer in zip(rewards, offers, strict=True)
    ]
    for offer, share in zip(offers, shares, strict=True):
        for name in offer:
            if not any(name in each for each in ([share] if isinstance(kwargs, list) else shares)):
                forms = "; ".join(f"{each.name}({', '.join(each.parameters)})" for each in rewards)
                raise UserError(f"reward.kwargs.{name} is no option of its function: {forms}")
    return shares


def _columns_for(reward: Reward, columns: Sequence[str]) -> list[str]:
    """The data's columns that a function is given, spelled as its parameters are."""
    if not reward.takes_columns:
        return []
    named = [name for name in reward.parameters if spelling(name, tuple(columns))]
    return list(dict.fromkeys([*named, *(columns if reward.takes_any else ())]))


def _check_arguments(function: Function, data: Sequence[Prompts]) -> None:
    entry, reward = function.entry, function.reward
    supplied = {*reward.given, "images", *reward.kwargs, *(["environments"] if function.is_live else [])}
    for prompts in data:
        for name in reward.required:
            if name in supplied or name in _columns_for(reward, list(prompts.columns)):
                continue
            cure = f"Set reward.kwargs.{name}, or take only what it is given: {listed(reward.given)}"
            cure += f", and the data's columns: {listed(prompts.columns)}" if reward.takes_columns else ""
            raise UserError(f"reward.fn: {entry}: nothing supplies its parameter {name!r}. {cure}")
        unanswered = [where for name, where in prompts.unanswered.items() if reward.scores(name)]
        if entry in BUILT_IN and "ground_truth" in reward.required and unanswered:
            raise UserError(
                f"The grader {entry} needs an answer, and {unanswered[0]} has none. Fill it in, "
                f"or set data.answer_key to one of: {listed(prompts.columns)}"
            )
    if entry == "code":  # each source's first row stands for the others, which may hold gigabytes of tests
        rows = (each[at] for each in data for name, at in each.sources.items() if reward.scores(name))
        require_gradable(rows, reward.kwargs)
    if entry == "regex":
        try:
            re.compile(str(reward.kwargs.get("pattern")))
        except re.error as error:
            raise UserError(f"reward.kwargs.pattern is no regular expression: {error}") from None
