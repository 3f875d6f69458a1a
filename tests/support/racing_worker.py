"""A worker whose rank 1 sees a step interrupted just after rank 0 has seen that it isn't.

Each rank writes the answers that it gets to a file of its own, in the folder $ANSWERS.
"""

import os
import sys
from pathlib import Path

import msgspec

from camshaft.protocol.signals import INTERRUPTED
from camshaft.system.children import run_as_child
from camshaft.workers.__main__ import main
from camshaft.workers.interruptions import Interruptions

rank, folder = msgspec.json.decode(sys.argv[2])["rank"], Path(os.environ["ANSWERS"])
drops, answers = Interruptions.drops, []


def drops_in_a_race(interruptions, step_id):
    if interruptions._communicator.size == 1:  # a rehearsal
        return drops(interruptions, step_id)
    is_the_moment = len(answers) == 1  # the first question in mid-step
    if is_the_moment and rank == 1:
        (folder / "fifo").read_text()
        interruptions.signals[INTERRUPTED] = step_id
    answers.append(drops(interruptions, step_id))
    with (folder / str(rank)).open("a") as file:
        print(answers[-1], file=file)
    if is_the_moment and rank == 0:
        (folder / "fifo").write_text("")
    return answers[-1]


Interruptions.drops = drops_in_a_race
run_as_child("worker", main)
