"""Seeded sampling for vLLM 0.26's older model runner on a GPU, which would launch a kernel for each request.

It gets the newer runner's kernel, whose noise follows from a request's seed and a token's position. So a
sample is the same under either runner, in any batch, and with or without drafts.
"""

from typing import Any

import torch
from torch import Tensor

from workers.cpu.speculation import accepted_tokens, drafting_requests
from workers.vllm_internals import apply_top_k_top_p, async_tensor_h2d, gumbel_sample, rejection_sampler


def draw_by_position(runner: Any) -> None:
    def draw(logits: Tensor, requests: Tensor, before_last: Tensor | int, metadata: Any) -> Tensor:
        """A token for each row, whose input lies so many places before its request's last."""
        if metadata.all_greedy or not len(logits):
            return logits.argmax(1)
        seeds = [0] * runner.input_batch.num_reqs  # a greedy request has no generator
        for index, generator in metadata.generators.items():
            seeds[index] = generator.initial_seed()
        on_device = async_tensor_h2d(seeds, dtype=torch.int64, device=logits.device)
        positions = runner.seq_lens[requests].long() - 1 - before_last
        return gumbel_sample(
            logits, requests, metadata.temperature, on_device, positions, apply_temperature=False
        )

    def sample(logits: Tensor, generators: Any, k: Tensor | None, p: Tensor | None) -> tuple[Tensor, Tensor]:
        logits, requests = apply_top_k_top_p(logits, k, p), torch.arange(len(logits), device=logits.device)
        return draw(logits, requests, 0, runner.input_batch.sampling_metadata), logits.log_softmax(1)

    def verify(
        drafts: Tensor,
        counts: list[int],
        longest: int,
        ends: Tensor,
        draft_probs: None,
        logits: Tensor,
        bonus: Tensor,
        metadata: Any,
        **_: Any,
    ) -> Tensor:
        rows, requests = drafting_requests(ends, len(drafts))
        drawn = draw(logits, requests, ends[requests] - rows, metadata)
        return accepted_tokens(drafts, drawn, bonus, ends, longest)

    runner.sampler.topk_topp_sampler.forward, rejection_sampler.rejection_sample = sample, verify
