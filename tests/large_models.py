"""Real weights that are too large for CI. `make large-models` runs these, and downloads 9 GB."""

import json

import pytest

from camshaft import LLM, SamplingParams
from tests.support.models import assert_matches_reference, load_reference
from tests.support.servers import Server

pytestmark = pytest.mark.timeout(1800)


def test_granite_with_experts_gives_the_tokens_of_transformers():
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    questions = "What is a camshaft?", "Write a Python function that reverses a string. 你好 🙂"
    params = SamplingParams(temperature=0, max_tokens=64, logprobs=3, prompt_logprobs=1)
    with LLM(model, dtype="float32", max_model_len=1024) as llm:
        results = llm.chat([[{"role": "user", "content": each}] for each in questions], params)
    reference = load_reference(model)
    for result in results:
        assert_matches_reference(result, reference, tolerance=1e-3)


def test_smollm3_calls_a_tool_and_uses_its_result():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {
        "name": "get_temperature",
        "description": "The temperature now.",
        "parameters": city,
    }
    options = {"model": "", "tools": [{"type": "function", "function": function}], "temperature": 0}
    options |= {
        "max_tokens": 100,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    messages = [{"role": "user", "content": "How warm is it in Lisbon right now?"}]
    with Server("HuggingFaceTB/SmolLM3-3B", "--max-model-len", 2048) as server:
        create = server.openai.chat.completions.create
        [choice] = create(messages=messages, **options).choices
        assert choice.finish_reason == "tool_calls", choice
        [call] = choice.message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Lisbon"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}
        [choice] = create(messages=[*messages, choice.message.to_dict(), result], **options).choices
    assert "23" in choice.message.content and not choice.message.tool_calls
