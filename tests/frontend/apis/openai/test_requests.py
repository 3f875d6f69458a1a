"""Requests that have broken other engines. A neighbour streams beside each, and must not change."""

import json
import math
import socket

import pytest

from camshaft.vllm_names import SAMPLING_PARAMETERS, by_name
from tests.support.models import EOS, SECOND_EOS, TINY_SHAPE
from tests.support.servers import read_answer

VOCAB_SIZE = TINY_SHAPE["vocab_size"]
NEIGHBOUR = {"prompt": "next door", "seed": 1, "max_tokens": 40, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(autouse=True)
def neighbour(server):
    alone, beside = server.complete(**NEIGHBOUR), server.begin(**NEIGHBOUR)
    yield
    assert read_answer(beside).json()["choices"] == alone.json()["choices"]
    assert server.request("/health").status == 200


def texts(server, **body):
    """Checks that the stream and the whole agree. Returns the whole choice."""
    [whole] = server.complete(temperature=0, **body).json()["choices"]
    pieces = [e["choices"][0] for e in server.complete(temperature=0, stream=True, **body).events()]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    assert pieces[-1]["finish_reason"] == whole["finish_reason"]
    return whole["text"], whole["finish_reason"]


def test_a_stop_string_across_tokens(scripted_server):
    assert texts(scripted_server, prompt=">", stop="END") == ("x", "stop")
    assert texts(scripted_server, prompt=">", stop="END", max_tokens=2) == ("xEN", "length")


def test_an_emoji_made_of_four_tokens(scripted_server):
    assert texts(scripted_server, prompt="<") == ("😀!", "stop")
    message = [{"role": "user", "content": "<"}]
    reply = scripted_server.openai.chat.completions.create(
        model="tiny",
        messages=message,
        temperature=0,
        max_tokens=4,
        logprobs=True,
        extra_body={"continue_final_message": True},
    )
    raw = bytes(byte for token in reply.choices[0].logprobs.content for byte in token.bytes)
    assert raw.decode() == reply.choices[0].message.content == "😀"


def test_min_tokens_holds_back_both_eos_ids(scripted_server):
    def tokens(**body):
        reply = scripted_server.complete(prompt="!", temperature=0, return_token_ids=True, **body)
        return reply.json()["choices"][0]["token_ids"]

    assert tokens() == [EOS] and tokens(logit_bias={EOS: -100}) == [SECOND_EOS]
    held_back = tokens(min_tokens=5)
    assert len(held_back) > 5 and not {EOS, SECOND_EOS} & {*held_back[:5]}


def test_seeded_choices_differ_yet_repeat(server):
    def run():
        found, endings = ["", "", ""], []
        for event in server.complete(prompt="a", n=3, seed=7, temperature=1, stream=True).events():
            [choice] = event["choices"]
            found[choice["index"]] += choice["text"]
            endings += [choice["index"]] if choice["finish_reason"] else []
        assert sorted(endings) == [0, 1, 2]
        return found

    assert run() == run() and len(set(run())) == 3


def test_logprobs_stay_finite_under_top_k(server):
    logprobs = server.complete(prompt="a", top_k=1, logprobs=5).json()["choices"][0]["logprobs"]
    for chosen, top in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        assert all(map(math.isfinite, top.values())) and chosen == max(top.values())


@pytest.mark.parametrize("stream", [False, True])
def test_scoring_a_prompt_fresh_and_cached(server, stream):
    prompt = f"{stream} is a prompt that is longer than two blocks."
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0, "stream": stream}
    answers = [server.complete(**body), server.complete(**body)]
    [fresh], [cached] = [(a.events()[0] if stream else a.json())["choices"] for a in answers]
    logprobs = fresh["logprobs"]
    assert fresh == cached and fresh["text"] == "".join(logprobs["tokens"]) == prompt
    assert logprobs["text_offset"] == list(range(len(prompt)))
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, chosen, top in list(zip(*list(logprobs.values())[:3], strict=True))[1:]:
        assert top[token] == chosen


def test_every_streamed_choice_echoes_the_whole_prompts_logprobs(server):
    body = {"prompt": "e" * 600, "echo": True, "logprobs": 0, "n": 3, "max_tokens": 2}
    counts = [0, 0, 0]
    for event in server.complete(stream=True, ignore_eos=True, **body).events():
        counts[event["choices"][0]["index"]] += len(event["choices"][0]["logprobs"]["tokens"])
    assert counts == [602] * 3


