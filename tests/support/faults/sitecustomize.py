"""On PYTHONPATH, this plants faults in workers, which prompts and files then set off."""

import os
import sys
import threading
import time

CRASH, CRASH_LATER, CRAWL = 201, 202, 203  # as a prompt's first token
FATAL_REGEX, ENDLESS_REGEX = "crash|boom", "never|ends"  # to compile

if "camshaft.workers" in sys.orig_argv:
    from camshaft.workers import capacity
    from camshaft.workers.running.runner import Runner
    from camshaft.workers.sampling import grammars

    launch = Runner.launch

    def launch_with_faults(runner, step):
        running = launch(runner, step)
        if os.path.exists(os.environ.get("CRASH_WHILE_THIS_EXISTS", "")):  # noqa: PTH110
            os.abort()
        for slot, state in zip(step.slots, running.states, strict=True):
            first = runner.tables.tokens[slot, 0]
            if first == CRASH or (first == CRASH_LATER and state.length > 6):
                raise RuntimeError("planted")
            for _ in range(45 if first == CRAWL else 0):  # a step of 4.5 s that shows life
                time.sleep(0.1)
                runner.interruptions.show_life()
        return running

    Runner.launch = launch_with_faults
    check_limits = grammars.check_limits

    def check_limits_with_faults(grammar):
        if grammar.source.startswith(FATAL_REGEX):
            os.abort()
        if grammar.source == ENDLESS_REGEX:
            threading.Event().wait()
        check_limits(grammar)

    grammars.check_limits = check_limits_with_faults

    if os.path.exists(os.environ.get("LITTLE_MEMORY_WHILE_THIS_EXISTS", "")):  # noqa: PTH110
        capacity.available_memory = lambda: 1_000_000
