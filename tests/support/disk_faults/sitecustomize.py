"""On PYTHONPATH, this kills a worker half-way through a write. Steps take steady times too."""

import os
import runpy
import signal
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "steady_clock" / "sitecustomize.py"))

if "camshaft.workers" in sys.orig_argv:
    countdown = Path(os.environ["DIE_IN_MID_WRITE"])  # holds the number of writes to let through
    pwrite = os.pwrite

    def pwrite_or_die(file, data, offset):
        if countdown.exists():
            if not (left := int(countdown.read_text())):
                pwrite(file, data[: len(data) * 9 // 10], offset)
                countdown.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            countdown.write_text(str(left - 1))
        return pwrite(file, data, offset)

    os.pwrite = pwrite_or_die
