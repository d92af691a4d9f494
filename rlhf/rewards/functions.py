"""The reward functions of a run: which they are, whether the data suits them, and calling them."""

import os
import pickle
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from models.errors import UserError
from rlhf.config.reward import RewardSettings
from rlhf.data.columns import listed
from rlhf.data.prompts import Prompts
from rlhf.rewards.contracts import CONTRACTS, FORMS, Arguments, Context, Grade, Sample, Signature, columns_for
from rlhf.rewards.graders import grader_for
from rlhf.rewards.loading import BUILT_IN
from rlhf.rewards.pool import Pool
from rlhf.rewards.remote import Server, is_url
from rlhf.rewards.runner import Call, Failure, InProcess, Setup

_RESERVED = ("mean", "failed", "model", "length_penalty")  # other names under reward/


@dataclass(frozen=True)
class Part:
    name: str
    weight: float
    results: Sequence[Grade | Failure]  # for each sample


class Functions:
    def __init__(
        self, settings: RewardSettings, data: Sequence[Prompts], log: Path | None, in_process: bool
    ) -> None:
        self._graders = {} if settings.fn else _graders_by_source(data)
        entries = settings.functions or sorted(set(self._graders.values()))
        weights = settings.weights or [1.0] * len(entries)
        self._weights = weights if settings.fn else weights[:1] * len(entries)
        for entry in filter(is_url, entries):
            Server(entry, settings.timeout_s, 1).check()
        setup = Setup(entries, settings.timeout_s, settings.concurrency)
        size = settings.processes or min(len(os.sched_getaffinity(0)), 8)
        self._pool = InProcess(setup) if in_process else Pool(setup, size, log)
        try:
            self.signatures = self._pool.signatures
            self.names = _part_names(self.signatures)
            self._kwargs = _share_kwargs(settings, entries, self.signatures)
            columns = list({name: None for prompts in data for name in prompts.columns})
            self._columns = [columns_for(signature, columns) for signature in self.signatures]
            for entry, signature, kwargs in zip(entries, self.signatures, self._kwargs, strict=True):
                _check_arguments(entry, signature, kwargs, data)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pool.close()

    def grade(self, samples: Sequence[Sample], group: Sequence[int], state: SimpleNamespace) -> list[Part]:
        """A batched function gets the responses to one prompt in each call."""
        results: list[list[Grade | Failure]] = [[(None, {})] * len(samples) for _ in self.signatures]
        work = [(each, rows) for each in range(len(results)) for rows in self._batches(each, samples, group)]
        while work:
            calls = [self._call(function, rows, samples, state) for function, rows in work]
            work = []
            for call, outcome in zip(calls, self._pool.run(calls), strict=True):
                if isinstance(outcome, Failure) and outcome.divisible and len(call.samples) > 1:
                    work += [(call.function, [row]) for row in call.samples]
                    continue
                for at, row in enumerate(call.samples):
                    results[call.function][row] = outcome if isinstance(outcome, Failure) else outcome[at]
        return list(map(Part, self.names, self._weights, results))

    def _batches(self, function: int, samples: Sequence[Sample], group: Sequence[int]) -> list[list[int]]:
        signature = self.signatures[function]
        batched = CONTRACTS[signature.contract].batched
        batches = defaultdict(list)
        for row, sample in enumerate(samples):
            if not self._graders or self._graders[sample.prompt.source] == signature.name:
                batches[group[row] if batched else row].append(row)
        return list(batches.values())

    def _call(
        self, function: int, rows: list[int], samples: Sequence[Sample], state: SimpleNamespace
    ) -> Call:
        signature = self.signatures[function]
        context = Context(self._columns[function], state)
        given = CONTRACTS[signature.contract].arguments([samples[row] for row in rows], context)
        taken = {name: value for name, value in given.items() if signature.accepts(name)}
        return Call(function, tuple(rows), pickle.dumps(taken | self._kwargs[function]))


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


def _check_arguments(entry: str, signature: Signature, kwargs: Arguments, data: Sequence[Prompts]) -> None:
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
        if entry in BUILT_IN and "ground_truth" in signature.required and prompts.unanswered is not None:
            raise UserError(
                f"The grader {entry} needs an answer, and {prompts.unanswered} has none. Fill it in, "
                f"or set data.answer_key to one of: {listed(prompts.columns)}"
            )
    if entry == "regex":
        try:
            re.compile(str(kwargs.get("pattern")))
        except re.error as error:
            raise UserError(f"reward.kwargs.pattern is no regular expression: {error}") from None
