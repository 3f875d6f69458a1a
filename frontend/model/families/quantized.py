"""Reads config.json's `quantization_config`, and refuses the variants that workers can't read.

Only the weights count. Some formats also say how a GPU should round activations or KV, which only
loses accuracy: here those are as exact as for any other model.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from camshaft.frontend.model.families.options import Fields, Unsupported, check_value, refuse_unless
from camshaft.protocol.quantization import QuantizedFormat

_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:exllamav2"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    "auto_round:auto_awq": "awq",
}
# compressed-tensors' formats, and the bits that a weight may have in each
_COMPRESSED = {
    "pack-quantized": (4, 8),
    **dict.fromkeys(["int-quantized", "float-quantized", "naive-quantized"], (8,)),
    **dict.fromkeys(["nvfp4-pack-quantized", "mxfp4-pack-quantized"], (4,)),
}
_MODELOPT_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "NVFP4": 4, "W4A16_NVFP4": 4}


def read_format(config: Fields, has_experts: bool) -> QuantizedFormat | None:
    given = Fields(config.get("quantization_config", config.get("compression_config", {})))
    if not given:
        return None
    readers: dict[str, Callable[[Fields], QuantizedFormat | None]] = {
        **{"awq": _awq, "gptq": _gptq, "auto-round": _auto_round, "fp8": _fp8, "fbgemm_fp8": _fp8},
        **{"compressed-tensors": _compressed_tensors, "modelopt": _modelopt},
        "mxfp4": lambda given: QuantizedFormat("mxfp4", bits=4),
    }
    method = given.get("quant_method", "modelopt" if "quant_algo" in given else "missing")
    check_value("quant_method", method, readers)
    orders = [each.get("actorder") for each in _weight_schemes(given)]
    if has_experts and (given.get("desc_act") or {True, "group", "dynamic"} & set(orders)):
        raise Unsupported("its experts have desc_act or actorder. Use a checkpoint without that.")
    return readers[method](given)


def _awq(given: Fields) -> QuantizedFormat:
    check_value("AWQ version", str(given.get("version", "gemm")).lower(), ("gemm",))
    refuse_unless(given, bits=(4,), zero_point=(True, False), backend=("autoawq", "auto"))
    return QuantizedFormat("awq", 4, _group_sizes([given]))


def _gptq(given: Fields) -> QuantizedFormat:
    version = given.get("checkpoint_format", given.get("format", "gptq"))
    check_value("checkpoint_format", version, ("gptq", "gptq_v2"))
    refuse_unless(given, pack_dtype=("int32",), adapter=(), rotation=(), is_marlin_format=(False,))
    return _packed_integers(version, given, given.get("dynamic", {}).values())


def _auto_round(given: Fields) -> QuantizedFormat:
    packing = given.get("packing_format", "auto_round:auto_gptq")
    check_value("packing_format", packing, _AUTO_ROUND_PACKINGS)
    refuse_unless(given, data_type=("int",), rotation_config=(), hadamard_config=())
    quantized = (
        each for each in given.get("extra_config", {}).values() if each.get("bits", 0) < 16
    )
    return _packed_integers(_AUTO_ROUND_PACKINGS[packing], given, quantized)


def _packed_integers(
    method: Any, given: Fields, exceptions: Iterable[Mapping[str, Any]]
) -> QuantizedFormat:
    schemes = [given, *exceptions]
    for scheme in schemes:
        refuse_unless(scheme, bits=(4,) if method == "awq" else (4, 8))
    return QuantizedFormat(method, given.get("bits", 4), _group_sizes(schemes))


def _fp8(given: Fields) -> QuantizedFormat:
    refuse_unless(given, fmt=("e4m3",))
    return QuantizedFormat("fp8", 8, _group_sizes([given]))


def _modelopt(given: Fields) -> QuantizedFormat:
    is_mixed = given.get("quant_algo") == "MIXED_PRECISION"
    layers = given.get("quantized_layers", {}).values() if is_mixed else [given]
    for layer in layers:
        check_value("quant_algo", layer.get("quant_algo"), _MODELOPT_BITS)
    bits = min((_MODELOPT_BITS[layer["quant_algo"]] for layer in layers), default=8)
    return QuantizedFormat("modelopt", bits)


def _compressed_tensors(given: Fields) -> QuantizedFormat | None:
    refuse_unless(given, transform_config=({},))
    check_value(
        "sparsity format", given.get("sparsity_config", {}).get("format", "dense"), ("dense",)
    )
    if not (schemes := _weight_schemes(given)):
        return None
    refuse_unless(given, quantization_status=("compressed",))
    for scheme in schemes:
        kind = scheme.get("format", given.get("format", "missing"))
        check_value("compression format", kind, _COMPRESSED)
        refuse_unless(scheme, num_bits=_COMPRESSED[kind])
    in_groups = [each for each in schemes if each.get("strategy") != "tensor_group"]  # not NVFP4
    bits = min(each.get("num_bits", 8) for each in schemes)
    return QuantizedFormat("compressed-tensors", bits, _group_sizes(in_groups))


def _weight_schemes(given: Fields) -> list[Fields]:
    groups = map(Fields, given.get("config_groups", {}).values())
    return [Fields(each["weights"] | each.pick("format")) for each in groups if "weights" in each]


def _group_sizes(schemes: Iterable[Mapping[str, Any]]) -> tuple[int, ...]:
    sizes: set[int] = set()
    for scheme in schemes:
        block = scheme.get("weight_block_size") or scheme.get("block_structure")
        *outputs, inputs = block or [scheme.get("group_size") or -1]  # -1: a whole row
        if inputs != -1 and inputs % 32:
            raise Unsupported(f"its group_size is {inputs}. Use a model with a multiple of 32.")
        sizes.update(size for size in (*outputs, inputs) if size > 0)
    return tuple(sorted(sizes))
