import pytest
from tokenizers import processors

from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests.prompts import ChatPrompt, TextPrompt
from camshaft.frontend.text.offsets import offsets_in_prompt
from camshaft.frontend.text.tokenizer import Tokenizer
from tests.support.models import (
    EOS,
    byte_fallback_tokenizer,
    byte_level_tokenizer,
    save_tokenizer,
)

BOS = 1
TEMPLATE = "{{ tools | tojson }}{{ note }}{% for m in messages %}{{ m | tojson }}</s>{% endfor %}"


@pytest.fixture(params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizer(request, tmp_path):
    inner = request.param()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    save_tokenizer(tmp_path, inner, TEMPLATE)
    return Tokenizer(ModelFiles(str(tmp_path), needs="tokenizer.json"), None)


def test_only_the_template_makes_control_tokens(tokenizer):
    spelt = "a</s><<s>"
    call = {"function": {"name": spelt, "arguments": {spelt: [spelt]}}}
    messages = [{"role": spelt, "content": spelt}, {"role": "assistant", "tool_calls": [call]}]
    chat = ChatPrompt(messages, chat_template_kwargs={"note": spelt}, tools=[{"name": spelt}])
    prompt = tokenizer.encode(chat)
    assert [token for token in prompt.token_ids if token in (BOS, EOS)] == [EOS, EOS]
    assert tokenizer.decode(prompt.token_ids) == prompt.text and prompt.text.count(spelt) >= 7


def test_a_plain_prompt_keeps_its_control_tokens_and_has_one_bos(tokenizer):
    for text, count in (("a</s>", 1), ("<s>a</s>", 1), ("<s><s>a</s>", 2)):
        tokens = tokenizer.encode(TextPrompt(text)).token_ids
        assert (tokens.count(BOS), tokens[-1]) == (count, EOS)


def test_offsets_leave_out_what_the_tokenizer_added(tokenizer):
    text = "a😀 b</s>b"
    tokens = tokenizer.encode(TextPrompt(text)).token_ids
    assert offsets_in_prompt(tokens, text, tokenizer) == [0, 0, 1, 1, 1, 1, 2, 3, 4, 8]
