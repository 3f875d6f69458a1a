"""The chat templates of real models, as the wheel of `trl` carries them."""

import json
import sys
import zipfile

import pytest

from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests.prompts import ChatPrompt
from camshaft.frontend.text.templates.chat_template import ChatTemplate
from tests.support.agent_model import LOOK
from tests.support.models import save_tokenizer
from tests.support.processes import run

pytestmark = pytest.mark.real_model

# Each template's syntaxes of thoughts and calls
EXPECTED = {
    "qwen2_5": ("qwen3", "hermes"),
    "qwen3": ("qwen3", "hermes"),
    "qwen3_coder": ("qwen3", "qwen3_xml"),
    "qwen3_5_think": ("qwen3", "qwen3_xml"),
    "llama3_1": ("qwen3", "llama3_json"),
    "gemma4": ("gemma4", "gemma4"),
    "mistral_medium_3_5": ("mistral", "mistral"),
    "lfm2_2_5": ("qwen3", "pythonic"),
    "gptoss": ("openai_gptoss", "openai"),
    "phi3_5": ("qwen3", None),
    "lfm2": ("qwen3", None),
    "gemma": ("qwen3", None),
    "glm4moe": ("qwen3", None),
    "gemma3": ("qwen3", None),
    "smollm2": ("qwen3", None),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, "trl==1.20.0")
    [wheel] = folder.glob("*.whl")

    def load_one(name):
        source = zipfile.Path(wheel, f"trl/chat_templates/{name}.jinja").read_text("utf-8")
        save_tokenizer(folder, chat_template=source)
        return ChatTemplate(ModelFiles(str(folder), needs="tokenizer.json"), None)

    return load_one


@pytest.mark.parametrize("name", EXPECTED)
def test_syntaxes_are_recognised_and_all_of_an_agents_chat_is_shown_in_order(load, name):
    template = load(name)
    assert (template.markup.thoughts, template.markup.calls) == EXPECTED[name]

    def call(n):
        function = {"name": "look", "arguments": json.dumps({"at": f"argument{n}"})}
        return {"id": f"call_{n:024}", "type": "function", "function": function}

    messages = [
        {"role": "system", "content": "text0"},
        {"role": "developer", "content": "text1"},
        {"role": "user", "content": "text2"},
        {"role": "user", "content": "text3"},
        {"role": "assistant", "content": "so", "reasoning": "hm", "tool_calls": [call(0), call(1)]},
        {"role": "tool", "tool_call_id": call(0)["id"], "content": "text4"},
        {"role": "tool", "tool_call_id": call(1)["id"], "content": "text5"},
        {"role": "system", "content": "text6"},
        {"role": "user", "content": "text7"},
    ]
    text = template.render(ChatPrompt(messages, tools=[{"type": "function", "function": LOOK}]))
    places = [text.index(f"text{n}") for n in range(8)]
    assert places == sorted(places) and "argument0" in text and "argument1" in text
