"""transformers' own vision tower with its projector, whole on one device. It needs no process group."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from transformers import AttentionInterface, AutoModel, PreTrainedModel
from transformers.initialization import no_init_weights

from models.errors import UserError
from models.files.tower import TOWER, tower_weights
from models.images import Image
from models.vision import Vision

# With "flash" in the name, transformers passes all of Qwen's windows at once, and else makes a call for each.
_FLASH = "rlhf_flash"


def _flash(_: nn.Module, *heads: Tensor, **options: Any) -> tuple[Any, None]:
    """From queries, keys and values, each (1, heads, patches, width), to (patches, heads, width)."""
    bounds = (options[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    query, key, value = (each[0].transpose(0, 1).contiguous() for each in heads)
    return varlen.varlen_attn(query, key, value, *bounds, scale=options["scaling"]), None


AttentionInterface.register(_FLASH, _flash)


class Tower(nn.Module):
    def __init__(self, vision: Vision, dtype: torch.dtype) -> None:
        """It is built on torch's default device, with weights that have no values yet."""
        super().__init__()
        self.vision, config = vision, copy.deepcopy(vision.config)
        vars(config).pop("quantization_config", None)
        config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
        config.vision_config.attention_dropout = 0.0
        with no_init_weights():
            self.model = AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")
        for name in dict(self.model.named_children()).keys() - vision.processor.family.modules:
            delattr(self.model, name)

    @classmethod
    def load(cls, vision: Vision, folder: Path, dtype: torch.dtype) -> "Tower":
        """The tower in a model's files, on this process's device."""
        tower, stored = cls(vision, dtype), tower_weights(folder)
        for name, weight in tower.weights():
            if name not in stored or stored[name].get_shape() != list(weight.shape):
                own, shape = name.removeprefix(TOWER), tuple(weight.shape)
                raise UserError(f"the weights in {folder} lack {own} of the shape {shape}")
            weight.detach().copy_(stored[name][...])
        return tower.to_device()

    def to_device(self) -> "Tower":
        if not torch.cuda.is_available():
            return self
        if self.vision.processor.family.varlen and self.model.dtype == torch.bfloat16:
            self.use_flash_attention()
        torch.cuda.empty_cache()  # or the weights, which stay, would be cut out of larger freed segments
        return self.to(torch.cuda.current_device())

    def use_flash_attention(self) -> None:
        for module in self.model.children():
            module.config._attn_implementation = _FLASH

    def recompute_layers(self) -> None:
        for module in self.model.children():
            if isinstance(module, PreTrainedModel):
                module.gradient_checkpointing_enable()

    def weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Under the names that checkpoints and the weight sync know them by."""
        return ((TOWER + name, weight) for name, weight in self.model.named_parameters())

    def describe(self) -> "Tower":
        """On a trainer rank: each tensor-parallel rank has a copy, and sees a part of its gradient."""
        from megatron.core import parallel_state

        from models.parallel.layers import replicated
        from models.parallel.shards import describe

        is_partial = parallel_state.get_tensor_model_parallel_world_size() > 1
        for name, weight in self.weights():
            describe(weight, 0, [(name, replicated(len(weight), is_partial))])
        return self

    def forward(self, image: Image) -> Tensor:
        """(the image's placeholders, `Vision.width`)"""
        like, vision = next(self.parameters()), self.vision
        inputs = {
            name: each.to(like.device, like.dtype if each.is_floating_point() else None)
            for name, each in vision.processor.pixels(image).items()
        }
        outputs = self.model.get_image_features(**inputs, return_dict=True)
        levels = [torch.cat(list(outputs.pooler_output)), *(outputs.get("deepstack_features") or ())]
        features = torch.cat(levels, 1)
        if len(features) != (count := vision.processor.count(image)):
            raise UserError(
                f"an image of {image.width} x {image.height} pixels has {count} tokens, but the tower gives "
                f"{len(features)}: the model's image processor does not fit its config.json"
            )
        return features
