"""Embeddings, reranking and scores over HTTP, through real clients."""

import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from camshaft import LLM, InvalidRequestError
from tests.support import batches
from tests.support.processes import CAMSHAFT, CHECKOUT, run
from tests.support.sentence_models import LONGEST, TEXTS, reference_scores, scores, vectors
from tests.support.servers import Server

TOO_LONG = "a" * LONGEST


@pytest.fixture(scope="module")
def embedding(embedder, runtime_folder):
    with Server(embedder, "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="module")
def truncating(embedder, runtime_folder):
    with Server(embedder, "--served-model-name", "tiny", "--auto-truncate") as running:
        yield running


@pytest.fixture(scope="module")
def reranking(reranker, runtime_folder):
    with Server(reranker, "--served-model-name", "tiny", "--dtype", "float32") as running:
        yield running


def embed(server, texts, **body):
    answer = server.request("/v1/embeddings", {"input": texts, **body})
    assert answer.status == 200, answer.body
    return [each["embedding"] for each in answer.json()["data"]]


def rerank(server, query, documents, **body):
    answer = server.request("/v2/rerank", {"query": query, "documents": documents, **body})
    assert answer.status == 200, answer.body
    return [(each["index"], each["relevance_score"]) for each in answer.json()["results"]]


def test_the_sdks_base64_equals_floats_and_the_library(embedding):
    answer = embedding.openai.embeddings.create(model="tiny", input=TEXTS)
    with LLM.connect(embedding.name) as llm:
        results = llm.embed(TEXTS * 150)  # more than one message to the daemon holds
        with pytest.raises(InvalidRequestError, match="At index 1350: The input has 202"):
            llm.embed([*TEXTS * 150, TOO_LONG])
    assert [each.embedding for each in answer.data] == embed(embedding, TEXTS)
    assert vectors(results) == embed(embedding, TEXTS) * 150
    assert [each.index for each in answer.data] == list(range(len(TEXTS)))
    assert answer.usage.prompt_tokens == sum(len(text.encode()) + 2 for text in TEXTS)


def test_langchain(embedding):
    from langchain_openai import OpenAIEmbeddings

    client = OpenAIEmbeddings(
        model="tiny", base_url=f"{embedding.url}/v1", api_key="x", check_embedding_ctx_length=False
    )
    assert client.embed_documents(TEXTS) == embed(embedding, TEXTS)
    assert [client.embed_query("hi")] == embed(embedding, "hi")


def test_auto_truncate_serves_clients_that_cannot_ask_for_a_cut(embedding, truncating):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings
    from openai import BadRequestError

    def index(server):
        settings = {"api_key": "x", "check_embedding_ctx_length": False}
        client = OpenAIEmbeddings(model="tiny", base_url=f"{server.url}/v1", **settings)
        return InMemoryVectorStore.from_texts(chunks, client)

    manual = (CHECKOUT / "docs" / "architecture.md").read_text()
    chunks = [manual[start : start + 4000] for start in (0, 4000, 8000)]  # its splitters' size
    with pytest.raises(BadRequestError, match="--auto-truncate"):
        index(embedding)
    assert index(truncating).similarity_search(chunks[1], k=1)[0].page_content == chunks[1]

    expected = embed(embedding, chunks, truncate_prompt_tokens=-1)
    assert embed(truncating, chunks) == expected
    with LLM.connect(truncating.name) as llm:
        assert vectors(llm.embed(chunks)) == expected
    request = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings"}
    client, line = truncating.openai, json.dumps(request | {"body": {"input": chunks}})
    batch = batches.wait_for(client, batches.submit(client, [line], "/v1/embeddings"))
    [record] = batches.records(client, batch.output_file_id)
    assert [each["embedding"] for each in record["response"]["body"]["data"]] == expected

    assert len(rerank(truncating, chunks[0], chunks)) == 3
    assert embed(truncating, TOO_LONG, truncate_prompt_tokens=7) == embed(embedding, "aaaaa")
    assert (
        truncating.request("/v1/embeddings", {"input": TOO_LONG, "truncate": False}).status == 400
    )


def test_each_apis_way_to_ask_for_a_cut(embedding):
    text = f"b{TOO_LONG}c"
    start, end = embed(embedding, [text[: LONGEST - 2], text[2 - LONGEST :]])
    for fields in ({"truncate": True}, {"truncate": "END"}, {"truncation": True}):
        assert embed(embedding, text, **fields) == [start]
    for fields in ({"truncate": "START"}, {"truncate": True, "truncation_direction": "Left"}):
        assert embed(embedding, text, **fields) == [end]
    left = {"truncate_prompt_tokens": 4, "truncation_side": "left"}
    assert embed(embedding, [1, 70, 71, 72, 2], **left) == embed(embedding, [1, 71, 72, 2])


def test_a_passage_is_a_document_if_the_model_has_no_such_prompt(embedding):
    for name in ("passage", "search_document"):
        assert embed(embedding, "x", input_type=name) == embed(embedding, "x")
    assert embed(embedding, "x", input_type="search_query") == embed(embedding, "find: x")


@pytest.mark.parametrize("model", ["reranking", "embedding"])
def test_limits_on_the_query_and_on_each_document(model, request):
    server, documents = request.getfixturevalue(model), ["abc", "defghijk", TOO_LONG * 200]
    expected = rerank(server, "whi", ["abc", "defgh", "aaaaa"])
    limits = {"max_tokens_per_query": 3, "max_tokens_per_doc": 5}
    assert rerank(server, "which?", documents, **limits) == expected
    as_floats = {name: float(limit) for name, limit in limits.items()}
    assert rerank(server, "which?", documents, **as_floats, top_n=2.0) == expected[:2]
    assert rerank(server, "whi", ["abc", "defgh", "aaaaa"], max_tokens_per_doc=4096) == expected
    scored = server.request("/score", {"queries": "which?", "documents": documents, **limits})
    assert [each["score"] for each in scored.json()["data"]] == [x for _, x in sorted(expected)]


def test_rerank_in_teis_words(reranking):
    def ask(**body):
        return reranking.request("/rerank", {"query": "which?", "texts": TEXTS, **body}).json()

    expected = rerank(reranking, "which?", TEXTS)
    assert ask() == [{"index": index, "score": score} for index, score in expected]
    logits = rerank(reranking, "which?", TEXTS, use_activation=False)
    assert ask(raw_scores=True, return_text=True) == [
        {"index": index, "text": TEXTS[index], "score": logit} for index, logit in logits
    ]
    assert logits != expected and len(ask(texts=[TOO_LONG], truncate=True)) == 1
    assert "not both" in ask(documents=["a"])["error"]["message"]
    assert "only for embeddings" in ask(dimensions=1)["error"]["message"]


def test_token_ids_must_be_the_models_own(embedding):
    """LangChain's default is to send tiktoken's, which may all be within this vocabulary."""
    refused = embedding.request("/v1/embeddings", {"input": [[70, 71]]})
    assert refused.status == 400 and b"check_embedding_ctx_length=False" in refused.body
    with LLM.connect(embedding.name) as llm:
        [result] = llm.embed("hello")
    assert embed(embedding, result.prompt_token_ids) == vectors([result])
    assert len(embed(embedding, [[70, 71]], add_special_tokens=False)) == 1


def test_dimensions_are_cut_and_then_normalized(embedding):
    whole = np.array(embed(embedding, TEXTS))[:, :20]
    expected = whole / np.linalg.norm(whole, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(embedding, TEXTS, dimensions=20), expected, atol=1e-6)


def test_cutting_keeps_the_closing_token_and_prompts_are_named(embedding):
    assert embed(embedding, TOO_LONG, truncate_prompt_tokens=7) == embed(embedding, "aaaaa")
    assert embed(embedding, TOO_LONG, truncate_prompt_tokens=-1) == embed(embedding, TOO_LONG[2:])
    assert embed(embedding, "x", input_type="query") == embed(embedding, "find: x")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "input"),
        ({"input": []}, "empty list"),
        ({"input": 3.5}, "input"),
        ({"input": ["a", None]}, "input"),
        ({"input": ["a", TOO_LONG]}, "At index 1: The input has 202 tokens"),
        ({"input": "a" * 1_000_000}, "truncate_prompt_tokens"),
        ({"input": ["a"] * 16385}, "16384"),
        ({"input": [[1, 999, 2]]}, "999"),
        ({"input": "a", "dimensions": 55}, "at most the model's 54"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "float or base64"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "from 3 to 200"),
        ({"input": "a", "prompt_name": "title"}, "one of query, document"),
        ({"input": "a", "truncate": "MIDDLE"}, "truncate"),
        ({"input": "a", "truncation_side": ["left"]}, "left or right"),
        ({"input": "a", "max_tokens_per_doc": 3}, "only for scores"),
        ({"input": "a", "output_dtype": "int8"}, "output_dtype"),
        ({"input": "a", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_name_the_cause(embedding, body, named):
    answer = embedding.request("/v1/embeddings", body)
    assert answer.status == 400 and named in answer.json()["error"]["message"]


def test_a_request_of_the_wrong_kind(embedding, reranking, server):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for running, path, body in [
        (server, "/v1/embeddings", {"input": "a"}),
        (server, "/v1/rerank", {"query": "a", "documents": ["b"]}),
        (reranking, "/v1/embeddings", {"input": "a"}),
        (reranking, "/v1/completions", {"prompt": "a"}),
        (embedding, "/v1/chat/completions", chat),
        (embedding, "/v1/messages", chat),
        (embedding, "/v1/responses", {"input": "a"}),
    ]:
        answer = running.request(path, body)
        assert answer.status == 400 and "can't" in answer.json()["error"]["message"], answer.body
    with LLM.connect(embedding.name) as llm, pytest.raises(InvalidRequestError, match="can't"):
        llm.generate("a")


def test_rerank_on_each_path(reranking, reranker):
    expected = reference_scores(reranker, "which?", TEXTS)
    body = {"query": "which?", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 4}
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = reranking.request(path, body).json()["results"]
        assert [each["index"] for each in results] == np.argsort(-expected)[:4].tolist()
        for each in results:
            assert each["relevance_score"] == pytest.approx(expected[each["index"]], abs=1e-4)
            assert each["document"] == {"text": TEXTS[each["index"]]}


def test_rerank_sorts_by_logit_where_the_sigmoid_saturates(reranker, reranking, tmp_path):
    model = shutil.copytree(reranker, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["classifier.bias"] += 60
    save_file(weights, model / "model.safetensors")
    body = {"query": "which?", "documents": TEXTS}
    with Server(model, "--dtype", "float32") as saturated:
        ours, expected = (
            s.request("/rerank", body).json()["results"] for s in (saturated, reranking)
        )
    assert {each["relevance_score"] for each in ours} == {1.0}
    assert [each["index"] for each in ours] == [each["index"] for each in expected]


def test_score_in_each_spelling(reranking):
    with LLM.connect(reranking.name) as llm:
        expected = scores(llm.score(["a", "b"], TEXTS[:2]))
        assert expected[1:] == scores(llm.score("b", TEXTS[1]))
    for names in [("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2")]:
        body = dict(zip(names, [["a", "b"], TEXTS[:2]], strict=True))
        for path in ("/score", "/v1/score"):
            assert [
                each["score"] for each in reranking.request(path, body).json()["data"]
            ] == expected
    assert reranking.request("/score", {"text_1": ["a", "b"], "text_2": TEXTS}).status == 400


def test_an_embedding_model_scores_by_cosine(embedding):
    found = embedding.request("/score", {"text_1": "a", "text_2": TEXTS}).json()["data"]
    expected = np.array(embed(embedding, TEXTS)) @ embed(embedding, "find: a")[0]
    np.testing.assert_allclose([each["score"] for each in found], expected, atol=1e-6)


def test_lines_in_batches_and_in_run_batch(embedding, tmp_path):
    request = {"method": "POST", "url": "/v1/embeddings"}
    lines = [
        json.dumps(request | {"custom_id": f"r{n}", "body": {"model": "tiny", "input": text}})
        for n, text in enumerate(TEXTS)
    ]
    client, source, target = embedding.openai, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    batch = batches.wait_for(client, batches.submit(client, lines, "/v1/embeddings"))
    source.write_text("\n".join(lines))
    done = run(CAMSHAFT, "run-batch", "--name", embedding.name, "-i", source, "-o", target)
    assert done.returncode == 0, done.stderr
    written = [json.loads(line) for line in target.read_text().splitlines()]
    for records in (batches.records(client, batch.output_file_id), written):
        found = [record["response"]["body"]["data"][0]["embedding"] for record in records]
        assert found == embed(embedding, TEXTS)


@pytest.mark.real_model
def test_the_example_that_indexes_while_it_answers(tmp_path):
    (tmp_path / "engines.md").write_text("A camshaft opens the valves.\n\nPistons burn fuel.")
    (tmp_path / "baking.txt").write_text("Bread needs flour, water and yeast.")
    example = CHECKOUT / "examples" / "search_while_indexing.py"
    with Server("sentence-transformers/all-MiniLM-L6-v2") as server:
        command = sys.executable, example, tmp_path, "--url", f"{server.url}/v1"
        done = run(*command, input="How do I make a loaf?\n")
        assert server.metric("camshaft:prompt_tokens_total", priority="10") > 0
    assert done.returncode == 0, done.stderr
    assert done.stdout.rpartition("How do I make a loaf?")[2].split()[6].endswith("baking.txt")
