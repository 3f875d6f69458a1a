"""llama.cpp's grammars, through the translator and the real llguidance."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from camshaft.workers.sampling.gbnf import gbnf_to_lark, is_gbnf
from tests.support.models import EOS, byte_level_tokenizer

TOKENIZER = LLTokenizer(byte_level_tokenizer().to_str(), eos_token=EOS)
NESTED_LISTS = """
# a comment that has ::= and a " in it
root ::=
    "[" gap (
        item ("," gap item)*  # none may be missing
    )? "]"
item ::= root | [0-9]{1, 3} | "\\"" [^"\\x00-\\x1F]* "\\""
gap ::= | " "
"""


def accepted(grammar, texts):
    matcher = LLMatcher(TOKENIZER, gbnf_to_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def accepts(text):
        copy = matcher.deep_copy()
        return copy.consume_tokens(TOKENIZER.tokenize_str(text)) and copy.is_accepting()

    return list(filter(accepts, texts))


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= text "END"\ntext ::= .*', ["END", "a\nENDEND"], ["EN"]),
        (r'root ::= "\u00e9\U0001F600\x41\[\]\n#"', ["é😀A[]\n#"], ["é"]),
        (r"root ::= [\u0041-\u0043&&/\]-]+", ["AC&/]-"], ["D", ""]),
        ('root ::= start a-b a_B\nstart ::= "1"\na-b ::= "2"\na_B ::= "3"', ["123"], ["122"]),
        (NESTED_LISTS, ["[]", '[1, [ "é",[]],234]'], ["[1,]", "[1234]", '["\n"]']),
    ],
    ids=["free text", "escapes", "class", "names", "recursion"],
)
def test_a_grammar_accepts_what_llama_cpp_means(grammar, good, bad):
    assert is_gbnf(grammar) and accepted(grammar, good + bad) == good


def combinations(parts):
    """Each part is an expression in GBNF, and the same as a regex."""

    def joined(pair, between):
        (left, left_regex), (right, right_regex) = pair
        return f"({left} {between} {right})", f"(?:{left_regex}{between}{right_regex})"

    def repeated(part, count):
        return f"({part[0]}){count}", f"(?:{part[1]}){count}"

    counts = st.sampled_from(["*", "+", "?", "{2}", "{1,2}", "{2,}"])
    separators = st.sampled_from(["", "|"])
    return st.builds(joined, st.tuples(parts, parts), separators) | st.builds(
        repeated, parts, counts
    )


ATOMS = [('"a"', "a"), ('"ab"', "ab"), ("[^a]", "[^a]"), (".", "."), ("word", "[ab]+"), ("", "")]


@settings(max_examples=40)
@given(st.recursive(st.sampled_from(ATOMS), combinations, max_leaves=6))
def test_a_grammar_without_recursion_accepts_exactly_its_language(expression):
    gbnf, regex = expression
    texts = ["".join(each) for n in range(1, 4) for each in itertools.product("ab\n", repeat=n)]
    expected = [text for text in texts if re.fullmatch(regex, text, re.DOTALL)]
    assert accepted(f"root ::= {gbnf}\nword ::= [ab]+", texts) == expected


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('main ::= "a"', "no rule named 'root'"),
        ("root ::= word", "no rule named 'word'"),
        ('\nroot ::= "a', "line 2"),
        ('root ::= "a" other ::= "b"', "line 1"),
        (r'root ::= "\d"', "not an escape"),
    ],
)
def test_a_faulty_grammar_is_refused_with_the_cause(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        gbnf_to_lark(grammar)


def test_lark_is_told_apart():
    assert not is_gbnf('start: "root ::= a"')
