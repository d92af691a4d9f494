"""One pipeline stage of a decoder-only model; without pipelining, the whole model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig

from models.files.adapters import SOFT_PROMPT, Adapter, Lora
from models.files.language_model import language_weights
from models.files.weights import VALUE_HEAD
from models.parallel.grouped import GroupedLinear
from models.parallel.layers import ColumnLinear, RowLinear, new_parameter, replicated
from models.parallel.loading import load_pieces
from models.parallel.lora import GroupedLowRank, LowRank
from models.parallel.packing import Pack
from models.parallel.shards import all_pieces, describe, is_constant, pieces_of

type Head = Literal["language", "value"]


def parallel_config(
    config: PreTrainedConfig, dtype: torch.dtype, sequence_parallel: bool
) -> TransformerConfig:
    """Megatron's settings for one model on the current process groups."""
    tp = parallel_state.get_tensor_model_parallel_world_size()
    pp = parallel_state.get_pipeline_model_parallel_world_size()
    vpp = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    return TransformerConfig(
        # Placeholders: nothing we use reads them, and the real counts need not divide.
        num_layers=pp * (vpp or 1),
        num_attention_heads=tp,
        hidden_size=getattr(config, "hidden_size", tp),
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vpp,
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        sequence_parallel=sequence_parallel and tp > 1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=not torch.cuda.is_available(),
        perform_initialization=False,
        variable_seq_lengths=True,
        batch_p2p_sync=False,  # a workaround for old NCCL, which stalls the whole device at each send
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even without experts
        calculate_per_token_loss=True,  # no averaging over micro-batches or ranks: losses arrive divided
    )


class Stage(nn.Module):
    """What Megatron's schedules and the workers need of a model. A subclass builds the modules."""

    shares_prompts = True  # if not, a pack must give each response a prompt of its own
    has_experts = False  # in any stage of the model

    def __init__(
        self,
        architecture: PreTrainedConfig,
        parallel: TransformerConfig,
        head: Head,
        vp_stage: int | None = None,
        recompute: bool | int = False,  # all layers, none, or the first so many
    ) -> None:
        super().__init__()
        self.architecture, self.head, self.recompute = architecture, head, recompute
        pp = parallel.pipeline_model_parallel_size
        self.count = pp * (parallel.virtual_pipeline_model_parallel_size or 1)
        self.index = (vp_stage or 0) * pp + parallel_state.get_pipeline_model_parallel_rank()

        # Megatron's schedules read these by name.
        self.config, self.model_type, self.vp_stage = parallel, ModelType.encoder_or_decoder, vp_stage
        self.pre_process, self.post_process = self.index == 0, self.index == self.count - 1
        self.share_embeddings_and_output_weights = False
        self.adapted = False
        self.prefix: nn.Parameter | None = None
        self.idle: nn.Parameter | None = None
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def decoder_layers(self) -> Iterable[nn.Module]:
        raise NotImplementedError

    def embed(self, ids: Tensor) -> Tensor:
        """(tokens, width) on the first stage: what transformers takes as `inputs_embeds`."""
        raise NotImplementedError

    def forward(self, pack: Pack, temperature: float = 1.0) -> Tensor | dict[str, Tensor]:
        """Hidden states for the next stage or, on the last, the head's outputs for the responses."""
        raise NotImplementedError

    def set_input_tensor(self, received: list[Tensor]) -> None:
        self._received = received[:1]

    def take_input(self) -> Tensor:
        """The stage before's hidden states. If the stage kept them, they would hold memory between passes."""
        return self._received.pop()

    def recomputes(self, place: int) -> bool:
        """Whether the layer at this place in the stage is computed again for the backward pass."""
        return self.recompute is True or place < self.recompute

    def open(self, folder: Path) -> dict[str, Any]:
        return language_weights(folder)

    def load(self, folder: Path, trained: bool = False) -> None:
        """Read this rank's slices and nothing else. A value head that will be `trained` may start at zero."""
        tensors, pieces = self.open(folder), []
        for piece, view in all_pieces([self]):
            if trained and piece.name == VALUE_HEAD and piece.name not in tensors:
                view.zero_()
            else:
                pieces.append((piece, view))
        load_pieces(pieces, tensors, folder)

    @torch.no_grad()
    def adapt(self, adapter: Adapter) -> None:
        """After loading: freeze all but a value head, and add the adapter."""
        for parameter in self.parameters():
            parameter.requires_grad_(pieces_of(parameter)[0].name == VALUE_HEAD)
        self.adapted, self.share_embeddings_and_output_weights = True, False
        like = next(self.parameters())
        if isinstance(adapter, Lora):
            for module in [module for layer in self.decoder_layers() for module in layer.modules()]:
                if isinstance(module, ColumnLinear | RowLinear) and not is_constant(module.weight):
                    module.lora = LowRank(module, adapter)
                elif isinstance(module, GroupedLinear):
                    module.lora = GroupedLowRank(module, adapter)
        elif self.pre_process:
            rows = self.embed(torch.tensor(adapter.ids, device=like.device))
            span = replicated(len(rows), self.config.sequence_parallel)
            self.prefix = new_parameter(self.config, SOFT_PROMPT, span, rows.shape[1])
            self.prefix.copy_(rows)
        else:  # Megatron's buffers and optimizer need a parameter on every stage
            self.idle = nn.Parameter(like.new_zeros(1))
            describe(self.idle, 0, [])

    def switch_adapter(self, on: bool) -> None:
        self.adapted = on
        for module in self.modules():
            if isinstance(module, LowRank):
                module.enabled = on


def language_outputs(found: Tensor, pack: Pack) -> dict[str, Tensor]:
    """A language head's outputs, from the columns of `logprobs_and_entropy` for `pack.scored_ids`."""
    widths = [1, 0 if pack.candidates is None else pack.candidates.shape[1], 1, pack.top_k, pack.top_k]
    logprobs, others, entropy, top, top_ids = pack.collect(found, pack.response_tokens).split(widths, 1)
    outputs = {"logprobs": logprobs[:, 0], "entropy": entropy[:, 0]}
    outputs |= {} if pack.candidates is None else {"candidate_logprobs": others}
    return outputs | ({"top_logprobs": top, "top_ids": top_ids.int()} if pack.top_k else {})


def values_of(hidden: Tensor, weight: Tensor, pack: Pack) -> dict[str, Tensor]:
    """A value head's outputs, from the hidden states at `pack.rows`."""
    values = pack.collect(hidden.float() @ weight[0].float(), pack.response_tokens + pack.responses)
    return {"values": values[: pack.response_tokens], "scores": values[pack.response_tokens :]}
