"""How idle a worker is left, by the number of steps in flight.

The engine core and the ring are real. The worker is a stand-in for a GPU: it sleeps 3 ms a step.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import zmq
from workloads import describe_machine, random_prompt, sized

from camshaft.config import EngineConfig
from camshaft.engine_core.executor import Executor
from camshaft.engine_core.loop import serve
from camshaft.protocol.links import WorkerLinks
from camshaft.protocol.messages import (
    AddRequest,
    ModelSource,
    Ready,
    Receipt,
    Sampling,
    Shutdown,
    Start,
)
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.ring import RingReader, RingWriter
from camshaft.protocol.steps import StepResult, ToWorker
from camshaft.system.children import run_as_child

REQUESTS, STEP_SECONDS, WARM_UP, STEPS = 256, 0.003, sized(100, 5), sized(900, 20)
ROUNDS = sized(3, 1)
encode = msgspec.msgpack.encode


def stand_in_worker(argument: str) -> None:
    """Prints the share of time spent waiting for a step, and of all time outside its sleep."""
    links = msgspec.json.decode(argument, type=WorkerLinks)
    reader, writer, busy = RingReader(links.steps), RingWriter(links.results), []
    decoder, waited = msgspec.msgpack.Decoder(ToWorker), 0.0
    while True:
        if not (messages := reader.receive()):
            start, messages = time.perf_counter(), reader.wait_and_receive()
            waited += time.perf_counter() - start if len(busy) > WARM_UP else 0
        for step in map(decoder.decode, messages):
            if isinstance(step, Start):
                ready = Ready(1 << 16, 4096, step.config.steps_in_flight)
                writer.send_and_wait(encode(ready))
                continue
            start = time.perf_counter()
            time.sleep(STEP_SECONDS)
            busy.append((start, time.perf_counter()))
            tokens = [[7]] * len(step.slots)
            result = StepResult(step.id, tokens, num_drafts=step.num_drafts, seconds=STEP_SECONDS)
            writer.send_and_wait(encode(result))
            if len(busy) == WARM_UP + STEPS:
                assert len(step.slots) == REQUESTS
                slept = sum(end - start for start, end in busy[WARM_UP:])
                total = busy[-1][1] - busy[WARM_UP][0]
                print(waited / total, 1 - slept / total, flush=True)


def idle_share(depth: int) -> list[float]:
    model = ModelSource(ModelConfig(model_type="none", vocab_size=2, hidden_size=2, layers=()), [])
    limits = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": 8192}
    config = EngineConfig(model="none", steps_in_flight=depth, **limits)
    with tempfile.TemporaryDirectory() as folder, zmq.Context().socket(zmq.DEALER) as core:
        core.bind(endpoint := f"ipc://{folder}/core")
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent)}
        command = [sys.executable, __file__, "core", endpoint]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
            core.recv()
            core.send(encode(Start(config, model)))
            core.recv()
            for number in range(REQUESTS):
                prompt = random_prompt(1 + number % 16)
                core.send(encode(AddRequest(number, prompt, Sampling(max_tokens=4000))))
            steps, receipt = 0, encode(Receipt())
            while steps < WARM_UP + STEPS:
                if core.recv() == receipt:
                    core.send(receipt)
                else:
                    steps += 1
            share = list(map(float, process.stderr.readline().split()))
            core.send(encode(Shutdown()))
    return share


def main() -> None:
    rounds = [[idle_share(depth) for depth in (1, 2, 3)] for _ in range(ROUNDS)]
    print(f"{describe_machine()}: median of {ROUNDS} rounds")
    print("| steps in flight | worker idle | with its own reading and writing of messages |")
    for depth, shares in enumerate(zip(*rounds, strict=True), 1):
        idle, outside = map(statistics.median, zip(*shares, strict=True))
        print(f"| {depth} | {idle:.1%} | {outside:.1%} |")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "core":
        serve(sys.argv[2], Executor(module="overlap"))
    else:
        run_as_child("worker", stand_in_worker)
