"""What an operator types and sees: vLLM's command line, API keys from the environment, the log."""

import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest

from camshaft import SamplingParams, connect
from tests.support.models import edit_json
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Client, Server, read_answer

CHAT = {"messages": [{"role": "user", "content": "secret"}], "ignore_eos": True}
VLLM_FLAGS = """--trust-remote-code --max-model-len 2k --served-model-name one two
    --generation-config vllm --kv-cache-memory-bytes 200M --disable-log-stats
    --uvicorn-log-level warning"""


def answer_length(server, **fields):
    answer = server.request("/v1/chat/completions", CHAT | fields)
    return answer.json()["usage"]["completion_tokens"]


def test_a_command_line_for_vllm_works_and_runs_no_code_of_the_model(model_copy):
    (model_copy / "code.py").write_text(f"open({str(model_copy / 'ran')!r}, 'w')")
    edit_json(model_copy / "config.json", auto_map={"AutoModelForCausalLM": "code.Model"})
    edit_json(model_copy / "generation_config.json", max_new_tokens=3)
    with Server(model_copy, *VLLM_FLAGS.split(), "--disable-log-requests") as server:
        models = server.request("/v1/models").json()["data"]
        assert [(m["id"], m["max_model_len"]) for m in models] == [("one", 2000), ("two", 2000)]
        assert answer_length(server, model="two") > 1900
    ignored = re.findall(r"(\S+) has no effect", server.log)
    assert ignored == ["--trust-remote-code", "--disable-log-stats"]
    assert "request id=" not in server.log and not (model_copy / "ran").exists()


def test_the_models_length_is_a_default_and_the_operators_is_a_cap(model_copy):
    edit_json(model_copy / "generation_config.json", max_new_tokens=3)
    template = "{{ messages[0].content }}{{ tail }}"
    variables = "--chat-template", template, "--default-chat-template-kwargs.tail", "!"
    with Server(model_copy, *variables) as server, connect(server.name) as llm:
        assert (answer_length(server), answer_length(server, max_tokens=5)) == (3, 5)
        assert server.complete(prompt="a", ignore_eos=True).json()["usage"]["total_tokens"] == 17
        assert llm.get_default_sampling_params().max_tokens == 3
        assert llm.chat(CHAT["messages"])[0].prompt == "secret!"
        assert llm.chat(CHAT["messages"], chat_template_kwargs={"tail": "?"})[0].prompt == "secret?"
    with Server(model_copy, "--override-generation-config.max_new_tokens", 4) as server:
        assert [answer_length(server, max_tokens=most) for most in (None, 2, 9)] == [4, 2, 4]


@pytest.mark.parametrize(
    ("variable", "host"), [("CAMSHAFT_API_KEY", "0.0.0.0"), ("VLLM_API_KEY", "")]
)
def test_an_empty_key_variable_is_refused_beyond_loopback(variable, host):
    """There is no such model, so nothing would listen even if the check were gone."""
    done = run(CAMSHAFT, "start", "/nowhere", "--host", host, env=os.environ | {variable: " "})
    assert done.returncode == 1 and f"{variable} is set but empty" in done.stderr


def test_each_request_gets_one_line_and_an_unread_log_stalls_nothing(slow_model):
    with Server(slow_model, env=os.environ | {"CAMSHAFT_API_KEY": ""}) as server:
        server.read_log_until("CAMSHAFT_API_KEY is set but empty")
        body = CHAT | {"max_tokens": 3, "n": 2, "priority": 4}
        server.request("/v1/chat/completions", body, {"X-Request-Id": "mine"})
        line = server.read_log_until(r"request id=.*")[0]
        assert re.fullmatch(
            r'request id="chatcmpl-mine" priority=4 outcome=length prompt_tokens=24 '
            r"cached_tokens=0 output_tokens=6 queue_seconds=[\d.]+ first_token_seconds=[\d.]+ "
            r'total_seconds=[\d.]+ preemptions=0 model=".+" tenant="anonymous"',
            line,
        )
        with connect(server.name) as llm:
            endless = SamplingParams(max_tokens=None, ignore_eos=True)
            next(llm.stream("secret", endless, request_id="a\nb\x1b"))
            assert server.read_log_until(r"id=(.*) priority=0 outcome=abort")[1] == r'"a\nb\u001b"'
            # Several times what the pipe holds
            llm.generate(["secret"] * 1000, SamplingParams(max_tokens=1))
    assert server.log.count("request id=") == 1002 and "secret" not in server.log


def test_while_the_model_loads_health_is_503_and_requests_wait(model_copy):
    config = model_copy / "generation_config.json"
    text = config.read_text()
    config.unlink()
    os.mkfifo(config)  # loading stands still until the test writes to it
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(Server, model_copy, "--port", client.port)
        with config.open("w") as pipe:  # returns once the daemon is reading
            try:
                waiting = client.begin(prompt="a", max_tokens=1)
                with urlopen(f"{client.url}/health", timeout=20):
                    pass
            except OSError as error:
                refusal = error
            pipe.write(text)
            config.unlink()
        with starting.result():
            assert read_answer(waiting).status == client.request("/health").status == 200
    assert refusal.status == 503 and b"not loaded yet" in refusal.read()


def test_sighup_rereads_the_key_file_and_cuts_no_stream(slow_model, tmp_path):
    def status_with(key):
        return server.request("/v1/models", headers={"X-Api-Key": key}).status

    def hang_up(new_keys, expected_in_log):
        path.write_text(new_keys)
        server.process.send_signal(signal.SIGHUP)
        server.read_log_until(expected_in_log)
        return [status_with(key) for key in ("plain", "old-text", "new-text")]

    (path := tmp_path / "keys.toml").write_text('[site]\nkey = "old-text"')
    with Server(slow_model, "--api-key-file", path, "--api-key", "plain") as server:
        client = server.openai.with_options(api_key="old-text")
        stream = client.completions.create(
            model="", prompt="a", max_tokens=100_000, stream=True, extra_body={"ignore_eos": True}
        )
        assert hang_up("[site", "keys stay as they were") == [200, 200, 401]
        assert hang_up("", "holds no keys") == [200, 200, 401]
        assert hang_up('[site]\nkey = "new-text"', "There are 2 keys") == [200, 401, 200]
        assert next(stream).choices and server.metric("vllm:num_requests_running") == 1
        stream.close()
