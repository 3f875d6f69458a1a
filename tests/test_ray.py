"""Two replicas on a Ray cluster of this machine alone."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from camshaft import SamplingParams
from tests.support.servers import ENDLESS, Client, until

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

    # Endless requests, until every slot that Ray leads to is taken. Only a priority gets past them.
    bulk = []

    def add_one_and_look():
        bulk.append(cluster.begin(**ENDLESS, priority=10, stream=len(bulk) % 2 == 0))
        return all(cluster.metric("vllm:num_requests_running") for _ in range(4))

    until(add_one_and_look)
    assert [cluster.complete(prompt="a").status for _ in range(8)] == [200] * 8
    for connection in bulk:
        connection.close()
    assert [cluster.complete(prompt="a", priority=20).status for _ in range(8)] == [200] * 8


def test_replicas_take_a_tool_call_parser(cluster):
    answer = cluster.openai.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": {"name": "look"}}],
        tool_choice="auto",  # refused without a parser
        max_tokens=3,
    )
    assert answer.usage.completion_tokens > 0


def test_every_replica_speaks_every_dialect_and_finds_a_stored_response(cluster):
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
