"""vLLM's CPU worker, with the sleep that it lacks, and without its slow paths."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a decoding batch of this size, MKL is nearly twice as fast with the weights on the left."""
    if inputs.dim() == 2 and 8 <= len(inputs) <= 48 and bias is None:
        return (weight @ inputs.T).T.contiguous()
    return torch.nn.functional.linear(inputs, weight, bias)


def _random_sample(probs: Tensor, generators: dict[int, torch.Generator], *_: Any) -> Tensor:
    """vLLM's race of exponentials, with the very numbers of `exponential_`, which is slower."""
    uniform = torch.empty_like(probs, dtype=torch.float64)
    for row, own in enumerate(uniform):
        own.uniform_(generator=generators.get(row))
    return probs.div_(uniform.neg_().log1p_().neg_().float()).argmax(1)


class SleepingWorker(CPUWorker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        for module in self.model_runner.model.modules():
            if hasattr(module, "cpu_linear"):
                module.cpu_linear = _linear
        # vLLM 0.26's CPU sampler draws noise for every request, then replaces that of each seeded one.
        sampler = self.model_runner.sampler.topk_topp_sampler
        sampler.forward = sampler.forward_native
        topk_topp_sampler.random_sample = _random_sample

    def sleep(self, level: int = 1) -> None:
        """Level 2 loses the weights as it does on a GPU, so a missing reload shows on a CPU too."""
        if level == 2:
            for parameter in self.model_runner.model.parameters():
                parameter.data.fill_(torch.nan)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """The memory was never given up."""
