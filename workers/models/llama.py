"""The Llama architecture."""

from camshaft.model_config import ModelConfig
from camshaft.workers.backends.interface import Ops, Rows
from camshaft.workers.checkpoint import Checkpoint, Weight, stack
from camshaft.workers.models.rotary import rotary_frequencies


class Layer:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops, prefix: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim

        def norm(name: str) -> Weight:
            return checkpoint.read(f"{prefix}.{name}.weight", hidden)

        def projections(block: str, inputs: int, **outputs: int) -> tuple[Weight, Weight | None]:
            sizes = {f"{prefix}.{block}.{name}": size for name, size in outputs.items()}
            weight = stack([checkpoint.read(f"{n}.weight", sizes[n], inputs) for n in sizes])
            if not (config.mlp_bias if block == "mlp" else config.attention_bias):
                return weight, None
            return weight, stack([checkpoint.read(f"{n}.bias", sizes[n]) for n in sizes])

        self.attention_norm = ops.load_parameter(norm("input_layernorm"))
        self.qkv = ops.load_matrix(
            *projections("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        )
        self.out = ops.load_matrix(*projections("self_attn", queries, o_proj=hidden))
        self.mlp_norm = ops.load_parameter(norm("post_attention_layernorm"))
        self.gate_up = ops.load_gated_matrix(
            *projections("mlp", hidden, gate_proj=inner, up_proj=inner)
        )
        self.down = ops.load_matrix(*projections("mlp", inner, down_proj=hidden))


class Llama:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops) -> None:
        self.ops = ops
        self.epsilon = config.rms_norm_eps
        table_shape = config.vocab_size, config.hidden_size
        self.embedding = ops.load_matrix(checkpoint.read("model.embed_tokens.weight", *table_shape))
        self.head = self.embedding
        if not config.tie_word_embeddings:
            self.head = ops.load_matrix(checkpoint.read("lm_head.weight", *table_shape))
        self.frequencies = ops.load_parameter(rotary_frequencies(config.rotary, config.head_dim))
        self.layers = [
            Layer(config, checkpoint, ops, f"model.layers.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self.norm = ops.load_parameter(checkpoint.read("model.norm.weight", config.hidden_size))

    def forward(self) -> Rows:
        ops = self.ops
        hidden = ops.embed(self.embedding)
        angles = ops.rotary_angles(self.frequencies)
        for index, layer in enumerate(self.layers):
            normed = ops.rms_norm(hidden, layer.attention_norm, self.epsilon)
            attended = ops.attend(ops.linear(normed, layer.qkv), angles, index)
            if layer is self.layers[-1]:  # every row's KV is stored: the others' work is done
                hidden, attended = ops.keep_output_rows(hidden), ops.keep_output_rows(attended)
            hidden = ops.add_linear(hidden, attended, layer.out)
            normed = ops.rms_norm(hidden, layer.mlp_norm, self.epsilon)
            hidden = ops.add_linear(
                hidden, ops.silu_gated_linear(normed, layer.gate_up), layer.down
            )
        return ops.rms_norm(hidden, self.norm, self.epsilon)
