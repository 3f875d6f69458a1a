"""Which part of a model each rank holds under tensor parallelism."""

import math
from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import ModelConfig
from camshaft.system.machine import usable_cores


class Shard(NamedTuple):
    heads: range
    kv_heads: range  # each serves the same number of the shard's query heads
    inner: range  # of the MLP's intermediate dimension
    vocabulary: range

    def count_weights(self, shape: ModelConfig) -> int:
        """The number of weights in its matrices. Norms and biases are too small to count."""
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * shape.head_dim
        mlp = (3 if shape.tensor_names.gate else 2) * len(self.inner)
        tables = (1 if shape.tie_word_embeddings else 2) * len(self.vocabulary)
        return shape.hidden_size * (shape.num_hidden_layers * (attention + mlp) + tables)


def shard_model(shape: ModelConfig, ranks: int) -> list[Shard]:
    most = min(shape.num_attention_heads, shape.intermediate_size, shape.vocab_size)
    if ranks > most:
        raise ConfigError(
            f"tensor_parallel_size is {ranks}, but the model has {shape.num_attention_heads} "
            f"attention heads and can be split at most {most} ways. Lower it."
        )
    all_kv = shape.num_key_value_heads
    group = shape.num_attention_heads // all_kv
    if ranks <= all_kv:
        attention = [(range(kv.start * group, kv.stop * group), kv) for kv in _split(all_kv, ranks)]
    else:  # several ranks each keep a copy of one KV head, and share out its queries
        attention = [
            (range(kv * group + part.start, kv * group + part.stop), range(kv, kv + 1))
            for kv, its_ranks in enumerate(_split(ranks, all_kv))
            for part in _split(group, len(its_ranks))
        ]
    rest = _split(shape.intermediate_size, ranks), _split(shape.vocab_size, ranks)
    return [Shard(*heads, *others) for heads, *others in zip(attention, *rest, strict=True)]


def threads_for(config: EngineConfig) -> int:
    """The threads of each CPU rank."""
    return config.num_threads or max(usable_cores() // config.tensor_parallel_size, 1)


def weight_bytes_by_rank(start: Start) -> list[int]:
    """The memory that each rank's weights take once loaded, the draft model's included."""
    config, totals = start.config, [0] * start.config.tensor_parallel_size
    for source in filter(None, [start.model, start.draft_model]):
        for rank, shard in enumerate(shard_model(source.shape, len(totals))):
            totals[rank] += int(shard.count_weights(source.shape) * _weight_size(config, source))
    return totals


def _weight_size(config: EngineConfig, source: ModelSource) -> float:
    """In bytes, and roughly."""
    is_wide = config.dtype in ("float32", "float")
    if config.backend == "cpu":
        stored = 4.0 if source.shape.dtype == "float32" else 2.0
        if tensors := (source.gguf_tensors or {}).values():
            stored = sum(t.size for t in tensors) / sum(math.prod(t.shape) for t in tensors)
        if config.quantization:
            return min(stored, 1)
        if not is_wide:
            return min(stored, 2)
        return stored if stored >= 2 else 4  # 16-bit weights are kept, and quantized ones expanded
    return 4 if is_wide or config.backend == "reference" else 2


def _split(total: int, parts: int) -> list[range]:
    return [range(total * n // parts, total * (n + 1) // parts) for n in range(parts)]
