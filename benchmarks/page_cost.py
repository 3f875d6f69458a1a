"""What an open page costs the model: its polls alone, and with Chromium on the same cores.

Sixteen streams run throughout, while the three conditions take short turns.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from urllib.request import urlopen

from serving import camshaft_server
from workloads import DEFAULT_MODEL, describe_machine, sized, summary

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.browser import chromium
from tests.support.servers import Client

CONDITIONS = "closed", "its polls alone", "with Chromium"
HIDE = "hidden => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=12)
    given = parser.parse_args()
    print(describe_machine())
    with camshaft_server(given.model) as server, chromium() as browser:
        client = Client(int(server.url.rpartition(":")[2]))
        page = browser.new_page()
        page.goto(server.url)
        page.wait_for_selector("svg")
        body = {"prompt": ["a"] * 16, "max_tokens": 7000, "ignore_eos": True, "temperature": 0}

        def count() -> tuple[float, float]:
            rows = json.load(urlopen(f"{server.url}/overview"))["priorities"]
            return sum(row["generated_tokens"] for row in rows), time.perf_counter()

        def rate(condition: str) -> float:
            page.evaluate(HIDE, condition != "with Chromium")  # a hidden page doesn't poll
            first, start = count()
            for _ in range(sized(2, 1)):
                time.sleep(0.5)
                if condition == "its polls alone":
                    count()
                time.sleep(0.5)
            last, end = count()
            return (last - first) / (end - start)

        with client.begin(**body):
            client.wait_for_load(16)
            rounds = []
            for number in range(given.rounds):  # in both orders, since the contexts grow
                order = CONDITIONS[:: -1 if number % 2 else 1]
                rounds.append({condition: rate(condition) for condition in order})
    for condition in CONDITIONS[1:]:
        ratios = [each[condition] / each["closed"] for each in rounds]
        total = sum(each[condition] for each in rounds) / sum(each["closed"] for each in rounds)
        print(f"| {condition} | {total:.3f} | {summary(ratios, 2)} |")


if __name__ == "__main__":
    main()
