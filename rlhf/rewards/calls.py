"""Calls of the reward functions: starting them, waiting out outages, and finding whose failure one is."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace

from rlhf import console
from rlhf.episode import Episode
from rlhf.grade import Grade
from rlhf.plugins.outages import FIRST_PAUSE_S, LONGEST_PAUSE_S
from rlhf.plugins.runner import Failure
from rlhf.rewards.context import Context
from rlhf.rewards.conventions.base import Outcome
from rlhf.rewards.functions import Function
from rlhf.rewards.sources import is_server
from rlhf.signals import stop_if_asked


@dataclass(eq=False)
class Call:
    """A call of a function. Making one starts it."""

    function: Function
    episodes: list[Episode]  # one, or for a batched function those of one prompt
    context: Context

    def __post_init__(self) -> None:
        self.start()

    def start(self) -> None:
        arguments = self.function.reward.question(self.episodes, self.context)
        self.future = self.function.pool.submit(self.function.index, (arguments, len(self.episodes)))


def results(calls: Sequence[Call], retry_s: float) -> dict[Function, dict[Episode, Grade | Failure]]:
    """Wait for the calls. An episode is blamed only for a failure that repeats.

    So each episode of a failed call is tried alone. Those that pass are then scored together, since the
    function may compare them. If none passes, it may need them together, and is given them all once more.
    """
    first = _outcomes(calls, retry_s)
    singles = {
        call: [replace(call, episodes=[episode]) for episode in call.episodes]
        for call, outcome in first.items()
        if isinstance(outcome, Failure) and not outcome.outage
    }
    alone = _outcomes([single for own in singles.values() for single in own], retry_s)
    rests = []
    for call, own in singles.items():
        passed = [single.episodes[0] for single in own if not isinstance(alone[single], Failure)]
        if len(own) > 1:
            rests.append(replace(call, episodes=passed or call.episodes))
        elif not passed:  # an outage in the second attempt does not excuse the first
            del alone[own[0]]

    found: dict[Function, dict[Episode, Grade | Failure]] = defaultdict(dict)
    for call, outcome in (first | alone | _outcomes(rests, retry_s)).items():  # the latest counts
        for at, episode in enumerate(call.episodes):
            found[call.function][episode] = outcome if isinstance(outcome, Failure) else outcome[at]
    return found


def _outcomes(calls: Sequence[Call], retry_s: float) -> dict[Call, Outcome]:
    """Wait for the calls. Those in which a function raises `Outage` are made again, within `retry_s`."""
    outcomes, waited_for = _awaited(calls), math.inf
    while waiting := {call: each for call, each in outcomes.items() if _may_pass(each)}:
        if len(waiting) < waited_for:  # as for a host, the time starts anew whenever a call gets through
            pause_s, deadline = FIRST_PAUSE_S, time.monotonic() + retry_s
        if (left_s := deadline - time.monotonic()) <= 0:
            break
        if waited_for == math.inf:
            reason = next(each.text for each in waiting.values() if isinstance(each, Failure))
            console.say(f"Waiting for up to reward.retry_s={left_s:.0f} s after {reason}", "dim")
        time.sleep(min(pause_s, left_s))
        stop_if_asked()
        for call in waiting:
            call.start()
        outcomes |= _awaited(list(waiting))
        pause_s, waited_for = min(2 * pause_s, LONGEST_PAUSE_S), len(waiting)
    return outcomes


def _may_pass(outcome: Outcome) -> bool:
    """Whether this is an outage that nobody has waited for yet."""
    return isinstance(outcome, Failure) and outcome.outage and not outcome.timed_out


def _awaited(calls: Sequence[Call]) -> dict[Call, Outcome]:
    """The outcomes. Whatever fails at a server is an outage, for which its client has waited already."""
    for call in reversed(calls):  # by the time that the last one ends, most others have
        while not call.future.done() and wait([call.future], timeout=0.5).not_done:
            stop_if_asked()
    outcomes = {call: call.future.result() for call in calls}
    for call, outcome in outcomes.items():
        if isinstance(outcome, Failure) and is_server(call.function.entry):
            outcomes[call] = replace(outcome, timed_out=True, outage=True)
    return outcomes
