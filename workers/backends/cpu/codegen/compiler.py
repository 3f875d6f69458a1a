"""A process that compiles entries for a worker, at its first start: see `entries.py`."""

import json
import os
import signal
from importlib import import_module

from camshaft.system.children import run_as_child


def main(argument: str) -> None:
    orders = json.loads(argument)
    os.environ.update(NUMBA_CPU_NAME=orders["cpu_name"], NUMBA_CPU_FEATURES=orders["features"])
    while index := os.read(orders["to_do"], 1):
        module, _, name = orders["names"][index[0]].rpartition(".")
        with os.fdopen(orders["outputs"][index[0]], "wb") as output:
            output.write(getattr(import_module(module), name).compile())
        os.write(orders["done"], index)
    signal.pause()  # the worker would take an exit for a crash


if __name__ == "__main__":
    run_as_child("kernel compiler", main)
