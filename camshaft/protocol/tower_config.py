"""The parts of a vision model that a `ModelConfig` has no other field for.

The frontend cuts an image into *pictures*: rectangles of pixels, each of which fills one span of a
prompt's tokens. A *tower* is the encoder that turns a picture's square *patches* into *features*,
which take the place of those tokens' embeddings. It is a model of its own, whose layers are
described like any other's.
"""

from typing import Annotated, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(ge=1)]
NormKind = Literal["rms", "rms_plus_one", "layer", "layer_without_bias"]


class MergerConfig(msgspec.Struct, kw_only=True, frozen=True):
    """Turns the hidden states of one token's patches into features."""

    matrices: tuple[str, ...]  # one, or two with a GELU between them
    has_bias: bool = False
    is_transposed: bool = False  # they are stored [inputs, outputs]
    norm_kind: NormKind | None = None  # of a norm before the matrices
    norm: str | None = None  # its name. Without one, it is an RMS norm that has no weights
    epsilon: float = 1e-6
    after_layer: int | None = None  # None: after the tower's final norm


class TowerConfig(msgspec.Struct, kw_only=True, frozen=True):
    """What comes before and after a tower's layers. Tensors are given by their full names."""

    patch_size: Size  # in pixels
    merge_size: Size  # a token is a square of so many patches on a side
    max_tokens: Size  # of one picture
    outputs: Size  # the language model's hidden size
    pixel_mean: tuple[float, float, float]  # of red, green and blue, from 0 to 1
    pixel_deviation: tuple[float, float, float]

    pixel_norm: str | None = None
    patch_matrices: tuple[str, ...]  # several are for the frames of a video, and are added up
    patch_matrix_shape: tuple[Size, ...]  # as they are stored
    patch_bias: str | None = None
    channels_first: bool = True  # a patch is [channel, y, x], and otherwise [y, x, channel]

    # A square grid of embeddings that is stretched over the picture, or one for each x and each y
    positions: str
    positions_layout: Literal["grid", "axis, index", "index, axis"] = "grid"
    positions_on_a_side: Size
    rotates_by_halves: bool = False  # each half of a head has the rotary pairs of one axis

    averages: bool = False  # a token's patches are averaged, and otherwise concatenated
    average_scale: float = 1.0
    standardizer: str | None = None  # the prefix of a bias to subtract then, and of a scale
    # The first one's features replace the embeddings. Each other's are added after one layer.
    mergers: tuple[MergerConfig, ...]

    @property
    def token_pixels(self) -> int:
        """The side of the square of pixels that makes one token."""
        return self.patch_size * self.merge_size

    def count_weights(self, hidden_size: int) -> int:
        merged = hidden_size * (1 if self.averages else self.merge_size**2)
        outputs = sum(self.outputs + merged * (len(each.matrices) - 1) for each in self.mergers)
        return merged * outputs + 3 * self.patch_size**2 * hidden_size


class PictureConfig(msgspec.Struct, kw_only=True, frozen=True):
    """How a language model takes a tower's features."""

    added_layers: int = 0  # further features are added after so many first layers: "DeepStack"
    # The layers in which a picture's tokens see all of the picture, and not only earlier tokens
    sees_ahead_in: Literal["none", "windowed", "all"] = "none"
    stand_in_token: int | None = None  # whose per-layer embeddings a picture's tokens get
