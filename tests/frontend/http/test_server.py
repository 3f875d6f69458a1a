"""The server with many requests, waiting requests, and clients that leave."""

import re
import select

import pytest

from camshaft import SamplingParams
from tests.support.servers import ENDLESS, Server, read_answer

VLLM_SERIES = """
    num_requests_waiting num_requests_running kv_cache_usage_perc time_to_first_token_seconds_count
    inter_token_latency_seconds_bucket e2e_request_latency_seconds_sum prompt_tokens_total
    request_queue_time_seconds_count generation_tokens_total request_success_total
    num_preemptions_total prefix_cache_hits_total prefix_cache_queries_total
    spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total
"""


@pytest.fixture(scope="module")
def small(slow_model):
    with Server(slow_model, "--max-num-seqs", 2, "--max-waiting-requests", 4) as running:
        yield running


@pytest.mark.long
def test_a_thousand_open_streams_all_complete(server, llm):
    params = [SamplingParams(seed=seed, max_tokens=8) for seed in range(1000)]
    streams = [server.begin(prompt="a", seed=p.seed, max_tokens=8, stream=True) for p in params]
    for stream, expected in zip(streams, llm.generate(["a"] * 1000, params), strict=True):
        text = "".join(event["choices"][0]["text"] for event in read_answer(stream).events())
        assert text == expected.outputs[0].text
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_socket_frees_every_choice_at_every_stage(small, stream):
    decoding = small.begin(**ENDLESS, stream=stream)
    small.wait_for_load(running=1)
    prefilling = small.begin(**ENDLESS | {"prompt": [5] * 100_000}, stream=stream)
    small.wait_for_load(running=2)
    queued = small.begin(**ENDLESS | {"prompt": ["a", "b"]}, n=2, stream=stream)
    small.wait_for_load(running=2, waiting=4)
    for connection, running in ((queued, 2), (prefilling, 1), (decoding, 0)):
        connection.close()
        small.wait_for_load(running, waiting=0)
    small.wait_until_idle()


def test_a_waiting_stream_gets_comments_and_a_full_queue_gets_503(small):
    with small.begin(**ENDLESS, n=2):
        small.wait_for_load(running=2)
        with small.begin(**ENDLESS, n=4, stream=True) as waiting, waiting.makefile("rb") as lines:
            assert (
                next(line for line in lines if line.startswith((b":", b"data"))) == b": waiting\n"
            )
            for stream in (False, True):
                answer = small.complete(prompt="a", stream=stream)
                assert answer.status == 503 and int(answer.headers["Retry-After"]) >= 2  # none ends
    assert small.complete(prompt="a", n=5).status == 400  # it would never fit
    assert small.complete(prompt=["a"] * 5).status == 400
    small.wait_until_idle()


@pytest.mark.long
def test_a_long_prompt_is_tokenized_while_others_are_served(server):
    with server.begin("/tokenize", prompt="ab " * 1_000_000) as long:
        served = 0
        while not _has_data(long):
            served += server.complete(prompt="a", max_tokens=1).status == 200
        assert read_answer(long).json()["count"] == 3_000_000
    assert served >= 10  # with the loop blocked, at most those that got in first


def test_a_prompt_far_beyond_the_context_is_refused_before_it_is_all_tokenized(server):
    message = server.complete(prompt="ab " * 1_000_000).json()["error"]["message"]
    assert (
        int(re.search(r"more than (\d+) tokens, but the context limit is 4096", message)[1])
        < 20_000
    )


def test_an_urgent_prompt_is_tokenized_before_bulk_ones_that_came_first(server):
    bulk = [server.begin("/tokenize", prompt="ab " * 100_000, priority=10) for _ in range(12)]
    select.select(bulk, [], [])
    assert server.request("/tokenize", {"prompt": "ab " * 100_000}).status == 200
    assert sum(map(_has_data, bulk)) < 8
    assert {read_answer(connection).status for connection in bulk} == {200}


def _has_data(connection):
    return bool(select.select([connection], [], [], 0)[0])


def test_metrics_count_by_priority_with_few_labels(tiny_model):
    with Server(tiny_model) as server:
        names = {sample.name for sample in server.samples()}
        assert {f"vllm:{name}" for name in VLLM_SERIES.split()} <= names
        body = {"prompt": "a" * 20, "max_tokens": 5, "ignore_eos": True, "priority": 7}
        server.request("/v1/completions", body)
        server.request("/v1/completions", body | {"n": 2}, {"X-Vllm-Priority": "-3"})
        for name, labels, value in (
            ("vllm:prompt_tokens_total", {}, 40),
            ("vllm:generation_tokens_total", {}, 15),
            ("vllm:prefix_cache_hits_total", {}, 16),
            ("vllm:request_success_total", {"finished_reason": "length"}, 3),
            ("vllm:time_to_first_token_seconds_count", {}, 3),
            ("vllm:inter_token_latency_seconds_count", {}, 12),
            ("camshaft:generation_tokens_total", {"priority": "7"}, 5),
            ("camshaft:generation_tokens_total", {"priority": "-3"}, 10),
        ):
            assert server.metric(name, **labels) == value, name
        for priority in range(100, 140):
            server.complete(prompt="a", max_tokens=1, priority=priority)
        server.complete(prompt="a", max_tokens=1, priority=1)
        labels = {sample.labels.get("priority") for sample in server.samples()} - {None}
        assert labels == {"-3", "0", "1", "7", *map(str, range(100, 116)), "other"}
