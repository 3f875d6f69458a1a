"""On PYTHONPATH, this makes workers report step times that follow from the step alone.

The scheduler grants drafts by measured times, so on a busy machine it might grant none. By this
clock, extra rows are nearly free, unless ROW_SECONDS says otherwise. The file STEP_LOG gets a line
for each step, with each request's tokens.
"""

import os
import sys
from pathlib import Path

if "camshaft.workers" in sys.orig_argv:
    from camshaft.workers.running.runner import Runner

    collect = Runner.collect

    def collect_with_steady_times(runner, running):
        result = collect(runner, running)
        rows = sum(running.step.num_tokens) + sum(result.num_drafts)
        result.seconds = 0.01 + float(os.environ.get("ROW_SECONDS", "1e-5")) * rows
        result.draft_seconds = 0.0
        if log := os.environ.get("STEP_LOG"):
            with Path(log).open("a") as file:
                print(*running.step.num_tokens, file=file)
        return result

    Runner.collect = collect_with_steady_times
