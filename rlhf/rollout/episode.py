"""One sample, and a batch of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rlhf.data.prompts import Prompt
from workers.batch import Batch


@dataclass(frozen=True, slots=True)
class Episode:
    """A response that has ended. Its reward is computed while others still decode."""

    group: int  # which of the round's prompts it answers
    ids: np.ndarray
    logprobs: np.ndarray  # the sampler's
    truncated: bool
    version: int  # of the weights that sampled it


def batch_of(prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> Batch:
    """The episodes in this order, with `sampler_logprobs` and `truncated`."""
    batch = Batch.of(
        [prompt.ids for prompt in prompts], [each.ids for each in episodes], [each.group for each in episodes]
    )
    logprobs = np.concatenate([np.empty(0, np.float32), *(each.logprobs for each in episodes)])
    truncated = torch.tensor([each.truncated for each in episodes], dtype=torch.bool)
    batch = batch.with_per_token(sampler_logprobs=torch.from_numpy(logprobs))
    return batch.with_per_response(truncated=truncated)
