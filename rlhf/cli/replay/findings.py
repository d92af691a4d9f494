"""What a replay has found, as the plain values that `replay.json` holds and the page shows."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf.cli.replay.attribution import Attribution
from rlhf.console import printable
from rlhf.secrets import redacted
from workers.batch import Batch

SAMPLES, TOKENS = 20, 30  # how many are shown in full
_POSITION_RANGES = 16
_BEFORE = 12  # tokens that are shown in front of one
_LAYER = re.compile(r".*?\.\d+(?=\.)")
_OF_TOKENS = ("advantages", "sampler_logprobs", "gap")


class Findings:
    """Of one step's batch, which may have the column `gap`: the trainer's log-probs less the sampler's."""

    def __init__(self, batch: Batch, tokenizer: Any) -> None:
        self._batch, self._tokenizer = batch, tokenizer
        self._row_of_token = batch.spread(torch.arange(len(batch)))
        self._starts = batch.response_lengths.cumsum(0) - batch.response_lengths

    def of_gradient(self, updates: Sequence[Attribution]) -> dict[str, Any]:
        """One role's updates together. A share is a part of the sum of their norms."""
        batch, projections = self._batch, torch.zeros(len(self._batch.response_ids))
        own = dict(zip(batch.episodes, batch.split(projections), strict=True))
        layers: dict[str, float] = defaultdict(float)
        for update in updates:
            for episode, values in zip(
                update.batch.episodes, update.batch.split(update.projections), strict=True
            ):
                own[episode] += values
            for name, square in update.squared_norms.items():
                layers[match[0] if (match := _LAYER.match(name)) else name] += square / len(updates)
        norms = [math.sqrt(sum(each.squared_norms.values())) for each in updates]
        shares = projections / ((sum(norms) if math.isfinite(sum(norms)) else float(projections.sum())) or 1)
        by_sample = batch.sum_responses(shares)
        ranked = by_sample.argsort(descending=True, stable=True).tolist()
        return {
            "norms": norms,
            "explained": float(shares.sum()),
            "samples": [
                {**self._sample(row), "share": float(by_sample[row])}
                | ({"tokens": self._tokens(row, shares)} if place < SAMPLES else {})
                for place, row in enumerate(ranked)
            ],
            "tokens": self._largest(shares, "share"),
            "layers": {name: math.sqrt(layers[name]) for name in sorted(layers, key=_in_order)},
        }

    def of_gap(self) -> dict[str, Any]:
        """The tokens with the largest gap, and its mean size in ranges of positions."""
        batch = self._batch
        counts = batch.per_token.get("mask", torch.ones_like(batch["gap"], dtype=torch.bool))
        positions = (torch.arange(len(counts)) - batch.spread(self._starts))[counts]
        width = -(-int(batch.response_lengths.max()) // _POSITION_RANGES)
        sizes, ranges = batch["gap"][counts].abs(), positions // width
        by_position = {
            f"{at * width + 1} to {(at + 1) * width}": float(sizes[ranges == at].mean())
            for at in ranges.unique().tolist()
        }
        return {"tokens": self._largest(batch["gap"].where(counts, 0), "gap"), "by_position": by_position}

    def _sample(self, row: int) -> dict[str, Any]:
        batch = self._batch
        reward = {"reward": float(batch["reward"][row])} if "reward" in batch else {}
        length = int(batch.response_lengths[row])
        return {"sample": row, "row": printable(batch.episodes[row].prompt.where), **reward, "length": length}

    def _tokens(self, row: int, shares: Tensor) -> dict[str, Any]:
        batch, start = self._batch, int(self._starts[row])
        own = slice(start, start + int(batch.response_lengths[row]))
        prompt, ids = batch.prompts()[batch.group[row]].tolist(), batch.response_ids[own].tolist()
        texts = (
            ["***"] * len(ids) if self._has_secret(row) else [self._text(ids, at) for at in range(len(ids))]
        )
        columns = {name: batch[name][own].tolist() for name in _OF_TOKENS if name in batch}
        prompt_text = batch.episodes[row].prompt.text or self._tokenizer.decode(prompt)
        return {"prompt": redacted(prompt_text), "texts": texts, "share": shares[own].tolist(), **columns}

    def _largest(self, values: Tensor, name: str) -> list[dict[str, Any]]:
        batch, found = self._batch, []
        for index in values.abs().topk(min(TOKENS, len(values))).indices.tolist():
            row = int(self._row_of_token[index])
            at = index - int(self._starts[row])
            ids = batch.response_ids[index - min(at, _BEFORE) : index + 1].tolist()
            texts = self._tokenizer.decode(ids[:-1]), self._text(ids, len(ids) - 1)
            before, text = ("", "***") if self._has_secret(row) else texts
            columns = {each: float(batch[each][index]) for each in _OF_TOKENS if each in batch}
            token = {"sample": row, "position": at + 1, "before": before, "token": text}
            found.append({name: float(values[index]), **token, **columns})
        return [each for each in found if each[name]]

    def _text(self, ids: list[int], at: int) -> str:
        """What this token adds to the one before it. By itself it might lose its leading space."""
        before, both = (self._tokenizer.decode(ids[max(at - 1, 0) : stop]) for stop in (at, at + 1))
        return both[len(before) :] if both.startswith(before) else self._tokenizer.decode(ids[at : at + 1])

    def _has_secret(self, row: int) -> bool:
        """A tool's result may quote one."""
        text = self._tokenizer.decode(self._batch.split(self._batch.response_ids)[row].tolist())
        return redacted(text) != text


def _in_order(name: str) -> list[Any]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
