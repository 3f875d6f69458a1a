"""Warm start to first token, resident memory for one stream, and CPU use when idle."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import psutil
from workloads import DEFAULT_MODEL, describe_machine, sized, summary

IDLE_SECONDS, RUNS = sized(10, 0.1), sized(3, 1)
PROGRAM = """
import sys
from camshaft import LLM, SamplingParams
llm = LLM(sys.argv[1])
params = SamplingParams(max_tokens=128, temperature=0, ignore_eos=True)
stream = llm.stream([{"role": "user", "content": "Tell me about engines. " * 18}], params)
next(stream)
print("first token", flush=True)
list(stream)
print("done", flush=True)
sys.stdin.read()
"""


def peak_resident_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(model: str, idle_seconds: float) -> tuple[float, float, float]:
    start, command = time.perf_counter(), [sys.executable, "-c", PROGRAM, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        assert script.stdout and script.stdout.readline()
        start_seconds = time.perf_counter() - start
        assert script.stdout.readline()
        frontend = psutil.Process(script.pid)
        processes = [frontend, *frontend.children(recursive=True)]
        busy = cpu_seconds(processes)
        time.sleep(idle_seconds)
        idle_percent = 100 * (cpu_seconds(processes) - busy) / idle_seconds
        return start_seconds, sum(map(peak_resident_bytes, processes)) / 1e6, idle_percent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    measure(model, 0.1)  # downloads and compiles, if need be
    starts, memory, idle = map(
        list, zip(*(measure(model, IDLE_SECONDS) for _ in range(RUNS)), strict=True)
    )
    print(f"{model} on {describe_machine()}: median (range) of {RUNS} runs")
    print(f"| from starting Python to the first token, s | {summary(starts, 2)} |")
    print(f"| peak resident memory, three processes added up, MB | {summary(memory, 0)} |")
    print(f"| CPU use when idle, % of one core | {summary(idle, 2)} |")


if __name__ == "__main__":
    main()
