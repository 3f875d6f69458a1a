"""The real SDK against a real server. The embedded engine says what is right."""

import os

import openai
import pytest

from camshaft import SamplingParams, __version__
from tests.support.servers import Server

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
PARAMS = SamplingParams(temperature=0, max_tokens=12, logprobs=3)


def test_chat_equals_the_library(server, llm):
    [expected] = llm.chat(HELLO, PARAMS)
    [choice] = expected.outputs
    reply = server.openai.chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=3, **GREEDY
    )
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == (
        "assistant",
        choice.text,
    )
    assert reply.choices[0].finish_reason == choice.finish_reason
    for given, entry in zip(reply.choices[0].logprobs.content, choice.logprobs, strict=True):
        assert [top.logprob for top in given.top_logprobs] == [s.logprob for s in entry.values()]
        assert given.logprob == given.top_logprobs[0].logprob
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == len(choice.token_ids)
    assert 0 <= reply.metrics["queue_seconds"] < reply.metrics["first_token_seconds"]


def test_a_streamed_chat_opens_with_a_token_and_closes_with_usage(server, llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, last = server.openai.chat.completions.create(
        model="tiny",
        messages=parts,
        temperature=0,
        max_completion_tokens=12,
        stop=None,
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body={"return_token_ids": True, "some_future_field": 1},
    )
    [expected] = llm.chat(HELLO, PARAMS)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == expected.outputs[0].text
    assert choices[0].delta.role == "assistant" and choices[0].token_ids
    assert chunks[0].prompt_token_ids == expected.prompt_token_ids
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert chunks[0].usage.completion_tokens == len(choices[0].token_ids)
    assert (last.choices, last.usage.completion_tokens, last.metrics["preemptions"]) == ([], 12, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_every_form_of_prompt_and_the_order_of_choices(server, llm, stream):
    expected = llm.generate(["one", "two"], SamplingParams(n=2, seed=5, max_tokens=6))
    ids = [result.prompt_token_ids for result in expected]
    texts = [choice.text for result in expected for choice in result.outputs]
    for prompt, count in (("one", 2), (ids[0], 2), (["one", "two"], 4), (ids, 4)):
        reply = server.openai.completions.create(
            model="tiny", prompt=prompt, n=2, seed=5, max_tokens=6, stream=stream
        )
        found = [""] * count
        for chunk in reply if stream else [reply]:
            for choice in chunk.choices:
                found[choice.index] += choice.text
        assert found == texts[:count]


def test_every_sampling_field_reaches_the_engine(server, llm):
    fields = {
        **{"seed": 1, "temperature": 1.3, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
        **{"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        **{"logit_bias": {"1": 4}, "skip_special_tokens": False, "ignore_eos": True},
        **{"max_tokens": 60, "min_tokens": 30, "stop_token_ids": [1], "stop": list("12345")},
        "include_stop_str_in_output": True,
    }
    [choice] = server.complete(prompt="Hi", return_token_ids=True, **fields).json()["choices"]
    [expected] = llm.generate("Hi", SamplingParams(**fields))[0].outputs
    assert (choice["token_ids"], choice["text"]) == (expected.token_ids, expected.text)
    assert choice["stop_reason"] == expected.stop_reason is not None


def test_defaults_and_nulls(server):
    names = "max_tokens temperature n stop logprobs stream stream_options priority tools model"
    reply = server.complete(prompt="Hi", ignore_eos=True, **dict.fromkeys(names.split())).json()
    assert reply["usage"]["completion_tokens"] == 16


def test_a_repeated_prompt_reports_its_cached_tokens(server):
    replies = [server.openai.completions.create(prompt="c" * 40, **GREEDY) for _ in range(2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 32]
    assert replies[1].metrics["cached_tokens"] == 32


def test_the_small_routes(server, llm, tiny_model):
    [model] = server.openai.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", str(tiny_model), 4096)
    assert server.openai.models.retrieve("tiny") == model
    assert server.request("/version").json() == {"version": __version__}
    tokens = server.request("/tokenize", {"prompt": "END é", "return_token_strs": True}).json()
    assert (tokens["count"], tokens["token_strs"][0]) == (5, "EN")
    assert server.request("/detokenize", {"tokens": tokens["tokens"]}).json() == {"prompt": "END é"}
    chat = server.request("/tokenize", {"messages": HELLO}).json()
    assert chat["tokens"] == llm.chat(HELLO, PARAMS)[0].prompt_token_ids
    for path, status in (("/nowhere", 404), ("/v1/completions", 405), ("/v1/models/other", 404)):
        answer = server.request(path)
        assert answer.status == status
        assert answer.json()["error"].keys() == {"message", "type", "param", "code"}


def test_continuing_and_echoing_the_final_message(server, llm):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    reply = server.openai.chat.completions.create(
        messages=messages, extra_body=options | {"echo": True}, **GREEDY
    )
    [expected] = llm.chat(messages, PARAMS, **options)
    assert reply.choices[0].message.content == "Well," + expected.outputs[0].text


def test_the_request_id_comes_back_and_may_repeat(server):
    for _ in range(2):
        answer = server.request("/v1/completions", {"prompt": "a"}, {"X-Request-Id": "mine"})
        assert (answer.headers["x-request-id"], answer.json()["id"]) == ("mine", "cmpl-mine")


def test_the_sdk_raises_its_own_errors(server):
    with pytest.raises(openai.NotFoundError, match="'tiny'"):
        server.openai.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as refusal:
        server.openai.completions.create(model="tiny", prompt="a", top_p=2, stream=True)
    assert refusal.value.param == "top_p"


def test_a_key_guards_every_route_but_health_and_metrics(tiny_model):
    with Server(tiny_model, env=os.environ | {"VLLM_API_KEY": "secret"}) as server:
        for path in ("/v1/models", "/version", "/tokenize", "/v1/completions", "/health/", "/x"):
            for header in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer s\xe9cret"):
                assert server.request(path, {}, {"Authorization": header}).status == 401
        assert [server.request(path).status for path in ("/health", "/metrics")] == [200, 200]
        with pytest.raises(openai.AuthenticationError):
            server.openai.models.list()
        assert server.openai.with_options(api_key="secret").models.list().data
