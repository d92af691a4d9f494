"""The engines as one object: requests go in, and responses come out as they end."""

import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

from workers.balance import spread_evenly
from workers.cluster import process
from workers.cluster.actors import Actors, Pending
from workers.completion import Completions
from workers.spec import Request

DECODE_STEPS = 16  # in one call, after which the responses that have ended go to the controller
_CALLS_AHEAD = 2  # an engine has its next call already when it ends one, so it never waits for the controller
_DECODED_FOR_EACH_PREFILLED = 16  # tokens that may be decoded, for each that a further engine must prefill


class _Requests(list[Request]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Ray's pickler calls into Python for every object, and sends each small array as a buffer."""
        return pickle.loads, (pickle.dumps(list(self)),)


@dataclass
class _Engine:
    ranks: range
    unsent: list[Request] = field(default_factory=list)
    unfinished: set[int] = field(default_factory=set)  # the samples' numbers
    calls: deque[Pending] = field(default_factory=deque)
    steps: int = 0  # these two since `usage` was last asked
    seconds: float = 0

    def admit(self, request: Request) -> None:
        self.unsent.append(request)
        self.unfinished.update(range(request.number, request.number + request.sampling.samples))


class EngineGroup:
    def __init__(self, actors: Actors, ranks: range, tp: int) -> None:
        self._actors = actors
        self._engines = [_Engine(range(first, first + tp)) for first in ranks[::tp]]

    @property
    def busy(self) -> bool:
        """Whether `advance` has more to do."""
        return any(engine.unfinished or engine.calls for engine in self._engines)

    def submit(self, requests: Sequence[Request]) -> None:
        """Spread requests over the engines, and a request's samples too where `divided` says so."""
        requests = divided(requests, len(self._engines))
        costs = [len(each.prompt) + each.sampling.samples * each.sampling.max_tokens for each in requests]
        for engine, own in zip(self._engines, spread_evenly(costs, len(self._engines)), strict=True):
            for index in own:
                engine.admit(requests[index])

    def submit_at(self, place: float, request: Request) -> None:
        """Requests with one `place`, from 0 to below 1, go to one engine, which has their start cached."""
        self._engines[int(place * len(self._engines))].admit(request)

    def forget(self) -> None:
        """Stop waiting for the samples that are under way. Some may still be returned."""
        self._engines = [
            _Engine(each.ranks, steps=each.steps, seconds=each.seconds) for each in self._engines
        ]

    def usage(self) -> tuple[int, float]:
        """The most decode steps of any engine, and their mean seconds of work, since this was last asked."""
        steps, seconds = (
            max(each.steps for each in self._engines),
            fmean(each.seconds for each in self._engines),
        )
        for engine in self._engines:
            engine.steps, engine.seconds = 0, 0
        return steps, seconds

    def advance(self, steps: int = DECODE_STEPS) -> Completions:
        """Wait until any engine has made so many more steps. Returns the responses that ended there.

        The engines go on decoding while the caller handles those.
        """
        for engine in self._engines:
            while engine.unfinished and len(engine.calls) < _CALLS_AHEAD:
                arguments = [("engine", "advance", _Requests(engine.unsent), steps)] * len(engine.ranks)
                engine.calls.append(self._actors.start(process.call, arguments, "generate", engine.ranks))
                engine.unsent = []
        working = [engine for engine in self._engines if engine.calls]
        engine = working[self._actors.first_done([each.calls[0] for each in working])]
        ended: Completions = engine.calls.popleft().result()[0]  # an engine's ranks all sample alike
        engine.unfinished.difference_update(ended.numbers)
        engine.steps, engine.seconds = engine.steps + ended.steps, engine.seconds + ended.seconds
        return ended


def divided(requests: Sequence[Request], engines: int) -> list[Request]:
    """The same samples, with each request cut into parts for different engines.

    A hard prompt has only long samples, so spreading them evens the load. But each part prefills the prompt,
    so that is done only as far as it costs little, or as engines would otherwise have nothing to do.
    """
    parts = []
    for request in requests:
        samples, limit = request.sampling.samples, request.sampling.max_tokens
        cheap = 1 + samples * limit // (_DECODED_FOR_EACH_PREFILLED * len(request.prompt))
        wanted = min(samples, engines, max(cheap, -(-engines // len(requests))))
        sized = {n: replace(request.sampling, samples=n) for n in {samples // wanted, -(-samples // wanted)}}
        for start, stop in pairwise(samples * part // wanted for part in range(wanted + 1)):
            number, seed = request.number + start, request.seed + start
            parts.append(replace(request, number=number, seed=seed, sampling=sized[stop - start]))
    return parts
