"""The workload of examples/geometry3k_1gpu.yaml, and what Qwen2.5-VL's tower needs on the meta device."""

import io
import sys
from dataclasses import dataclass, replace
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from transformers import Qwen2_5_VLConfig, Qwen2Config

from benchmarks.rehearsal.ledger import GPU, Ledger
from benchmarks.rehearsal.stand_ins import wrap
from benchmarks.workloads import Workload
from models.files.language_model import language_config
from models.images import Image, ImageSpan
from models.vision import Vision, features, tower
from models.vision.processor import ImageProcessor
from workers.batch import Batch
from workers.spec import Role

_TEXT = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 151936}
_TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 2, "tie_word_embeddings": True}
QWEN2_5_VL_3B = Qwen2_5_VLConfig(
    text_config=_TEXT, vision_config={"hidden_size": 1280, "out_hidden_size": 2048}, tie_word_embeddings=True
)
_OPTIONS = {"patch_size": 14, "merge_size": 2, "size": {"shortest_edge": 3136, "longest_edge": 602112}}
_PROCESSOR = ImageProcessor("qwen2_5_vl", _OPTIONS, QWEN2_5_VL_3B.image_token_id, tile_tokens=1)


@dataclass(frozen=True)
class Diagrams(Workload):
    """Each prompt begins with an image of its own, of the largest size. `config` has the same weights."""

    trained: bool = False  # the tower

    def reading(self, roles: dict[str, Role]) -> dict[str, Role]:
        config = language_config(QWEN2_5_VL_3B)
        return {
            name: replace(
                role,
                config=config,
                vision=Vision(QWEN2_5_VL_3B, _PROCESSOR, self.trained and name == "actor"),
            )
            for name, role in roles.items()
        }

    def synced_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of what an engine is given beside the language model."""
        with GPU:
            module = tower.Tower(Vision(QWEN2_5_VL_3B, _PROCESSOR), torch.float32)
        return {name: tuple(weight.shape) for name, weight in module.weights() if self.trained}

    def illustrated(self, batch: Batch) -> Batch:
        spans = []
        for index, ids in enumerate(batch.prompts()):
            PIL.Image.new("L", (896, 672), index).save(file := io.BytesIO(), "PNG")
            span = ImageSpan(image := Image.of(file.getvalue()), 0, _PROCESSOR.count(image))
            ids[: span.length] = _PROCESSOR.token_id
            spans.append((span,))
        return batch.with_images(spans)


GEOMETRY = Diagrams(Qwen2Config(**_TEXT), (800, 1024), 64, 8, 1024, stop_one_in=400, kl_coef=0.01)


def forget_frozen_towers() -> None:
    features._towers.clear()


def install(ledger: Ledger) -> None:
    """transformers finds the patches' order from the values of an image's grid, which stays on the host."""
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    def on_gpu(find: Any, *args: Any, **kwargs: Any) -> Any:
        found = find(*args, **kwargs)
        return (
            found.to(GPU)
            if isinstance(found, Tensor)
            else [x.to(GPU) if isinstance(x, Tensor) else x for x in found]
        )

    def from_host(encode: Any, model: Any, image_grid_thw: Tensor, **inputs: Any) -> Any:
        return encode(model, image_grid_thw=ledger.host_original(image_grid_thw), **inputs)

    for name in "position_ids", "attention_seqlens", "window_index":
        wrap(qwen, f"get_vision_{name}", on_gpu)
    wrap(qwen.Qwen2_5_VLModel, "get_image_features", from_host)
    wrap(tower.Tower, "load", lambda _, vision, folder, dtype: tower.Tower(vision, dtype).to_device())
    wrap(Tensor, "pin_memory", lambda _, own: own)
    vars(tower)["torch"] = sys.modules["workers.offload"].torch  # the one that has a GPU
