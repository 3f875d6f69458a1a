"""Pictures have the sizes that transformers' processors give, and fit their towers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from camshaft.frontend.images import layouts

SIDES = st.integers(1, 4000) | st.integers(1, 40)


def sizes(layout, width, height):
    return [each.size for each in layout.cut(Image.new("1", (width, height))) if each != str(each)]


@settings(max_examples=60)
@given(SIDES, SIDES)
def test_qwen(width, height):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    layout = layouts.BoundedArea(token_pixels=32, resample=0, min_pixels=65536, max_pixels=100_000)
    if max(width, height) > 200 * min(width, height):
        with pytest.raises(ValueError, match="200 times"):
            sizes(layout, width, height)
        return
    [size] = sizes(layout, width, height)
    assert size[::-1] == smart_resize(height, width, 32, 65536, 100_000)
    assert size[0] * size[1] <= layout.max_tokens * 32**2


@settings(max_examples=60)
@given(SIDES, SIDES)
def test_gemma4(width, height):
    from transformers.models.gemma4 import image_processing_pil_gemma4 as theirs

    [size] = sizes(layouts.FixedArea(token_pixels=48, resample=0, max_tokens=280), width, height)
    assert size[::-1] == theirs.get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)


@settings(max_examples=60)
@given(SIDES, SIDES)
def test_smolvlm(width, height):
    from transformers import Idefics3ImageProcessorPil

    theirs = Idefics3ImageProcessorPil(
        size={"longest_edge": 256}, max_image_size={"longest_edge": 64}
    )
    layout = layouts.Tiles(token_pixels=8, resample=0, tile_side=64, longest_side=256, splits=True)
    count, _, _ = theirs.get_number_of_image_patches(height, width, {})
    assert sizes(layout, width, height) == [(64, 64)] * count
