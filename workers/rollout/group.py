"""The engines as one object: requests go in, and responses come out as they end."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from workers.balance import spread_evenly
from workers.cluster import process
from workers.cluster.actors import Actors, Pending
from workers.spec import Completions, Request

DECODE_STEPS = 16  # in one call, after which the responses that have ended go to the controller
_CALLS_AHEAD = 2  # an engine has its next call already when it ends one, so it never waits for the controller
sample_numbers = count()  # no two samples of a process have the same


@dataclass
class _Engine:
    ranks: range
    unsent: list[Request] = field(default_factory=list)
    unfinished: set[int] = field(default_factory=set)  # the samples' numbers
    calls: deque[Pending] = field(default_factory=deque)

    def admit(self, request: Request) -> None:
        self.unsent.append(request)
        self.unfinished.update(range(request.number, request.number + request.sampling.samples))


class EngineGroup:
    def __init__(self, actors: Actors, tp: int) -> None:
        self._actors = actors
        self._engines = [_Engine(range(first, first + tp)) for first in range(0, actors.size, tp)]

    @property
    def busy(self) -> bool:
        """Whether `advance` has more to do."""
        return any(engine.unfinished or engine.calls for engine in self._engines)

    def submit(self, requests: Sequence[Request]) -> None:
        """Spread requests over the engines. A request's samples go to one, which shares their prefill."""
        costs = [len(each.prompt) + each.sampling.samples * each.sampling.max_tokens for each in requests]
        for engine, own in zip(self._engines, spread_evenly(costs, len(self._engines)), strict=True):
            for index in own:
                engine.admit(requests[index])

    def submit_at(self, place: float, request: Request) -> None:
        """Requests with one `place`, from 0 to below 1, go to one engine, which has their start cached."""
        self._engines[int(place * len(self._engines))].admit(request)

    def forget(self) -> None:
        """Stop waiting for the samples that are under way. Some may still be returned."""
        self._engines = [_Engine(engine.ranks) for engine in self._engines]

    def advance(self, steps: int = DECODE_STEPS) -> Completions:
        """Wait until any engine has made so many more steps. Returns the responses that ended there.

        The engines go on decoding while the caller handles those.
        """
        for engine in self._engines:
            while engine.unfinished and len(engine.calls) < _CALLS_AHEAD:
                arguments = [("engine", "advance", engine.unsent, steps)] * len(engine.ranks)
                engine.calls.append(self._actors.start(process.call, arguments, "generate", engine.ranks))
                engine.unsent = []
        working = [engine for engine in self._engines if engine.calls]
        engine = working[self._actors.first_done([each.calls[0] for each in working])]
        ended: Completions = engine.calls.popleft().result()[0]  # an engine's ranks all sample alike
        engine.unfinished.difference_update(ended.numbers)
        return ended
