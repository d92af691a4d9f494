"""The calls of the reward functions started as the samples come in."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from types import SimpleNamespace
from typing import NamedTuple

from rlhf import console
from rlhf.plugins.outages import FIRST_PAUSE_S, LONGEST_PAUSE_S
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import CONTRACTS, Grade, Sample
from rlhf.rewards.functions import Functions
from rlhf.rewards.scores import Part
from rlhf.rewards.sources import Outcome
from rlhf.signals import stop_if_asked


class _Work(NamedTuple):
    function: int
    rows: tuple[int, ...]  # the samples' numbers


class _Group(NamedTuple):
    rows: tuple[int, ...]
    state: SimpleNamespace


class Calls:
    """A batched function gets the responses to one prompt in each call, once all of them have ended."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._group_of: dict[int, _Group] = {}
        self._samples: dict[int, Sample] = {}
        self._started: dict[_Work, Future[Outcome]] = {}

    def expect(self, rows: Sequence[int], state: SimpleNamespace) -> None:
        """These are the samples of one prompt."""
        self._group_of |= dict.fromkeys(rows, _Group(tuple(rows), state))
        self._functions.pool.begin_step()

    def add(self, samples: Mapping[int, Sample]) -> None:
        self._samples |= samples
        touched = dict.fromkeys(self._group_of[row].rows for row in samples)
        whole_groups = [rows for rows in touched if all(row in self._samples for row in rows)]
        works = []
        for function, signature in enumerate(self._functions.signatures):
            for rows in whole_groups if CONTRACTS[signature.contract].batched else zip(samples):
                if own := tuple(row for row in rows if self._functions.applies(function, self._samples[row])):
                    works.append(_Work(function, own))
        self._started |= self._start(works)

    def parts(self, rows: Sequence[int]) -> list[Part]:
        """Wait for the calls of these whole groups, and forget them. Returns each function's results.

        A call that has failed is made once more, since its samples are blamed only for what repeats.
        """
        place_of = {row: place for place, row in enumerate(rows)}
        own = [work for work in self._started if work.rows[0] in place_of]
        outcomes = self._patiently({work: self._started.pop(work) for work in own})
        again = self._run([work for work, each in outcomes.items() if _is_own_failure(each)])
        outcomes |= {work: each for work, each in again.items() if not isinstance(each, Failure)}
        failed_groups = [work for work, each in again.items() if _is_own_failure(each) and work.rows[1:]]
        for group, retried in self._without_the_culprits(failed_groups).items():
            del outcomes[group]
            outcomes |= retried

        functions = self._functions
        results: list[list[Grade | Failure]] = [[(None, {})] * len(rows) for _ in functions.names]
        for work, outcome in outcomes.items():
            for at, row in enumerate(work.rows):
                results[work.function][place_of[row]] = (
                    outcome if isinstance(outcome, Failure) else outcome[at]
                )
        for row, place in place_of.items():
            del self._group_of[row]
            conversation = self._samples.pop(row).conversation
            for function, grade in conversation.live_grades.items() if conversation else ():
                results[function][place] = grade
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
        return self._patiently(self._start(works))

    def _patiently(self, futures: dict[_Work, Future[Outcome]]) -> dict[_Work, Outcome]:
        """The outcomes. Calls in which a function raises `Outage` are made again, within `reward.retry_s`."""
        outcomes, waited_for = _awaited(futures), math.inf
        while waiting := {work: each for work, each in outcomes.items() if self._may_pass(work, each)}:
            if len(waiting) < waited_for:  # as for a host, the time starts anew whenever a call gets through
                pause_s, deadline = FIRST_PAUSE_S, time.monotonic() + self._functions.retry_s
            if (left_s := deadline - time.monotonic()) <= 0:
                break
            if waited_for == math.inf:
                reason = next(each.text for each in waiting.values() if isinstance(each, Failure))
                console.say(f"Waiting for up to reward.retry_s={left_s:.0f} s after {reason}", "dim")
            time.sleep(min(pause_s, left_s))
            stop_if_asked()
            outcomes |= _awaited(self._start(list(waiting)))
            pause_s, waited_for = min(2 * pause_s, LONGEST_PAUSE_S), len(waiting)
        return outcomes

    def _may_pass(self, work: _Work, outcome: Outcome) -> bool:
        """Whether this is an outage that nobody has waited for yet. A server's client does that itself."""
        is_fresh = isinstance(outcome, Failure) and outcome.outage and not outcome.timed_out
        return is_fresh and not self._functions.is_server[work.function]

    def _start(self, works: list[_Work]) -> dict[_Work, Future[Outcome]]:
        calls = []
        for function, rows in works:
            samples, state = [self._samples[row] for row in rows], self._group_of[rows[0]].state
            calls.append((function, self._functions.question(function, samples, state)))
        return dict(zip(works, self._functions.pool.submit(calls), strict=True))


def _awaited(futures: dict[_Work, Future[Outcome]]) -> dict[_Work, Outcome]:
    while wait(futures.values(), timeout=0.5).not_done:
        stop_if_asked()
    return {work: future.result() for work, future in futures.items()}


def _is_own_failure(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and not outcome.outage
