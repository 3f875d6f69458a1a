"""Starting, asking and stopping daemons."""

import json
import os
import signal
import socket
import stat
import subprocess
import tempfile
import uuid
from pathlib import Path

import openai
import psutil
import pytest

from camshaft import DaemonError, EngineDeadError, SamplingParams, connect
from tests.support.processes import CAMSHAFT, ExitWatch, run
from tests.support.servers import ENDLESS, Server, read_answer


@pytest.fixture
def name():
    yield (name := uuid.uuid4().hex[:8])
    run(CAMSHAFT, "stop", "--now", "--name", name)


def status(name):
    done = run(CAMSHAFT, "status", "--json", "--name", name)
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found["state"] == "ready" else 3)
    return found


def tree(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def test_start_status_logs_and_stop(tiny_model, name, runtime_folder):
    assert status(name)["state"] == "stopped"
    started = run(CAMSHAFT, "start", tiny_model, "--name", name, "--port", 0, "--api-key", "hush")
    found = status(name)
    assert found["state"] == "ready" and found["url"] in started.stdout
    assert found["url"] in run(CAMSHAFT, "status", "--name", name).stdout
    assert found["url"] in run(CAMSHAFT, "logs", "--name", name).stdout
    assert "hush" not in str(psutil.Process(found["pid"]).cmdline())
    assert stat.S_IMODE(runtime_folder.stat().st_mode) == 0o700

    watch = ExitWatch(tree(found["pid"]))
    assert run(CAMSHAFT, "stop", "--name", name).stdout == "Stopped.\n"
    assert watch.all_gone_within(0) and status(name)["state"] == "stopped"
    assert [path.suffix for path in runtime_folder.glob(f"{name}.*")] == [".log"]
    assert run(CAMSHAFT, "logs", "-f", "-n", 1, "--name", name).stdout.endswith("Stopped.\n")


@pytest.mark.parametrize("flags", [["--help"], ["--port", "none"]])
def test_serve_leaves_nothing_if_it_never_needs_its_engine(flags):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own has too long a path for a socket
        done = run(CAMSHAFT, "serve", *flags, env=os.environ | {"TMPDIR": folder})
        assert "Usage" in done.stdout + done.stderr and not [*Path(folder).iterdir()]


def test_the_engine_that_serve_starts_early_is_ended_if_no_model_is_loaded():
    with Server("--max-loaded-models=1") as server:
        assert not psutil.Process(server.process.pid).children()


def test_of_eight_that_start_at_once_one_wins(tiny_model, name):
    command = [CAMSHAFT, "start", str(tiny_model), "--name", name, "--no-http"]
    starts = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(8)]
    errors = [start.communicate()[1] for start in starts]
    assert sorted(start.returncode for start in starts) == [0] + [1] * 7
    assert sum("already running" in error for error in errors) == 7
    assert status(name)["state"] == "ready"


def test_a_killed_daemons_files_mislead_nobody(tiny_model, name, runtime_folder):
    run(CAMSHAFT, "start", tiny_model, "--name", name, "--no-http")
    client, processes = connect(name), tree(status(name)["pid"])
    watch = ExitWatch(processes)
    processes[0].kill()
    assert watch.all_gone_within(2) and (runtime_folder / f"{name}.sock").exists()
    assert "No daemon" in run(CAMSHAFT, "stop", "--name", name).stdout
    with pytest.raises(DaemonError, match="camshaft start"):
        connect(name)

    assert run(CAMSHAFT, "start", tiny_model, "--name", name, "--no-http").returncode == 0
    with pytest.raises(DaemonError, match="gone away"):
        client.generate("stale")
    assert status(name)["priorities"][0]["prompt_tokens"] == 0


def test_start_says_why_it_failed(tiny_model, model_copy, name):
    def failure(*arguments):
        done = run(CAMSHAFT, "start", "--name", name, *arguments)
        assert done.returncode == 1 and status(name)["state"] == "stopped"
        [line] = done.stderr.splitlines()
        return line

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure(tiny_model, "--port", taken.getsockname()[1])
    weights = model_copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors" in failure(model_copy, "--port", 0)
    assert "can't name a daemon" in failure(tiny_model, "--name", "../x")


def test_a_folder_that_others_can_enter_is_refused(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.setenv("CAMSHAFT_RUNTIME_DIR", str(tmp_path))
    with pytest.raises(DaemonError, match="0700"):
        connect()


def test_another_protocol_version_is_refused(server, monkeypatch):
    monkeypatch.setattr("camshaft.frontend.remote.connection.PROTOCOL_VERSION", 999)
    with pytest.raises(DaemonError, match="this program speaks 999"):
        connect()


def test_a_signal_drains_and_a_second_cuts_short(slow_model):
    with Server(slow_model, "--shutdown-timeout", 600) as server, connect(server.name) as client:
        finite = server.begin(**ENDLESS | {"max_tokens": 3000})
        endless = server.openai.completions.create(
            model="", prompt="a", stream=True, extra_body=ENDLESS
        )
        remote = client.stream("a", SamplingParams(max_tokens=None, ignore_eos=True))
        next(remote)
        watch = ExitWatch(tree(server.process.pid))
        server.process.send_signal(signal.SIGTERM)
        server.read_log_until("Draining")
        assert server.request("/health").status == server.complete(prompt="a").status == 503
        assert status(server.name)["state"] == "draining"
        assert read_answer(finite).json()["usage"]["completion_tokens"] == 3000

        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        with pytest.raises(EngineDeadError):
            list(remote)
        assert watch.all_gone_within(5) and server.process.wait() == 0


def test_top_shows_each_priority(slow_model):
    with Server(slow_model) as server, server.begin(**ENDLESS, n=3, priority=42):
        server.wait_for_load(running=3)
        view = run(CAMSHAFT, "top", "--name", server.name, "--interval", 0.2).stdout
    [row] = [line.split() for line in view.splitlines() if line.split()[:1] == ["42"]]
    assert row[1:3] == ["3", "0"] and int(row[4]) > 0 and "KV cache" in view
