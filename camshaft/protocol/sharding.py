"""Which part of a model each rank holds under tensor parallelism."""

from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.model_config import (
    AttentionConfig,
    DeltaRuleConfig,
    DenseConfig,
    ExpertsConfig,
    ModelConfig,
)
from camshaft.system.machine import usable_cores


class Shard(NamedTuple):
    rank: int
    ranks: int

    def part(self, total: int) -> range:
        """Of the vocabulary, an intermediate dimension, or a recurrent mixer's value heads."""
        return range(total * self.rank // self.ranks, total * (self.rank + 1) // self.ranks)

    def heads(self, attention: AttentionConfig) -> tuple[range, range]:
        """Its query heads and its KV heads, each of which serves the same number of the former."""
        all_kv = attention.num_key_value_heads
        group = attention.num_attention_heads // all_kv
        if self.ranks <= all_kv:
            kv = self.part(all_kv)
            return range(kv.start * group, kv.stop * group), kv
        # Several ranks each keep a copy of one KV head, and share out its queries.
        ranks_of = [Shard(head, all_kv).part(self.ranks) for head in range(all_kv)]
        head, peers = next(pair for pair in enumerate(ranks_of) if self.rank in pair[1])
        queries = Shard(self.rank - peers.start, len(peers)).part(group)
        first = head * group
        return range(first + queries.start, first + queries.stop), range(head, head + 1)

    def count_weights(self, shape: ModelConfig) -> int:
        """The number of weights in its matrices. Norms and biases are too small to count."""
        vocabulary = len(self.part(shape.vocab_size))
        inputs = len(shape.layers) * shape.hidden_size_per_layer_input
        has_head = not (shape.tie_word_embeddings or shape.pooler)
        vectors = (2 if has_head else 1) * vocabulary + 3 * inputs
        for layer in shape.layers:
            vectors += self._mixer_vectors(layer.mixer)
            vectors += (3 if shape.tensor_names.gate else 2) * self._inner_size(layer.feed_forward)
        return shape.hidden_size * vectors + vocabulary * inputs

    def _mixer_vectors(self, mixer: AttentionConfig | DeltaRuleConfig) -> int:
        """Its matrices' rows or columns of `hidden_size` weights."""
        if isinstance(mixer, DeltaRuleConfig):
            values = self.part(mixer.linear_num_value_heads)
            keys = len(set(map(mixer.key_head_of, values))) * mixer.linear_key_head_dim
            return 2 * keys + 3 * len(values) * mixer.linear_value_head_dim
        heads, kv_heads = map(len, self.heads(mixer))
        own_kv = 2 * kv_heads if mixer.kv_layer is None else 0
        return ((3 if mixer.has_output_gate else 2) * heads + own_kv) * mixer.head_dim

    def _inner_size(self, feed_forward: DenseConfig | ExpertsConfig) -> int:
        if isinstance(feed_forward, DenseConfig):
            return len(self.part(feed_forward.intermediate_size))
        routed = feed_forward.num_experts * len(self.part(feed_forward.moe_intermediate_size))
        return routed + (self._inner_size(feed_forward.shared) if feed_forward.shared else 0)


def check_ranks(shape: ModelConfig, ranks: int) -> None:
    sizes = {(shape.vocab_size, "tokens in its vocabulary")}
    for layer in shape.layers:
        mixer, feed_forward = layer.mixer, layer.feed_forward
        if isinstance(mixer, AttentionConfig):
            sizes.add((mixer.num_attention_heads, "attention heads"))
        else:
            sizes.add((mixer.linear_num_value_heads, "recurrent heads"))
        if isinstance(feed_forward, DenseConfig):
            sizes.add((feed_forward.intermediate_size, "intermediate values"))
        else:
            sizes.add((feed_forward.moe_intermediate_size, "intermediate values"))
    most, what = min(sizes)
    if ranks > most:
        raise ConfigError(
            f"tensor_parallel_size is {ranks}, but the model has {most} {what} and can be split "
            f"at most {most} ways. Lower it."
        )


def threads_for(config: EngineConfig) -> int:
    """The threads of each CPU rank."""
    return config.num_threads or max(usable_cores() // config.tensor_parallel_size, 1)
