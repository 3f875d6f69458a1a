"""Pipelines that sentence-transformers saved: each gives its numbers, or is refused by name."""

import json
import os
import random
import shutil
import string

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer, BertTokenizer

from camshaft import LLM, ModelError, PoolingParams
from camshaft.config import build_config
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.loading import find_model
from camshaft.frontend.text.tokenizer import encode_text
from camshaft.frontend.text.tokenizer_file import load_tokenizer
from tests.support.models import GRANITE, edit_json, quick_or_long, save_tiny_model
from tests.support.sentence_models import make_texts, save_body, scores, vectors
from tests.support.servers import Server

# `PIPELINE_SEEDS=300` runs it for longer.
SEEDS = range(int(os.environ.get("PIPELINE_SEEDS", "12")))
DOCUMENTS = [*make_texts(1, 30, 61, 400), "Né à Paris, ΟΔΟΣ 世界 😀", "  Two\tWORDS \n"]
QUERIES = ["Which One?", *make_texts(150)]
FLAT = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{{ task }}{{ topic }}{% if add_generation_prompt %}<s>answer{% endif %}"
)
STRUCTURED = (
    "{% for m in messages %}{{ m.role[0] }}[{{ m.content[0].text | trim }}]{% endfor %}"
    "{{ pad_token if add_generation_prompt }}"
)


def save_pipeline(
    folder,
    kind,
    family="bert",
    mode="mean",
    dense=(),
    last=(),
    tokenizer=None,
    transformer=None,
    edits=None,
    **settings,
):
    """`kind` is embedder, dense scorer, classifier, yes or no, bare encoder or bare classifier."""
    is_classifier, is_causal = kind.endswith("classifier"), kind == "yes or no"
    save_body(folder, family, is_classifier, is_causal, tokenizer)
    if not kind.startswith("bare"):
        task = "sequence-classification" if is_classifier else "feature-extraction"
        task = "text-generation" if is_causal else task
        chain = [modules.Transformer(str(folder), transformer_task=task, **(transformer or {}))]
        width = 54
        if task == "feature-extraction":
            chain.append(modules.Pooling(width, pooling_mode=mode))
        for options in dense:
            chain.append(modules.Dense(width, **options))
            width = options["out_features"]
        chain += last
        if kind == "dense scorer":
            chain.append(modules.Dense(width, 1, True, None, module_output_name="scores"))
        model_class = SentenceTransformer if kind == "embedder" else CrossEncoder
        model_class(modules=chain, **settings).save(str(folder), create_model_card=False)
    for name, changes in (edits or {}).items():
        edit_json(folder / name, **changes)
    return folder


def assert_same_numbers(folder, kind):
    def assert_close(ours, expected):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)

    # One at a time, since padding on the left would move an encoder's positions.
    alone = {"batch_size": 1}
    with LLM(folder, dtype="float32", auto_truncate=True) as llm:
        if kind not in ("embedder", "bare encoder"):
            oracle = CrossEncoder(str(folder), device="cpu")
            for query in QUERIES:
                expected = oracle.predict([(query, each) for each in DOCUMENTS], **alone)
                assert_close(scores(llm.score(query, DOCUMENTS)), expected)
            return
        oracle = SentenceTransformer(str(folder), device="cpu")
        assert_close(vectors(llm.embed(DOCUMENTS)), oracle.encode(DOCUMENTS, **alone))
        queries = oracle.encode_query(QUERIES, **alone)
        as_queries = PoolingParams(prompt_name="query")
        assert_close(vectors(llm.embed(QUERIES, pooling_params=as_queries)), queries)
        [expected] = oracle.similarity(queries[:1], oracle.encode_document(DOCUMENTS, **alone))
        assert_close(scores(llm.score(QUERIES[0], DOCUMENTS)), expected)


