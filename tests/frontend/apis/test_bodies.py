"""What every dialect does with a body: its constraints, its tools' results, and its limits."""

import json

import pytest

from camshaft import InvalidRequestError
from camshaft.frontend.batches.lines import Line
from tests.support.agent_model import ARGUMENTS, SCHEMA

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
QUESTION = [{"role": "user", "content": "."}]
PROMPTS = {
    TEXT: {"prompt": "."},
    CHAT: {"messages": QUESTION},
    RESPONSES: {"input": QUESTION},
    MESSAGES: {"messages": QUESTION},
}
every_route = pytest.mark.parametrize("route", PROMPTS)
GBNF = 'root ::= "c\\u0061m" digit{3}  # a comment\ndigit ::= [7]'


def post(server, route, **fields):
    return server.request(route, PROMPTS[route] | {"temperature": 0, "max_tokens": 40} | fields)


def answer_text(server, route, **fields):
    reply = post(server, route, **fields).json()
    assert not reply.get("error"), fields
    if route == RESPONSES:
        return reply["output"][-1]["content"][0]["text"]
    if route == MESSAGES:
        return reply["content"][-1]["text"]
    [choice] = reply["choices"]
    return choice["text"] if route == TEXT else choice["message"]["content"]


def refusal(answer):
    assert answer.status == 400
    return answer.json()["error"]["message"]


@every_route
def test_each_engines_spelling_of_a_constraint_is_obeyed(agent_server, route):
    for fields in (
        *({name: GBNF} for name in ("grammar", "ebnf", "grammar_string", "guided_grammar")),
        *({name: "cam7{3}"} for name in ("regex", "regex_pattern", "guided_regex")),
        {"guided_choice": ["cam777"]},
        {"nvext": {"guided_regex": "cam7{3}"}},
    ):
        assert answer_text(agent_server, route, **fields) == "cam777", fields
    for fields in (
        *({name: SCHEMA} for name in ("json_schema", "guided_json", "format")),
        {"json_schema": json.dumps(SCHEMA), "grammar": "", "output_format": {}},
        {"json_schema": SCHEMA, "output_format": {"type": "json_object"}},
        {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ):
        assert answer_text(agent_server, route, **fields) == ARGUMENTS, fields


@pytest.mark.parametrize("route", [TEXT, CHAT, MESSAGES])
def test_a_schema_is_found_wherever_response_format_has_it(agent_server, route):
    for given in (
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json_object", "json_schema": SCHEMA},
        {"type": "json_schema", "schema": SCHEMA},
        {"type": "json_schema", "json_schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
    ):
        assert answer_text(agent_server, route, response_format=given) == ARGUMENTS, given


@every_route
def test_a_constraint_that_cant_be_obeyed_is_refused_by_name(agent_server, route):
    for fields in (
        {"grammar": GBNF, "json_schema": SCHEMA},
        {"regex": "a", "structured_outputs": {"regex": "b"}},
        {"grammar": "root ::= nothing"},
        {"grammar": {"type": "json"}},
        {"grammar_lazy": True},
        {"structural_tag": "{}"},
        {"allowed_token_ids": [5]},
        {"response_format": {"type": "regex", "pattern": "a"}},
        {"response_format": {"type": "text", "schema": SCHEMA}},
    ):
        message = refusal(post(agent_server, route, **fields))
        assert all(name in message for name in fields), message


def prompt_tokens(server, route, content, **fields):
    """Counts a prompt that ends with a tool's result."""
    if route == RESPONSES:
        result = {"type": "function_call_output", "call_id": "a", "output": content}
        return post(server, route, input=[*QUESTION, result]).json()["usage"]["input_tokens"]
    if route == CHAT:
        result = {"role": "tool", "tool_call_id": "a", "content": content, **fields}
        return post(server, route, messages=[*QUESTION, result]).json()["usage"]["prompt_tokens"]
    block = {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}
    body = {"messages": [*QUESTION, {"role": "user", "content": [block]}]}
    return server.request(f"{route}/count_tokens", body).json()["input_tokens"]


@pytest.mark.parametrize(
    ("route", "part", "kind"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}, "image"),
        (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,AA=="}, "image"),
        (RESPONSES, {"type": "input_file", "file_data": "AA=="}, "file"),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AA=="}}, "image"),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AA=="}}, "file"),
    ],
)
def test_media_in_a_tools_result_become_a_placeholder(agent_server, route, part, kind):
    expected = f"Here:\n[{kind} omitted: this model reads only text]"
    counted = prompt_tokens(agent_server, route, [{"type": "text", "text": "Here:"}, part])
    assert counted == prompt_tokens(agent_server, route, expected)


