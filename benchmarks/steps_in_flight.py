"""The real back end with one and with two steps in flight, in alternation."""

import argparse
import time

from workloads import (
    DEFAULT_MODEL,
    NO_LOOKUP,
    SINGLE,
    SLOTS,
    describe_machine,
    exactly,
    random_prompt,
    sized,
    summary,
)

from camshaft import LLM


def seconds(llm: LLM, streams: int) -> float:
    prompts, start = [random_prompt(16) for _ in range(streams)], time.perf_counter()
    llm.generate(prompts, exactly(SINGLE[1] // 4), use_tqdm=False)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    print(f"{model} on {describe_machine()}\n| streams | rate with 2 in flight, against 1 |")
    with (
        LLM(model, steps_in_flight=1, speculative_config=NO_LOOKUP) as one,
        LLM(model, steps_in_flight=2, speculative_config=NO_LOOKUP) as two,
    ):
        for streams, rounds in ((1, sized(31, 1)), (SLOTS, sized(7, 1))):
            ratios = [seconds(one, streams) / seconds(two, streams) for _ in range(rounds)]
            print(f"| {streams} | {summary(ratios, 3)} |")


if __name__ == "__main__":
    main()
