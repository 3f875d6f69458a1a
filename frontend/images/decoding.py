"""Decodes an image's file into the RGB pixels that a person would see, and resizes those.

A photo takes a third of a second, so both are done in pieces, between which bulk work gives way.
"""

import io
from collections.abc import Iterator

from PIL import Image, ImageOps, UnidentifiedImageError

from camshaft.errors import InvalidRequestError
from camshaft.frontend.service.slow_work import give_way

MAX_PIXELS = 1 << 26  # a photo of 50 megapixels fits. Decoding takes up to 12 bytes for each
# Pillow reads dozens more, some of them by running other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
_TOO_LARGE = f"is over the limit of {MAX_PIXELS} pixels. Scale it down."
_STRIP_PIXELS = 1 << 18


class _PacedFile(io.BytesIO):
    """Pillow decodes a JPEG or a PNG as it reads it, 64 kB at a time."""

    def read(self, size: int | None = -1) -> bytes:
        give_way()
        return super().read(size)


def decode(source: bytes | Image.Image) -> Image.Image:
    """Turn it as its EXIF data says, and lay it on white. An animation gives its first frame."""
    try:
        image = (
            Image.open(_PacedFile(source), formats=_FORMATS)
            if isinstance(source, bytes)
            else source
        )
        if not 0 < image.width * image.height <= MAX_PIXELS:  # so far only the header is read
            raise InvalidRequestError(f"Its size, {image.width} by {image.height}, {_TOO_LARGE}")
        if image is source:
            image = ImageOps.exif_transpose(image)  # a copy, since it is the caller's
        else:
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except InvalidRequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        problem = f"Its size {_TOO_LARGE}"
    except UnidentifiedImageError:
        problem = f"It is damaged, or in none of the formats {', '.join(_FORMATS)}."
        if isinstance(source, bytes) and source[4:10] in (b"ftyphe", b"ftypmi"):
            problem = "It is in HEIC, which isn't supported. Convert it to JPEG."
    except MemoryError:
        problem = "There isn't enough memory to decode it. Scale it down."
    except Exception as error:  # each of Pillow's decoders has errors of its own
        problem = f"It is damaged: {error}."
    raise InvalidRequestError(problem)


def resize(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    """Give the same pixels as `Image.resize`, which scales each row and then each column."""
    if image.height - height > 2 * max(image.width - width, 0):
        return image.resize((width, height), resample)  # here newer Pillows begin with the columns
    if width != image.width:
        result = Image.new(image.mode, (width, image.height))
        for top, bottom in _strips(image.height, max(image.width, width)):
            strip = image.crop((0, top, image.width, bottom))
            result.paste(strip.resize((width, strip.height), resample), (0, top))
        image = result
    if height != image.height:
        result = Image.new(image.mode, (width, height))
        for left, right in _strips(width, max(image.height, height)):
            strip = image.crop((left, 0, right, image.height))
            result.paste(strip.resize((strip.width, height), resample), (left, 0))
        image = result
    return image


def _strips(lines: int, line_pixels: int) -> Iterator[tuple[int, int]]:
    step = max(_STRIP_PIXELS // line_pixels, 1)
    for first in range(0, lines, step):
        give_way()
        yield first, min(first + step, lines)


def to_png(image: Image.Image) -> bytes:
    """Encode a caller's image without loss, for another process."""
    decode(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip at 255
        image = image.convert("I").point(lambda value: value * (1 / 257) + 0.5).convert("L")
    if not image.has_transparency_data:
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    on_white = Image.new("RGB", image.size, "white")
    on_white.paste(image, mask=image)
    return on_white
