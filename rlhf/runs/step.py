"""One step while it runs: what it moves on, and what it measures."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlhf.signals import stop_if_asked
from workers.batch import Batch
from workers.launch import Deployment
from workers.spec import Update


@dataclass(frozen=True)
class Progress:
    """All that the controller must remember. Learning rates and seeds follow from the step."""

    step: int = 0  # steps done
    cursor: int = 0  # rows drawn from the endless stream of epochs
    kl_scale: float = 1.0  # what an adaptive KL coefficient has made of `algorithm.kl_coef`
    carried: Callable[[], bytes] | None = None  # gives the samples that later steps will train on, as JSON
    states: dict[str, str] = field(default_factory=dict)  # of the callbacks
    stopped_by: str | None = None  # the callback that has made this step the last
    is_reported: bool = True  # whether the callbacks have been told of the step's end


class Step:
    """The step under way: its `number`, from 1, its place in the data, and its `metrics` and `samples`."""

    def __init__(self, before: Progress) -> None:
        self.number, self.cursor, self.kl_scale = before.step + 1, before.cursor, before.kl_scale
        self.carried, self._states = before.carried, before.states
        self.stopped_by: str | None = None
        self.metrics: dict[str, float] = {}
        self.samples: list[dict[str, Any]] = []
        self.tokens = 0  # of every sample, its prompt included
        self.applied: list[tuple[str, bool]] = []  # for each update: the role, and whether it was finite
        self.has_changed_weights = False
        self._of_updates: dict[str, list[float]] = defaultdict(list)
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def seconds_in(self, *phases: str) -> float:
        """In the phases whose names begin so."""
        starts = tuple(f"time/{phase}" for phase in phases)
        return sum(seconds for name, seconds in self.metrics.items() if name.startswith(starts))

    def advance(self, rows: int) -> int:
        """Claim the next rows of the data; returns where they begin."""
        self.cursor += rows
        return self.cursor - rows

    def count_tokens(self, batch: Batch) -> None:
        self.tokens += int(batch.prompt_lengths[batch.group].sum()) + len(batch.response_ids)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.metrics[f"time/{phase}"] = self.metrics.get(f"time/{phase}", 0) + time.perf_counter() - start

    def give_up_if_asked(self) -> None:
        """Raise if a signal has asked the run to stop. A step that has made an update goes on to its end."""
        if not self.applied:
            stop_if_asked()

    def record_update(self, role: str, lr: float, update: Update) -> None:
        """Its metrics are averaged with those of the step's other updates."""
        finite = math.isfinite(update.grad_norm)
        self.applied.append((role, finite))
        self.metrics[f"{role}/lr"] = lr
        self.metrics[f"{role}/skipped"] = self.applied.count((role, False))
        if finite:
            for name, value in (update.metrics | {f"{role}/grad_norm": update.grad_norm}).items():
                self._of_updates[name].append(value)

    def finish(self, workers: Deployment) -> Progress:
        self.metrics |= {name: fmean(values) for name, values in self._of_updates.items()}
        self.metrics |= {f"perf/{name}": value for name, value in workers.trainers.usage().items()}
        self.metrics["time/step"] = seconds = self.seconds
        self.metrics["perf/tokens_per_s"] = self.tokens / seconds
        self.metrics["perf/tokens_per_s_per_gpu"] = self.tokens / seconds / workers.size
        return Progress(
            self.number, self.cursor, self.kl_scale, self.carried, self._states, is_reported=False
        )
