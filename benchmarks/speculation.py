"""Speculation on and off, in alternation. It also checks that the answers are identical."""

import argparse
import statistics

from prompts import PROMPTS
from workloads import NO_LOOKUP, SLOTS, describe_machine, sized, summary

from camshaft import LLM, RequestOutput, SamplingParams

TOKENS = sized(128, 4)


def run(llm: LLM, prompts: list[str], temperature: float) -> tuple[float, list[RequestOutput]]:
    """Tokens a second for one stream, after its first token."""
    params = SamplingParams(max_tokens=TOKENS, temperature=temperature, seed=1, logprobs=0)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    results = [llm.chat(chat, params, use_tqdm=False)[0] for chat in chats]
    seconds = sum(r.metrics.total_seconds - r.metrics.first_token_seconds for r in results)
    return sum(len(result.outputs[0].token_ids) - 1 for result in results) / seconds, results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["ngram", "draft_model"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = arguments.model
    if arguments.method == "ngram":
        speculation = None  # the default
        cases = [(prompt[:40], [prompt], 0.0) for prompt in PROMPTS["copying"]]
    else:
        speculation = {"model": arguments.draft_model}
        cases = [(name, PROMPTS[name], t) for t in (0.0, 0.7) for name in ("chat", "code")]

    print(f"{model} on {describe_machine()}: median (range) of {arguments.rounds} rounds")
    print("| work | temperature | off, tok/s | speed-up | drafts accepted |")
    settings = {"max_num_seqs": SLOTS, "max_model_len": 1024}
    with (
        LLM(model, speculative_config=NO_LOOKUP, **settings) as off,
        LLM(model, speculative_config=speculation, **settings) as on,
    ):
        for name, *case in sized(cases, cases[-1:]):
            plain, speculative, metrics = [], [], []
            for _ in range(arguments.rounds):
                (slow, expected), (fast, found) = run(off, *case), run(on, *case)
                assert [r.outputs for r in found] == [r.outputs for r in expected]
                plain.append(slow)
                speculative.append(fast)
                metrics += [result.metrics for result in found]
            drafts = sum(m.draft_tokens for m in metrics)
            accepted = f"{sum(m.accepted_draft_tokens for m in metrics):,} of {drafts:,}"
            speed_up = statistics.median(speculative) / statistics.median(plain)
            figures = f"{summary(plain)} | {speed_up:.2f} | {accepted}"
            print(f"| {name} | {case[1]:g} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
