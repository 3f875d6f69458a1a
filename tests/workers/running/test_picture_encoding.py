import numpy as np
import pytest

from camshaft.config import build_config
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import Picture
from camshaft.protocol.signals import INTERRUPTED
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.picture_encoding import Encoding, PictureEncoder
from tests.support.vision_models import save_vision_model


@pytest.mark.parametrize(("family", "side"), [("qwen3_vl", 10), ("gemma4 that sees ahead", 12)])
def test_slices_interruptions_and_other_pictures_change_no_bit(family, side, tmp_path):
    start = find_model(build_config({"model": save_vision_model(tmp_path, family)})).start
    encoder, interruptions = PictureEncoder(start, Communicator()), Interruptions()
    random = np.random.default_rng(0)
    pixels = [random.bytes(3 * 5 * 11 * side**2) for _ in range(2)]

    def begin(number):
        return Encoding(Picture(0, 5, 11, b"", b""), bytearray(pixels[number]))

    whole = [encoder.advance(begin(number), 60, 1, interruptions, None) for number in range(2)]
    assert not np.array_equal(*whole)

    sliced, steps = begin(0), 1
    while (features := encoder.advance(sliced, 0, steps := steps + 1, interruptions, None)) is None:
        if steps in (9, 14, 22, 32):  # a more urgent picture takes the tower's KV
            assert np.array_equal(
                encoder.advance(begin(1), 60, steps, interruptions, None), whole[1]
            )
        if steps % 5 == 0:
            interruptions.signals[INTERRUPTED] = steps + 1
    assert steps > 35 and np.array_equal(features, whole[0])
