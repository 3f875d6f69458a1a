"""A GGUF header is read as llama.cpp's own package reads it, and a damaged one is refused."""

import contextlib
import struct
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from camshaft import ModelError
from camshaft.frontend.model.gguf.container import read_container
from camshaft.workers.weights.safetensors_files import SafetensorsCheckpoint
from tests.frontend.model.gguf.test_files import find
from tests.support.gguf_models import random_blocks, save_quantized_model, write_gguf
from tests.support.processes import CHECKOUT, run

LIMITED_START = """
import resource, sys
from camshaft import LLM, ModelError
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
try:
    LLM(sys.argv[1])
except ModelError as error:
    print(error)
"""


def flip(path, bit):
    with path.open("r+b") as file:
        file.seek(bit // 8)
        [byte] = file.read(1)
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


def after(path, text):
    return path.read_bytes().index(text.encode()) + len(text)


@pytest.fixture
def small(tmp_path):
    metadata = {"a.text": "é", "a.texts": ["x", "yz"], "a.numbers": [1, 2, 3], "a.flag": True}
    tensors = {"first": ("Q4_0", random_blocks("Q4_0", 16, 64)), "second": np.ones((8, 4), "f4")}
    return write_gguf(tmp_path / "small.gguf", "llama", metadata, tensors)


def test_every_type_of_value_is_read_as_the_gguf_package_reads_it(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "all.gguf", "llama")
    writer.add_custom_alignment(64)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"S": "é", "F": 0.1, "I": -100, "U": 200, "B": True}[kind.name[0]]
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_tensor("odd", np.ones((3, 5), np.float16))
    writer.add_tensor(
        "blocks", random_blocks("Q6_K", 3, 512), raw_dtype=gguf.GGMLQuantizationType.Q6_K
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    (metadata, tensors), reader = read_container([path]), gguf.GGUFReader(path)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert {name: metadata[name] for name in fields} == {n: f.contents() for n, f in fields.items()}
    assert [(t.offset, t.size, t.shape[::-1]) for t in tensors.values()] == [
        (t.data_offset, t.n_bytes, tuple(t.shape)) for t in reader.tensors
    ]


def test_a_flipped_bit_in_the_length_of_an_array_is_refused_in_little_memory(tmp_path):
    """The file is long enough to hold what the length claims."""
    model = save_quantized_model(tmp_path / "tiny.gguf", ["Q4_0"])
    flip(model, 8 * (after(model, "tokenizer.ggml.token_type") + 8) + 21)
    with model.open("r+b") as file:
        file.truncate(1 << 26)
    done = run(sys.executable, "-c", LIMITED_START, model, cwd=CHECKOUT, timeout=100)
    assert "tiny.gguf is truncated or damaged" in done.stdout, done.stderr


def test_no_flipped_bit_in_a_header_moves_a_tensor_or_escapes_as_another_error(small):
    def places():
        return [
            (t.offset, t.size, t.type_name, t.shape) for t in read_container([small])[1].values()
        ]

    expected, accepted = places(), 0
    bits = 8 * (after(small, "second") + struct.calcsize("<IQQIQ"))
    for bit in range(bits):
        flip(small, bit)
        with contextlib.suppress(ModelError):
            found = places()
            # Only the last tensor can shrink unnoticed. The worker checks its shape.
            assert found[0] == expected[0] and found[1][0] == expected[1][0], bit
            accepted += 1
        flip(small, bit)
    assert 0 < accepted < bits // 2


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gemma4"])
@pytest.mark.parametrize("bit", [1, 30])
def test_a_flipped_bit_in_the_number_of_layers(tmp_path, architecture, bit):
    model = save_quantized_model(tmp_path / "tiny.gguf", ["Q4_0"], architecture=architecture)
    flip(model, 8 * (after(model, "block_count") + 4) + bit)
    with pytest.raises(ModelError, match="block_count"):
        find(model)


def test_layers_beyond_the_count_are_not_dropped(tmp_path):
    model = save_quantized_model(tmp_path / "tiny.gguf", ["Q4_0"], **{"*.block_count": 1})
    with pytest.raises(ModelError, match=r"block_count is 1, but it has blk\.1\."):
        find(model)


def test_the_other_byte_order(tmp_path):
    (path := tmp_path / "big.gguf").write_bytes(b"GGUF" + struct.pack(">IQQ", 3, 0, 0))
    with pytest.raises(ModelError, match="other byte order"):
        read_container([path])


def test_other_data_may_follow_the_tensors(small):
    expected = read_container([small])
    small.write_bytes(small.read_bytes() + b"a signature" * 10)
    assert read_container([small]) == expected


def test_no_flipped_bit_in_a_safetensors_header_escapes_as_another_error(tmp_path):
    """The worker reads these, and the safetensors library checks each length."""
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    save_file({"first": weight, "second": -weight}, path := tmp_path / "model.safetensors")
    for bit in range(8 * (path.stat().st_size - 2 * weight.nbytes)):
        flip(path, bit)
        with contextlib.suppress(ModelError):
            checkpoint = SafetensorsCheckpoint([str(path)])
            found = [checkpoint.read(name, 2, 3) for name in ("first", "second")]
            assert np.array_equal(found, [weight, -weight]), bit
        flip(path, bit)
