"""Cuts a picture into patches, and embeds them with their places in it.

Patches are numbered token by token, and row by row within a token. So a token's are adjacent.
"""

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.messages import Picture
from camshaft.protocol.tower_config import TowerConfig
from camshaft.workers.backends.batch import Ints, Vectors
from camshaft.workers.backends.interface import Rows
from camshaft.workers.models.loader import Loader


class PatchEmbedding:
    def __init__(self, load: Loader, config: TowerConfig) -> None:
        self._ops = load.ops
        self._config = config
        self._values = 3 * config.patch_size**2
        self._width = width = load.shape.hidden_size
        # Every frame of a still image is the same, so one matrix does the work of all.
        by_frame = [
            load.floats(name, *config.patch_matrix_shape).reshape(width, 3, -1, self._values // 3)
            for name in config.patch_matrices
        ]
        weights = np.concatenate(by_frame, axis=2).sum(2).reshape(width, -1)
        bias = load.floats(config.patch_bias, width) if config.patch_bias else None
        self._matrix = load.ops.load_matrix([weights], bias)
        self._pixel_norm = load.norm_if_any(config.pixel_norm, self._values)
        self._norm = load.norm_if_any(load.names.embedding_norm)

        side = config.positions_on_a_side
        if config.positions_layout == "grid":
            self._positions = load.floats(config.positions, side**2, width).reshape(side, side, -1)
        elif config.positions_layout == "axis, index":
            table = load.floats(config.positions, 2, side, width).reshape(2, side, -1)
            self._positions = table[:, : config.max_tokens * config.merge_size].copy()
        else:
            table = load.floats(config.positions, side, 2, width).reshape(side, 2, -1)
            self._positions = table.swapaxes(0, 1)

    def coordinates(self, picture: Picture) -> Ints:
        """Each patch's time, which is 0, its y and its x."""
        merge = self._config.merge_size
        row, column, y, x = np.indices((picture.rows, picture.columns, merge, merge), np.int32)
        return np.stack([0 * y, row * merge + y, column * merge + x], axis=-1).reshape(-1, 3)

    def lay_out(self, picture: Picture, pixels: bytearray, coordinates: Ints) -> Vectors:
        """The input of `forward` for some patches: their values, and their places' embeddings."""
        config = self._config
        size = config.patch_size
        grid = picture.rows * config.merge_size, picture.columns * config.merge_size
        _, ys, xs = coordinates.T
        patches = np.frombuffer(pixels, np.uint8).reshape(grid[0], size, -1, size, 3)[ys, :, xs]
        mean, deviation = np.array([config.pixel_mean, config.pixel_deviation], np.float32)
        values = (patches / np.float32(255) - mean) / deviation
        values = values.transpose(0, 3, 1, 2) if config.channels_first else values
        return np.hstack([values.reshape(len(ys), -1), self._embed_places(ys, xs, grid)])

    def forward(self) -> Rows:
        ops = self._ops
        x = ops.given(0, self._values)
        x = ops.linear(ops.normalize(x, self._pixel_norm) if self._pixel_norm else x, self._matrix)
        return ops.overlay(ops.normalize(x, self._norm) if self._norm else x, self._values, True)

    def _embed_places(self, ys: Ints, xs: Ints, grid: tuple[int, int]) -> Vectors:
        table = self._positions
        if self._config.positions_layout != "grid":
            return np.asarray(table[0, xs] + table[1, ys])
        if grid == table.shape[:2]:
            return np.asarray(table[ys, xs])
        return np.asarray(
            sum(
                table[y, x] * (y_weight * x_weight)[:, None]
                for y, y_weight in _neighbours(ys, grid[0], len(table))
                for x, x_weight in _neighbours(xs, grid[1], len(table))
            )
        )


def _neighbours(places: Ints, length: int, side: int) -> list[tuple[Ints, NDArray[np.float32]]]:
    """Two indexes into a table and their weights, if its ends are stretched over `length`."""
    exact = places * (side - 1) / max(length - 1, 1)
    low = exact.astype(np.int32)
    weight = (exact - low).astype(np.float32)
    return [(low, 1 - weight), (np.minimum(low + 1, side - 1), weight)]
