"""An image is read as a person sees it, or refused with the cause."""

import asyncio
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from camshaft import InvalidRequestError
from camshaft.config import build_config
from camshaft.frontend.images.decoding import decode, resize, to_png
from camshaft.frontend.service.interface import Urgency
from camshaft.frontend.service.slow_work import SlowWork, estimate_cost
from tests.support.vision_models import random_image, to_bytes

IMAGE = random_image(64, 48)


def rotated_photo():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    return to_bytes(IMAGE.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)


def half_clear():
    image = Image.new("RGBA", (64, 48), (0, 0, 0, 0))
    image.paste(IMAGE.crop((0, 0, 32, 48)))
    return image


def claiming(width, height):
    """A valid PNG header, with next to no data."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    small = to_bytes(IMAGE)
    return small[:12] + header + zlib.crc32(header).to_bytes(4) + small[33:]


HALF_WHITE = Image.new("RGB", (64, 48), "white")
HALF_WHITE.paste(IMAGE.crop((0, 0, 32, 48)))
GREY = IMAGE.convert("L")
FEW_COLOURS = IMAGE.quantize(64)
CASES = {
    "rotated": (rotated_photo(), IMAGE),
    "transparent": (to_bytes(half_clear()), HALF_WHITE),
    "transparent WebP": (to_bytes(half_clear(), "WEBP", lossless=True), HALF_WHITE),
    "a clear colour": (
        to_bytes(Image.new("P", (4, 4)), transparency=0),
        Image.new("L", (4, 4), 255),
    ),
    "CMYK": (to_bytes(IMAGE.convert("CMYK"), "JPEG", quality=98), IMAGE),
    "16 bits": (to_bytes(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
    "animated": (to_bytes(FEW_COLOURS, "GIF", save_all=True, append_images=[GREY]), FEW_COLOURS),
    "BMP": (to_bytes(IMAGE, "BMP"), IMAGE),
    "TIFF": (to_bytes(IMAGE, "TIFF"), IMAGE),
}


@pytest.mark.parametrize("case", CASES)
def test_as_a_person_sees_it_by_every_route(case):
    data, expected = CASES[case]
    opened = Image.open(io.BytesIO(data))
    for source in (data, opened, to_png(opened)):
        error = np.asarray(decode(source), int) - np.asarray(expected.convert("RGB"))
        assert np.abs(error).max() <= 6


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (claiming(40_000, 25_000), "over the limit of 67108864 pixels"),
        (claiming(10_000, 10_000), "10000 by 10000"),
        (to_bytes(IMAGE)[:900], "damaged"),
        (to_bytes(IMAGE, "JPEG")[:800], "damaged"),
        (b"", "none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of the formats"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        decode(data)


@pytest.mark.filterwarnings("ignore")
def test_random_damage_is_decoded_or_refused():
    rng, refused = random.Random(0), 0
    for data, _ in [*CASES.values()] * 30:
        damaged = bytearray(data)
        for _ in range(3):
            damaged[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            assert decode(bytes(damaged)).mode == "RGB"
        except InvalidRequestError:
            refused += 1
    assert 50 < refused < 270


def test_resizing_in_strips_gives_pillows_pixels():
    chance = random.Random(1)
    for _ in range(40):
        size, new_size = ((chance.randint(1, 1000), chance.randint(1, 1000)) for _ in range(2))
        image = Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1]))
        resample = chance.choice([Image.NEAREST, Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
        assert resize(image, *new_size, resample) == image.resize(new_size, resample)


@pytest.mark.parametrize(
    ("priority", "has_urgent_work", "gives_way"),
    [(10, True, True), (10, False, False), (0, True, False)],
)
def test_a_bulk_photo_pauses_again_and_again_for_urgent_work(
    monkeypatch, priority, has_urgent_work, gives_way
):
    noise = Image.frombytes("RGB", (1600, 1200), random.Random(1).randbytes(3 * 1600 * 1200))
    slow_work = SlowWork(build_config({"model": "m"}))
    slow_work.rivals += [lambda: False, lambda: has_urgent_work]
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    for work in [decode, to_bytes(noise, "JPEG")], [resize, noise, 800, 600, Image.LANCZOS]:
        pauses.clear()
        asyncio.run(slow_work.run(Urgency(priority), estimate_cost(images=1), *work))
        assert len(pauses) > 8 if gives_way else not pauses
