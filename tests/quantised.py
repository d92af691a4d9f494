"""Quantised checkpoints: GPTQ by vLLM's own utilities, and FP8 and MXFP4 as they are published."""

import json
import shutil

import torch
import torch.nn.functional as F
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


def in_blocks(weight, block):
    """FP8 codes, and a scale for each block. Those of the last rows and columns may be smaller."""
    padded = F.pad(weight, (0, -weight.shape[1] % block[1], 0, -len(weight) % block[0]))
    blocks = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-6) / 448
    codes = (blocks / scales).view(padded.shape)[: len(weight), : weight.shape[1]]
    return codes.to(torch.float8_e4m3fn).contiguous(), scales[:, 0, :, 0].contiguous()


def write_fp8(source, folder, block):
    """A copy whose projections are in block-wise FP8."""
    tensors = load_file(source / "model.safetensors")
    for name in [name for name, each in tensors.items() if "_proj" in name and each.ndim == 2]:
        tensors[name], tensors[f"{name}_scale_inv"] = in_blocks(tensors[name], block)
    return write_quantised(source, folder, tensors, {"quant_method": "fp8", "weight_block_size": block})


def write_mxfp4(source, folder):
    """A copy of a gpt-oss with random experts in MXFP4."""
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name, each in tensors.items() if each.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(120, 123, shape, generator=generator).byte()
    return write_quantised(source, folder, tensors, {"quant_method": "mxfp4"})


def write_quantised(source, folder, tensors, quantization):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


# Every width is a multiple of the group size.
WIDTHS = {"hidden_size": 64, "intermediate_size": 96}