@pytest.mark.parametrize(
    ("route", "fields", "shown"),
    [
        (CHAT, {"is_error": True}, "Error: no such file"),
        (MESSAGES, {"is_error": True}, "Error: no such file"),
        (MESSAGES, {"status": "failed"}, "Error: no such file"),
        (MESSAGES, {"status": "running"}, "Still running: no such file"),
        (MESSAGES, {"is_error": False}, "no such file"),
    ],
)
def test_the_model_can_tell_that_a_tool_failed(agent_server, route, fields, shown):
    counted = prompt_tokens(agent_server, route, "no such file", **fields)
    assert counted == prompt_tokens(agent_server, route, shown)


@pytest.mark.parametrize(
    ("text", "lone"),
    [
        (r"\ud83d", r"\ud83d"),
        (r"\ud83d\ude00 \uD83D and more", r"\uD83D"),
        (r"\\ud83d\ude00", r"\ude00"),
        (r"\ud83d\ud83d\ude00", r"\ud83d"),
    ],
)
def test_a_lone_surrogate_is_named(agent_server, text, lone):
    body = f'{{"prompt": "{text}"}}'
    messages = [refusal(agent_server.request(route, body)) for route in (*PROMPTS, "/tokenize")]
    with pytest.raises(InvalidRequestError) as in_batch:
        Line(1, body).decode()
    for message in (*messages, str(in_batch.value)):
        assert f"lone surrogate, {lone}, at byte {body.index(lone)}." in message


def test_whole_emoji_dont_get_the_blame_for_other_faults(agent_server):
    assert "truncated" in refusal(agent_server.request(TEXT, r'{"prompt": "\ud83d\ude00 \\ud83d'))


def namespace(name, count):
    return {"type": "namespace", "name": name, "tools": [{"name": f"t{n}"} for n in range(count)]}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (RESPONSES, {"tools": [namespace("n" * 300_000, 1024)]}, "at most 256 characters"),
        (RESPONSES, {"tools": [namespace(f"n{n}", 1024) for n in range(9)]}, "over 1024 tools"),
        (TEXT, {"prompt": ["a"] * 1024, "regex": "a" * 100_000}, "sampling parameters"),
        (TEXT, {"prompt": ["a"] * 1024, "bad_words": ["a"] * 1024}, "sampling parameters"),
        (TEXT, {"prompt": ["a" * 40_000] * 8, "n": 128, "echo": True}, "Repeating the prompt"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "content": " " * 300_000}], "n": 128, "echo": True},
            "Repeating the last message",
        ),
    ],
    ids=["namespace", "nested tools", "grammar", "bad words", "echo", "chat's echo"],
)
def test_nothing_is_multiplied_before_a_limit_is_checked(agent_server, route, fields, cause):
    assert cause in refusal(post(agent_server, route, **fields))


def test_stored_history_that_never_reaches_the_prompt_is_limited(agent_server):
    image = {"type": "input_image", "image_url": "A" * 3_500_000}
    screenshot = {"type": "function_call_output", "call_id": "a", "output": [image]}
    junk = {"type": "web_search_call", "action": image}

    def after_six_turns(item):
        previous = None
        for _ in range(6):
            answer = post(
                agent_server, RESPONSES, input=[*QUESTION, item], previous_response_id=previous
            )
            previous = answer.json().get("id")
        return answer

    assert "over the limit of 16777216 bytes" in refusal(after_six_turns(junk))
    assert after_six_turns(screenshot).status == 200
