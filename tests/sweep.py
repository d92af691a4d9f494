"""Every causal language model that both transformers and vLLM know, at a tiny size, on two CPU ranks.

    python -m tests.sweep [MODEL_TYPE ...]

Each must either be refused before any worker starts, or equal transformers to 1e-4: in its log-probs and
gradients under tensor parallelism, and in the sampler's log-probs after a weight sync. Without arguments,
it rewrites the table in docs/models.md. It fails if any model does neither.
"""

import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="-1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from models.errors import UserError
from models.families import is_ported, require_supported
from models.families.engines import unsamplable
from models.files.language_model import MULTIMODAL
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE, VOCAB, tiny_config, write_multimodal_model, write_tiny_model
from workers.settings import ParallelSettings
from workers.spec import Sampling, WorkerSpec

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
PORTS = {each["model_type"]: each for each in (FAMILIES | MOE).values()} | {"llama": {}}
# A family gets those of these keys that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim", "embedding_size"), 128),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "n_inner", "shared_intermediate_size"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_attention_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB),
    **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 32),
    **{"num_hidden_layers": 4, "max_position_embeddings": 256, "sliding_window": 8, "rotary_dim": 16},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_d_ssm": 256,
        "mamba_chunk_size": 8,
    },
}
# What else a family needs to be whole at that size, or to use its own kinds of layer.
_TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
SPECIAL = {
    "dbrx": {"d_model": 128, "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4, **_TWO_KINDS},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_dim": 128, "conv_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"num_key_value_heads": 4, "head_dim": ..., "q_lora_rank": 32, "kv_lora_rank": 32},
    "phi": {"num_key_value_heads": 4},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "head_dim": ..., "chunk_size": 8},
}


def known_to_both():
    from vllm import ModelRegistry

    known = ModelRegistry.get_supported_archs()
    names = {name for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if kind in known}
    return sorted(names | PORTS.keys() | {*MULTIMODAL, "bamba"})


def tiny_settings(model_type):
    if model_type in PORTS:
        return PORTS[model_type]
    usual = CONFIG_MAPPING[model_type]()
    if "text_config" in usual.sub_configs:
        return {"model_type": model_type} | dict.fromkeys(SIZES, ...)
    stated = usual.to_dict().keys() | usual.attribute_map.keys()
    sizes = {key: size if key in stated else ... for key, size in SIZES.items()}
    return sizes | {"model_type": model_type, "std": 0.1} | SPECIAL.get(model_type, {})


def on_two_ranks(spec):
    from workers.launch import build_rank
    from workers.weight_sync import load_engine

    trainer, engine = build_rank(spec)
    samples = None
    if engine:
        load_engine(trainer, engine, 0)
        samples = updates.generate(
            engine, updates.PROMPTS, [0, 10, 20], Sampling(2, 12, (), updates.TEMPERATURE)
        )
    return updates.update(trainer, "actor"), samples


def outcome(model_type, folder):
    """How the model runs, and why it does not if so. Raises if it crashes, or differs from transformers."""
    try:
        if model_type in MULTIMODAL:
            write_multimodal_model(folder, model_type)
        else:
            require_supported(tiny_config(**tiny_settings(model_type)), "")
            write_tiny_model(folder, **tiny_settings(model_type))
        role = oracle.role_of(folder, optimizer=updates.ADAM)
        require_supported(role.config, "")
    except UserError as error:
        assert "cannot build" not in str(error), error
        return "refused", in_general(str(error))
    reason = unsamplable(role.config, on_gpu=False)
    spec = WorkerSpec(
        {"actor": role}, ParallelSettings(tp=2), micro_tokens=24, **({} if reason else updates.engine(2))
    )
    ranks = on_ranks(2, {"tp": 2}, on_two_ranks, spec)
    model = oracle.load(folder)
    updates.check_update(model, [record for record, _ in ranks])
    if not reason:
        samples = ranks[0][1]
        expected = oracle.outputs(model, samples, updates.TEMPERATURE)["logprobs"]
        oracle.assert_close(samples["sampler_logprobs"], expected)
    return "no RL" if reason else "ported" if is_ported(role.config) else "automatic", reason


def in_general(refusal):
    """Without the names of the model and its tensors, so that alike refusals share a row."""
    reason = re.sub(r"^: (model_type \S+ is not supported: )?|\. There are ports.*", "", refusal)
    return re.sub(r"^model_type \S+", "it", re.sub(r"model\.\S+", "a weight", reason))


def table(outcomes):
    rows = ["| outcome | `model_type` |", "|---|---|"]
    order = ["ported", "automatic", "no RL", "refused"]
    for (kind, reason), names in sorted(
        outcomes.items(), key=lambda item: (order.index(item[0][0]), -len(item[1]))
    ):
        rows.append(
            f"| {kind}{f': {reason}' if reason else ''} | {', '.join(f'`{name}`' for name in names)} |"
        )
    return "\n".join(rows) + "\n"


def main(names):
    outcomes, faults = defaultdict(list), []
    for name in names or known_to_both():
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes[found := outcome(name, Path(folder))].append(name)
            except Exception as error:
                faults.append(name)
                found = "FAULT", f"{type(error).__name__} {str(error)[-900:]}"
        print("##", name, *found, flush=True)
    if faults:
        sys.exit(f"These neither equal transformers nor are refused: {', '.join(faults)}")
    if not names:
        PAGE.write_text(re.sub(r"\| outcome \|.*\n(\|.*\n)*", lambda _: table(outcomes), PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
