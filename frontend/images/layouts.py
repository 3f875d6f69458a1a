"""How each family resizes an image, cuts it into pictures, and marks those in the prompt.

Sizes must be exactly those of the model's own processor, down to how it rounds.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from camshaft.errors import InvalidRequestError

if TYPE_CHECKING:
    from PIL.Image import Image

TEXT_ONLY = "This model reads only text."  # in place of a layout
_MAX_ASPECT_RATIO = 200
_LONGEST_TILED_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    placeholder: ClassVar[str]  # what a chat template writes for an image, and `cut` replaces
    around_placeholder: ClassVar[tuple[str, str]] = "", ""  # what the template writes besides
    picture_token: ClassVar[str]  # a picture's span is filled with this

    token_pixels: int  # the side of a token's square
    resample: int  # one of Pillow's filters
    is_indivisible: bool = False  # see `Picture`

    @property
    def marker(self) -> str:
        return self.placeholder.join(self.around_placeholder)

    @abstractmethod
    def cut(self, image: "Image") -> "list[str | Image]":
        """Return the texts and the pictures that stand for an image."""

    def _resize(self, image: "Image", width: int, height: int) -> "Image":
        from camshaft.frontend.images.decoding import resize  # Pillow is slow to import

        return resize(image, width, height, self.resample)


@dataclass(frozen=True, kw_only=True)
class Tiles(Layout):
    """SmolVLM: square tiles of the image, row by row, and then all of it as one more."""

    placeholder = picture_token = "<image>"
    tile_side: int
    longest_side: int
    splits: bool

    def cut(self, image: "Image") -> "list[str | Image]":
        side = self.tile_side
        fence = "<fake_token_around_image>"
        image = self._resize(image, *self._first_size(*image.size))
        if self.splits:
            long = math.ceil(max(image.size) / side) * side
            short = max(math.ceil(_shorter_side(long, *image.size) / side), 1) * side
            is_wide = image.width >= image.height
            image = self._resize(image, *((long, short) if is_wide else (short, long)))
        pieces: list[str | Image] = []
        if self.splits and max(image.size) > side:
            for row in range(image.height // side):
                for column in range(image.width // side):
                    label = f"{fence}<row_{row + 1}_col_{column + 1}>"
                    pieces += [label, self._crop(image, column * side, row * side)]
                pieces.append("\n")
            pieces.append("\n")
        whole = self._crop(self._resize(image, side, side), 0, 0)
        return [*pieces, f"{fence}<global-img>", whole, fence]

    def _first_size(self, width: int, height: int) -> tuple[int, int]:
        long = min(self.longest_side, _LONGEST_TILED_SIDE)
        short = _shorter_side(long, width, height)
        short = max(short + short % 2, 1)
        return (long, short) if width >= height else (short, long)

    def _crop(self, image: "Image", left: int, top: int) -> "Image":
        side = self.tile_side - self.tile_side % self.token_pixels  # the tower reads no more
        return image.crop((left, top, left + side, top + side))


def _shorter_side(long: int, width: int, height: int) -> int:
    return int(long / (width / height) if width >= height else long * (width / height))


@dataclass(frozen=True, kw_only=True)
class Square(Layout):
    """Gemma 3: the image is stretched to one square."""

    placeholder = "<start_of_image>"
    picture_token = "<image_soft_token>"
    side: int

    def cut(self, image: "Image") -> "list[str | Image]":
        square = self._resize(image, self.side, self.side)
        return ["\n\n<start_of_image>", square, "<end_of_image>\n\n"]


@dataclass(frozen=True, kw_only=True)
class FixedArea(Layout):
    """Gemma 4: the image keeps its shape, and is scaled up or down to a number of tokens."""

    placeholder = picture_token = "<|image|>"
    max_tokens: int

    def cut(self, image: "Image") -> "list[str | Image]":
        unit = self.token_pixels
        factor = math.sqrt(self.max_tokens * unit**2 / (image.width * image.height))
        columns, rows = (math.floor(factor * side / unit) for side in image.size)
        if not (columns and rows):
            length = min(max(image.size) // min(image.size), self.max_tokens)
            columns, rows = (length, 1) if columns else (1, length)
        return ["<|image>", self._resize(image, columns * unit, rows * unit), "<image|>"]


@dataclass(frozen=True, kw_only=True)
class BoundedArea(Layout):
    """Qwen: the image keeps about its size, unless it has too few or too many pixels."""

    placeholder = picture_token = "<|image_pad|>"
    around_placeholder = "<|vision_start|>", "<|vision_end|>"
    min_pixels: int
    max_pixels: int

    @property
    def max_tokens(self) -> int:
        """The most that `cut` gives. Rounding a side up, at least to 1, can exceed `max_pixels`."""
        fewest, most = (each / self.token_pixels**2 for each in (self.min_pixels, self.max_pixels))
        rounded_up = fewest + 2 * math.sqrt(fewest * _MAX_ASPECT_RATIO) + 1
        return math.ceil(max(most, math.sqrt(most * _MAX_ASPECT_RATIO), rounded_up))

    def cut(self, image: "Image") -> "list[str | Image]":
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            problem = f"One side is over {_MAX_ASPECT_RATIO} times the other, the model's limit."
            raise InvalidRequestError(problem)
        unit = self.token_pixels
        area = image.width * image.height
        columns, rows = (round(side / unit) for side in image.size)
        if columns * rows * unit**2 > self.max_pixels:
            excess = math.sqrt(area / self.max_pixels)
            columns, rows = (max(math.floor(side / excess / unit), 1) for side in image.size)
        elif columns * rows * unit**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / area)
            columns, rows = (math.ceil(side * growth / unit) for side in image.size)
        return [self._resize(image, columns * unit, rows * unit)]
