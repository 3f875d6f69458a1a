"""Embedders from GGUF files that are written as llama.cpp's converter writes them."""

import gguf
import numpy as np
import pytest

from camshaft import LLM, ModelError
from tests.frontend.model.gguf.test_files import find
from tests.frontend.model.test_tasks import REAL_TEXTS
from tests.support.gguf_models import write_gguf
from tests.support.sentence_models import vectors

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def minilm():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def convert(model, path, quantizes=False, **extra_tensors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 6)
    tensors = dict(extra_tensors)
    for name, parameter in model[0].auto_model.named_parameters():
        tensor = parameter.detach().numpy()
        if quantizes and ("layer" in name or "word" in name) and tensor.ndim == 2:
            tensor = "Q8_0", gguf.quantize(tensor, gguf.GGMLQuantizationType.Q8_0)
        if "pooler" not in name:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    vocabulary = model.tokenizer.get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = model.tokenizer.all_special_tokens
    metadata = {
        **{"*.embedding_length": 384, "*.feed_forward_length": 1536, "*.block_count": 6},
        **{"*.attention.head_count": 12, "*.attention.layer_norm_epsilon": 1e-12},
        **{"*.context_length": 512, "*.attention.causal": False, "*.pooling_type": 1},
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": [
            each if each in special else f"▁{each}".removeprefix("▁##") for each in tokens
        ],
        "tokenizer.ggml.token_type": [3 if each in special else 1 for each in tokens],
    }
    return write_gguf(path, "bert", metadata, tensors)


@pytest.mark.parametrize(("quantizes", "tolerance"), [(False, 5e-4), (True, 0.01)])
def test_vectors_equal_those_of_the_original(minilm, quantizes, tolerance, tmp_path):
    with LLM(convert(minilm, tmp_path / "a.gguf", quantizes)) as llm:
        found = vectors(llm.embed(REAL_TEXTS, truncate_prompt_tokens=256))
    np.testing.assert_allclose(found, minilm.encode(REAL_TEXTS), atol=tolerance)


def test_a_reranker_that_has_lost_its_pooler_is_refused(minilm, tmp_path):
    classifier = {"cls.output.weight": np.ones((1, 384), np.float32)}
    with pytest.raises(ModelError, match=r"no cls\.weight"):
        find(convert(minilm, tmp_path / "a.gguf", **classifier))
