"""The calls of the reward functions for one batch, started as its samples come in."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from types import SimpleNamespace
from typing import NamedTuple

from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import CONTRACTS, Grade, Sample
from rlhf.rewards.functions import Functions
from rlhf.rewards.scores import Part
from rlhf.rewards.sources import Outcome
from rlhf.signals import stop_if_asked


class _Work(NamedTuple):
    function: int
    rows: tuple[int, ...]


class Calls:
    """A batched function gets the responses to one prompt in each call, once all of them have ended."""

    def __init__(self, functions: Functions, groups: Sequence[int], state: SimpleNamespace) -> None:
        self._functions, self._groups, self._state = functions, groups, state
        self._rows_of_group: dict[int, list[int]] = defaultdict(list)
        for row, group in enumerate(groups):
            self._rows_of_group[group].append(row)
        self._samples: dict[int, Sample] = {}
        self._started: dict[_Work, Future[Outcome]] = {}
        functions.pool.begin_step()

    def add(self, samples: Mapping[int, Sample]) -> None:
        self._samples |= samples
        touched = [self._rows_of_group[group] for group in {self._groups[row]: None for row in samples}]
        whole_groups = [tuple(rows) for rows in touched if all(row in self._samples for row in rows)]
        works = []
        for function, signature in enumerate(self._functions.signatures):
            for rows in whole_groups if CONTRACTS[signature.contract].batched else zip(samples):
                if own := tuple(row for row in rows if self._functions.applies(function, self._samples[row])):
                    works.append(_Work(function, own))
        self._started |= self._start(works)

    def parts(self) -> list[Part]:
        """Wait for every call. Returns each function's results, in the order of the rows."""
        outcomes = _awaited(self._started)
        failed_groups = [work for work, each in outcomes.items() if _is_divisible(each) and work.rows[1:]]
        for group, retried in self._without_the_culprits(failed_groups).items():
            del outcomes[group]
            outcomes |= retried

        functions = self._functions
        results: list[list[Grade | Failure]] = [[(None, {})] * len(self._groups) for _ in functions.names]
        for (function, rows), outcome in outcomes.items():
            for at, row in enumerate(rows):
                results[function][row] = outcome if isinstance(outcome, Failure) else outcome[at]
        for row, sample in self._samples.items():
            for function, grade in sample.conversation.live_grades.items() if sample.conversation else ():
                results[function][row] = grade
        return list(map(Part, functions.names, functions.weights, results))

    def _without_the_culprits(self, groups: list[_Work]) -> dict[_Work, dict[_Work, Outcome]]:
        """New outcomes for the groups in which some samples fail by themselves.

        Those keep their failures, and the others are scored again together, since a function may compare
        them. A group whose samples all pass alone, or all fail, is left out, so its own failure is reported.
        """
        singles = {group: [_Work(group.function, (row,)) for row in group.rows] for group in groups}
        alone = self._run([work for works in singles.values() for work in works])
        retried, remainders = {}, {}
        for group, works in singles.items():
            culprits = {work: alone[work] for work in works if isinstance(alone[work], Failure)}
            innocent = tuple(work.rows[0] for work in works if work not in culprits)
            if culprits and innocent:
                retried[group] = culprits
                remainders[_Work(group.function, innocent)] = group
        for work, outcome in self._run(list(remainders)).items():
            retried[remainders[work]][work] = outcome
        return retried

    def _run(self, works: list[_Work]) -> dict[_Work, Outcome]:
        return _awaited(self._start(works))

    def _start(self, works: list[_Work]) -> dict[_Work, Future[Outcome]]:
        calls = [
            (function, self._functions.question(function, [self._samples[row] for row in rows], self._state))
            for function, rows in works
        ]
        return dict(zip(works, self._functions.pool.submit(calls), strict=True))


def _awaited(futures: dict[_Work, Future[Outcome]]) -> dict[_Work, Outcome]:
    while wait(futures.values(), timeout=0.5).not_done:
        stop_if_asked()
    return {work: future.result() for work, future in futures.items()}


def _is_divisible(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.divisible
