"""How the tensors in a model's files compare with those that its config gives it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from models.families import FAMILIES, unsupported
from models.files.weights import VALUE_HEAD, has_weights, open_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Older releases of transformers stored these constants.
_COMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")
_ROWS_AT_ONCE = 4096


def has_head_of_its_own(config: "PreTrainedConfig", folder: Path) -> bool:
    """Whether the config ties the head to the embedding, although the files hold a head that differs."""
    if not getattr(config, "tie_word_embeddings", False) or not has_weights(folder):
        return False
    tensors = open_weights(folder)
    if unsupported(config):
        if not any(kind.endswith(("CausalLM", "LMHeadModel")) for kind in config.architectures or ()):
            return False
        model = _meta_model(config, "language")
        modules = {module: name for name, module in model.named_modules()}
        head, embedding = modules[model.get_output_embeddings()], modules[model.get_input_embeddings()]
    else:
        names = FAMILIES[config.model_type](config).names
        head, embedding = names.head, names.embedding
    stored_head = tensors.get(f"{head}.weight")
    stored_embedding = tensors.get(
        f"{embedding}.weight", tensors.get(f"{embedding.partition('.')[2]}.weight")
    )
    if stored_head is None or stored_embedding is None:
        return False
    blocks = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, stored_head.get_shape()[0], _ROWS_AT_ONCE))
    return not all(
        torch.equal(stored_head[rows,].float(), stored_embedding[rows,].float()) for rows in blocks
    )


def unused_weights(config: "PreTrainedConfig", folder: Path, head: str) -> list[str]:
    """The stored tensors that a model with this head (`language`, `value` or `classifier`) never reads.

    The language head of a model that is given another is not among them, nor a copy of a tied embedding.
    """
    if not has_weights(folder):
        return []
    stored = set(open_weights(folder))
    if head != "classifier" and not unsupported(config):
        used = _ported_names(config)
    else:
        from models.automatic.meta_model import open_for, unsliceable

        model = _meta_model(config, head)
        if unsliceable(model):
            return []  # transformers loads it, and reports this itself
        stored, used = set(open_for(model, folder)), set(model.state_dict())
    used |= {name.partition(".")[2] for name in used}  # as in a model that was saved without its head
    used |= {VALUE_HEAD} if head == "value" else set()
    unused = sorted(name for name in stored - used if not _COMPUTED.search(name))
    return unused + [file.name for file in folder.glob("adapter_model.*")]


def _ported_names(config: "PreTrainedConfig") -> set[str]:
    blueprint = FAMILIES[config.model_type](config)
    names, norm_bias = blueprint.names, blueprint.norm != "rms"
    in_layer = {  # each module, and whether it has a bias
        **dict.fromkeys((names.attention_norm, names.mlp_norm, *names.qk_norms), norm_bias),
        **dict.fromkeys(names.qkv, blueprint.qkv_bias),
        names.attention_out: blueprint.attention_out_bias,
        **dict.fromkeys((*names.mlp_in, names.mlp_out), blueprint.mlp_bias),
    }
    modules = {names.embedding: False, names.positions: False, names.final_norm: norm_bias, names.head: False}
    for layer in range(config.num_hidden_layers):
        modules |= {f"{names.layers}.{layer}.{module}": bias for module, bias in in_layer.items()}
    return {f"{module}.weight" for module in modules} | {
        f"{module}.bias" for module in modules if modules[module]
    }


def _meta_model(config: "PreTrainedConfig", head: str) -> Any:
    # These are slow to import, and a ported model has no need of them.
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    from models.automatic.meta_model import meta_model

    return meta_model(
        AutoModelForSequenceClassification if head == "classifier" else AutoModelForCausalLM, config
    )
