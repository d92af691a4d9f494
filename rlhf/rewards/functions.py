"""The reward functions of a run: which they are, whether the data suits them, and what each is given."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from models.errors import UserError
from rlhf import console
from rlhf.config.reward import RewardSettings, is_url
from rlhf.data.columns import listed
from rlhf.data.prompts import Prompts
from rlhf.plugins.pool import Pool
from rlhf.plugins.runner import InProcess
from rlhf.rewards.contracts import CONTRACTS, FORMS, Arguments, Context, Sample, Signature, columns_for
from rlhf.rewards.graders import grader_for
from rlhf.rewards.samples import as_written
from rlhf.rewards.sources import BUILT_IN, JUDGE, Question, source_of

_RESERVED = ("mean", "failed", "outages", "model", "length_penalty")  # other names under reward/


class Functions:
    def __init__(
        self,
        settings: RewardSettings,
        data: Sequence[Prompts],
        log: Path | None,
        in_process: bool,
        has_environments: bool,
        user: Arguments,
    ) -> None:
        self._graders = {} if settings.fn else _graders_by_source(data)
        entries = settings.functions or sorted(set(self._graders.values()))
        weights = settings.weights or [1.0] * len(entries)
        self.weights = weights if settings.fn else weights[:1] * len(entries)
        self._entries, self._sources = entries, _sources_of_each(settings, data)
        self.is_server = [entry == JUDGE or is_url(entry) for entry in entries]
        self.retry_s = settings.retry_s
        sources = [
            source_of(entry, settings, settings.headers_for(at))
            for at, entry in enumerate(settings.entries or entries)
        ]
        size = settings.processes or min(len(os.sched_getaffinity(0)), 8)
        try:
            self.pool = InProcess(sources) if in_process else Pool(sources, size, settings.concurrency, log)
        except UserError as error:
            named = str(error).startswith("reward.fn")
            raise UserError(str(error) if named else f"reward.fn does not import: {error}") from None
        try:
            self.signatures: list[Signature] = self.pool.descriptions
            self.live = [has_environments and each.needs_environments for each in self.signatures]
            self._with_prompt = _given_the_prompt(settings, entries, self.signatures)
            self.names = _part_names(self.signatures)
            self._kwargs = _share_kwargs(settings, entries, self.signatures)
            columns = list({name: None for prompts in data for name in prompts.columns})
            self._columns = [columns_for(signature, columns) for signature in self.signatures]
            for at, (entry, signature) in enumerate(zip(entries, self.signatures, strict=True)):
                if user and "user" in signature.parameters and "user" not in self._columns[at]:
                    self._kwargs[at].setdefault("user", user)
                kwargs: Arguments = self._kwargs[at] | ({"environments": []} if self.live[at] else {})
                _check_arguments(entry, signature, kwargs, data, self._sources[at] if self._sources else None)
        except BaseException:
            self.pool.close()
            raise

    def applies(self, function: int, sample: Sample) -> bool:
        """A grader that a `data_source` has chosen is for that source's samples that have no other reward."""
        talk = sample.conversation
        if self.live[function] or (talk and (talk.is_final or (self._graders and talk.grade))):
            return False
        if self._sources and (own := self._sources[function]):
            return sample.prompt.source in own
        return not self._graders or self._graders[sample.prompt.source] == self.signatures[function].name

    def question(self, function: int, samples: Sequence[Sample], state: SimpleNamespace) -> Question:
        """The arguments of the function's contract that it takes, with its own `reward.kwargs`."""
        signature = self.signatures[function]
        entry = self._entries[function]
        if entry in (*BUILT_IN, JUDGE):  # a tool's result must not pass for the answer
            samples = [
                as_written(each, each.conversation.last_reply) if each.conversation else each
                for each in samples
            ]
        if entry == "math":
            samples = [_with_opening_tag(each) for each in samples]
        context = Context(self._columns[function], state, signature in self._with_prompt)
        offered = CONTRACTS[signature.contract].arguments(samples, context)
        offered |= {"prompt": _before_the_answer(samples[0])} if entry == JUDGE else {}
        taken = {name: value for name, value in offered.items() if signature.accepts(name)}
        return Question(len(samples), taken | self._kwargs[function])


def _with_opening_tag(sample: Sample) -> Sample:
    """Some templates write `<think>` for the model. A response that never closes it is all reasoning."""
    is_open = not sample.conversation and sample.prompt.text.rstrip().endswith("<think>")
    return as_written(sample, f"<think>{sample.text}") if is_open else sample


def _before_the_answer(sample: Sample) -> Any:
    """The prompt as messages or text, or an agent's conversation up to its last reply."""
    if not (talk := sample.conversation):
        return sample.prompt.messages or sample.prompt.text
    replies = [at for at, message in enumerate(talk.messages) if message["role"] == "assistant"]
    return talk.messages[: max(replies, default=len(talk.messages))]


