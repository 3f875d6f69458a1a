"""Writes the grammar that holds calls of strict tools to their schemas, in the model's syntax.

It covers the whole answer. Prose is free, and a call is constrained from the place where
`CallParser` would see it begin. The arguments of tools that aren't strict only have to be readable.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.structured_outputs import MAX_GRAMMAR_CHARACTERS
from camshaft.frontend.text.answers.syntaxes import (
    ARGUMENTS_KEYS,
    BEFORE_BARE_NAME,
    CallSyntax,
    JsonCalls,
    NamedCall,
    PythonCalls,
    XmlCall,
)
from camshaft.frontend.text.answers.value_rules import (
    ANY_TEXT,
    Rules,
    UnenforceableError,
    ValueRules,
    either,
    literal,
)
from camshaft.frontend.text.answers.values import to_json

MAX_CHARACTERS_OF_ALL_TOOLS = 1 << 20  # in their rules together
_TOOL_COMMENT = " // tool "  # with the tool's name, ends each line that a tool has added
# llguidance's errors give a line and a column, the cause, and then an excerpt with line numbers.
_ERROR = re.compile(r"(?:at )?(\d+)\(\d+\): (.*?)(?:\n +\d+ \|.*)?", re.DOTALL)
_GAP = r"/[ \n]{0,8}/"  # bounded, or a small model might write nothing else
_ANY_OBJECT = {"type": "object"}


def strict_grammar(syntax: CallSyntax, schemas: Mapping[str, Any], strict: Collection[str]) -> str:
    """Returns a Lark grammar for the tools in `schemas`, or "" if none of them is strict."""
    if not schemas.keys() & strict:
        return ""
    return _Grammar(syntax, schemas, strict).write()


def explain_error(grammar: str, error: str) -> InvalidRequestError:
    """Turns llguidance's error into one that names the tool at fault, if its line shows which."""
    if found := _ERROR.fullmatch(error):
        line = "".join(grammar.split("\n")[int(found[1]) - 1 :][:1])
        if _TOOL_COMMENT in line:
            return _refusal(line.rpartition(_TOOL_COMMENT)[2], f"{found[2]}.")
    return _refusal("", error)


def _refusal(name: str, problem: str) -> InvalidRequestError:
    """`name` is the tool's, in quotes, or "" if the tool at fault isn't known."""
    what = f"schema of the strict tool {name}" if name else "schemas of the strict tools"
    advice = "Simplify that, or set `strict` to false."
    return InvalidRequestError(f"The {what} can't be enforced: {problem} {advice}", "tools")


