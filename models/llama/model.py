"""A ported family as a pipeline stage."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.families import FAMILIES
from models.files.weights import VALUE_HEAD
from models.llama.layer import ParallelLlamaDecoderLayer
from models.llama.layer_inputs import LayerInputs
from models.llama.rotary import Rotary, Rotation
from models.llama.shared import Handover
from models.parallel.embedding import Embedding, tied_copy
from models.parallel.heads import logprobs_and_entropy
from models.parallel.layers import join_parts, new_parameter, own_part, replicated
from models.parallel.norms import NORMS
from models.parallel.packing import Pack, pack
from models.parallel.spans import split
from models.parallel.stage import Stage, language_outputs, values_of


class ParallelLlamaModel(Stage):
    def build(self) -> None:
        config, parallel = self.architecture, self.config
        self.family = family = FAMILIES[config.model_type](config)
        names, vocab_size, hidden_size = family.names, config.vocab_size, config.hidden_size
        self.vocab, embedding = own_part(vocab_size), f"{names.embedding}.weight"
        self.has_experts = family.experts is not None
        tied = self.head == "language" and config.tie_word_embeddings

        if self.pre_process:
            self.embedding = Embedding(
                parallel,
                embedding,
                vocab_size,
                hidden_size,
                family.embedding_multiplier,
                family.embedding_scale,
            )
            self.layer_inputs = LayerInputs(config, family, parallel) if family.layer_input_width else None
            if names.positions:
                self.embedding.add_learned_positions(
                    f"{names.positions}.weight", config.max_position_embeddings
                )
        own = split(config.num_hidden_layers, self.count)[self.index]
        layers = [
            ParallelLlamaDecoderLayer(config, family, parallel, at) for at in range(own.start, own.stop)
        ]
        self.layers = nn.ModuleList(layers)
        self.arriving, self.leaving = (Handover(config, family, parallel, at) for at in (own.start, own.stop))
        kinds = {layer.rotated_as for layer in layers if layer.rotated_as}
        self.rotaries = {kind: Rotary(config, family, kind) for kind in kinds}
        if self.post_process:
            self.norm = NORMS[family.norm](parallel, names.final_norm, hidden_size, family.norm_eps)
            if self.head == "value":
                self.output = new_parameter(parallel, VALUE_HEAD, replicated(1, partial=False), hidden_size)
            elif not tied:
                self.output = new_parameter(parallel, f"{names.head}.weight", self.vocab, hidden_size)
            elif self.pre_process:
                self.output = self.embedding.weight
                self.embedding.weight.is_tied = True  # see `accumulating`
            else:
                self.output = tied_copy(parallel, embedding, vocab_size, hidden_size)
        self.share_embeddings_and_output_weights = tied
        if tied and self.pre_process != self.post_process:
            # A gradient bucket of its own, so that both copies are scattered alike before they are summed.
            vars(self.shared_embedding_or_output_weight())["shared_embedding"] = True

    def decoder_layers(self) -> nn.ModuleList:
        return self.layers

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding.rows(ids)

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.embedding.weight if self.pre_process else self.output

    def forward(self, pack: Pack, temperature: float = 1.0) -> Tensor | dict[str, Tensor]:
        hidden = self._decode(pack)
        if not self.post_process:
            return hidden
        hidden = self._head_input(hidden)
        if self.head == "value":
            return values_of(hidden.index_select(0, pack.rows), self.output, pack)
        temperature *= self.family.logits_divisor
        hidden = hidden.index_select(0, pack.rows[: len(pack.targets)])
        first, cap = self.vocab.start, self.family.logits_cap
        found = logprobs_and_entropy(
            hidden, self.output, pack.scored_ids - first, temperature, cap, pack.top_k, first
        )
        return language_outputs(found, pack)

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
        if self.head == "language":
            logits = (join_parts(logits, self.vocab) if gather else logits) / self.family.logits_divisor
            logits = cap * (logits / cap).tanh() if (cap := self.family.logits_cap) else logits
        padded = logits.new_zeros(*ids.shape, logits.shape[1])
        return padded.index_put((mask.to(logits.device),), logits[: sum(lengths)])

    def _decode(self, pack: Pack) -> Tensor:
        if self.pre_process:
            hidden = self.embedding(pack.ids, pack.positions, prefix=self.prefix if self.adapted else None)
            shared = self.layer_inputs(hidden, pack) if self.layer_inputs else {}
        else:
            hidden, shared = self.arriving.split(self.take_input(), pack)
            hidden = hidden if self.idle is None else hidden + 0 * self.idle
        # An image's first features take its embeddings' place. DeepStack adds the others after a layer each.
        levels = [] if pack.features is None else list(pack.features[:, None].split(hidden.shape[2], 2))
        if levels:
            hidden = hidden.index_copy(0, pack.image_rows, levels.pop(0))
        positions = pack.positions if pack.mrope_positions is None else pack.mrope_positions
        rotations: dict[Any, Rotation] = {kind: each(positions) for kind, each in self.rotaries.items()}
        for place, layer in enumerate(self.layers):
            rotation = rotations.get(layer.rotated_as)
            if self.recomputes(place) and torch.is_grad_enabled():
                hidden = checkpoint(
                    layer, hidden, pack, rotation, shared, use_reentrant=False, preserve_rng_state=False
                )
            else:
                hidden = layer(hidden, pack, rotation, shared)
            if levels:
                hidden = hidden.index_add(0, pack.image_rows, levels.pop(0))
        return self.leaving.join(hidden, shared, pack)

    def _head_input(self, hidden: Tensor) -> Tensor:
        """(tokens / cp, hidden). Ranks hold parts of a language head, so its input gradient is summed."""
        hidden, summed = self.norm(hidden), self.head == "language"
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, summed)
        elif summed:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        return hidden.squeeze(1)
