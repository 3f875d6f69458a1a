"""Estimates the memory that a model's weights take once loaded, and checks that it is free."""

import math

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.sharding import WHOLE_MODEL, Shard
from camshaft.system.gpus import find_gpus, free_bytes
from camshaft.system.machine import available_memory

_WITH_SCALES = 1.1


def weight_bytes_by_rank(start: Start) -> list[int]:
    """The bytes of weights on each rank, including the draft model's and the tower's."""
    config = start.config
    totals = [0] * start.config.tensor_parallel_size
    for source in start.sources:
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
    if config.backend == "reference":
        return expanded
    floats = 4.0 if source.shape.dtype == "float32" and is_wide else 2.0
    stored = floats
    if tensors := list((source.gguf_tensors or {}).values()):
        counts = [math.prod(each.shape) for each in tensors]
        sizes = (
            n * t.scheme.bytes_per_weight if t.scheme else t.size
            for t, n in zip(tensors, counts, strict=True)
        )
        stored = sum(sizes) / sum(counts)
    elif (quantized := source.shape.quantized) and not source.shape.tower:
        stored += _quantized_share(source.shape) * (_WITH_SCALES * quantized.bits / 8 - floats)
    if config.backend == "cuda":
        return stored if stored < 2 else expanded
    if config.quantization:
        return min(stored, 1)
    if not is_wide:
        return min(stored, 2)
    return stored if stored >= 2 else 4  # 16-bit weights are kept, and quantized ones expanded


def _quantized_share(shape: ModelConfig) -> float:
    """Quantized safetensors usually leave the embedding and the head as they were."""
    tables = 1 if shape.tie_word_embeddings or shape.pooler else 2
    return 1 - tables * shape.vocab_size * shape.hidden_size / shape.count_weights(WHOLE_MODEL)