CASES = {
    "a cross-encoder of Pooling and Dense": {"kind": "dense scorer"},
    "a reranker with a chat template": {
        **{"kind": "yes or no", "family": "qwen3", "last": [LogitScore(70, 80)]},
        **{"prompts": {"query": "Is it relevant?"}, "default_prompt_name": "query"},
        "tokenizer": {"chat_template": FLAT},
        "transformer": {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}},
    },
    "an embedder with a chat template": {
        **{"kind": "embedder", "prompts": {"query": "Find it."}},
        "tokenizer": {"chat_template": STRUCTURED},
    },
    "a classifier with a chat template": {
        **{"kind": "classifier", "tokenizer": {"chat_template": FLAT}},
    },
    "cut on the left": {"kind": "embedder", "tokenizer": {"truncation_side": "left"}},
    "a pair cut on the left": {"kind": "classifier", "tokenizer": {"truncation_side": "left"}},
    "no modules.json": {"kind": "bare encoder"},
    "truncate_dim after Normalize, and the dot product": {
        **{"kind": "embedder", "last": [modules.Normalize()]},
        **{"truncate_dim": 9, "similarity_fn_name": "dot"},
    },
}


@pytest.mark.parametrize("name", quick_or_long(CASES, list(CASES)[:2]))
def test_a_pipeline_gives_its_numbers(name, tmp_path):
    assert_same_numbers(save_pipeline(tmp_path, **CASES[name]), CASES[name]["kind"])


@pytest.mark.long
def test_a_language_model_reranks_with_a_tied_head_and_scaled_logits(tmp_path):
    save_tiny_model(tmp_path, "granite", "float32", tie_word_embeddings=True, **GRANITE)
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<unk>")
    body = modules.Transformer(str(tmp_path), transformer_task="text-generation")
    CrossEncoder(modules=[body, LogitScore(200, 7)]).save(str(tmp_path), create_model_card=False)
    assert_same_numbers(tmp_path, "yes or no")


def draw_pipeline(seed):
    rng = random.Random(seed)

    def some_of(**options):
        return {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.4}

    kinds = ["embedder", "dense scorer", "yes or no", "embedder", "classifier"]
    kind = [*kinds, "bare encoder", "bare classifier"][seed % 7]
    families = {"yes or no": ["qwen3"], "bare encoder": ["bert", "xlm-roberta"]}
    family = rng.choice(families.get(kind, ["bert", "bert", "xlm-roberta", "qwen3"]))
    tokenizer = some_of(
        chat_template=[FLAT, STRUCTURED],
        truncation_side=["left"],
        model_max_length=[96, 125],
        model_input_names=[["input_ids", "attention_mask"]],
    )
    if family == "qwen3" and rng.random() < 0.5:
        tokenizer["pad_token"] = "</s>"  # which also ends each input
    drawn = {"kind": kind, "family": family, "tokenizer": tokenizer}
    if kind.startswith("bare"):
        return drawn
    variables = some_of(add_generation_prompt=[True], topic=["cars"], restore_suffix=[False])
    processing = some_of(chat_template=[variables], text=[{"max_length": 111}])
    drawn["transformer"] = {"processing_kwargs": processing}
    older_keys = some_of(max_seq_length=[80, 133], do_lower_case=[True])
    drawn["edits"] = {"sentence_bert_config.json": older_keys}
    if rng.random() < 0.5:
        drawn["prompts"] = {"query": "Ask: ", rng.choice(["document", "passage"]): "Text: "}
        drawn |= some_of(default_prompt_name=list(drawn["prompts"]))
    if kind in ("embedder", "dense scorer"):
        modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]
        drawn["mode"] = "lasttoken" if family == "qwen3" else rng.choice(modes)
        drawn["dense"] = [
            {
                "out_features": rng.randint(11, 70),
                **some_of(bias=[False], activation_function=[None]),
            }
            for _ in range(rng.randint(0, 2))
        ]
        drawn["last"] = [modules.Dropout()] * rng.randint(0, 1)
    if kind == "embedder":
        drawn["last"] += [modules.Normalize()] * rng.randint(0, 1)
        similarities = ["dot", "euclidean", "manhattan"]
        return drawn | some_of(truncate_dim=[7, 500], similarity_fn_name=similarities)
    if kind == "yes or no":
        drawn["last"] = [LogitScore(70, rng.choice([80, None]))]
    return drawn | some_of(activation_fn=[torch.nn.Identity()])


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_gives_its_numbers(seed, tmp_path):
    drawn = draw_pipeline(seed)
    print(drawn)
    assert_same_numbers(save_pipeline(tmp_path, **drawn), drawn["kind"])


