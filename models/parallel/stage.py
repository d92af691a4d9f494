"""One pipeline stage of a decoder-only model; without pipelining, the whole model."""

from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from models.errors import UserError
from models.parallel.heads import logprobs_and_entropy
from models.parallel.layers import Embedding, new_parameter, own_part, replicated, tied_copy
from models.parallel.packing import Pack, pack
from models.parallel.shards import all_pieces
from models.parallel.spans import split
from models.weights import open_weights

type Head = Literal["language", "value"]
VALUE_HEAD = "score.weight"  # as in transformers' models for sequence classification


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
        hidden_size=config.hidden_size,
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
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even without experts
        calculate_per_token_loss=True,  # no averaging over micro-batches or ranks: losses arrive divided
    )


class Stage(nn.Module):
    """A family supplies the names and the three methods that follow them."""

    embedding_name: str
    head_name: str

    def build_layer(self, index: int) -> nn.Module:
        """A module from `(hidden, pack, encoded positions)` to `hidden`: (tokens / sp, 1, hidden)."""
        raise NotImplementedError

    def build_final_norm(self) -> nn.Module:
        raise NotImplementedError

    def encode_positions(self, positions: Tensor) -> Any:
        raise NotImplementedError

    def __init__(
        self,
        architecture: PreTrainedConfig,
        parallel: TransformerConfig,
        head: Head,
        vp_stage: int | None = None,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.architecture, self.head, self.recompute = architecture, head, recompute
        pp = parallel.pipeline_model_parallel_size
        stages = pp * (parallel.virtual_pipeline_model_parallel_size or 1)
        index = (vp_stage or 0) * pp + parallel_state.get_pipeline_model_parallel_rank()
        tied = head == "language" and architecture.tie_word_embeddings

        # Megatron's schedules read these by name.
        self.config, self.model_type, self.vp_stage = parallel, ModelType.encoder_or_decoder, vp_stage
        self.pre_process, self.post_process = index == 0, index == stages - 1
        self.share_embeddings_and_output_weights = tied

        vocab_size, hidden_size = architecture.vocab_size, architecture.hidden_size
        self.vocab = own_part(vocab_size)
        if self.pre_process:
            self.embedding = Embedding(parallel, self.embedding_name, vocab_size, hidden_size)
        own = split(architecture.num_hidden_layers, stages)[index]
        self.layers = nn.ModuleList(self.build_layer(layer) for layer in range(own.start, own.stop))
        if self.post_process:
            self.norm = self.build_final_norm()
            if head == "value":
                self.output = new_parameter(parallel, VALUE_HEAD, replicated(1, partial=False), hidden_size)
            elif not tied:
                self.output = new_parameter(parallel, self.head_name, self.vocab, hidden_size)
            elif self.pre_process:
                self.output = self.embedding.weight
            else:
                self.output = tied_copy(parallel, self.embedding_name, vocab_size, hidden_size)
        if tied and self.pre_process != self.post_process:
            # A gradient bucket of its own, so that both copies are scattered alike before they are summed.
            vars(self.shared_embedding_or_output_weight())["shared_embedding"] = True

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.embedding.weight if self.pre_process else self.output

    def set_input_tensor(self, received: list[Tensor]) -> None:
        self._received = received[0]

    def load(self, folder: Path, trained: bool = False) -> None:
        """Read this rank's slices and nothing else. A value head that will be `trained` may start at zero."""
        tensors = open_weights(folder)
        for piece, view in all_pieces([self]):
            if trained and piece.name == VALUE_HEAD and piece.name not in tensors:
                view.zero_()
            elif piece.name not in tensors:
                raise UserError(f"the weights in {folder} lack {piece.name}")
            elif (shape := tuple(tensors[piece.name].get_shape())) != piece.shape:
                raise UserError(
                    f"{piece.name} in {folder} has the shape {shape}, where {piece.shape} is needed"
                )
            else:
                view.copy_(tensors[piece.name][piece.index])

    def forward(self, pack: Pack, temperature: float = 1.0) -> Tensor | dict[str, Tensor]:
        """Hidden states for the next stage or, on the last, the head's outputs for the responses."""
        hidden = self._decode(pack)
        if not self.post_process:
            return hidden
        hidden = self._head_input(hidden)
        if self.head == "value":
            values = hidden.index_select(0, pack.rows).float() @ self.output[0].float()
            values = pack.collect(values, pack.response_tokens + pack.responses)
            return {"values": values[: pack.response_tokens], "scores": values[pack.response_tokens :]}
        hidden = hidden.index_select(0, pack.rows[: len(pack.targets)])
        outputs = logprobs_and_entropy(hidden, self.output, pack.targets - self.vocab.start, temperature)
        logprobs, entropy = pack.collect(outputs, pack.response_tokens).unbind(1)
        return {"logprobs": logprobs, "entropy": entropy}

    def logits(
        self,
        input_ids: Tensor,  # (batch, length), padded on either side
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        gather: bool = True,
    ) -> Tensor:
        """(batch, length, vocabulary or this rank's part of it), as transformers gives them; 0 at padding."""
        if not (self.pre_process and self.post_process):
            raise ValueError("a padded batch needs the whole model, not a pipeline stage")
        ids = input_ids.cpu()
        mask = (
            torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask.cpu().bool()
        )
        positions = (torch.arange(ids.shape[1]) if position_ids is None else position_ids.cpu()).expand_as(
            ids
        )
        lengths = [length for length in mask.sum(1).tolist() if length]
        sequences = ids[mask].split(lengths)
        packed = pack([ids[0, :0]], sequences, [0] * len(lengths), positions[mask].split(lengths))
        logits = F.linear(self._head_input(self._decode(packed.to(self.output.device))), self.output)
        logits = tensor_parallel.gather_from_sequence_parallel_region(
            logits, tensor_parallel_output_grad=False, group=parallel_state.get_context_parallel_group()
        )
        if gather and self.head == "language":
            logits = F.pad(logits, (self.vocab.start, self.vocab.whole - self.vocab.stop))
            logits = tensor_parallel.reduce_from_tensor_model_parallel_region(logits)
        padded = logits.new_zeros(*ids.shape, logits.shape[1])
        return padded.index_put((mask.to(logits.device),), logits[: sum(lengths)])

    def _decode(self, pack: Pack) -> Tensor:
        hidden = self.embedding(pack.ids) if self.pre_process else self._received
        positions = self.encode_positions(pack.positions)
        for layer in self.layers:
            if self.recompute and torch.is_grad_enabled():
                hidden = checkpoint(
                    layer, hidden, pack, positions, use_reentrant=False, preserve_rng_state=False
                )
            else:
                hidden = layer(hidden, pack, positions)
        return hidden

    def _head_input(self, hidden: Tensor) -> Tensor:
        """(tokens / cp, hidden). Ranks hold parts of a language head, so its input gradient is summed."""
        hidden, summed = self.norm(hidden), self.head == "language"
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, summed)
        elif summed:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        return hidden.squeeze(1)
