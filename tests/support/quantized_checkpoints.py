"""Quantizes matrices and tiny models, and stores them as each format's own tools do."""

import json
import shutil

import ml_dtypes
import numpy as np

from camshaft.frontend.model.families.options import Fields
from camshaft.frontend.model.families.quantized import read_format
from camshaft.workers.weights import quantized_safetensors

FP8 = ml_dtypes.float8_e4m3fn
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _compressed(kind, **weights):
    groups = {"group_0": {"weights": weights, "targets": ["Linear"]}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}


CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64},
    "gptq_v2, 8 bits": {
        "quant_method": "gptq",
        "bits": 8,
        "group_size": -1,
        "checkpoint_format": "gptq_v2",
    },
    "gptq with desc_act": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    "packed": _compressed("pack-quantized", num_bits=4, group_size=32),
    "packed, with zero points": _compressed("pack-quantized", num_bits=4, group_size=128),
    "int8": _compressed("int-quantized", num_bits=8),
    "fp8 by tensor": {"quant_method": "fp8"},
    "fp8 by channel": _compressed("float-quantized", num_bits=8),
    "fp8 by block": {"quant_method": "fp8", "weight_block_size": [32, 128]},
    "mxfp4": _compressed("mxfp4-pack-quantized", num_bits=4, group_size=32),
    "nvfp4": _compressed(
        "nvfp4-pack-quantized", num_bits=4, group_size=16, strategy="tensor_group"
    ),
    "nvfp4 by ModelOpt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
SAFETENSORS_TYPES = [name for name in CONFIGS if "desc_act" not in name]


def _words(codes, bits, order=None):
    """Pack the last axis into int32, with `order` naming the value in each field of a word."""
    count = 32 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)]).astype(np.uint32)
    fields = codes.reshape(len(codes), -1, count)[..., order or slice(None)]
    return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def random_tensors(name, outputs, inputs, seed=0):
    """A matrix's tensors by the endings of their names, and the weights that they mean."""
    rng = np.random.default_rng(seed)
    config = CONFIGS[name]
    scheme = config.get("config_groups", {}).get("group_0", {}).get("weights", config)
    if "fp4" in name:
        return _fp4(name, rng, outputs, inputs)
    if "fp8" in name:
        rows, columns = config.get(
            "weight_block_size", (1 if "channel" in name else outputs, inputs)
        )
        scales = rng.uniform(1e-3, 2e-3, (-(-outputs // rows), -(-inputs // columns))).astype("f4")
        codes = rng.normal(0, 60, (outputs, inputs))
        codes[:, ::7] /= 1e4  # subnormal ones
        codes = codes.astype(FP8)
        weights = codes.astype("f4") * scales.repeat(rows, 0).repeat(columns, 1)[:outputs, :inputs]
        ending = "weight_scale" if "channel" in name else "weight_scale_inv"
        return {
            "weight": codes,
            ending: scales.reshape(()) if "tensor" in name else scales,
        }, weights

    bits = scheme.get("bits", scheme.get("num_bits"))
    middle = 1 << bits - 1
    size = scheme.get("group_size", -1)
    group_of = np.arange(inputs, dtype=np.int32) // (inputs if size < 0 else size)
    shape = outputs, group_of.max() + 1
    if "desc_act" in name:
        group_of = rng.permutation(group_of)
    codes = rng.integers(0, 2 * middle, (outputs, inputs))
    scales = rng.uniform(0.1, 0.2, shape) / middle
    scales = scales.astype(np.float16 if "quant_method" in scheme else ml_dtypes.bfloat16)
    zeros = (
        np.full(shape, middle)
        if name in ("packed", "int8")
        else rng.integers(middle - 3, middle + 3, shape)
    )
    weights = (codes - zeros[:, group_of]).astype("f4") * scales.astype("f4")[:, group_of]
    if name == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        packed = {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order)}
        return packed | {"scales": scales.T}, weights
    if "gptq" in name:
        packed = {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zeros.T - ("v2" not in name), bits),
        }
        return packed | {"scales": scales.T, "g_idx": group_of}, weights
    if name == "int8":
        return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}, weights
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales}
    if "zero" in name:
        tensors["weight_zero_point"] = _words(zeros.T, bits).T
    return tensors, weights


def _fp4(name, rng, outputs, inputs):
    codes = rng.integers(0, 16, (outputs, inputs)).astype(np.uint8)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    if name == "mxfp4":
        exponents = rng.integers(120, 123, (outputs, inputs // 32)).astype(np.uint8)
        weights = FP4[codes] * np.exp2(exponents - 127.0, dtype="f4").repeat(32, 1)
        return {"weight_packed": packed, "weight_scale": exponents}, weights
    scales = rng.uniform(0, 400, (outputs, inputs // 16)).astype(FP8)
    factor = np.float32(rng.uniform(1e-4, 2e-4))
    weights = FP4[codes] * (scales.astype("f4") * factor).repeat(16, 1)
    if "ModelOpt" in name:
        return {
            "weight": packed,
            "weight_scale": scales,
            "weight_scale_2": np.array(factor),
        }, weights
    inverse = np.array([1 / factor])
    return {
        "weight_packed": packed,
        "weight_scale": scales,
        "weight_global_scale": inverse,
    }, weights


def quantize_and_read(name, outputs, inputs, seed=0, part=None, axis=0):
    """A random matrix as a checkpoint hands it to a back end, and its whole weights."""
    tensors, weights = random_tensors(name, outputs, inputs, seed)
    given = read_format(Fields({"quantization_config": CONFIGS[name]}), has_experts=False)
    arrays = {ending: np.ascontiguousarray(tensor) for ending, tensor in tensors.items()}
    part = part or range(weights.shape[axis])
    return quantized_safetensors.read(given, arrays, weights.shape, part, axis), weights


def _to_torch(array):
    import torch

    if array.dtype in (FP8, ml_dtypes.bfloat16):
        return torch.tensor(array.astype("f4")).to(getattr(torch, array.dtype.name)).contiguous()
    return torch.tensor(array).contiguous()


def quantize_checkpoint(folder, quantized_folder, name):
    """Give a float32 model random quantized layers, in a copy. `folder` gets what they mean."""
    from safetensors.torch import load_file, save_file

    plain, quantized = load_file(folder / "model.safetensors"), {}
    for seed, (full_name, tensor) in enumerate(plain.items()):
        stem = full_name.removesuffix("weight")
        if tensor.ndim == 2 and stem.endswith("_proj."):
            parts, weights = random_tensors(name, *tensor.shape, seed)
        elif tensor.ndim == 3 and name == "mxfp4":  # gpt-oss: [experts, inputs, outputs]
            count, inputs, outputs = tensor.shape
            parts, weights = random_tensors(name, count * outputs, inputs, seed)
            parts = {
                "_blocks": parts["weight_packed"].reshape(count, outputs, -1, 16),
                "_scales": parts["weight_scale"].reshape(count, outputs, -1),
            }
            weights = weights.reshape(count, outputs, inputs).swapaxes(1, 2)
        else:
            quantized[full_name] = tensor
            continue
        quantized |= {stem + ending: _to_torch(part) for ending, part in parts.items()}
        plain[full_name] = _to_torch(weights)
    save_file(plain, folder / "model.safetensors")
    shutil.copytree(folder, quantized_folder)
    save_file(quantized, quantized_folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (quantized_folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": CONFIGS[name]})
    )
    return quantized_folder
