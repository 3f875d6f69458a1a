"""On PYTHONPATH, this kills a worker half-way through a write. Steps take steady times too."""

import os
import runpy
import signal
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "steady_clock" / "sitecustomize.py"))

if "camshaft.workers" in sys.orig_argv:
    tally = Path(os.environ["TALLY_OF_WRITES"])  # it grows by a byte for each, through restarts
    pwrite = os.pwrite

    def pwrite_or_die(file, data, offset):
        with tally.open("ab") as marks:
            marks.write(b".")
        if tally.stat().st_size in (7, 13):  # a record, and then an entry of the table
            pwrite(file, data[: len(data) * 9 // 10], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return pwrite(file, data, offset)

    os.pwrite = pwrite_or_die
