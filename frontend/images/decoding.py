"""Decodes an image's file into the RGB pixels that a person would see."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from camshaft.errors import InvalidRequestError

MAX_PIXELS = 1 << 26  # a photo of 50 megapixels fits. Decoding takes up to 12 bytes for each
# Pillow reads dozens more, some of them by running other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
_TOO_LARGE = f"is over the limit of {MAX_PIXELS} pixels. Scale it down."


def decode(source: bytes | Image.Image) -> Image.Image:
    """Turn it as its EXIF data says, and lay it on white. An animation gives its first frame."""
    try:
        image = (
            Image.open(io.BytesIO(source), formats=_FORMATS)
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