def test_prompts_at_the_context_limit(scripted_server):
    reply = scripted_server.complete(prompt=[5] * 31, ignore_eos=True).json()
    assert reply["usage"]["completion_tokens"] == 1
    for length in (32, 33):
        answer = scripted_server.complete(prompt=[5] * length)
        assert answer.status == 400
        assert f"{length} tokens, but the context limit is 32" in answer.json()["error"]["message"]
        for words in (b"maximum context length is 32 tokens", b"context_length_exceeded"):
            assert words in answer.body


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (
            "prompt",
            ["", [""], [], [[]], None, 5, {}, [1.5], [True], ["a", 5], [["a"]], ["a"] * 1025],
        ),
        ("prompt", [[-1], [VOCAB_SIZE], [[5], [VOCAB_SIZE]], [10**30]]),
        ("logit_bias", [{"-1": 1}, {str(VOCAB_SIZE): 1}, {"a": 1}, {"5": None}, [1]]),
        ("stop_token_ids", [[-1], [VOCAB_SIZE], 5]),
        ("priority", [10**30, 2**31, 1.5, "high", True]),
        ("seed", [2**64]),
        ("temperature", [-1, "0"]),
        ("top_p", [0]),
        ("n", [0, 129]),
        ("logprobs", [21, True]),
        ("stop", [["a"] * 65, [1]]),
        ("stream_options", [1]),
        ("best_of", [2]),
        ("suffix", ["a"]),
        ("tools", [[{"type": "function"}]]),
        ("response_format", [{"type": "yaml"}, {"type": "json_schema"}, "json"]),
    ],
)
def test_a_bad_value_is_refused_by_name(server, name, values):
    for value in values:
        answer = server.complete(**{"prompt": "a", "stream": True, name: value})
        assert (answer.status, answer.json()["error"]["param"]) == (400, name), value


def test_bad_chats_and_headers_are_refused(server):
    user = {"role": "user", "content": "a"}
    for body in (
        {},
        {"messages": []},
        {"messages": "a"},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"messages": [user] * 4097},
        {"messages": [user], "top_logprobs": 2},
        {"messages": [user], "chat_template": "{{ 1 }}"},
        {"messages": [user], "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    ):
        assert server.request("/v1/chat/completions", body).status == 400, body
    for header in (
        {"X-Vllm-Priority": "1.5"},
        {"X-Vllm-Priority": "9" * 11},
        {"X-Request-Id": "é"},
    ):
        assert server.request("/v1/completions", {"prompt": "a"}, header).status == 400


def test_extreme_values_that_have_a_meaning(server):
    def choices(**body):
        return server.complete(prompt="a", seed=1, **body).json()["choices"]

    assert choices(temperature=1e-40) == choices(temperature=0)
    assert choices(top_k=9_999_999) == choices(max_tokens=16.0) == choices()


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "stop": ["\\udc00"], "stream": true}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "x": %s%s}' % (b"[" * 64, b"]" * 64),
        b'{"prompt": %s}' % (b"[" * 200_000),
        b'{"prompt": "a", "n": %s}' % (b"9" * 5000),
        b"[]",
        b"",
    ],
    ids=lambda body: repr(body[:40]),
)
def test_a_malformed_body_is_refused(server, body):
    answer = server.request("/v1/completions", body)
    assert answer.status == 400 and answer.json()["error"]["message"]


def test_a_huge_body_or_head_is_refused(server):
    huge = json.dumps({"prompt": "a" * (5 << 20)}).encode()
    for body in (huge, iter([huge])):  # with a length, and in chunks
        assert server.request("/v1/completions", body).status == 413
    with socket.create_connection(server.address) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * 66_000)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_http_refuses_the_sampling_parameters_that_python_refuses(server):
    table = by_name(SAMPLING_PARAMETERS)
    for name in (name for name in table if table[name].harmless is not None):
        reply = server.complete(prompt="a", **{name: [2]})
        assert (reply.status, reply.json()["error"]["param"]) == (400, name)
    harmless = {"best_of": 1, "logprob_token_ids": [], "detokenize": True}
    assert server.complete(prompt="a", max_tokens=1, **harmless).status == 200
