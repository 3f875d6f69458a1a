import pytest

from camshaft import ConfigError, InvalidRequestError
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests.prompts import ChatPrompt
from camshaft.frontend.text.templates import chat_template
from camshaft.frontend.text.templates.chat_template import ChatTemplate
from tests.support.models import save_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def template(tmp_path):
    def make(override=None, **saved):
        save_tokenizer(tmp_path, **saved)
        return ChatTemplate(ModelFiles(str(tmp_path), needs="tokenizer.json"), override)

    return make


def test_text_parts_are_joined_and_never_run_as_jinja(template):
    parts = [{"type": "text", "text": "{{ 1 + 1 }}"}, {"type": "text", "text": "b"}]
    text = template().render(ChatPrompt([{"role": "user", "content": parts}]))
    assert text == "<s>user\n{{ 1 + 1 }}\nb</s><s>assistant\n"


def test_the_final_message_can_be_continued(template):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    chat = ChatPrompt(messages, add_generation_prompt=False, continue_final_message=True)
    assert template().render(chat) == "<s>user\nHi</s><s>assistant\nHi"
    assert messages[-1]["content"] == "Hi"


def test_what_templates_expect_of_their_environment(template):
    source = "{{ bos_token }}{% generation %}\n{{ extra | tojson }}{% endgeneration %}"
    source += "{{ messages[0].content }}"
    chat = ChatPrompt(HELLO, chat_template_kwargs={"extra": {"é": "<"}})
    assert template(source).render(chat) == '<s>{"é": "<"}Hi'


def test_a_jinja_file_beats_the_tokenizer_config(template, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert template().render(ChatPrompt(HELLO)) == "Hi!"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__base__ }}", "unsafe"),
        ("{{ namespace().__class__.__base__ }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_names_the_cause(template, source, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        template(chat_template=source).render(ChatPrompt(HELLO))


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (ChatPrompt([]), "empty"),
        (ChatPrompt(["Hi"]), "role"),
        (ChatPrompt([{"role": "user"}]), "content must be a string"),
        (ChatPrompt([{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
        (ChatPrompt([{"role": "user", "content": [{"type": "input_audio"}]}]), "input_audio"),
        (ChatPrompt([{"role": "assistant", "function_call": {"name": "f"}}]), "function_call"),
        (ChatPrompt([{"role": "assistant", "tool_calls": [{"type": "custom"}]}]), "custom"),
        (ChatPrompt(HELLO, chat_template_kwargs={"chat_template": "{{ 1 }}"}), "may not set"),
        (ChatPrompt(HELLO, continue_final_message=True), "add_generation_prompt"),
    ],
)
def test_bad_messages(template, chat, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        template().render(chat)


@pytest.mark.parametrize(("override", "cause"), [("{% if %}", "line 1"), ("nope.jinja", "file")])
def test_a_bad_override_is_refused_at_start(template, override, cause):
    with pytest.raises(ConfigError, match=cause):
        template(override)


def test_tools_and_calls_render_as_transformers_does(tmp_path):
    from transformers import AutoTokenizer

    for_tools = (
        "{% for tool in tools %}{{ tool | tojson(indent=2) }}{% endfor %}{% for m in messages %}"
        "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
        "{% endfor %}"
    )
    named = [{"name": "default", "template": "none"}, {"name": "tool_use", "template": for_tools}]
    save_tokenizer(tmp_path, chat_template=named)
    tools = [{"type": "function", "function": {"name": "<é>", "parameters": {"type": "object"}}}]

    def chat(arguments):
        call = {"type": "function", "function": {"name": "<é>", "arguments": arguments}}
        return [{"role": "assistant", "content": "a", "tool_calls": [call]}]

    template = ChatTemplate(ModelFiles(str(tmp_path), needs="tokenizer.json"), None)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(chat({"b": 1}), tools=tools, tokenize=False)
    assert template.render(ChatPrompt(chat('{"b": 1}'), tools=tools)) == expected != "none"
    assert template.render(ChatPrompt([{"role": "user", "content": ""}])) == "none"


@pytest.mark.parametrize("filter", ["", " | trim"])
def test_a_continued_message_ends_as_in_transformers(template, tmp_path, filter):
    from transformers import AutoTokenizer

    ours = template(
        chat_template="{% for m in messages %}{{ m.content" + filter + " }}.{% endfor %}"
    )
    messages = [*HELLO, {"role": "assistant", "content": "The answer is "}]
    reference = AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert ours.render(ChatPrompt(messages, False, True)) == expected
    assert expected.endswith(" ") != bool(filter)


def chat_of(*roles):
    return ChatPrompt([{"role": role, "content": str(n)} for n, role in enumerate(roles)])


def test_no_message_is_dropped_by_a_template_with_few_roles(template):
    strict = template(
        "{% for m in messages if m.role in ('user', 'assistant') %}"
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}"
        "{% endif %}[{{ m.role }} {{ m.content.split() | join('+') }}]{% endfor %}"
    )
    chat = chat_of("developer", "system", "user", "user", "assistant", "tool", "system", "user")
    assert strict.render(chat) == "[user 0+1+2+3][assistant 4][user 5+6+7]"
    with pytest.raises(InvalidRequestError, match="leave out a message with the role 'critic'"):
        strict.render(chat_of("user", "critic"))


@pytest.mark.parametrize(
    ("source", "role"),
    [
        ("{{ messages[-1].content }}", "user"),
        (
            "{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}",
            "assistant",
        ),
    ],
    ids=["only the last", "no answers"],
)
def test_a_template_that_would_drop_an_ordinary_message_refuses_it(template, source, role):
    with pytest.raises(InvalidRequestError, match=f"leave out a message with the role '{role}'"):
        template(source).render(chat_of("user", "assistant", "user"))


def test_a_system_prompt_that_is_shown_only_with_a_last_question_is_kept(template):
    """Mistral-Nemo's template works like this."""
    forgetful = template(
        "{% for m in messages if m.role != 'system' %}[{{ m.role }} "
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }}]{% endfor %}"
    )
    roles = "system", "user", "assistant", "user"
    asked = forgetful.render(chat_of(*roles))
    assert asked == "[user 1][assistant 2][user 0\n\n3]"
    assert forgetful.render(chat_of(*roles, "assistant", "tool")) == f"{asked}[assistant 4][tool 5]"
    continued = ChatPrompt(chat_of(*roles, "assistant").messages, False, True)
    assert forgetful.render(continued) == f"{asked}[assistant 4"


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content }}{{ tools | tojson }}{% endfor %}",
        "{{ tools | tojson(indent=4) }}{% for m in messages %}{{ m.content }}{% endfor %}",
    ],
    ids=["repeated", "indented"],
)
def test_a_template_that_multiplies_its_input_is_stopped_at_the_limit(template, source):
    deep = [0] * 30_000
    for _ in range(100):
        deep = [deep]
    with pytest.raises(InvalidRequestError, match="over the limit of 8388608 characters"):
        template(source).render(ChatPrompt(HELLO * 200, tools=[deep]))


