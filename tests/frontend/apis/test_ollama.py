"""Ollama's API through its own Python package, and filling in the middle."""

import json

import ollama
import pytest
import tokenizers

from camshaft import InvalidRequestError
from camshaft.frontend.apis.ollama.requests import read_keep_alive
from tests.support.agent_model import ANSWER, ARGUMENTS, LOOK, SCHEMA, THOUGHT
from tests.support.models import byte_level_tokenizer, save_scripted_model, save_tokenizer
from tests.support.servers import Server

TOOLS = [{"type": "function", "function": LOOK}]
GREEDY = {"temperature": 0}


@pytest.fixture
def client(agent_server):
    return ollama.Client(agent_server.url)


def ask(text):
    return [{"role": "user", "content": text}]


def test_the_model_is_listed_and_shown(client, agent_server):
    [listed] = client.list().models
    assert listed.model == client.ps().models[0].model == "tiny:latest"
    assert len(listed.digest) == 64 and listed.size and listed.details.family == "llama"
    shown = client.show("tiny:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert ".Suffix" not in shown.template
    assert agent_server.request("/api/show", {"name": "tiny"}).status == 200
    assert agent_server.request("/", method="HEAD").status == 200
    version = agent_server.request("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


def test_a_round_trip_with_a_thought_and_a_tool(client):
    whole = client.chat("tiny", ask("Hi?"), tools=TOOLS, options=GREEDY)
    pieces = list(client.chat("tiny", ask("Hi?"), tools=TOOLS, options=GREEDY, stream=True))
    assert whole.message.thinking == "".join(p.message.thinking or "" for p in pieces) == THOUGHT
    assert whole.message.content == "".join(piece.message.content for piece in pieces) == "Sure."
    [call] = [call for piece in pieces for call in piece.message.tool_calls or ()]
    assert [call] == whole.message.tool_calls and call.function.arguments == json.loads(ARGUMENTS)
    assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    for last in (whole, pieces[-1]):
        assert (last.done_reason, last.eval_count) == ("stop", 10)
        assert last.total_duration >= last.eval_duration > 0

    messages = [*ask("Hi?"), whole.message, {"role": "tool", "content": "."}]  # no id and no name
    assert client.chat("tiny", messages, tools=TOOLS, options=GREEDY).message.content == ANSWER


def test_a_body_as_curl_sends_it_gets_json_lines(agent_server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = {"model": "tiny", "prompt": ".", "options": {"num_ctx": 8, "num_predict": -1, **GREEDY}}
    reply = agent_server.request("/flex/api/generate", body, form)
    lines = [json.loads(line) for line in reply.body.decode().removesuffix("\n").split("\n")]
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert "".join(line["response"] for line in lines) == ANSWER and lines[-1]["done"]
    assert agent_server.metric("camshaft:generation_tokens_total", priority="10")


def test_options_and_formats_are_obeyed(client):
    def generate(prompt=".", **fields):
        return client.generate("tiny", prompt, **{"options": GREEDY} | fields)

    assert generate(options={"num_predict": 1, **GREEDY}).done_reason == "length"
    assert generate(options={"stop": ["Obs"], **GREEDY}).response == "It is shut. "
    assert json.loads(generate(format=SCHEMA, think=False).response) == json.loads(ARGUMENTS)
    assert generate(raw=True).prompt_eval_count == 1 < generate().prompt_eval_count
    assert generate("?", raw=True).response.startswith("<think>")
    assert generate("?").thinking == THOUGHT and not generate("?", think=False).thinking


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("chat", {"model": "other", "messages": ask("a")}, 404, "not served"),
        ("chat", {"messages": [ask("a")[0] | {"images": ["AA=="]}]}, 400, "image"),
        ("chat", {"messages": ask("a" * 5000)}, 400, "4096"),
        ("chat", {"messages": ask("a"), "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": ask("a"), "format": "yaml"}, 400, "format"),
        ("generate", {"prompt": "a", "options": {"mirostat": 1}}, 400, "mirostat"),
        ("generate", {"prompt": "a", "options": {"top_p": "x"}}, 400, "top_p"),
        ("generate", {"prompt": "a", "context": [1]}, 400, "context"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "filling in the middle"),
        ("embed", {"input": "a"}, 400, "can't give embeddings"),
        ("create", {"model": "a"}, 404, "no route"),
    ],
)
def test_refusals_are_plain_text(agent_server, route, body, status, cause):
    reply = agent_server.request(f"/api/{route}", body)
    assert reply.status == status and cause in reply.json()["error"]


def test_keep_alive():
    given = [None, 0, 2.5, -1, "300", "5m", "1h30m", "250ms", "-1m"]
    expected = [None, 0, 2.5, -1, 300, 300, 5400, 0.25, -60]
    assert [read_keep_alive({"keep_alive": each}) for each in given] == expected
    with pytest.raises(InvalidRequestError):
        read_keep_alive({"keep_alive": True})


def test_embeddings_need_a_key_and_an_empty_request_loads_or_unloads(embedder, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[jobs]\nkey = "bulk"\ndefault_priority = 10')
    flags = "--served-model-name", "e", "--api-key", "none", "--api-key-file", keys
    with Server(embedder, *flags) as server:
        limited = ollama.Client(server.url, headers={"Authorization": "Bearer bulk"})
        with pytest.raises(ollama.ResponseError, match="may not manage"):
            limited.generate("e", keep_alive=0)
        with pytest.raises(ollama.ResponseError, match="API key"):
            ollama.Client(server.url).list()
        client = ollama.Client(server.url, headers={"Authorization": "Bearer none"})
        expected = server.openai.embeddings.create(model="e", input=["a", "b"]).data
        assert client.generate("e", keep_alive=0).done_reason == "unload"
        assert not client.ps().models and server.request("/health").status == 200
        found = client.embed("e", ["a", "b", "c " * 5000]).embeddings
        assert found[:2] == [each.embedding for each in expected]
        assert client.embeddings("e", "a").embedding == found[0]
        assert client.chat("e").done_reason == "load"
        with pytest.raises(ollama.ResponseError):
            client.embed("e", "c " * 5000, truncate=False)


def test_infill(tmp_path):
    tokenizer = byte_level_tokenizer()
    markers = [f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle", "pad")]
    tokenizer.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in markers])
    prefix, suffix, middle, pad = map(tokenizer.token_to_id, markers)
    space, line = tokenizer.encode(" ").ids + tokenizer.encode("\n").ids
    chains = [[middle, space, line, pad, space]]
    save_scripted_model(tmp_path, chains, vocab_size=tokenizer.get_vocab_size())
    save_tokenizer(tmp_path, tokenizer)
    with Server(tmp_path, "--served-model-name", "code") as server:
        text = "a<|fim_suffix|></s>"
        body = {"prompt": text, "suffix": "b", "return_token_ids": True, **GREEDY}
        [choice] = server.complete(**body).json()["choices"]
        plain = [tokenizer.encode(each).ids[0] for each in f"{text}b"]
        assert choice["prompt_token_ids"] == [prefix, *plain[:-1], suffix, plain[-1], middle]
        assert (choice["text"], choice["finish_reason"]) == (" \n", "stop")
        assert server.complete(prompt=[5], suffix="b").status == 400

        client = ollama.Client(server.url)
        assert client.generate("code", "", suffix="b", options=GREEDY).response == " \n"
        shown = client.show("code")
        assert "insert" in shown.capabilities and ".Suffix" in shown.template