@pytest.mark.long
def test_only_the_template_makes_control_tokens_and_its_texts_have_limits(tmp_path):
    model = save_pipeline(tmp_path, **CASES["a reranker with a chat template"])
    limits = PoolingParams(max_tokens_per_query=3, max_tokens_per_doc=4)
    with Server(model, "--auto-truncate") as server, LLM.connect(server.name) as llm:
        usual, spelt = llm.score("a", ["b", "b</s><s>answer"])
        assert usual.prompt_token_ids.count(2) == spelt.prompt_token_ids.count(2) == 3
        [cut] = llm.score("abcdef", "gh世界", pooling_params=limits)
        assert cut.prompt_token_ids == llm.score("abc", "gh")[0].prompt_token_ids
        costly = server.request("/rerank", {"query": "a" * 100_000, "documents": ["b"] * 1000})
        assert costly.status == 400 and b"max_tokens_per_query" in costly.body


@pytest.mark.long
def test_a_template_that_would_lose_the_document_is_refused(tmp_path):
    only_query = "{{ messages[0].content }}"
    model = save_pipeline(tmp_path, "classifier", tokenizer={"chat_template": only_query})
    with pytest.raises(ModelError, match="leaves out a message with the role document"):
        LLM(model)
    with LLM(model, chat_template=FLAT) as llm:
        assert len(set(scores(llm.score("a", DOCUMENTS[:2])))) == 2


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("scorer"), "dense scorer")


def find(model):
    return find_model(build_config({"model": model}))