@pytest.mark.parametrize("step", ["other.role", "other['role']", "range(1)"])
def test_a_template_that_compares_all_pairs_is_stopped_at_the_limit(template, monkeypatch, step):
    monkeypatch.setattr(chat_template, "MAX_STEPS", 5000)
    quadratic = template(
        "{% for m in messages %}{{ m.content }}"
        "{% for other in messages if " + step + " %}{% endfor %}{% endfor %}"
    )
    with pytest.raises(InvalidRequestError, match="limit of 5000 steps"):
        quadratic.render(chat_of(*["user", "assistant"] * 50))
    assert quadratic.render(chat_of("user", "assistant")) == "01"


def test_earlier_arguments_with_half_an_emoji_dont_block_later_turns(template):
    call = {"function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}
    shown = template("{{ messages[0].content }}").render(
        ChatPrompt([{"role": "assistant", "tool_calls": [call]}])
    )
    assert b"invalid_json" in shown.encode()


def test_a_developer_is_the_system_unless_the_template_knows_better(template):
    assert template().render(chat_of("developer", "user")).startswith("<s>system\n0")
    knowing = template("{# developer #}{% for m in messages %}{{ m.role + m.content }}{% endfor %}")
    assert knowing.render(chat_of("developer", "user")) == "developer0user1"


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_an_earlier_thought_is_there_under_the_name_that_the_template_reads(template, given, read):
    chat = ChatPrompt([{"role": "assistant", "content": "", given: "hm"}])
    assert template("{{ messages[0]." + read + " }}").render(chat) == "hm"


def test_a_refusal_in_the_history_is_text(template):
    as_part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    as_field = {"role": "assistant", "content": None, "refusal": "Never."}
    text = template().render(ChatPrompt([as_part, as_field]))
    assert "No." in text and "Never." in text
