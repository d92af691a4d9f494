"""What an engine's models start with: the policy with dummy weights, and a draft head with its files'."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from models.errors import UserError
from models.files.source import read_config
from models.files.untrained import prediction_head
from workers.rollout.architectures import mend_layers
from workers.vllm_internals import (
    DefaultModelLoader,
    DummyModelLoader,
    KVCacheScaleParameter,
    LoadConfig,
    register_model_loader,
)

LOAD_FORMAT = "rlhf"
# The policy's serve in their place, unless an EAGLE head's files have its own.
_SHARED = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")


@register_model_loader(LOAD_FORMAT)
class Loader(DummyModelLoader):
    """vLLM 0.26 loads most draft heads as it loads the policy, whatever `draft_load_config` says."""

    def __init__(self, load_config: LoadConfig) -> None:
        """A prediction head's `folder` comes as extra config, which the base class refuses."""
        self.load_config = load_config

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        mend_layers(model)
        if model_config.runner == "draft":
            _load_draft_head(
                model, model_config, dict(self.load_config.model_loader_extra_config).get("folder")
            )
            return
        if torch.cuda.is_available() or model_config.quantization:  # else nothing reads them before a sync
            super().load_weights(model, model_config)
        for parameter in model.parameters():
            if isinstance(parameter, KVCacheScaleParameter):  # a positive one would pass for calibrated
                parameter.data.fill_(-1)


def _load_draft_head(head: Any, config: Any, policy: str | None) -> None:
    """With the `policy`'s folder, the head is the policy's own."""
    optional = _SHARED if config.hf_config.model_type != "medusa" else ()
    needed = {
        name: each.data.fill_(torch.nan)
        for name, each in head.named_parameters()
        if each.is_floating_point() and not name.endswith(optional)
    }
    if policy:
        stored = prediction_head(read_config(Path(policy), {}, "model.path"), Path(policy))
        head.load_weights((name, each[()]) for name, each in stored.items())
    else:
        head.load_weights(
            DefaultModelLoader(LoadConfig(use_tqdm_on_load=False)).get_all_weights(config, head)
        )
    if missing := [name for name, each in needed.items() if each.isnan().any()]:
        raise UserError(f"rollout.speculate: the weights in {policy or config.model} lack {missing[0]}")
