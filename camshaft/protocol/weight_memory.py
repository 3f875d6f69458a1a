"""Estimates the memory that a model's weights take once loaded, and checks that it is free."""

import math

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.sharding import Shard
from camshaft.system.gpus import find_gpus, free_bytes
from camshaft.system.machine import available_memory


def weight_bytes_by_rank(start: Start) -> list[int]:
    """The bytes of weights on each rank, including the draft model's."""
    config = start.config
    totals = [0] * start.config.tensor_parallel_size
    for source in filter(None, [start.model, start.draft_model]):
        for rank in range(len(totals)):
            weights = source.shape.count_weights(Shard(rank, len(totals)))
            totals[rank] += int(weights * _bytes_per_weight(config, source))
    return totals


def check_weights_fit(config: EngineConfig, bytes_by_rank: list[int]) -> None:
    needs = [("this machine", sum(bytes_by_rank), available_memory())]
    remedy = "use a smaller model or int8 quantization"
    if config.device == "cuda":
        gpus = find_gpus(len(bytes_by_rank))
        places = [f"GPU {n} ({gpu.name})" for n, gpu in enumerate(gpus)]
        needs = list(zip(places, bytes_by_rank, free_bytes(gpus), strict=True))
        remedy = "use a smaller model, a quantized GGUF file or a larger tensor_parallel_size"
    for place, needed, free in needs:
        if needed > free:
            raise ConfigError(
                f"The weights take {needed / 1e9:.1f} GB on {place}, but only {free / 1e9:.1f} GB "
                f"of memory is free. Free some, or {remedy}."
            )


def _bytes_per_weight(config: EngineConfig, source: ModelSource) -> float:
    """The approximate number of bytes that one loaded weight takes."""
    is_wide = config.dtype in ("float32", "float")
    expanded = 4 if is_wide or config.backend == "reference" else 2
    tensors = [(each, math.prod(each.shape)) for each in (source.gguf_tensors or {}).values()]
    count = sum(values for _, values in tensors)
    if config.backend == "cuda" and tensors:
        sizes = (t.size if _stays_packed_on_gpu(t) else n * expanded for t, n in tensors)
        return sum(sizes) / count
    if config.backend != "cpu":
        return expanded
    stored = 4.0 if source.shape.dtype == "float32" else 2.0
    if tensors:
        stored = sum(each.size for each, _ in tensors) / count
    if config.quantization:
        return min(stored, 1)
    if not is_wide:
        return min(stored, 2)
    return stored if stored >= 2 else 4  # 16-bit weights are kept, and quantized ones expanded


def _stays_packed_on_gpu(tensor: GgufTensor) -> bool:
    return tensor.scheme is not None and tensor.scheme.stays_packed_on_gpu
