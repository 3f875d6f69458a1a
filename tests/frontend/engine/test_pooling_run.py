"""The three promises, for embeddings."""

import asyncio

import pytest

from camshaft import LLM, AsyncLLM
from tests.support.models import FAMILIES, quick_or_long, save_tiny_model
from tests.support.processes import engine_processes
from tests.support.sentence_models import TEXTS, make_texts, vectors
from tests.support.servers import Server, read_answer, until

ALIKE = [TEXTS[-2] + each for each in make_texts(1, 9, 20)]
SETTINGS = {"default": {}, "float32": {"dtype": "float32"}, "int8": {"quantization": "int8"}}


@pytest.mark.parametrize("name", quick_or_long(SETTINGS, ["default", "int8"]))
def test_an_encoders_vectors_are_the_same_bits_in_any_batch(embedder, name):
    with LLM(embedder, **SETTINGS[name]) as llm:
        alone = [vectors(llm.embed(text))[0] for text in TEXTS]
        assert vectors(llm.embed(TEXTS * 20)) == alone * 20
    with LLM(embedder, max_num_batched_tokens=999, num_threads=3, **SETTINGS[name]) as llm:
        assert vectors(llm.embed(TEXTS[::-1])) == alone[::-1]


@pytest.mark.parametrize("family", quick_or_long(["qwen3", "qwen3_5_text"], ["qwen3"]))
def test_a_decoders_vectors_are_the_same_bits_chunked_and_cached(family, tmp_path):
    model, texts = save_tiny_model(tmp_path, family, **FAMILIES[family]), TEXTS + ALIKE
    with LLM(model, runner="pooling", max_num_seqs=1, enable_prefix_caching=False) as llm:
        alone = vectors(llm.embed(texts))
    with LLM(model, runner="pooling", max_num_batched_tokens=29) as llm:
        first, again = llm.embed(texts), llm.embed(texts)
    assert vectors(first) == vectors(again) == alone
    assert again[-1].num_cached_tokens >= 128


@pytest.mark.long
def test_thousands_of_inputs_survive_a_kill_and_hold_up_nobody(embedder):
    """They are more than the waiting queue holds, too."""
    with Server(embedder, "--max-waiting-requests", 100) as server:
        server.tracebacks_are_expected = True
        alone = server.request("/v1/embeddings", {"input": TEXTS}).json()["data"]
        bulk = server.begin("/v1/embeddings", input=TEXTS * 1000, service_tier="flex")

        def bulk_tokens():
            return server.metric("camshaft:prompt_tokens_total", priority="10")

        until(bulk_tokens)
        engine_processes(server.process.pid)[-1].kill()
        for tier in ("default", "flex"):  # not even one of its own priority waits for its end
            answer = server.request("/v1/embeddings", {"input": TEXTS, "service_tier": tier})
            assert answer.json()["data"] == alone
        meanwhile, answer = bulk_tokens(), read_answer(bulk).json()
        assert meanwhile < answer["usage"]["prompt_tokens"]
        assert [each["embedding"] for each in answer["data"]] == [
            each["embedding"] for each in alone
        ] * 1000
        assert server.metric("camshaft:engine_restarts_total") == 1

        with server.begin("/v1/embeddings", input=TEXTS * 1000, service_tier="flex"):
            before = bulk_tokens()
            until(lambda: bulk_tokens() > before)
        server.wait_until_idle()  # its client has gone
        assert bulk_tokens() - before < answer["usage"]["prompt_tokens"]


@pytest.fixture(scope="module")
def decoder(tiny_model, runtime_folder):
    with Server(tiny_model, "--runner", "pooling", "--api-key", "first", "second") as running:
        yield running


def embed_with_key(server, key, **body):
    answer = server.request("/v1/embeddings", body, {"Authorization": f"Bearer {key}"})
    assert answer.status == 200, answer.body


def test_inputs_count_for_their_requests_tenant(decoder):
    embed_with_key(decoder, "second", input=make_texts(30, 12))
    assert decoder.metric("camshaft:tenant_prompt_tokens_total", tenant="key:2") == 42


def test_inputs_share_cached_blocks_only_under_one_cache_salt(decoder):
    def cached_tokens(**salt):
        before = decoder.metric("vllm:prefix_cache_hits_total")
        embed_with_key(decoder, "first", input="z" * 100, **salt)
        return decoder.metric("vllm:prefix_cache_hits_total") - before

    assert cached_tokens(cache_salt="ours") == 0
    assert cached_tokens(cache_salt="ours") > 0
    assert cached_tokens(cache_salt="theirs") == cached_tokens() == 0


def test_a_query_counts_towards_the_limit_once_for_each_document(decoder):
    body = {"query": "a" * 4000, "documents": ["b"] * 3000}
    answer = decoder.request("/rerank", body, {"Authorization": "Bearer first"})
    assert answer.status == 400 and b"tokens in all" in answer.body


def test_the_asyncio_interface(embedder):
    async def use():
        async with AsyncLLM(embedder) as llm:
            cancelled = asyncio.create_task(llm.embed(TEXTS * 1000, priority=10))
            [query], found = await asyncio.gather(llm.embed(TEXTS[0]), llm.score("a", TEXTS))
            cancelled.cancel()
            assert vectors(await llm.embed(TEXTS))[0] == query.outputs.embedding
            return query, found

    query, found = asyncio.run(use())
    assert query.outputs.hidden_size == 54 and len(found) == len(TEXTS)
