"""vLLM's CPU worker, with the sleep that it lacks, and without its slow paths."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from workers.cpu import kernels, layers, sparse_attention, speculation
from workers.vllm_internals import (
    CPUAttentionBackend,
    CPUAttentionMetadataBuilder,
    CPUWorker,
    rejection_sampler,
    topk_topp_sampler,
)

_FEW_ROWS, _SWAPPED_ROWS = 256, range(9, 65)
_SAMPLED_AT_ONCE = 4  # rows, whose noise then stays in the cache


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For the few rows of a decode step, oneDNN is up to twice as fast as MKL.

    It repacks its second operand in every call, so the inputs take that place where they fill its vectors.
    Weights that are packed once would be a second copy of the model.
    """
    if len(inputs) > _FEW_ROWS or weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return torch.nn.functional.linear(inputs, weight, bias)
    if inputs.ndim != 2 or len(inputs) not in _SWAPPED_ROWS:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    outputs = torch.ops.mkldnn._linear_pointwise(weight, inputs, None, "none", [], "").T.contiguous()
    return outputs if bias is None else outputs.add_(bias)


def _random_sample(probs: Tensor, generators: dict[int, torch.Generator], *_: Any) -> Tensor:
    """vLLM's race of exponentials, with the very numbers of `exponential_`, which is slower."""
    uniform = probs.new_empty(_SAMPLED_AT_ONCE, probs.shape[1], dtype=torch.float64)
    winners = []
    for first in range(0, len(probs), _SAMPLED_AT_ONCE):
        rows = probs[first : first + _SAMPLED_AT_ONCE]
        for at in range(len(rows)):
            uniform[at].uniform_(generator=generators.get(first + at))
        exponential = uniform[: len(rows)].neg_().log1p_().neg_()
        winners.append(rows.div_(exponential.float()).numpy().argmax(1))  # torch's is not vectorised
    return torch.cat([torch.from_numpy(each) for each in winners])


class _MetadataBuilder(CPUAttentionMetadataBuilder):
    """vLLM's own stays causal within images, whatever the model asks for."""

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        metadata: Any = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if images := common_attn_metadata.mm_req_doc_ranges:
            kernels.see_whole_images(metadata.scheduler_metadata, metadata.seq_lens, images)
        return metadata


class SleepingWorker(CPUWorker):
    def load_model(self, **options: Any) -> None:
        CPUAttentionBackend.get_builder_cls = staticmethod(lambda: _MetadataBuilder)
        layers.prepare(self.model_config.hf_config.model_type)
        with sparse_attention.in_place_of_dense(self.model_config.hf_config):
            super().load_model(**options)
        for model in filter(None, [self.get_model(), self.get_draft_model()]):
            for module in model.modules():
                if hasattr(module, "cpu_linear"):
                    module.cpu_linear = _linear
            layers.install(model)
        self.model_runner.warming_up_model = lambda: None  # nothing is compiled, and no memory is measured
        # vLLM 0.26's CPU sampler draws noise for every request, then replaces that of each seeded one.
        sampler = self.model_runner.sampler.topk_topp_sampler
        sampler.forward = sampler.forward_native
        topk_topp_sampler.random_sample = _random_sample
        rejection_sampler.rejection_sample = partial(speculation.rejection_sample, _random_sample)
        rejection_sampler.expand_batch_to_tokens = speculation.expand_batch_to_tokens

    def sample_tokens(self, grammar_output: Any) -> Any:
        """A prompt's earlier chunks must not use up its request's noise. vLLM can rewind only a GPU's."""
        batch = self.model_runner.input_batch
        unfinished = self.model_runner.discard_request_mask.np[: batch.num_reqs].nonzero()[0].tolist()
        aside = {index: batch.generators.pop(index) for index in unfinished if index in batch.generators}
        output = super().sample_tokens(grammar_output)
        batch.generators.update(aside)
        return output

    def sleep(self, level: int = 1) -> None:
        """Level 2 loses the weights as it does on a GPU, so a missing reload shows on a CPU too."""
        for model in filter(None, [self.get_model(), self.get_draft_model()]) if level == 2 else ():
            for parameter in model.parameters():
                parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """The memory was never given up."""
