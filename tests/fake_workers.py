"""Workers with a script where vLLM would be. The scheduler, `EngineGroup` and the stream are real."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from rlhf.rollout.batching import batch_of
from rlhf.rollout.stream import RolloutStream
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Progress, Step
from workers.completion import Completion, Completions
from workers.rollout.group import EngineGroup


class FakeWorkers:
    """`script(request, seed)` gives a sample's ids up to its stop, of which the request gets its share.

    A token's log-prob is minus its weights' version. An engine's call ends one sample, the latest to come.
    `columns(request, ids)` may give further columns. `requests` has all that the engines were asked for.
    """

    def __init__(self, script, engines=2, columns=lambda request, ids: {}):
        self.engines, self.weights = EngineGroup(self, range(engines), tp=1), self
        self.version, self.sent_bytes, self.requests = 0, 0, []
        self._script, self._columns, self._queues = script, columns, [[] for _ in range(engines)]

    def deliver(self):
        self._loaded = self.version

    def start(self, function, arguments, phase, ranks):
        ((*_, requests, _),), queue = arguments, self._queues[ranks[0]]
        self.requests += requests
        queue += [(request, at) for request in requests for at in range(request.sampling.samples)]
        return SimpleNamespace(result=lambda: [self._advance(queue)])

    def first_done(self, calls):
        return len(calls) - 1

    def _advance(self, queue):
        if not queue:
            return Completions({}, self._loaded)
        request, at = queue.pop()
        whole = self._script(request, request.seed + at)
        ids = np.array(whole[: request.sampling.max_tokens], np.int32)
        columns = {"sampler_logprobs": np.full(len(ids), -self._loaded, np.float32)}
        completion = Completion(ids, columns | self._columns(request, ids), len(ids) < len(whole))
        return Completions({request.number + at: completion}, self._loaded, steps=len(ids))


def keep_all(prompt):
    return True


def with_rollout(job, **rollout):
    """The job under other `rollout.*` settings. It keeps its processes."""
    settings = job.config.rollout.model_copy(update=rollout)
    return replace(job, config=job.config.model_copy(update={"rollout": settings}))


def steps(job, workers, count, progress=Progress(), during=lambda: None):  # noqa: B008
    """For each step: its groups, its batch, its rows of `samples/`, its metrics and the progress after it."""
    stream, done = RolloutStream(job, workers, keep_all), []
    for _ in range(count):
        workers.version, step, before = progress.step, Step(progress), len(workers.requests)
        batch = batch_of(groups := stream.take(step), job.rewards.normalised)
        with stream.sampling_ahead(step):
            during()
        progress = Progress(step.number, step.cursor, carried=step.carried)
        rows, requests = sample_rows(batch, job.policy.tokenizer, 1000), workers.requests[before:]
        done.append(
            SimpleNamespace(
                groups=groups,
                batch=batch,
                rows=rows,
                metrics=step.metrics,
                progress=progress,
                requests=requests,
            )
        )
    return done
