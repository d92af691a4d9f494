"""How the tensors in a model's files compare with those that its config gives it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from models.families import FAMILIES, unsupported
from models.families.blueprint import Blueprint, Recurrence
from models.files.language_model import language_weights
from models.files.untrained import untrained_weights
from models.files.weights import VALUE_HEAD, has_weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Older releases of transformers stored these constants.
_COMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")
_ROWS_AT_ONCE = 4096


def has_head_of_its_own(config: "PreTrainedConfig", folder: Path) -> bool:
    """Whether the config ties the head to the embedding, although the files hold a head that differs."""
    if not getattr(config, "tie_word_embeddings", False) or not has_weights(folder):
        return False
    tensors = language_weights(folder)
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

    The language head of a model that is given another is not among them, nor a copy of a tied embedding,
    nor what an export keeps untrained.
    """
    if not has_weights(folder):
        return []
    stored = set(language_weights(folder))
    if head != "classifier" and not unsupported(config):
        used = _ported_names(config)
    else:
        from models.automatic.conversion import open_for

        model = _meta_model(config, head)
        stored, used = set(open_for(model, folder)), set(model.state_dict())
    used |= {name.partition(".")[2] for name in used}  # as in a model that was saved without its head
    used |= {VALUE_HEAD} if head == "value" else set()
    used |= set() if head == "classifier" else untrained_weights(config, folder).keys()
    unused = sorted(name for name in stored - used if not _COMPUTED.search(name))
    return unused + [file.name for file in folder.glob("adapter_model.*")]


def _ported_names(config: "PreTrainedConfig") -> set[str]:
    family = FAMILIES[config.model_type](config)
    names = family.names
    used = _tensors([names.embedding, names.positions, names.head])
    used += _tensors([names.final_norm], bias=family.norm.startswith("layer"))
    if family.layer_input_width:
        own = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
        used += _tensors(f"model.{name}" for name in own)
    for layer in range(config.num_hidden_layers):
        used += [f"{names.layers}.{layer}.{name}" for name in _in_layer(family, layer)]
    return set(used)


def _in_layer(family: Blueprint, layer: int) -> list[str]:
    names, used, bias = family.names, [], family.norm.startswith("layer")
    if family.has_attention(layer):
        used += _tensors([names.attention_norm, names.attention_out_norm], bias) + _in_attention(
            family, layer
        )
    if family.has_mlp(layer):
        used += _tensors([names.mlp_norm, names.mlp_out_norm], bias) + _in_mlp(family, layer)
    if family.layer_input_width:
        used += _tensors(["per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"])
    return [*used, *filter(None, [names.layer_scale])]


def _in_attention(family: Blueprint, layer: int) -> list[str]:
    names = family.names
    if family.recurrence and family.layer_type(layer) == "linear_attention":
        return _in_recurrence(family.recurrence)
    if family.latent:
        queries = ("q_a_proj", "q_a_layernorm", "q_b_proj") if family.latent.queries else ("q_proj",)
        modules = (*queries, "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj")
        used = _tensors(modules)
        if family.sparse and layer in family.sparse.layers:
            own = _tensors(["wq_b", "wk", "weights_proj"]) + _tensors(["k_norm"], bias=True)
            used += [f"indexer.{name}" for name in own]
        return [f"self_attn.{name}" for name in used]
    count = family.projections(layer)
    used = _tensors(names.qk_norms[:count]) + _tensors(names.qkv[:count], family.qkv_bias)
    return used + _tensors([names.attention_out], family.attention_out_bias)


def _in_recurrence(sizes: Recurrence) -> list[str]:
    if sizes.rule == "mamba2":
        block, own = "mixer", [*_tensors(["in_proj", "out_proj"], sizes.bias), "norm.weight", "D"]
        own += _tensors(["conv1d"], sizes.filter_bias)
    elif sizes.rule == "kda":
        projections = [f"{each}_proj" for each in (*"qkvbo", "f_a", "f_b", "g_a", "g_b")]
        block, own = "self_attn", _tensors([*projections, *(f"{each}_conv1d" for each in "qkv"), "o_norm"])
    else:
        inputs = [f"in_proj_{each}" for each in (("qkvz", "ba") if sizes.by_key_head else ("qkv", *"zab"))]
        block, own = "linear_attn", _tensors([*inputs, "conv1d", "norm", "out_proj"])
    return [f"{block}.{name}" for name in (*own, "A_log", "dt_bias")]


def _in_mlp(family: Blueprint, layer: int) -> list[str]:
    names, experts = family.names, family.experts
    if not (experts and family.has_experts(layer)):
        return _tensors([*names.mlp_in, names.mlp_out], family.mlp_bias)
    modules = [f"experts.{expert}.{name}" for expert in range(experts.count) for name in experts.projections]
    modules += [f"{experts.shared}.{name}" for name in experts.shared_projections if experts.shared]
    modules += experts.latent_projections if experts.latent_width else ()
    if experts.beside_mlp:  # these lie in the layer itself, as its experts do
        modules += [*experts.beside_mlp, *names.mlp_in, names.mlp_out]
    own = _tensors([experts.router, experts.shared_gate, *modules])
    own += filter(None, [experts.scales, experts.router_gain])
    own += [experts.router_bias] if experts.groups else []
    return [f"{experts.block}.{name}".lstrip(".") for name in own]


def _tensors(modules: Iterable[str | None], bias: bool = False) -> list[str]:
    return [f"{module}.{kind}" for module in modules if module for kind in ("weight", "bias")[: 1 + bias]]


def _meta_model(config: "PreTrainedConfig", head: str) -> Any:
    # These are slow to import, and a ported model has no need of them.
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    from models.automatic.meta_model import outline

    return outline(
        AutoModelForSequenceClassification if head == "classifier" else AutoModelForCausalLM, config
    )