def _sources_of_each(settings: RewardSettings, data: Sequence[Prompts]) -> list[list[str] | None]:
    """`reward.sources`, once every source in the data is known to have a reward."""
    chosen = [[each] if isinstance(each, str) else each for each in settings.sources or ()]
    found = {source: where for prompts in data for source, where in prompts.sources.items()}
    if chosen and None not in chosen and not settings.model:
        for source in (source for source in found if not any(source in (each or ()) for each in chosen)):
            raise UserError(f"reward.sources gives no function to the source {source!r} ({found[source]})")
    for source in (source for each in chosen for source in each or () if source not in found):
        console.warn(
            f"reward.sources: no row is of the source {source!r}. There are: {listed(map(str, found))}"
        )
    return chosen


def has_graders(data: Sequence[Prompts]) -> bool:
    """Whether every row's `data_source` chooses one."""
    return all(source and grader_for(source) for prompts in data for source in prompts.sources)


def _graders_by_source(data: Sequence[Prompts]) -> dict[str | None, str]:
    graders: dict[str | None, str] = {}
    cure = f"Set reward.model, or reward.fn to file.py:name, a URL or one of {listed(BUILT_IN)}"
    for source, where in (item for prompts in data for item in prompts.sources.items()):
        if source is None:
            raise UserError(f"There is no reward, and no data_source to choose a grader by ({where}). {cure}")
        if (grader := grader_for(source)) is None:
            raise UserError(f"There is no built-in grader for the data_source {source!r} ({where}). {cure}")
        graders[source] = grader
    if not graders:
        raise UserError(f"There is no reward. {cure}")
    return graders


def _given_the_prompt(
    settings: RewardSettings, entries: Sequence[str], signatures: Sequence[Signature]
) -> list[Signature]:
    """The functions whose `solution_str` includes the prompt. Warns of one that seems to expect that."""
    own = [each for entry, each in zip(entries, signatures, strict=True) if entry not in (*BUILT_IN, JUDGE)]
    if settings.include_prompt:
        if not any(each.contract.startswith("verl") for each in own):
            raise UserError(
                "reward.include_prompt would have no effect: no function of yours has solution_str"
            )
        return own
    for signature in (each for each in own if each.assistant_marker):
        console.warn(
            f"reward.fn: {signature.name} seems to split solution_str at {signature.assistant_marker!r}, as "
            "rewards for early forks of verl do. solution_str is the response alone, so every sample may "
            "get the lowest score. Set reward.include_prompt=true to give it the prompt as well"
        )
    return []


def _part_names(signatures: Sequence[Signature]) -> list[str]:
    names: list[str] = []
    for signature in signatures:
        name, count = signature.name, 1
        while name in names or name in _RESERVED:
            count += 1
            name = f"{signature.name}_{count}"
        names.append(name)
    return names


def _share_kwargs(
    settings: RewardSettings, entries: Sequence[str], signatures: Sequence[Signature]
) -> list[Arguments]:
    """Each function's own keyword arguments. One that would reach no function is refused."""
    kwargs = settings.kwargs
    offers = kwargs if isinstance(kwargs, list) else [kwargs] * len(entries)
    shares = []
    for signature, offer in zip(signatures, offers, strict=True):
        given = CONTRACTS[signature.contract].given
        shares.append({name: offer[name] for name in offer if signature.accepts(name) and name not in given})
    for offer, share in zip(offers, shares, strict=True):
        for name in offer:
            if not any(name in each for each in ([share] if isinstance(kwargs, list) else shares)):
                forms = "; ".join(f"{each.name}({', '.join(each.parameters)})" for each in signatures)
                raise UserError(f"reward.kwargs.{name} is no option of its function: {forms}")
    return shares


def _check_arguments(
    entry: str, signature: Signature, kwargs: Arguments, data: Sequence[Prompts], sources: list[str] | None
) -> None:
    for prompts in data:
        known = {
            *CONTRACTS[signature.contract].given,
            *kwargs,
            *columns_for(signature, list(prompts.columns)),
        }
        for name in signature.required:
            if name in known:
                continue
            cure = f"Set reward.kwargs.{name}"
            if signature.contract == "trl":
                first = next(iter(prompts.sources.values()), "")
                cure += f", or add such a column. The other columns at {first} are: {listed(prompts.columns)}"
            elif entry not in BUILT_IN:
                cure += f", or use one of these forms:\n{FORMS}"
            raise UserError(f"reward.fn: {entry}: nothing supplies its parameter {name!r}. {cure}")
        unanswered = [where for name, where in prompts.unanswered.items() if not sources or name in sources]
        if entry in BUILT_IN and "ground_truth" in signature.required and unanswered:
            raise UserError(
                f"The grader {entry} needs an answer, and {unanswered[0]} has none. Fill it in, "
                f"or set data.answer_key to one of: {listed(prompts.columns)}"
            )
    if entry == "regex":
        try:
            re.compile(str(kwargs.get("pattern")))
        except re.error as error:
            raise UserError(f"reward.kwargs.pattern is no regular expression: {error}") from None