class _Grammar:
    def __init__(
        self, syntax: CallSyntax, schemas: Mapping[str, Any], strict: Collection[str]
    ) -> None:
        self._syntax = syntax
        self._schemas = schemas
        self._strict = strict
        self._rules = Rules()
        self._opener = either(map(literal, syntax.openers)) if syntax.openers else ""
        self._closer = ""
        if syntax.closers:
            self._closer = self._rules.terminal(f"{_GAP} {either(map(literal, syntax.closers))}")
        self._size = 0
        self._any_arguments = ""  # one rule serves all tools that aren't strict

    def write(self) -> str:
        rules, syntax = self._rules, self._syntax
        bare = ""  # the rule for calls that begin an answer without an opener
        opened = ""  # and for calls after one
        match syntax.spellings:
            case [JsonCalls()]:
                bare, chain = self._json_chain()
                if self._opener:
                    start = rules.shortest(rf"{ANY_TEXT} {self._opener} /\s*(\[\s*)?\{{/")
                    opened = f"{start} {chain}"
            case [PythonCalls()]:
                bare, opened = self._python_calls()
            case [XmlCall()]:
                opened = self._xml_call()
            case [NamedCall() as spelling]:
                start = rules.shortest(
                    rf"{ANY_TEXT} {self._opener} /\s*/ {literal(spelling.before_name)}"
                )
                opened = f"{start} {self._named_call(spelling)}"
            case [JsonCalls(), NamedCall() as spelling]:  # only the opener shows that a call begins
                brace = rules.terminal(f'{_GAP} ("[" {_GAP})? "{{"')
                listed = f"{brace} {self._json_chain()[1]}"
                start = rules.shortest(f"{ANY_TEXT} {self._opener}")
                opened = f"{start} ({listed} | {self._named_call(spelling)})"
            case _:
                raise NotImplementedError(syntax)
        parts = [f"({bare})?" * syntax.may_be_bare, f"({opened})*" * bool(opened), "/(?s:.+)/?"]
        # Without forcing, the model may spell the fixed parts with whichever tokens it prefers.
        head = ['%llguidance {"no_forcing": true}', f"start: {' '.join(parts)}"]
        return "\n".join(head + rules.lines)

    def _json_chain(self) -> tuple[str, str]:
        """Returns rules for a series of calls: from an answer's start, and from a first brace."""
        rules = self._rules
        key = either(literal(to_json(key)) for key in ARGUMENTS_KEYS)
        before_arguments = rules.terminal(f'"," {_GAP} {key} /: ?/')
        end = rules.terminal(rf'/(, ?"id": ?"[0-9a-zA-Z_]{{1,40}}")?/ {_GAP} "}}"')
        before_name = rules.terminal(f'{_GAP} /("type": ?"function", ?)?"name": ?/')
        calls, bare_calls = [], []
        for name in self._schemas:
            rest = rules.rule(f"{before_arguments} {self._arguments(name)} {end}")
            calls.append(f"{literal(to_json(name))} {rest}")
            if self._syntax.may_be_bare:
                start = rules.shortest(f"/{BEFORE_BARE_NAME}/ {literal(to_json(name))}")
                bare_calls.append(f"{start} {rest}")
        call = rules.rule(f"{before_name} {either(calls)}")
        if self._closer:
            next_brace = rules.terminal(f'/[;,]?/ {_GAP} "{{"')
            closer = rules.terminal(f'({_GAP} "]")? {self._closer}')
        else:  # prose may follow, so this must catch all that the parser takes for a further call
            next_brace = rules.shortest(r"/[\s;,}\])]*\{/")
            closer = ""
        further = f"({next_brace} {call})*"
        return f"{either(bare_calls)} {further}" if bare_calls else "", f"{call} {further} {closer}"

    def _python_calls(self) -> tuple[str, str]:
        rules = self._rules
        calls, bare_calls = [], []
        for name in self._schemas:
            start = literal(f"{name}(")
            rest = f'{self._arguments(name)} ")"'
            calls.append(f"{start} {rest}")
            bare_calls.append(rules.shortest(rf'/\s*/ "[" /\s*/ {start}') + f" {rest}")
        call = rules.rule(either(calls))
        further = f'(/, ?/ {call})* "]"'
        start = rules.shortest(rf'{ANY_TEXT} {self._opener} /\s*/ "["')
        return f"{either(bare_calls)} {further}", f"{start} {call} {further} {self._closer}"

    def _xml_call(self) -> str:
        """Returns the rule for an XML call. Only a strict tool is constrained past its name."""
        end = literal(f"\n{XmlCall.END}") + " " + self._closer
        calls = (
            literal(f"{name}>")
            + (f" {self._arguments(name)} {end}" if name in self._strict else "")
            for name in self._schemas
        )
        return f"{self._rules.shortest(f'{ANY_TEXT} {literal(XmlCall.START)}')} {either(calls)}"

    def _named_call(self, spelling: NamedCall) -> str:
        """Returns the rule for a named call. Only a strict tool is constrained past its name."""
        call_id = ""
        if spelling.before_id:
            call_id = rf"({literal(spelling.before_id)} /[0-9a-zA-Z_]{{1,40}}/)?"
        fillers = " ".join(f"{literal(filler)}?" for filler in spelling.fillers)
        calls = []
        for name in self._schemas:
            head = f"{literal(name)} {fillers} {call_id} {literal(spelling.before_arguments)}"
            if name in self._strict:
                arguments = self._arguments(name)
                calls.append(f"{self._rules.terminal(head)} {arguments} {self._closer}")
            else:
                calls.append(self._rules.terminal(f'{head} "{{"'))
        return either(calls)

    def _arguments(self, name: str) -> str:
        if name in self._strict:
            return self._rule_for(name, self._schemas[name])
        self._any_arguments = self._any_arguments or self._rule_for(name, _ANY_OBJECT)
        return self._any_arguments

    def _rule_for(self, name: str, schema: Any) -> str:
        rules = self._rules
        quote = self._syntax.quote
        first_line = len(rules.lines)
        rules.comment = _TOOL_COMMENT + json.dumps(name)
        try:
            values = ValueRules(rules, schema, quote)
            match self._syntax.spellings:
                case [XmlCall()]:
                    arguments = rules.rule(values.in_tags())
                case [PythonCalls()]:
                    arguments = rules.rule(values.as_keywords())
                case _:
                    arguments = rules.rule(values.in_braces() if quote else values.in_json())
            self._check_size(sum(map(len, rules.lines[first_line:])))
        except UnenforceableError as error:
            raise _refusal(json.dumps(name), f"{error}.") from None
        except RecursionError:
            raise _refusal(json.dumps(name), "it nests or refers to itself too deeply.") from None
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise _refusal(json.dumps(name), f"it is not a valid JSON schema ({error}).") from None
        rules.comment = ""
        return arguments

    def _check_size(self, size: int) -> None:
        self._size += size
        for what, amount, limit in (
            ("its rules", size, MAX_GRAMMAR_CHARACTERS),
            ("with it, the rules of all tools", self._size, MAX_CHARACTERS_OF_ALL_TOOLS),
        ):
            if amount > limit:
                raise UnenforceableError(f"{what} take {amount} characters; the limit is {limit}")
