"""`camshaft restart`: no connection is refused, no stream is cut, and no answer changes."""

import http.client
import json
import os
import shutil
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from camshaft import DaemonError, SamplingParams, connect
from tests.support.adapters import save_adapter
from tests.support.processes import CAMSHAFT, CHECKOUT, run
from tests.support.servers import ENDLESS, Answer, Client, Server, read_answer, until


def restart(server, *flags, **options):
    return run(CAMSHAFT, "restart", "--name", server.name, *flags, **options)


def begin_restart(server, *flags):
    command = [CAMSHAFT, "restart", "--name", server.name, *map(str, flags)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    server.read_log_until("Restarting")
    return process


def model_of(server):
    return server.request("/v1/models").json()["data"][0]


def stream(connection, number):
    body = {"prompt": f"Number {number}", "seed": number, "max_tokens": 40, "ignore_eos": True}
    body |= {"stream": True, "logprobs": 0, "priority": number % 3 * 10}
    connection.request("POST", "/v1/completions", json.dumps(body))
    response = connection.getresponse()
    events = Answer(response.status, response.headers, response.read()).events()
    logprobs = [event["choices"][0]["logprobs"] for event in events]
    return [
        pair
        for each in logprobs
        for pair in zip(each["tokens"], each["token_logprobs"], strict=True)
    ]


@pytest.mark.parametrize(
    ("restarts", "least"), [(1, 50), pytest.param(5, 500, marks=pytest.mark.long)]
)
def test_streams_go_through_restarts(tiny_model, restarts, least):
    """The clients never pause and never retry. Half of them keep their connections open."""
    with Server(tiny_model, "--disable-log-requests") as server, ThreadPoolExecutor(8) as pool:
        alone = http.client.HTTPConnection(*server.address, timeout=120)
        expected = [stream(alone, number) for number in range(24)]
        descriptors = psutil.Process(server.process.pid).num_fds()
        is_over = threading.Event()
        answered = []

        def call(client):
            connection = http.client.HTTPConnection(*server.address, timeout=120)
            while not is_over.is_set() or len(answered) < least:
                number = (len(answered) + client) % 24
                assert stream(connection, number) == expected[number]
                answered.append(number)
                if client % 2:
                    connection.close()
            connection.close()

        calls = [pool.submit(call, client) for client in range(8)]
        try:
            for count in range(1, restarts + 1):
                done = restart(server, "--max-num-seqs", 2 + count)
                assert done.returncode == 0, done.stderr
                assert model_of(server)["max_num_seqs"] == 2 + count
        finally:
            is_over.set()
        for each in calls:
            each.result()
        assert stream(alone, 0) == expected[0]  # it was idle all the while
        daemon = psutil.Process(server.process.pid)
        until(lambda: daemon.num_fds() <= descriptors + 2)
        assert len(daemon.children(recursive=True)) == 2


def test_bulk_work_ends_first_and_a_restart_can_be_given_up(slow_model):
    with Server(slow_model) as server, connect(server.name) as llm:
        bulk = server.begin(**ENDLESS, priority=10)
        server.wait_for_load(1)
        command = begin_restart(server, "--max-num-seqs", 3)
        held = server.begin(prompt="a", max_tokens=1, priority=10)
        assert server.complete(prompt="a", max_tokens=1).status == 200
        assert llm.generate("a", SamplingParams(max_tokens=1), use_tqdm=False)[0].finished
        assert "Another restart" in restart(server).stderr
        assert server.metric("camshaft:prompt_tokens_total", priority="10") == 1
        command.kill()
        command.communicate()
        assert read_answer(held).status == 200
        assert "goes on as it was" in restart(server, "--timeout", 0).stderr
        assert model_of(server)["max_num_seqs"] == 64
        server.wait_for_load(1)

        server.read_log_until("given up")
        server.read_log_until("given up")
        command = begin_restart(server, "--max-num-seqs", 3)
        held = server.begin(prompt="a", max_tokens=1, priority=10)
        with ThreadPoolExecutor(1) as pool:
            params = SamplingParams(max_tokens=1)
            local = pool.submit(llm.generate, "a", params, priority=10, use_tqdm=False)
            assert server.complete(prompt="a", max_tokens=1).status == 200
            bulk.close()
            assert command.communicate()[0] == "Restarted.\n"
            assert read_answer(held).status == 200 and local.result()[0].finished
        assert server.metric("camshaft:request_outcomes_total", priority="10") == 2

        assert restart(server, "--max-model-len", 100).returncode == 0
        assert model_of(server)["max_num_seqs"] == 3
        with pytest.raises(DaemonError, match="restarted with another"):
            llm.generate("a", use_tqdm=False)


def test_bad_settings_leave_the_daemon_as_it_was(tiny_model):
    with Server(tiny_model, "--served-model-name", "tiny") as server:
        for flags, cause in (
            (["--max-model-len", "1"], "max_model_len"),
            (["--port", "1"], "stop the daemon"),
            (["--lora-modules", f"a={tiny_model}"], "goes on as it was"),  # found only on loading
        ):
            done = restart(server, *flags)
            assert done.returncode and cause in done.stderr
            assert server.complete(model="tiny", prompt="a", max_tokens=1).status == 200
    assert "No daemon" in restart(server).stderr


@pytest.mark.long
def test_a_detached_daemon_becomes_a_new_version_with_its_keys_and_config(tiny_model, tmp_path):
    name = uuid.uuid4().hex[:8]
    (tmp_path / "flags.yaml").write_text("max-num-seqs: 5")
    flags = "--name", name, "--port", "0", "--config", "flags.yaml", "--api-key", "secret"
    assert run(CAMSHAFT, "start", tiny_model, *flags, cwd=tmp_path).returncode == 0
    try:
        newer = tmp_path / "newer" / "camshaft"
        shutil.copytree(CHECKOUT / "camshaft", newer, symlinks=True)
        for folder in ("frontend", "engine_core", "workers"):
            (newer.parent / folder).symlink_to(CHECKOUT / folder)
        with (newer / "__init__.py").open("a") as file:
            file.write('__version__ = "99.0"\n')
        (tmp_path / "flags.yaml").write_text("max-num-seqs: 6")
        before = json.loads(run(CAMSHAFT, "status", "--json", "--name", name).stdout)
        command = sys.executable, "-P", "-m", "camshaft", "restart", "--name", name
        done = run(*command, env=os.environ | {"PYTHONPATH": str(newer.parent)})
        assert done.returncode == 0, done.stderr
        after = json.loads(run(CAMSHAFT, "status", "--json", "--name", name).stdout)
        assert (after["version"], after["pid"], after["url"]) == (
            "99.0",
            before["pid"],
            before["url"],
        )
        client = Client(int(after["url"].rpartition(":")[2]))
        assert client.request("/v1/models").status == 401
        models = client.request("/v1/models", headers={"X-Api-Key": "secret"}).json()
        assert models["data"][0]["max_num_seqs"] == 6
        assert "secret" not in psutil.Process(after["pid"]).cmdline()
        assert run(CAMSHAFT, "logs", "--name", name).stdout.count("Serving") == 2
    finally:
        run(CAMSHAFT, "stop", "--name", name)


@pytest.mark.long
def test_batches_and_adapters_go_on(tiny_model, tmp_path):
    save_adapter(tiny_model, adapter := tmp_path / "adapter")
    body = {"model": "tuned", "prompt": "a", "max_tokens": 200, "ignore_eos": True, "seed": 1}
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n in range(60)]
    with Server(tiny_model, "--max-num-seqs", 1, "--disable-log-requests") as server:
        assert run(CAMSHAFT, "load", f"tuned={adapter}", "--name", server.name).returncode == 0
        assert "too long" in run(CAMSHAFT, "load", "a=" + "b" * 300, "--name", server.name).stderr
        expected = server.complete(**body).json()["choices"][0]["text"]
        file = server.openai.files.create(
            file="\n".join(map(json.dumps, lines)).encode(), purpose="batch"
        )
        batch = server.openai.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        assert restart(server, "--max-num-seqs", 64).returncode == 0
        until(lambda: server.openai.batches.retrieve(batch.id).status == "completed")
        records = server.request(f"/v1/batches/{batch.id}/results").body.splitlines()
        texts = [json.loads(each)["response"]["body"]["choices"][0]["text"] for each in records]
        assert texts == [expected] * 60
