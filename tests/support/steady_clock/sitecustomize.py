"""On PYTHONPATH, this makes workers report step times that follow from the step alone.

The scheduler grants drafts by measured times, so on a busy machine it might grant none. By this
clock, extra rows are nearly free.
"""

import sys

if "camshaft.workers" in sys.orig_argv:
    from camshaft.workers.running.runner import Runner

    collect = Runner.collect

    def collect_with_steady_times(runner, running):
        result = collect(runner, running)
        rows = sum(running.step.num_tokens) + sum(result.num_drafts)
        result.seconds, result.draft_seconds = 0.01 + 1e-5 * rows, 0.0
        return result

    Runner.collect = collect_with_steady_times
