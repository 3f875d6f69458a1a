"""Tiny GGUF files, written with the `gguf` package in the way of llama.cpp's converter."""

from functools import cache

import gguf
import numpy as np

from camshaft.protocol.gguf_tensors import GGUF_SCHEMES
from camshaft.workers.weights.gguf_blocks import DECODERS
from camshaft.workers.weights.matrices import Quantized
from tests.support.models import CHAT_TEMPLATE, SPECIAL_TOKENS, byte_level_tokenizer
from tests.support.quantized_checkpoints import SAFETENSORS_TYPES, quantize_and_read

Type = gguf.GGMLQuantizationType


@cache
def _tame_blocks(type_name):
    """Blocks of random bits, but not those whose scales came out wild."""
    block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (10_000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, Type[type_name])
        return blocks[(np.abs(values).max(axis=1) < 0.3) & (values.std(axis=1) > 0.01)]


def random_blocks(type_name, outputs, inputs, seed=0):
    """[outputs, bytes]"""
    count = outputs * inputs // gguf.GGML_QUANT_SIZES[Type[type_name]][0]
    return np.random.default_rng(seed).choice(_tame_blocks(type_name), count).reshape(outputs, -1)


def random_matrix(type_name, outputs, inputs, seed=0):
    """As a checkpoint hands it to a back end."""
    if type_name in SAFETENSORS_TYPES:
        return quantize_and_read(type_name, outputs, inputs, seed)[0]
    if type_name == "F32":
        return np.random.default_rng(seed).normal(0, 0.1, (outputs, inputs)).astype(np.float32)
    return as_quantized(type_name, random_blocks(type_name, outputs, inputs, seed))


def as_quantized(type_name, raw):
    """Wrap GGUF blocks of [outputs, bytes], whose sizes the `gguf` package gives."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    records = raw.reshape(len(raw), -1, block_bytes)
    inputs = range(records.shape[1] * size)
    return Quantized(GGUF_SCHEMES[type_name], records, DECODERS[type_name], inputs)


def tokenizer_metadata(vocab_size):
    vocab = byte_level_tokenizer().get_vocab()
    tokens = sorted(vocab, key=vocab.get)
    types = [3 if token in SPECIAL_TOKENS else 1 for token in tokens]
    padding = range(len(tokens), vocab_size)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{n}]" for n in padding],
        "tokenizer.ggml.token_type": types + [5] * len(padding),
        "tokenizer.ggml.merges": ["E N"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write_gguf(path, architecture, metadata, tensors, tensors_in_part=0):
    """A tensor is an array of floats, or (type's name, bytes)."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_in_part)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key.replace("*", architecture), value, kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=Type[tensor[0]])
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_quantized_model(path, types, tensors_in_part=0, edit=None, is_small=False, **metadata):
    """A tied Llama of random blocks. Its matrices take `types` in turn, the embedding first."""
    hidden, inner, heads, kv_heads, head_dim, vocab_size = 256, 768, 4, 2, 128, 261
    layers = 2
    if is_small:  # for Triton's interpreter
        inner, heads, kv_heads, layers = 256, 2, 1, 1
    sizes = {"attn_q": (heads * head_dim, hidden), "attn_output": (hidden, heads * head_dim)}
    sizes |= dict.fromkeys(["attn_k", "attn_v"], (kv_heads * head_dim, hidden))
    sizes |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    matrices = {"token_embd": (vocab_size, hidden)}
    matrices |= {f"blk.{n}.{name}": size for n in range(layers) for name, size in sizes.items()}
    norms = [
        "output_norm",
        *(f"blk.{n}.{kind}_norm" for n in range(layers) for kind in ("attn", "ffn")),
    ]
    tensors = {f"{name}.weight": np.ones(hidden, np.float32) for name in norms}
    for index, (name, size) in enumerate(matrices.items()):
        type_name = types[index % len(types)]
        tensors[f"{name}.weight"] = type_name, random_blocks(type_name, *size, seed=index)
    if edit:
        edit(tensors)
    fields = {
        **{"*.embedding_length": hidden, "*.feed_forward_length": inner, "*.block_count": layers},
        **{"*.attention.head_count": heads, "*.attention.head_count_kv": kv_heads},
        **{"*.attention.key_length": head_dim, "*.context_length": 1024},
        **tokenizer_metadata(vocab_size),
    }
    architecture = metadata.pop("architecture", "llama")
    return write_gguf(path, architecture, fields | metadata, tensors, tensors_in_part)
