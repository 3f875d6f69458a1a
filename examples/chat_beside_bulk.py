"""One question, asked of an idle engine and then in the middle of a bulk job."""

import contextlib
import sys
import threading

from camshaft import LLM, EngineDeadError, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
question = [{"role": "user", "content": "In one sentence, what is a camshaft?"}]


def ask(llm: LLM) -> None:
    for delta in llm.stream(question, SamplingParams(max_tokens=40, temperature=0)):
        print(delta.outputs[0].text, end="", flush=True)
    times = delta.metrics
    print(f"\n[first token {times.first_token_seconds:.2f} s, all {times.total_seconds:.2f} s]\n")


def write_stories(llm: LLM, under_way: threading.Event) -> None:
    with contextlib.suppress(EngineDeadError):  # the program ends long before the stories do
        params = SamplingParams(n=100, max_tokens=500)
        for _ in llm.stream("Once upon a time", params, priority=10):
            under_way.set()


# Without the prefix cache, or the second question would have a head start.
with LLM(model, max_num_seqs=32, enable_prefix_caching=False) as llm:
    print("Idle:")
    ask(llm)
    under_way = threading.Event()
    threading.Thread(target=write_stories, args=[llm, under_way]).start()
    under_way.wait()
    print("While a hundred stories hold every slot:")
    ask(llm)
