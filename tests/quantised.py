"""GPTQ checkpoints, quantised and packed by vLLM's own utilities."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def write_gptq(source, folder, bits=4, group_size=32, act_order=True, symmetric=True, form="gptq"):
    """Two folders: the checkpoint, and a plain model with the weights that vLLM says it stands for."""
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import ScalarType

    torch.manual_seed(0)
    config, plain = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    packed, conv1d = dict(plain), config["model_type"] == "gpt2"
    for name in [name for name, x in plain.items() if x.ndim == 2 and any(map(str.isdigit, name.split(".")))]:
        weight = packed.pop(name) if conv1d else packed.pop(name).T
        inputs, outputs = weight.shape
        size = inputs if group_size == -1 else group_size
        kind = ScalarType.uint(bits, 2 ** (bits - 1) if symmetric else None)
        value, codes, scales, zeros = quant_utils.quantize_weights(
            weight, kind, size, zero_points=not symmetric
        )
        zeros = torch.full(scales.shape, kind.bias) if symmetric else zeros
        groups = torch.arange(inputs, dtype=torch.int32) // size
        if act_order:
            value, codes, groups, _ = quant_utils.permute_rows(codes, value, size)
        stored_zeros = (zeros - int(form == "gptq")) % 2**bits
        module = name.removesuffix(".weight")
        packed[f"{module}.qweight"] = quant_utils.gptq_pack(codes, bits, inputs, outputs)
        packed[f"{module}.qzeros"] = quant_utils.pack_cols(stored_zeros, bits, len(scales), outputs)
        packed |= {f"{module}.scales": scales.contiguous(), f"{module}.g_idx": groups}
        packed.setdefault(f"{module}.bias", torch.zeros(outputs))  # as AutoGPTQ writes
        plain[name] = (value if conv1d else value.T).contiguous()
    for name, tensors in {"gptq": packed, "plain": plain}.items():
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
    quantization = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "checkpoint_format": form}
    config["quantization_config"] = quantization | {"desc_act": act_order, "sym": symmetric}
    (folder / "gptq" / "config.json").write_text(json.dumps(config))
    return folder / "gptq", folder / "plain"


# Every width is a multiple of the group size.
WIDTHS = {"hidden_size": 64, "intermediate_size": 96}
