"""Automatic tensor parallelism for a script of your own, which `torchrun` starts."""

import os
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from torch import nn
from transformers import GenerationConfig

from models.automatic import model as automatic
from models.errors import UserError
from models.families import unreadable
from models.families.weights import has_head_of_its_own
from models.files.source import locate, read_config
from workers.cpu import megatron as cpu_shims


def load_sharded(path: str | Path, kind: Any, dtype: torch.dtype = torch.float32) -> Any:
    """A transformers model of the class `kind`, such as `AutoModelForCausalLM`, divided among all ranks.

    Every rank must call it with the same inputs, and gets the whole outputs.
    """
    folder = locate(str(path), "path")
    config = read_config(folder, {}, "path", whole=True)
    if reason := unreadable(config):
        raise UserError(f"{path}: {reason}")
    if has_head_of_its_own(config, folder):
        config.tie_word_embeddings = False  # as transformers does
    if not parallel_state.model_parallel_is_initialized():
        _join_all_ranks()
    model, plan = automatic.load_sharded(kind, config, folder, dtype)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    if remark := plan.remark():
        warnings.warn(f"{path}: {remark}", stacklevel=2)
    return model


def gathered(module: nn.Module) -> AbstractContextManager[None]:
    """Within this block the parameters of a sharded model, or of a part of it, are whole on every rank.

    Every rank must enter it. Afterwards they are divided again, as the first rank left them.
    """
    return automatic.gathered(module)


def _join_all_ranks() -> None:
    cpu_shims.install()
    if not torch.distributed.is_initialized():
        if "RANK" not in os.environ:
            raise UserError("load_sharded needs one process for each shard; start the script with torchrun")
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(torch.distributed.get_world_size())
