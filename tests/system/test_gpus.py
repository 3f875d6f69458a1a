"""Each fault of a GPU machine gives one clear message. The driver and torch are stand-ins."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.models import TINY_SHAPE
from tests.support.processes import CAMSHAFT, CHECKOUT, run

# It has no mem_get_info or set_device, which would make a context.
TORCH = """
import os, threading, types
class cuda:
    capabilities = os.environ["CAPABILITIES"].split()
    def init():
        if os.environ.get("FAULT") == "hang":
            threading.Event().wait()
        if "FAULT" in os.environ:
            raise RuntimeError(os.environ["FAULT"])
    def device_count():
        return len(cuda.capabilities)
    def get_device_properties(n):
        major, minor = map(int, cuda.capabilities[n])
        return types.SimpleNamespace(
            name=f"Card {n}", uuid=f"id{n}", total_memory=80 << 30, major=major, minor=minor
        )
"""
# Its order isn't CUDA's, and it has no figure for one GPU.
NVIDIA_SMI = "#!/bin/sh\nprintf 'GPU-id1, 3000\\nGPU-id2, [N/A]\\nGPU-id0, 20000\\n'\n"


@pytest.fixture
def machine(tmp_path):
    """The environment of a machine with two good GPUs."""
    libraries = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    (tmp_path / "libcuda.so.1").symlink_to(next(name for name in libraries if "/libm." in name))
    for name, text in {
        "torch.py": TORCH,
        "nvidia-smi": NVIDIA_SMI,
        "gcc": "",
        "Python.h": "",
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    places = dict.fromkeys(["PATH", "CPATH", "PYTHONPATH", "LD_LIBRARY_PATH"], str(tmp_path))
    places["PYTHONPATH"] += f":{CHECKOUT}"
    kept = {k: v for k, v in os.environ.items() if k not in ("CUDA_VISIBLE_DEVICES", "CC")}
    return kept | places | {"CAPABILITIES": "90 86"}


def choose(environment, setup="", **settings):
    """The device that is chosen, or the error; and the warnings."""
    program = f"""
from camshaft import ConfigError, config
from camshaft.system import gpus
{setup}
for _ in range(2):
    try:
        found = config.build_config({dict(model="m", **settings)}).device
    except ConfigError as error:
        found = error
print(found)
"""
    done = run(sys.executable, "-c", program, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr.splitlines()


def test_a_good_gpu_is_chosen_whatever_the_others_are(machine):
    assert choose(machine | {"CAPABILITIES": "80 75"}) == ("cuda", [])
    assert choose(machine | {"CUDA_VISIBLE_DEVICES": ""}) == ("cpu", [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            {"FAULT": "The driver is too old.\nUpdate it."},
            "RuntimeError: The driver is too old. Check",
        ),
        ({"FAULT": "hang"}, "no answer in 1 s"),
        ({"CAPABILITIES": "75"}, "GPU 0 (Card 0) has compute capability 7.5, and Triton needs 8.0"),
    ],
)
def test_an_unusable_gpu_is_a_warning_unless_it_was_asked_for(machine, fault, cause):
    setup = "gpus.PROBE_SECONDS = 1" if "no answer" in cause else ""
    device, [warning] = choose(machine | fault, setup)
    assert device == "cpu" and warning.startswith("Running on the CPU.") and cause in warning
    error, warnings = choose(machine | fault, setup, device="cuda")
    assert cause in error and "\n" not in error and not warnings


def test_what_triton_needs_to_build_is_named(machine, tmp_path):
    (tmp_path / "Python.h").unlink()
    no_headers = "gpus.sysconfig.get_path = lambda *_: '/nowhere'"
    assert "needs Python.h to run on a GPU, and /nowhere has none" in choose(machine, no_headers)[0]
    assert "there is no my-cc" in choose(machine | {"CC": "my-cc"})[0]
    (tmp_path / "gcc").unlink()
    assert "needs a C compiler to run on a GPU, and there is no gcc or clang" in choose(machine)[0]


def test_weights_that_do_not_fit_are_refused_before_they_are_looked_for(machine, tmp_path):
    sizes = {"model_type": "llama", "vocab_size": 10**6, "hidden_size": 2000}  # 8 GB
    (tmp_path / "config.json").write_text(json.dumps(TINY_SHAPE | sizes))
    (tmp_path / "tokenizer.json").write_text("{}")
    done = run(CAMSHAFT, "generate", tmp_path, "Hi", "--tensor-parallel-size", 2, env=machine)
    [line] = done.stderr.splitlines()
    assert "The weights take 4.0 GB on GPU 1 (Card 1), but only 3.1 GB of memory is free" in line
    plan = run(CAMSHAFT, "launch", tmp_path, "--dry-run", env=machine)
    assert plan.returncode == 0 and "GPU 0 (Card 0, 21.0 GB free)" in plan.stdout
    third = machine | {"CAPABILITIES": "90 90 90"}
    assert choose(third, "print(gpus.free_bytes(gpus.find_gpus(3))[2] >> 30)")[0] == "80\ncuda"
