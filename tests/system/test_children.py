"""Processes start from anywhere, die together, and leave nothing."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from camshaft import LLM, EngineDeadError, SamplingParams
from tests.support.processes import ExitWatch, engine_processes, run
from tests.support.servers import until

LONG = SamplingParams(n=64, max_tokens=4000, ignore_eos=True)
SCRIPT = """
import sys
from camshaft import LLM, SamplingParams
print("once", flush=True)
llm = LLM(sys.argv[1])
[result] = llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))
print(len(result.outputs[0].token_ids), {"torch", "numba", "numpy"} & set(sys.modules), flush=True)
"""


def start(model, **settings):
    known = psutil.Process().children()
    llm = LLM(model, **settings)
    return llm, engine_processes(os.getpid(), known)


@pytest.mark.parametrize(("index", "name"), [(0, "engine core"), (1, "worker")])
def test_without_restarts_a_dead_child_is_a_typed_error(tiny_model, index, name):
    llm, processes = start(tiny_model, max_restarts=0)
    with llm:
        watch, stream = ExitWatch(processes), llm.stream("Hi", LONG)
        next(stream)
        processes[index].kill()
        with pytest.raises(EngineDeadError, match=f"The {name} .* signal 9"):
            list(stream)
        with pytest.raises(EngineDeadError, match=name):
            llm.generate("Hi")
        assert watch.all_gone_within(2)


def test_closing_leaves_no_process_descriptor_or_thread(tiny_model):
    LLM(tiny_model).close()  # libraries open some things once
    gc.collect()
    me = psutil.Process()
    descriptors, joinable = me.num_fds(), set(threading.enumerate())
    native = {thread.id for thread in me.threads()}
    llm, (core, worker) = start(tiny_model)
    worker.suspend()  # even a stopped process must go
    llm.close()
    llm.close()
    assert not psutil.pid_exists(core.pid) and not psutil.pid_exists(worker.pid)
    assert me.num_fds() <= descriptors and set(threading.enumerate()) <= joinable
    # The kernel lists a thread for a moment after it is joined.
    until(lambda: {thread.id for thread in me.threads()} <= native, seconds=5)


def test_an_engine_outlives_its_thread_but_not_its_last_reference(tiny_model):
    with ThreadPoolExecutor(1) as pool:
        llm, processes = pool.submit(start, tiny_model).result()
    watch = ExitWatch(processes)
    assert llm.generate("Hi")[0].finished
    del llm
    assert watch.all_gone_within(2)


def test_a_script_needs_no_main_guard_and_may_sit_beside_clashing_names(tiny_model, tmp_path):
    for name in ("workers", "frontend", "engine_core", "zmq", "numba"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    temp = tmp_path / ("long" * 30)
    temp.mkdir()
    environment = os.environ | {"TMPDIR": str(temp)}
    done = run(sys.executable, "-P", "-", tiny_model, input=SCRIPT, cwd=tmp_path, env=environment)
    assert (done.stdout, done.stderr, done.returncode) == ("once\n3 set()\n", "", 0)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_children_die_with_the_script(tiny_model, tmp_path, ending):
    script = SCRIPT + (
        "stream = llm.stream('Hi', SamplingParams(n=128, max_tokens=4000, ignore_eos=True))\n"
        "next(stream), print('running', flush=True), list(stream)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tiny_model],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
    ) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"once\n", b"3 set()\n"]
        assert process.stdout.readline() == b"running\n"
        watch = ExitWatch(engine_processes(process.pid))
        os.killpg(process.pid, ending)  # as a terminal does
        assert watch.all_gone_within(5)
        assert process.stderr.read().count(b"Traceback") == (ending == signal.SIGINT)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_a_damaged_kernel_is_compiled_again(tmp_path):
    program = (
        "from camshaft.workers.backends.cpu.packing import Packer; import numpy as np\n"
        "from camshaft.workers.backends.cpu.arithmetic import *\n"
        "packer = Packer(Arithmetic('float32', 'float32', False))\n"
        "[panels] = packer.pack([np.ones((1, 1), np.float16)], None, False).parts\n"
        "import sys; assert 'numba' not in sys.modules\n"
        "print(panels.planes.view(np.float16).max())"
    )

    def pack(cache):
        done = run(sys.executable, "-c", program, env=os.environ | {"XDG_CACHE_HOME": str(cache)})
        assert done.stdout == "1.0\n", done.stderr
        return done.stderr

    assert "Compiled 1 of" in pack(tmp_path) and pack(tmp_path) == ""
    [file] = tmp_path.rglob("*._gather_plane")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert "Compiled 1 of 1" in pack(tmp_path)
    assert "XDG_CACHE_HOME" in pack("/proc/nowhere")


def test_it_needs_no_home_and_keeps_its_ring_out_of_dev_shm(tiny_model):
    environment = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": ""}
    environment["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    script = SCRIPT + "import psutil; print(psutil.Process().children(True)[-1].memory_maps())"
    done = run(sys.executable, "-c", script, tiny_model, env=environment)
    assert done.stdout.startswith("once\n3 set()") and "memfd:camshaft-ring" in done.stdout


def test_an_idle_engine_never_wakes_and_still_answers(tiny_model, llm):
    idle, processes = start(tiny_model)
    with idle:
        before = [process.num_ctx_switches().voluntary for process in processes]
        llm.generate("time passes", SamplingParams(max_tokens=1000, ignore_eos=True))
        after = [process.num_ctx_switches().voluntary for process in processes]
        assert sum(after) - sum(before) <= 4  # they may have been on their way to sleep
        assert idle.generate("Hi")[0].finished


def test_a_script_that_is_killed_while_the_model_loads_leaves_nobody(tiny_model):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, tiny_model], stdout=subprocess.PIPE
    ) as script:
        until(lambda: len(psutil.Process(script.pid).children(recursive=True)) == 2)
        watch = ExitWatch(engine_processes(script.pid))
        script.kill()
    assert watch.all_gone_within(2)
