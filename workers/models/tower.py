"""A vision tower, as a list of stages that can each be run for any part of a picture.

A patch attends to all others, so a whole picture can't go through the layers in chunks, as a prompt
does. But one layer can: first every chunk stores its keys and values, and then every chunk attends.
Stages read their input with `Ops.given`. `running/picture_encoding.py` keeps it between them.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from camshaft.errors import ModelError
from camshaft.protocol.model_config import AttentionConfig, DenseConfig, LayerConfig
from camshaft.protocol.tower_config import MergerConfig, TowerConfig
from camshaft.workers.backends.interface import (
    Attention,
    Matrix,
    Norm,
    Parameter,
    Part,
    Rows,
    Stage,
)
from camshaft.workers.models.feed_forwards import ACTIVATIONS
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.mixers import find_qkv
from camshaft.workers.models.patches import PatchEmbedding
from camshaft.workers.models.residual import Residual
from camshaft.workers.models.rotary import Rotary


class TowerStage(NamedTuple):
    # "embed" reads patches, "store" writes only KV, "update" rewrites the hidden states, and
    # "merge" turns them into features, with a row for each token.
    kind: Literal["embed", "store", "update", "merge"]
    run: Stage
    merger: int = 0  # its index in `TowerConfig.mergers`


class Tower:
    def __init__(self, load: Loader) -> None:
        shape = load.shape
        assert shape.tower
        ops = load.ops
        self.config = shape.tower
        self.patches = PatchEmbedding(load, self.config)
        self.merged_width = shape.hidden_size
        if not self.config.averages:
            self.merged_width *= self.config.merge_size**2
        self._standardizer = None
        if prefix := self.config.standardizer:
            self._standardizer = [
                ops.load_parameter(load.floats(f"{prefix}_{name}", shape.hidden_size))
                for name in ("bias", "scale")
            ]

        def mergers_after(layer: int | None) -> list[TowerStage]:
            return [
                TowerStage("merge", _Merger(each, load, self.merged_width).forward, index)
                for index, each in enumerate(self.config.mergers)
                if each.after_layer == layer
            ]

        rotary = Rotary(ops)
        self.stages = [TowerStage("embed", self.patches.forward)]
        for index, config in enumerate(shape.layers):
            layer = _Layer(config, load.for_layer(index), index, rotary)
            self.stages += [TowerStage("store", layer.store), TowerStage("update", layer.update)]
            self.stages += mergers_after(index)
        if norm := load.norm_if_any(load.names.final_norm):
            self.stages.append(
                TowerStage("update", lambda: ops.normalize(ops.given(0, shape.hidden_size), norm))
            )
        self.stages += mergers_after(None)

    def merge(self, hidden: Rows) -> Rows:
        """Turn the kept hidden states of whole tokens into a merger's input, one row for each."""
        if not self.config.averages:
            return hidden.reshape(-1, self.merged_width)
        by_token = hidden.reshape(-1, self.config.merge_size**2, self.merged_width)
        # A library's mean may choose the order of its sum by the number of tokens.
        total = sum(by_token[:, patch] for patch in range(by_token.shape[1]))
        merged = total * (self.config.average_scale / by_token.shape[1])
        if self._standardizer:
            merged = (merged - self._standardizer[0]) * self._standardizer[1]
        return merged


class _Clipping:
    """The bounds that the smaller Gemma 4s put on the input and the outputs of a fused matrix."""

    def __init__(self, load: Loader, inputs: int, outputs: Sequence[tuple[str, int]]) -> None:
        self._ops = load.ops
        self._bounds: dict[str, list[Parameter]] = {}
        names = [name.removesuffix(".linear") for name, _ in outputs]
        self.exists = load.has(f"{names[0]}.input_min")
        for side in ("input", "output") if self.exists else ():
            ends = [
                np.concatenate([load.floats(f"{name}.{side}_{end}", 1) for name in names])
                for end in ("min", "max")
            ]
            if side == "output":
                ends = [each.repeat([size for _, size in outputs]) for each in ends]
            elif any((each != each[0]).any() for each in ends):
                raise ModelError(
                    f"The vision tower clips the inputs of {' and '.join(names)} differently, "
                    "which isn't supported. Set language_model_only."
                )
            else:
                ends = [each[:1].repeat(inputs) for each in ends]
            self._bounds[side] = list(map(load.ops.load_parameter, ends))

    def clip(self, x: Rows, side: Literal["input", "output"]) -> Rows:
        return self._ops.clamp(x, *self._bounds[side]) if self.exists else x


class _ColumnParallel:
    def __init__(self, load: Loader, parts: list[Part], has_bias: bool) -> None:
        self._ops = load.ops
        self.matrix = load.column_parallel(parts, has_bias)
        sizes = [(name, len(rows)) for name, _, rows in parts]
        self.clipping = _Clipping(load, load.shape.hidden_size, sizes)

    def multiply(self, x: Rows) -> Rows:
        clip = self.clipping.clip
        return clip(self._ops.linear(clip(x, "input"), self.matrix), "output")