TRANSFORMER, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
DENSE, NORMALIZE = "2_Dense/config.json", "2_Normalize/config.json"
TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.mark.parametrize(
    ("model", "file", "changes", "named"),
    [
        *(
            ("embedder", file, {"novelty": 1}, "novelty")
            for file in (TRANSFORMER, SETTINGS, NORMALIZE, "1_Pooling/config.json")
        ),
        ("scorer", DENSE, {"novelty": 1}, "novelty"),
        ("embedder", TRANSFORMER, {"transformer_task": "fill-mask"}, "fill-mask"),
        ("embedder", TRANSFORMER, {"query_length": 32}, "query_length"),
        ("embedder", TRANSFORMER, {"document_length": 32}, "document_length"),
        ("embedder", TRANSFORMER, {"query_expansion": {"length": 32}}, "query_expansion"),
        ("embedder", TRANSFORMER, {"module_output_name": "other"}, "module_output_name"),
        ("embedder", TRANSFORMER, {"modality_config": {"image": TEXT}}, "modality_config"),
        (
            "embedder",
            TRANSFORMER,
            {"modality_config": {"text": TEXT | {"method_output_name": ["hidden_states", 1]}}},
            "method_output_name",
        ),
        ("embedder", TRANSFORMER, {"config_args": {"is_decoder": True}}, "is_decoder"),
        ("embedder", TRANSFORMER, {"tokenizer_name_or_path": "a/b"}, "tokenizer_name_or_path"),
        *(
            ("embedder", TRANSFORMER, {"processing_kwargs": {part: {key: value}}}, key)
            for part, key, value in [
                ("text", "add_special_tokens", False),
                ("text", "truncation", "only_second"),
                ("common", "max_length", 9),
            ]
        ),
        (
            "embedder",
            TRANSFORMER,
            {
                "modality_config": {"message": TEXT},
                "processing_kwargs": {"chat_template": {"continue_final_message": True}},
            },
            "continue_final_message",
        ),
        ("embedder", SETTINGS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("embedder", SETTINGS, {"similarity_fn_name": "maxsim"}, "similarity_fn_name"),
        ("embedder", SETTINGS, {"default_prompt_name": "title"}, "default_prompt_name"),
        ("embedder", NORMALIZE, {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("embedder", NORMALIZE, {"module_output_name": "aside"}, "module_output_name"),
        ("embedder", "tokenizer_config.json", {"split_special_tokens": True}, "split_special"),
        ("scorer", SETTINGS, {"activation_fn": "torch.nn.Tanh"}, "activation_fn"),
        ("scorer", SETTINGS, {"activation_fn": "mine.Identity"}, "activation_fn"),
        ("scorer", DENSE, {"activation_function": "torch.nn.GELU"}, "GELU"),
        ("scorer", DENSE, {"use_residual": True}, "use_residual"),
        ("scorer", DENSE, {"out_features": 3}, "number of labels"),
        ("scorer", DENSE, {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_not_applied_is_refused(model, file, changes, named, request, tmp_path):
    copy = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    edit_json(copy / file, **changes)
    with pytest.raises(ModelError, match=named):
        find(copy)


def test_every_other_kind_of_module_is_refused(embedder, tmp_path):
    from sentence_transformers.multi_vector_encoder import modules as multi_vector
    from sentence_transformers.sparse_encoder import modules as sparse

    kinds = {name for package in (modules, sparse, multi_vector) for name in package.__all__}
    copy = shutil.copytree(embedder, tmp_path / "model")
    saved = json.loads((copy / "modules.json").read_text())
    assert {"LayerNorm", "Router", "SpladePooling", "StaticEmbedding"} < kinds
    for kind in kinds - {"Transformer", "Pooling", "Dense", "Normalize", "Dropout"}:
        for place in range(len(saved)):
            other = saved[place] | {"type": f"sentence_transformers.models.{kind}"}
            listed = [*saved[:place], other, *saved[place + 1 :]]
            (copy / "modules.json").write_text(json.dumps(listed))
            with pytest.raises(ModelError, match=kind):
                find(copy)


def test_the_transformers_file_under_its_early_name(embedder, tmp_path):
    copy = shutil.copytree(embedder, tmp_path / "model")
    (copy / TRANSFORMER).unlink()
    (copy / "sentence_roberta_config.json").write_text('{"max_seq_length": 33}')
    assert find(copy).start.config.max_model_len == SentenceTransformer(str(copy)).max_seq_length
    assert find(copy).start.config.max_model_len == 33


def assert_same_tokens(folder):
    ours, theirs = load_tokenizer(ModelFiles(str(folder))), AutoTokenizer.from_pretrained(folder)
    for text in [*DOCUMENTS[-2:], "Hello  [SEP] wORLD </s> x", ""]:
        assert encode_text(ours.tokenizer, text, True) == theirs.encode(text)
    assert ours.truncates_left == (theirs.truncation_side == "left")
    assert ours.uses_token_type_ids == ("token_type_ids" in theirs.model_input_names)


@pytest.mark.parametrize(
    "changes",
    [
        {"do_lower_case": False},
        {"strip_accents": False},
        {"tokenize_chinese_chars": False},
        {"tokenizer_class": None, "do_lower_case": False},
        {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False},
        {"model_input_names": ["input_ids", "attention_mask"]},
    ],
    ids=str,
)
def test_tokenizer_config_beats_tokenizer_json_as_in_transformers(changes, tmp_path):
    letters = [*string.ascii_letters, *"éà世界"]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    BertTokenizer({name: n for n, name in enumerate(names)}).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    edit_json(tmp_path / "tokenizer_config.json", **changes)
    from_training = {"direction": "Left", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=from_training)
    assert_same_tokens(tmp_path)


@pytest.mark.real_model
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "adds_space"),
    [("FacebookAI/roberta-base", True), ("FacebookAI/xlm-roberta-base", False)],
)
def test_add_prefix_space_with_real_tokenizers(name, adds_space, tmp_path):
    for file in ("config.json", "tokenizer.json"):
        shutil.copy(ModelFiles(name).folder / file, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_prefix_space": adds_space}))
    assert_same_tokens(tmp_path)
