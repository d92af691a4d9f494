"""A language model without a port, as the one stage of a trainer. It runs padded, and shares no prompt."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from models.automatic.conversion import open_for
from models.automatic.meta_model import body_of, decoder_layers, meta_model
from models.automatic.model import hold_constants, shard
from models.files.weights import VALUE_HEAD
from models.parallel.heads import from_logits
from models.parallel.layers import new_parameter, replicated
from models.parallel.packing import Pack
from models.parallel.stage import Stage, language_outputs, values_of


class AutomaticModel(Stage):
    shares_prompts = False

    def build(self) -> None:
        self.config.sequence_parallel = False
        self.model = model = meta_model(AutoModelForCausalLM, self.architecture, self.config.params_dtype)
        if self.head == "value":
            width = model.get_output_embeddings().in_features
            self.output = new_parameter(self.config, VALUE_HEAD, replicated(1, partial=False), width)
            for name, child in list(model.named_children()):
                if child is not body_of(model):
                    delattr(model, name)
        shard(model, self.config)
        hold_constants(model, self.config)
        model.eval()
        for layer in [layer for place, layer in enumerate(self.decoder_layers()) if self.recomputes(place)]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def open(self, folder: Path) -> dict[str, Any]:
        return open_for(self.model, folder)

    def decoder_layers(self) -> list[nn.Module]:
        return decoder_layers(self.model)

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def forward(self, pack: Pack, temperature: float = 1.0) -> dict[str, Tensor]:
        """Run the pack's sequences in padded batches. Returns the outputs at `pack.rows`, in their order."""
        assert max(pack.segments.parents) < 0
        rows = pack.rows if self.head == "value" else pack.rows[: len(pack.targets)]
        found, places = [], []
        is_read = torch.zeros_like(pack.ids).index_fill_(0, rows, 1)
        for token_index in _alike_in_length(pack.segments.lengths, pack.ids.device):
            is_token = token_index >= 0
            place_in_batch = torch.full_like(pack.ids, -1)  # for each of the pack's tokens; -1 if elsewhere
            place_in_batch[token_index[is_token]] = is_token.flatten().nonzero()[:, 0]
            wanted = (place_in_batch[rows] >= 0).nonzero()[:, 0]
            if len(wanted):  # the pack's own padding may be a batch of its own
                padded_outputs = self._run(pack.ids[token_index], is_token, is_read[token_index])
                found.append(padded_outputs.flatten(0, 1)[place_in_batch[rows[wanted]]])
                places.append(wanted)
        outputs = torch.cat(found)[torch.cat(places).argsort()]
        if self.head == "value":
            return values_of(outputs, self.output, pack)
        return language_outputs(from_logits(outputs.float() / temperature, pack.scored_ids, pack.top_k), pack)

    def _run(self, ids: Tensor, mask: Tensor, is_read: Tensor) -> Tensor:
        """Logits, or the last hidden states for a value head. All inputs are (sequences, length)."""
        inputs = {"input_ids": ids}
        if self.adapted and self.prefix is not None:
            rest = self.embed(ids[:, len(self.prefix) :])
            inputs = {"inputs_embeds": torch.cat([self.prefix.expand(len(ids), -1, -1), rest], 1)}
        if getattr(self.architecture, "prefix_lm", False):  # HRM's prompt sees itself in both directions
            inputs["token_type_ids"] = (is_read.cumsum(1) == is_read).long()  # up to the first that predicts
        model = next(self.model.children()) if self.head == "value" else self.model
        return model(**inputs, attention_mask=mask.long(), use_cache=False, return_dict=True)[0]


def _alike_in_length(lengths: list[int], device: torch.device) -> Iterator[Tensor]:
    """The sequences' places in the pack, padded with -1, in batches of which less than half is padding."""
    waiting = sorted(torch.arange(sum(lengths), device=device).split(lengths), key=len, reverse=True)
    while waiting:
        count = sum(2 * len(each) > len(waiting[0]) for each in waiting)
        yield pad_sequence(waiting[:count], batch_first=True, padding_value=-1)
        waiting = waiting[count:]
