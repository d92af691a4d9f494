"""From sampled responses to one reward each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from models.errors import RunStopped
from rlhf import console
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import Prompt, Prompts
from rlhf.rewards.contracts import Sample
from rlhf.rewards.functions import Functions, Part
from rlhf.rewards.model import Classify, RewardModel
from rlhf.rewards.runner import Failure
from workers.batch import Batch

_FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Scores:
    reward: Tensor  # (responses,) NaN where unscored
    unshaped: Tensor  # (responses,) before the length penalty and the score for truncation
    texts: list[str]  # without special tokens
    parts: dict[str, Tensor]  # each (responses,), unweighted; NaN where absent
    failed: Tensor  # (responses,) bool
    first_error: str | None


class Rewards:
    """Entering starts the functions' processes, and checks the functions against `prompts`.

    `steps` is the run's length, which TRL functions read as `trainer_state.max_steps`.
    With `in_process` the functions run in the caller's process, without time limits.
    """

    def __init__(
        self,
        settings: RewardSettings,
        prompts: Sequence[Prompts],
        tokenizer: Any,
        max_response_tokens: int,
        log: Path | None,
        *,
        steps: int = 0,
        in_process: bool = False,
    ) -> None:
        self.settings, self.steps = settings, steps
        self._tokenizer, self._max_response_tokens = tokenizer, max_response_tokens
        self._start_functions = partial(Functions, settings, prompts, log, in_process)
        self._functions: Functions | None = None
        self._model: RewardModel | None = None
        self._failure_shown = False

    def __enter__(self) -> Self:
        if self.settings.model:
            self._model = RewardModel(self.settings.model, self.settings.model_label)
        if self.settings.fn or not self.settings.model:
            self._functions = self._start_functions()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._functions:
            self._functions.close()
        self._functions = self._model = None

    def score(
        self,
        prompts: Sequence[Prompt],
        batch: Batch,
        step: int,
        classify: Classify | None,
        texts: Sequence[str] = (),
    ) -> Scores:
        """Without `classify`, as in a check that loads no weights, a reward model is left out.

        `texts` are for responses that were written and not sampled, which a tokenizer might not give back.
        """
        group = batch.group.tolist()
        samples = self._samples([prompts[index] for index in group], batch)
        for row, text in enumerate(texts):
            if text != samples[row].text:
                samples[row] = replace(samples[row], text=text, continuation=partial(_as_written, text))
        parts = []
        if self._functions:
            # TRL counts the steps that are done.
            state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=self.steps)
            parts += self._functions.grade(samples, group, state)
        if self._model and classify:
            weight = self.settings.weights[-1] if self.settings.weights else 1.0
            parts.append(Part("model", weight, self._model.grade(samples, group, classify)))
        total, columns, first_error = _combined(parts, samples)

        settings, failed = self.settings, total.isnan()
        unshaped = reward = total.clamp(*settings.clip) if settings.clip else total
        if settings.length_penalty:
            buffer = settings.length_buffer * self._max_response_tokens
            excess = (batch.response_lengths - self._max_response_tokens + buffer).clamp(0, buffer)
            columns["length_penalty"] = 0 - settings.length_penalty * excess / buffer
            reward = reward + columns["length_penalty"]
        if settings.on_failure is not None:
            unshaped, reward = (each.masked_fill(failed, settings.on_failure) for each in (unshaped, reward))
        if settings.truncated_score is not None:
            reward = reward.masked_fill(batch["truncated"].bool(), settings.truncated_score)
        return Scores(reward, unshaped, [sample.text for sample in samples], columns, failed, first_error)

    def check(self, scores: Scores, step: int) -> None:
        """Stop the run if too many samples failed. Otherwise show the run's first failure."""
        failed, samples, limit = int(scores.failed.sum()), len(scores.failed), self.settings.max_failed
        if failed > limit * samples:
            raise RunStopped(
                f"the reward failed for {failed} of {samples} samples in step {step}, more than "
                f"reward.max_failed={limit:g} allows. The first failure: {scores.first_error}"
            )
        if failed and not self._failure_shown:
            console.warn(f"the reward failed for {failed} samples. The first failure: {scores.first_error}")
            self._failure_shown = True

    def normalised(self, reward: Tensor) -> Tensor:
        scored = reward[~reward.isnan()].double()
        if not self.settings.normalise or not len(scored):
            return reward
        deviation = scored.std() if len(scored) > 1 else 0
        return ((reward.double() - scored.mean()) / (deviation + 1e-6)).float()

    def _samples(self, prompts: Sequence[Prompt], batch: Batch) -> list[Sample]:
        flat, stops = batch.response_ids.tolist(), accumulate(batch.response_lengths.tolist(), initial=0)
        ids = [flat[start:stop] for start, stop in pairwise(stops)]
        return [
            Sample(prompt, own, text, partial(self._continuation, prompt, own))
            for prompt, own, text in zip(prompts, ids, self._decode(ids, special=False), strict=True)
        ]

    def _continuation(self, prompt: Prompt, ids: list[int], special: bool) -> str:
        # Decoded alone, a response loses the space before its first word under SentencePiece.
        end = prompt.ids[-8:]
        before, whole = self._decode([end, end + ids], special)
        return whole[len(before) :] if whole.startswith(before) else self._decode([ids], special)[0]

    def _decode(self, ids: list[list[int]], special: bool) -> list[str]:
        if self._tokenizer.is_fast:  # transformers 5.17's batch_decode checks the type of every id in Python
            return self._tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=not special)
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        return [decode(each, skip_special_tokens=not special) for each in ids]


def _as_written(text: str, special: bool) -> str:
    return text


def _combined(
    parts: Sequence[Part], samples: Sequence[Sample]
) -> tuple[Tensor, dict[str, Tensor], str | None]:
    """The weighted sum (NaN where a part failed or none applies), all the numbers, and the first error."""
    columns: dict[str, list[float]] = defaultdict(lambda: [math.nan] * len(samples))
    totals: dict[int, float] = defaultdict(float)
    errors: dict[int, str] = {}
    for part in parts:
        own = columns[part.name]
        for row, result in enumerate(part.results):
            if isinstance(result, Failure):
                errors.setdefault(row, f"{part.name}: {result.text}")
                continue
            score, extras = result
            for name, value in extras.items():
                columns[f"{part.name}/{name}"][row] = value if abs(value) <= _FLOAT32_MAX else math.nan
            if score is None:
                continue
            totals[row] += part.weight * score
            if abs(score) <= _FLOAT32_MAX >= abs(totals[row]):
                own[row] = score
            else:
                errors.setdefault(row, f"{part.name}: the score is {score}")
    for row in range(len(samples)):
        if row not in totals:
            errors.setdefault(row, "no part of the reward applies: every function returned None")
    total = [math.nan if row in errors else totals[row] for row in range(len(samples))]
    first = next((f"{samples[row].prompt.where}: {text}" for row, text in errors.items()), None)
    tensor = partial(torch.tensor, dtype=torch.float32)
    return tensor(total), {name: tensor(values) for name, values in columns.items()}, first
