"""A language model of vLLM 0.26's that takes images as finished features, from an `EngineTower`.

vLLM's own towers and processors are never built. So every family reads images in one way, with the very
features that the trainer computes, and the model's weights have the names that they have without images.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.errors import UserError
from models.images import Image, ImageSpan
from models.vision.positions import mrope_positions
from workers.rollout.tower import EngineTower
from workers.vllm_internals import (
    MULTIMODAL_REGISTRY,
    BaseProcessingInfo,
    IntermediateTensors,
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
    SupportsMRoPE,
    SupportsMultiModal,
)


def with_images(language_model: Any) -> type:
    """A subclass that reads images. Its config must have `deepstack_layers`."""

    @MULTIMODAL_REGISTRY.register_processor(_Processor, info=_Limits, dummy_inputs=lambda info: None)
    class WithImages(language_model, SupportsMultiModal, SupportsMRoPE):
        mm_prefix_clamp_sliding_window = True  # or an image that is longer than the window would be causal

        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            shape = vllm_config.scheduler_config.max_num_batched_tokens, self.config.hidden_size
            # What a step adds after each of the first layers. CUDA graphs need it in a fixed place.
            self.deepstack = [torch.zeros(shape) for _ in range(self.config.deepstack_layers)]

        def get_language_model(self) -> Any:
            return self

        def embed_multimodal(self, image: Sequence[Image], tower: Sequence[EngineTower]) -> list[Tensor]:
            """vLLM asks only for those that neither its encoder cache nor its prefix cache covers."""
            return [encode(each) for encode, each in zip(tower, image, strict=True)]

        def embed_input_ids(
            self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
        ) -> Tensor:
            embeddings = self.model.embed_input_ids(input_ids)
            targets = [embeddings, *(each[: len(embeddings)].zero_() for each in self.deepstack)]
            if multimodal_embeddings:
                levels = torch.cat(multimodal_embeddings).chunk(len(targets), 1)
                for target, features in zip(targets, levels, strict=True):
                    target[is_multimodal] = features
            return embeddings

        def forward(
            self,
            input_ids: Any,
            positions: Tensor,
            intermediate_tensors: Any = None,
            inputs_embeds: Any = None,
        ) -> Any:
            added = {
                f"deepstack_input_embeds_{layer}": each[: positions.shape[-1]]
                for layer, each in enumerate(self.deepstack)
            }
            more = {"deepstack_input_embeds": IntermediateTensors(added)} if added else {}
            return self.model(input_ids, positions, intermediate_tensors, inputs_embeds, **more)

        def get_mrope_input_positions(self, input_tokens: list[int], mm_features: Any) -> tuple[Tensor, int]:
            """(3, tokens), and how far the position of each later token is from its index."""
            if not mm_features:
                return torch.arange(len(input_tokens)).expand(3, -1), 0
            spans = [
                ImageSpan(each.data["image"].data, each.mm_position.offset, each.mm_position.length)
                for each in mm_features
            ]
            processor = mm_features[0].data["tower"].data.vision.processor
            positions = mrope_positions(processor, spans, [len(input_tokens)])
            return torch.from_numpy(positions.T), int(positions.max()) + 1 - len(input_tokens)

    return WithImages


def image_inputs(
    tower: EngineTower, prompt: Sequence[int], spans: Sequence[ImageSpan], offset: int
) -> list[MultiModalFeatureSpec]:
    """A request's images as vLLM schedules them, after `offset` tokens of a soft prompt.

    Only the placeholders within a span take features. One that the model has sampled is plain text.
    """
    inputs = []
    for span in spans:
        takes_features = np.asarray(prompt[span.start : span.stop]) == tower.vision.processor.token_id
        # For Gemma, vLLM would search a mask in every step.
        mask = None if takes_features.all() else torch.from_numpy(takes_features)
        place = PlaceholderRange(offset + span.start, span.length, mask)
        fields = {"image": span.image, "tower": tower}
        item = MultiModalKwargsItem(
            {name: MultiModalFieldElem(each, MultiModalBatchedField()) for name, each in fields.items()}
        )
        inputs.append(MultiModalFeatureSpec(item, "image", span.image.hash, place))
    return inputs


def keep_images_whole(scheduler: Any) -> None:
    """No chunk of a prefill ends within an image, whose tokens see its later ones.

    vLLM's `disable_chunked_mm_input` still cuts one that it has cached, or that a chunk begins with.
    """
    schedule, limits = scheduler._try_schedule_encoder_inputs, scheduler.scheduler_config
    longest = min(scheduler.max_num_scheduled_tokens, limits.long_prefill_token_threshold or np.inf)

    def schedule_whole(request: Any, computed: int, tokens: int, *rest: Any, **options: Any) -> Any:
        for place in (each.mm_position for each in request.mm_features):
            if place.length > longest:
                raise UserError(
                    f"an image has {place.length} tokens that see each other, and rollout.engine."
                    f"max_num_batched_tokens or long_prefill_token_threshold allows {longest} at a time"
                )
            if place.offset < computed + tokens < place.offset + place.length:
                tokens = max(place.offset - computed, 0)
        return schedule(request, computed, tokens, *rest, **options)

    scheduler._try_schedule_encoder_inputs = schedule_whole


class _Limits(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        """vLLM makes room for so many, or for a step's tokens, which hold any image that stays whole."""
        return {"image": 1 if self.ctx.model_config.is_mm_prefix_lm else seq_len}


class _Processor:
    """vLLM builds one, and reads only its limits."""

    def __init__(self, info: _Limits, dummy_inputs: None, cache: None = None) -> None:
        self.info, self.cache = info, cache
