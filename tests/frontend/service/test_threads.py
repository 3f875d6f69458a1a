"""Whatever goes wrong in a loading thread, the start ends."""

import sys

import pytest

from tests.support.processes import CHECKOUT, run

START = """
import resource
import psutil
from camshaft import LLM
from camshaft.frontend.engine import local_engine

def raise_(error):
    raise error

def use_up_memory():
    limit = psutil.Process().memory_info().vms + (64 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    held = None
    while True:
        held = held, [0] * 3

local_engine.find_model = lambda config, **options: {failure}
try:
    LLM("some/model")
except Exception as error:
    print(type(error).__name__, error)
"""


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("use_up_memory()", "ConfigError Memory ran out while the files of some/model were read"),
        ("next(iter([]))", "RuntimeError StopIteration"),
        ("raise_(SystemExit(3))", "RuntimeError SystemExit(3)"),
    ],
)
def test_an_error_of_any_class_in_a_loading_thread_ends_the_start(failure, message):
    done = run(sys.executable, "-c", START.format(failure=failure), cwd=CHECKOUT, timeout=60)
    assert done.stdout.startswith(message), done.stderr