class _RowParallel:
    def __init__(
        self, load: Loader, name: str, inputs: int, part: range, has_bias: bool, norm: str | None
    ) -> None:
        self._ops = load.ops
        self._matrix = load.row_parallel(name, inputs, part, has_bias)
        self._clipping = _Clipping(load, len(part), [(name, load.shape.hidden_size)])
        self._residual = Residual(load, norm)

    def add_to(self, hidden: Rows, x: Rows) -> Rows:
        if not self._clipping.exists:
            return self._residual.add_linear(hidden, x, self._matrix)
        clip = self._clipping.clip
        result = self._ops.sum_over_ranks(self._ops.linear(clip(x, "input"), self._matrix))
        return self._residual.add(hidden, clip(result, "output"))


class _Layer:
    def __init__(self, config: LayerConfig, load: Loader, index: int, rotary: Rotary) -> None:
        mixer, mlp = config.mixer, config.feed_forward
        assert isinstance(mixer, AttentionConfig) and isinstance(mlp, DenseConfig)
        self._ops = load.ops
        self._shape = shape = load.shape
        self._rotary = rotary
        self._rotary_kind = mixer.rotary, mixer.head_dim
        names = load.names
        dim = mixer.head_dim
        heads, kv_heads = mixer.heads(load.shard)

        # Kernels rotate a head's first half with its second, so other pairs are moved there.
        order = np.arange(dim)
        if shape.tower and shape.tower.rotates_by_halves:
            order = order.reshape(2, 2, -1).swapaxes(0, 1).ravel()

        def reordered(part: Part) -> Part:
            name, size, rows = part
            return name, size, np.array(rows).reshape(-1, dim)[:, order].ravel()

        def head_norm(name: str | None) -> Norm | None:
            return load.rms_norm(load.floats(f"{name}.weight", dim)[order]) if name else None

        query, key, value = find_qkv(mixer, names.qkv, heads, kv_heads)
        self._norm = load.norm(names.mixer_norm)
        self._query = _ColumnParallel(load, [reordered(query)], shape.qkv_bias)
        self._kv = _ColumnParallel(load, [reordered(key), value], shape.qkv_bias)
        self._attention = Attention(
            layer=index,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_dim=dim,
            scale=mixer.query_scale or dim**-0.5,
            query_norm=head_norm(names.query_norm),
            key_norm=head_norm(names.key_norm),
            normalizes_values=mixer.normalizes_values,
        )
        self._output = _RowParallel(
            load,
            names.attention_output,
            mixer.num_attention_heads * dim,
            range(heads.start * dim, heads.stop * dim),
            shape.attention_output_bias,
            names.mixer_output_norm,
        )

        size = mlp.intermediate_size
        inner = load.shard.part(size)
        parts: list[Part] = [(name, size, inner) for name in (names.gate, names.up) if name]
        self._mlp_norm = load.norm(names.feed_forward_norm)
        self._up = _ColumnParallel(load, parts, shape.mlp_bias)
        self._down = _RowParallel(
            load, names.down, size, inner, shape.mlp_bias, names.feed_forward_output_norm
        )

    def store(self) -> Rows:
        ops = self._ops
        x = ops.normalize(ops.given(0, self._shape.hidden_size), self._norm)
        return self._attend(self._kv.multiply(x), self._attention._replace(heads=0))

    def update(self) -> Rows:
        ops = self._ops
        hidden = ops.given(0, self._shape.hidden_size)
        queries = self._query.multiply(ops.normalize(hidden, self._norm))
        attended = self._attend(queries, self._attention._replace(stores_kv=False))
        hidden = self._output.add_to(hidden, attended)
        x = ops.normalize(hidden, self._mlp_norm)
        activation = ACTIVATIONS[self._shape.activation]
        if self._shape.tensor_names.gate:
            return self._down.add_to(hidden, ops.gate(self._up.multiply(x), activation))
        return self._down.add_to(hidden, ops.activated_linear(x, self._up.matrix, activation))

    def _attend(self, projected: Rows, attention: Attention) -> Rows:
        return self._ops.attend(projected, self._rotary.angles().get(self._rotary_kind), attention)


class _Merger:
    """Every rank has all of its weights."""

    def __init__(self, config: MergerConfig, load: Loader, width: int) -> None:
        tower: TowerConfig = load.shape.tower  # type: ignore[assignment]
        self._ops = load.ops
        self._width = width
        self._norm = None
        if config.norm:
            self._norm = load.norm(config.norm, width, kind=config.norm_kind)
        elif config.norm_kind:
            self._norm = load.rms_norm(np.ones(width))
        self._norm = self._norm and self._norm._replace(epsilon=config.epsilon)

        def matrix(name: str, outputs: int) -> Matrix:
            if config.is_transposed:
                weights = load.floats(f"{name}.weight", width, outputs)
                return load.ops.load_matrix([np.ascontiguousarray(weights.T)])
            return load.replicated_matrix(name, outputs, width, config.has_bias)

        self._inner = [matrix(name, width) for name in config.matrices[:-1]]
        self._output = matrix(config.matrices[-1], tower.outputs)

    def forward(self) -> Rows:
        ops = self._ops
        x = ops.given(0, self._width)
        x = ops.normalize(x, self._norm) if self._norm else x
        for matrix in self._inner:
            x = ops.activated_linear(x, matrix, ACTIVATIONS["gelu"])
        return ops.linear(x, self._output)
