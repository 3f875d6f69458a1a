"""Two replicas on a Ray cluster of this machine alone. cluster_chaos.py has several nodes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from camshaft import LoRARequest, SamplingParams
from tests.support import batches
from tests.support.adapters import save_adapter
from tests.support.processes import CAMSHAFT, ExitWatch, run
from tests.support.servers import ENDLESS, Client, Server, until

pytestmark = pytest.mark.long

CLUSTER = """
import sys, ray
from ray import serve
from camshaft.ray import build_app
model, port, folder = sys.argv[1:]
small = {"include_dashboard": False, "object_store_memory": 80 << 20}
ray.init("local", num_cpus=2, _temp_dir=folder, **small)
serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
serving = {"served_model_names": ["tiny"], "tool_call_parser": "hermes"}
serving |= {"state_dir": f"{folder}/state", "service_tiers": {"flex": 7}}
serving |= {"allow_runtime_lora_updating": True}
serve.run(build_app(model, replicas=2, **serving, max_num_seqs=1))
print("cluster ready", flush=True)
sys.stdin.read()
serve.shutdown()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def cluster(slow_model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks cloud metadata addresses where it runs, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: use only loopback
        }
        command = [sys.executable, "-c", CLUSTER, slow_model, str(port), home]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, text=True, **pipes) as driver:
            assert "cluster ready\n" in driver.stdout
            yield Client(port)
            driver.communicate(timeout=120)


def test_streams_priorities_and_aborts_pass_through(cluster, llm):
    messages = [{"role": "user", "content": "Hi"}]
    chunks = list(
        cluster.openai.chat.completions.create(
            model="tiny", messages=messages, seed=1, max_tokens=12, stream=True
        )
    )
    [expected] = llm.chat(messages, SamplingParams(seed=1, max_tokens=12))[0].outputs
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text

    # Endless requests take both slots and the places behind them. Only a priority gets past them.
    bulk = [cluster.begin(**ENDLESS, service_tier="flex", stream=n % 2 == 0) for n in range(6)]
    cluster.wait_for_load(running=2, waiting=4)
    assert cluster.metric("camshaft:num_requests_running", priority="7") == 2
    assert cluster.metric("camshaft:replica_waiting") == 2
    assert [cluster.complete(prompt="a").status for _ in range(8)] == [200] * 8
    for connection in bulk:
        connection.close()
    assert [cluster.complete(prompt="a", priority=20).status for _ in range(8)] == [200] * 8


def test_adapters_reach_every_replica(cluster, slow_model, llm, tmp_path):
    save_adapter(slow_model, tmp_path)
    body = {"lora_name": "tuned", "lora_path": str(tmp_path)}
    assert cluster.request("/v1/load_lora_adapter", body).status == 200
    prompts, fields = list("abcdef"), {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    tuned = llm.generate(
        prompts, SamplingParams(**fields), lora_request=LoRARequest("a", 1, tmp_path)
    )
    with ThreadPoolExecutor(6) as threads:
        found = threads.map(
            lambda each: cluster.complete(model="tuned", prompt=each, **fields), prompts
        )
    assert [each.json()["choices"][0]["text"] for each in found] == [
        r.outputs[0].text for r in tuned
    ]
    assert (
        cluster.complete(prompt="a", **fields).json()["choices"][0]["text"]
        != tuned[0].outputs[0].text
    )


def test_replicas_take_a_tool_call_parser(cluster):
    answer = cluster.openai.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": {"name": "look"}}],
        tool_choice="auto",  # refused without a parser
        max_tokens=3,
    )
    assert answer.usage.completion_tokens > 0


def test_stored_responses_and_other_dialects(cluster):
    previous, counts = None, []
    for _ in range(8):
        made = cluster.openai.responses.create(
            model="tiny", input="Hi", max_output_tokens=1, previous_response_id=previous
        )
        previous = made.id
        assert cluster.openai.responses.retrieve(previous) == made
        counts.append(made.usage.input_tokens)
    assert counts == sorted(set(counts))
    asked = {
        "model": "claude-any",
        "max_tokens": 3,
        "messages": [{"role": "user", "content": "Hi"}],
    }
    with cluster.anthropic.messages.stream(**asked) as events:
        assert events.get_final_message().usage.output_tokens > 0


def test_batches_and_background_responses(cluster, server):
    lines = [batches.line(number) for number in range(12)]
    assert batches.answers(
        cluster.openai, batches.submit(cluster.openai, lines)
    ) == batches.answers(server.openai, batches.submit(server.openai, lines))
    responses = cluster.openai.responses
    made = responses.create(model="tiny", input="Hi", max_output_tokens=3, background=True)
    until(lambda: responses.retrieve(made.id).usage)


def test_a_private_cluster_keeps_to_loopback_and_leaves_nothing(tiny_model):
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with Server(tiny_model, "-dp", 2, "-tp", 2, env=environment) as server:
        expected = server.complete(prompt="a", seed=1).json()["choices"]
        done = run(CAMSHAFT, "replace", 0, 1, "--name", server.name)
        assert "replica 1: ready on 127.0.0.1" in done.stdout, done.stderr
        assert "no replica 2" in run(CAMSHAFT, "replace", 2, "--name", server.name).stderr
        assert server.complete(prompt="a", seed=1).json()["choices"] == expected
        status = json.loads(run(CAMSHAFT, "status", "--json", "--name", server.name).stdout)
        ranks = [psutil.Process(each["pid"]).children() for each in status["replicas"]]
        assert list(map(len, ranks)) == [2, 2]

        daemon = psutil.Process(server.process.pid)
        processes = [daemon, *daemon.children(recursive=True)]
        sockets = [each for process in processes for each in process.net_connections()]
        hosts = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
        assert {host.removeprefix("::ffff:") for host in hosts} <= {"127.0.0.1", "::1"}
        watch = ExitWatch(processes)
    assert watch.all_gone_within(30)
