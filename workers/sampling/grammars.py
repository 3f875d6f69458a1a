"""Compiles grammars with llguidance, beside the steps, and keeps the latest."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from camshaft.protocol.messages import JSON_LAYOUT, CompileGrammar, Grammar, GrammarCompiled, Start

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT = 256
_THREADS = 2
_LONGEST_ERROR = 500


class Grammars:
    def __init__(self, start: Start) -> None:
        self._start, self._lock = start, threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS)
        self._compile = lru_cache(_KEPT)(self._build)

    def compile_in_background(
        self, order: CompileGrammar, answer: Callable[[GrammarCompiled], None]
    ) -> None:
        """The frontend waits for the answer before it sends the request, so no step waits."""

        def compile_and_answer() -> None:
            try:
                self._compile(order.grammar)
            except BaseException as error:  # a panic in Rust is no `Exception`
                answer(GrammarCompiled(order.id, str(error)[:_LONGEST_ERROR] or repr(error)))
            else:
                answer(GrammarCompiled(order.id, None))

        self._threads.submit(compile_and_answer)

    def new_matcher(self, grammar: Grammar) -> "LLMatcher":
        """It compiles on the spot if the grammar has dropped out, or this worker is a new one."""
        return self._compile(grammar).deep_copy()

    def _build(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher, grammar_from

        if grammar.kind == "json":
            text = LLMatcher.grammar_from_json_schema(grammar.source, JSON_LAYOUT)
        else:
            text = grammar_from(grammar.kind, grammar.source)
        with self._lock:
            tokenizer = self._tokenizer
        matcher = LLMatcher(tokenizer, text, log_level=0)
        matcher.compute_bitmask()  # the first is the slowest, and shows up some faults
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        start = self._start
        if not start.eos_token_ids:
            raise ValueError("this model has no EOS token to end an answer with")
        return LLTokenizer(start.tokenizer_file, start.model.shape.vocab_size, start.eos_token_ids)
