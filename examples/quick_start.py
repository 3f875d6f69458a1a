"""A batch of prompts, and then one streamed answer."""

from camshaft import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = SamplingParams(max_tokens=32, temperature=0)
    for result in llm.generate(["The sea is", "A good engine"], params):
        print(f"{result.prompt}{result.outputs[0].text}\n")
    for delta in llm.stream([{"role": "user", "content": "What is a camshaft?"}], params):
        print(delta.outputs[0].text, end="", flush=True)
    print()
