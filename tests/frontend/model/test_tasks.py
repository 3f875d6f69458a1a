"""What a folder's files say about embedding and scoring, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch

from camshaft import LLM, ConfigError, ModelError, PoolingParams
from camshaft.config import build_config
from camshaft.frontend.model.loading import find_model
from tests.support.models import (
    byte_level_tokenizer,
    edit_json,
    load_reference,
    quick_or_long,
    reference_logprobs,
    save_tiny_model,
)
from tests.support.sentence_models import (
    ENCODERS,
    TEXTS,
    make_texts,
    reference_scores,
    reference_vectors,
    save_body,
    save_embedder,
    scores,
    vectors,
)

TWO_DENSE = [
    {"out_features": 41},
    {"out_features": 23, "bias": False, "activation_function": torch.nn.Identity()},
]
EMBEDDERS = {
    "cls, two Dense, not normalized": {"mode": "cls", "dense": TWO_DENSE, "normalizes": False},
    "XLM-RoBERTa, max, a default prompt": {
        **{"family": "xlm-roberta", "mode": "max"},
        **{"prompts": {"passage": "passage: "}, "default_prompt_name": "passage"},
    },
    "Qwen3, last token": {"family": "qwen3", "mode": "lasttoken"},
    "MPNet": {"family": "mpnet"},
    "ModernBERT": {"family": "modernbert"},
    "nomic-embed": {"family": "nomic_bert"},
    "EmbeddingGemma": {"family": "gemma3_text", "dense": TWO_DENSE},
    "mean": {},
    "mean over the root of the length": {"mode": "mean_sqrt_len_tokens", "normalizes": False},
    "an encoder's last token": {"mode": "lasttoken"},
}
REAL_TEXTS = [
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Ünïcödé, 中文 and emoji 🙂, with\ttabs\nand [SEP] in the text",
    "",
    "A camshaft turns rotation into the motion of valves. " * 70,  # beyond every model's limit
]


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


def find(model, **settings):
    return find_model(build_config({"model": model, **settings}))


@pytest.mark.parametrize("name", quick_or_long(EMBEDDERS, list(EMBEDDERS)[:5]))
def test_vectors_equal_sentence_transformers(name, tmp_path):
    model = save_embedder(tmp_path, **EMBEDDERS[name])
    texts = [*TEXTS, *make_texts(400)]
    with LLM(model, dtype="float32") as llm:
        ours = vectors(llm.embed(texts, truncate_prompt_tokens=-1))
    assert_close(ours, reference_vectors(model, texts))


@pytest.mark.parametrize(
    "family", quick_or_long(["bert", "xlm-roberta", "mpnet", "modernbert"], ["bert"])
)
def test_scores_equal_sentence_transformers(family, tmp_path):
    model, documents = save_body(tmp_path, family, is_reranker=True), [*TEXTS, *make_texts(400)]
    with LLM(model, dtype="float32") as llm:
        for query in make_texts(9, 150):  # the longer of a pair is cut first
            ours = scores(llm.score(query, documents, truncate_prompt_tokens=-1))
            assert_close(ours, reference_scores(model, query, documents))
            assert np.ptp(ours) > 0.01


@pytest.mark.long
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_on_two_ranks_gives_each_text_its_bits_alone(family, tmp_path):
    model = save_embedder(tmp_path, family)
    with LLM(model, tensor_parallel_size=2) as llm:
        ours = vectors(llm.embed(TEXTS))
        assert ours == [vectors(llm.embed(text))[0] for text in TEXTS]
    np.testing.assert_allclose(ours, reference_vectors(model, TEXTS), atol=2e-3)


def test_vllms_settings_for_qwen3_reranker(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3")
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    with LLM(model, hf_overrides=overrides, dtype="float32") as llm:
        [result] = llm.score("abc", ["def"])
    logprobs = reference_logprobs(load_reference(model), result.prompt_token_ids)[-1]
    yes, no = np.exp(logprobs[byte_level_tokenizer().encode("yn").ids])
    assert result.outputs.score == pytest.approx(yes / (yes + no), abs=1e-4)
    with pytest.raises(ModelError, match="classifier_from_token"):
        find(model, hf_overrides=overrides | {"classifier_from_token": ["nope"]})


@pytest.mark.parametrize(
    "settings", [{"backend": "reference"}, {"tensor_parallel_size": 2}], ids=["reference", "ranks"]
)
def test_other_ways_to_run_an_encoder(embedder, settings):
    with LLM(embedder, dtype="float32", **settings) as llm:
        ours = vectors(llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name="query")))
    assert_close(ours, reference_vectors(embedder, TEXTS, prompt_name="query"))


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.long),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.long),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.long),
        pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.long),
    ],
)
def test_real_embedding_models(name):
    with LLM(name, dtype="float32") as llm:
        ours = vectors(llm.embed(REAL_TEXTS, truncate_prompt_tokens=-1))
    assert_close(ours, reference_vectors(name, REAL_TEXTS))


@pytest.mark.real_model
def test_a_real_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", REAL_TEXTS[0]
    with LLM(name, dtype="float32") as llm:
        ours = scores(llm.score(query, REAL_TEXTS[1:], truncate_prompt_tokens=-1))
    assert_close(ours, reference_scores(name, query, REAL_TEXTS[1:]))


@pytest.mark.real_model
@pytest.mark.long
def test_int8_keeps_a_real_models_vectors():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with LLM(name, quantization="int8") as llm:
        ours = vectors(llm.embed(REAL_TEXTS, truncate_prompt_tokens=-1))
    cosines = (ours * reference_vectors(name, REAL_TEXTS)).sum(1)
    assert 0.998 < cosines.min() < 0.999999


@pytest.fixture
def copy(embedder, tmp_path):
    return shutil.copytree(embedder, tmp_path / "model")


def test_the_older_spelling_of_pooling(copy):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (copy / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    assert find(copy).settings.shape.pooler.mode == "cls"
    assert find(copy, pooler_config={"pooling_type": "MEAN"}).settings.shape.pooler.mode == "mean"


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "pooling_mode"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config_sentence_transformers.json", {"prompts": 3}, "prompts"),
    ],
)
def test_what_would_give_other_vectors_is_refused(copy, file, changes, named):
    edit_json(copy / file, **changes)
    with pytest.raises(ModelError, match=named):
        find(copy)


@pytest.mark.parametrize(
    ("change", "named"), [({"type": "my.Splade"}, "Splade"), ({"path": "../other"}, "modules.json")]
)
def test_strange_modules_are_refused(copy, change, named):
    modules = json.loads((copy / "modules.json").read_text())
    modules[1] |= change
    (copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelError, match=named):
        find(copy)


def test_runner_and_convert_override_the_files(tiny_model, embedder, reranker):
    def task(model, **settings):
        pooling = find(model, **settings).settings.pooling
        return pooling.task if pooling else "generate"

    assert [task(each) for each in (tiny_model, embedder, reranker)] == [
        "generate",
        "embed",
        "score",
    ]
    assert task(tiny_model, runner="pooling") == task(tiny_model, convert="embed") == "embed"
    assert task(reranker, convert="embed") == "embed"
    with pytest.raises(ConfigError, match="is an encoder"):
        task(embedder, runner="generate")
    with pytest.raises(ConfigError, match="needs a model that pools"):
        task(tiny_model, pooler_config={"normalize": False})
    with pytest.raises(ConfigError, match="auto_truncate needs a model that pools"):
        task(tiny_model, auto_truncate=True)
