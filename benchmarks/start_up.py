"""The time from starting a server to its first token, with its files in the page cache."""

import argparse
import json
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from urllib.request import Request, urlopen

from workloads import DEFAULT_MODEL, describe_machine, summary

BODY = json.dumps({"prompt": "Once upon a time", "max_tokens": 1}).encode()


def seconds_to_first_token(command: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | dict.fromkeys(["XDG_STATE_HOME", "CAMSHAFT_KV_DIR"], scratch)
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or a clone compiles at every start
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        began = time.perf_counter()
        words = [*shlex.split(command), "--port", str(port)]
        with subprocess.Popen(words, env=environment, **quiet) as server:
            try:
                while server.poll() is None:
                    try:
                        urlopen(f"{url}/health").close()
                        break
                    except OSError:
                        time.sleep(0.01)
                request = Request(
                    f"{url}/v1/completions", BODY, {"Content-Type": "application/json"}
                )
                urlopen(request).close()
                return time.perf_counter() - began
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--peer", action="append", default=[], metavar="COMMAND", help="It is given --port."
    )
    given = parser.parse_args()
    serve = [sys.executable, "-P", "-m", "camshaft", "serve", given.model, "--name", "start-up"]
    commands = {"Camshaft": shlex.join(serve)} | {peer: peer for peer in given.peer}
    times = {name: [] for name in commands}
    for _ in range(given.rounds + 1):  # the first fills the caches
        for name, command in commands.items():
            times[name].append(seconds_to_first_token(command))
    print(f"{given.model} on {describe_machine()}\n| server | s | Camshaft's time against it |")
    ours = statistics.median(times["Camshaft"][1:])
    for name, (_, *seconds) in times.items():
        print(f"| {name} | {summary(seconds, 2)} | {ours / statistics.median(seconds):.2f} |")


if __name__ == "__main__":
    main()
