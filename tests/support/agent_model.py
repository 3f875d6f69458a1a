"""A scripted model that thinks and calls tools. The last character of a chat picks its answer."""

import tokenizers

from tests.support.models import EOS, byte_level_tokenizer, save_scripted_model, save_tokenizer

# It writes earlier turns exactly as the model did, and skips roles that it doesn't know.
TEMPLATE = """\
{%- for tool in tools or [] %}<s>{{ tool | tojson }}</s>{% endfor %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- '<s>assistant' + messages[loop.index0 - 1].content[-1:] }}
        {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
        {{- message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- ' <tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}}</tool_call>
        {%- endfor %}</s>
    {%- elif message.role in ['system', 'user', 'tool'] %}
        {{- '<s>' + message.role + ': ' + message.content + '</s>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<s>assistant' + opening | default(messages[-1].content[-1:]) }}
{%- endif %}"""
CONTROL_TOKENS = ["<tool_call>", "</tool_call>", "<|pause|>"]
_CALL = ["<tool_call>", '{"name": "look", "arguments": {"at": "a ', 'valve"}}', "</tool_call>"]
SCRIPTS = {
    "?": ["<think>", "An Observation", " helps", "</think>", "Sure. ", *_CALL],
    ".": ["It is ", "<|pause|>", "shut. Observation", " ends"],
    "#": _CALL,
    "%": ['\n<tool_call>{"name": "patch", "arguments": {"input": "a\\n', '\\"\\u00e9\\""}}'],
    "&": ['\n<tool_call>{"name": "shop.look", "arguments": {}}'],
    "^": ['\n<tool_call>{"name": "look", "arguments": {"at": 1', ", oops"],
    "~": ['\n<tool_call>{"name": "look", "arguments": {"at": ', "17"],
    "$": [
        "<think>Hm.",
        '\n<tool_call>{"name": "look", "arguments": {"at": "a valve"}}',
        "</tool_call>",
    ],
}
THOUGHT, ARGUMENTS, ANSWER = (
    "An Observation helps",
    '{"at": "a valve"}',
    "It is shut. Observation ends",
)
SCHEMA = {"type": "object", "properties": {"at": {"enum": ["a valve"]}}, "required": ["at"]}
SCHEMA["additionalProperties"] = False
LOOK = {"name": "look", "description": "Looks.", "parameters": SCHEMA}


def save_agent_model(folder, scripts=SCRIPTS, **changes):
    tokenizer = byte_level_tokenizer()
    words = dict.fromkeys(word for script in scripts.values() for word in script)
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    plain = (word for word in words if word not in CONTROL_TOKENS)
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in plain])
    chains = [
        [*tokenizer.encode(cue).ids, *map(tokenizer.token_to_id, script), EOS]
        for cue, script in scripts.items()
    ]
    save_scripted_model(folder, chains, vocab_size=tokenizer.get_vocab_size(), **changes)
    save_tokenizer(folder, tokenizer, TEMPLATE)
    return folder
