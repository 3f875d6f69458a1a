from camshaft import SamplingParams
from camshaft.frontend.cli.terminal import printable
from tests.support.processes import CAMSHAFT, run

FLAGS = ["--temperature", "0", "--max-tokens", "12", "--no-enable-prefix-caching"]
GREEDY = SamplingParams(temperature=0, max_tokens=12)


def answer(llm, *turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return llm.chat(messages, GREEDY)[0].outputs[0].text


def as_read(text):
    return text.replace("\r\n", "\n").replace("\r", "\n")


def test_generate_answers_as_the_library_does(llm, tiny_model):
    done = run(CAMSHAFT, "generate", tiny_model, "Hello", *FLAGS)
    assert (done.stdout, done.stderr) == (as_read(answer(llm, "Hello") + "\n"), "")
    raw = run(CAMSHAFT, "generate", tiny_model, "-", "--raw", *FLAGS, input="Hello")
    assert raw.stdout == as_read(llm.generate("Hello", GREEDY)[0].outputs[0].text + "\n")


def test_chat_remembers_until_cleared_and_survives_a_bad_turn(llm, tiny_model):
    lines = ["one", "x" * 5000, "two", "/clear", "two", "/exit", "never"]
    done = run(CAMSHAFT, "chat", tiny_model, *FLAGS, input="\n".join(lines))
    first = answer(llm, "one")
    expected = [first, answer(llm, "one", first, "two"), answer(llm, "two")]
    assert done.stdout == as_read("\n".join(expected) + "\n")
    assert "context limit" in done.stderr and done.returncode == 0


def test_a_bad_flag_gets_one_line_and_no_traceback(tiny_model):
    for flag, name in (("--top-p", "top_p"), ("--max-num-seqs", "max_num_seqs")):
        done = run(CAMSHAFT, "generate", tiny_model, "Hello", flag, "0")
        [line] = done.stderr.splitlines()
        assert done.returncode == 1 and name in line


def test_escape_sequences_stay_text():
    assert printable("\x1b]0;title\x07é\n\x9b") == "\\x1b]0;title\\x07é\n\\x9b"
