"""Compiles grammars with llguidance on background threads, and caches the most recent ones."""

import json
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from camshaft.protocol.messages import (
    JSON_LAYOUT,
    CompileGrammar,
    Grammar,
    GrammarCompiled,
    GrammarCost,
    Sampling,
    Start,
)
from camshaft.protocol.schemas import without_idle_keywords
from camshaft.workers.sampling.constraint import Constraint, Mask, StrictCalls
from camshaft.workers.sampling.gbnf import gbnf_to_lark, is_gbnf
from camshaft.workers.sampling.grammar_limits import check_limits

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHE_SIZE = 256
_THREADS = 12  # more than the frontend asks for at once, so that nothing queues here
# llguidance recurses as deeply as a grammar nests, and an overflow would kill the process. This is
# enough for any grammar within the size limit. Pages that are never touched cost nothing.
_STACK_BYTES = 256 << 20
_TRIAL_TOKENS = 12
_MAX_MASK_SECONDS = 1
_MAX_ERROR_LENGTH = 500
_PIECE_BYTES = 2048


class _Compiled(NamedTuple):
    matcher: "LLMatcher"
    seconds: float


class Grammars:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._tokenizer_lock = threading.Lock()
        threading.stack_size(_STACK_BYTES)
        self._threads = ThreadPoolExecutor(_THREADS)
        self._cache: OrderedDict[Grammar, Future[_Compiled]] = OrderedDict()

    def compile_in_background(
        self, order: CompileGrammar, answer: Callable[[GrammarCompiled], None]
    ) -> None:
        """Compile and try out a grammar, and pass the outcome to `answer`.

        The frontend waits for that before it sends the request, so no step has to wait.
        """
        compiling = self._compile(order.grammar)

        def try_out_and_answer() -> None:
            try:
                matcher, seconds = compiling.result()
                cost = GrammarCost(seconds, _try_out(matcher.deep_copy()))
            except BaseException as error:  # a panic in Rust is no `Exception`
                answer(GrammarCompiled(order.id, str(error)[:_MAX_ERROR_LENGTH] or repr(error)))
            else:
                answer(GrammarCompiled(order.id, None, cost))

        compiling.add_done_callback(lambda _: self._threads.submit(try_out_and_answer))

    def new_constraint(
        self, sampling: Sampling, prompt_length: int, should_stop: Callable[[], bool]
    ) -> Constraint | None:
        """Returns None if `should_stop` turns true while the request's grammars compile.

        Compiling is needed only if the cache has dropped a grammar, or this worker is new.
        """
        matchers: dict[Grammar | None, LLMatcher] = {}
        for grammar in filter(None, [sampling.grammar, sampling.call_grammar]):
            compiling = self._compile(grammar)
            while not compiling.done():
                if should_stop():
                    return None
                wait([compiling], timeout=0.002)
            matchers[grammar] = compiling.result().matcher.deep_copy()
        calls = None
        if sampling.call_grammar:
            spellings = {
                token: self._tokenizer.greedy_tokenize(text)
                for token, text in sampling.call_markers.items()
                if self._tokenizer.is_special_token(token)
            }
            calls = StrictCalls(matchers[sampling.call_grammar], self._special_tokens, spellings)
        matcher = matchers.get(sampling.grammar)
        return Constraint(self._start, sampling, prompt_length, matcher, calls)

    def _compile(self, grammar: Grammar) -> Future[_Compiled]:
        if grammar not in self._cache:
            self._cache[grammar] = self._threads.submit(self._build, grammar)
        self._cache.move_to_end(grammar)
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)
        return self._cache[grammar]

    def _build(self, grammar: Grammar) -> _Compiled:
        from llguidance import LLMatcher, LLParserLimits

        check_limits(grammar)
        with self._tokenizer_lock:
            tokenizer = self._tokenizer
        # The defaults run out in mid-answer for an object with a thousand optional properties.
        limits = LLParserLimits(
            max_items_in_row=20_000,
            step_max_items=1_000_000,
            initial_lexer_fuel=4_000_000,
            verbose_errors=False,
        )
        began = time.thread_time()
        source = _to_llguidance(grammar)
        if grammar.kind == "calls":
            _ = self._special_tokens  # found here, so that no step has to
        elif _spells_added_token(grammar, tokenizer):
            source = _without_forcing(source)
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and shows up some faults
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return _Compiled(matcher, time.thread_time() - began)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        start = self._start
        if not start.eos_token_ids:
            raise ValueError("this model has no EOS token to end an answer with")
        return LLTokenizer(start.tokenizer_file, start.model.shape.vocab_size, start.eos_token_ids)

    @cached_property
    def _special_tokens(self) -> Mask:
        start = self._start
        size = start.model.shape.vocab_size
        is_special = np.zeros(-(-size // 32) * 32, bool)
        is_special[:size] = [self._tokenizer.is_special_token(token) for token in range(size)]
        is_special[start.eos_token_ids] = True
        return np.packbits(is_special, bitorder="little").view(np.uint32)


def _to_llguidance(grammar: Grammar) -> str:
    from llguidance import LLMatcher, grammar_from

    if grammar.kind == "json":
        schema = without_idle_keywords(json.loads(grammar.source))
        return LLMatcher.grammar_from_json_schema(json.dumps(schema), JSON_LAYOUT)
    if grammar.kind == "calls":
        return LLMatcher.grammar_from_lark(grammar.source)
    if grammar.kind == "choice":
        # As one terminal. As alternatives of a rule, each label would be an item for the parser.
        labels = json.loads(grammar.source)
        if alternatives := " | ".join(json.dumps(label) for label in labels if label):
            return f"start: LABEL{'?' if '' in labels else ''}\nLABEL: {alternatives}"
    if grammar.kind == "grammar" and is_gbnf(grammar.source):
        return gbnf_to_lark(grammar.source)
    return grammar_from(grammar.kind, grammar.source)


def _spells_added_token(grammar: Grammar, tokenizer: "LLTokenizer") -> bool:
    text = grammar.source
    if grammar.kind in ("json", "choice"):
        text = json.dumps(json.loads(text), ensure_ascii=False)
    data = text.replace("\\", "").encode(errors="replace")
    # In overlapping pieces, because tokenizing holds the GIL.
    pieces = (data[at : at + _PIECE_BYTES + 256] for at in range(0, len(data), _PIECE_BYTES))
    tokens = {token for piece in pieces for token in tokenizer.tokenize_bytes(piece)}
    return any(map(tokenizer.is_special_token, tokens))


def _without_forcing(source: str) -> str:
    """Wrap a grammar so that llguidance doesn't force tokens.

    It allows only the tokenizer's own spelling of text that a grammar forces. For the text of an
    added token, that spelling is the token itself, which it then refuses because it isn't text.
    """
    first, *others = (
        json.loads(source)["grammars"] if source[:1] == "{" else [{"lark_grammar": source}]
    )
    name = first.get("name", "given")
    outer = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: @{name}'}
    return json.dumps({"grammars": [outer, first | {"name": name}, *others]})


def _try_out(matcher: "LLMatcher") -> float:
    """Generate the start of a random answer, and return the mean time of a mask.

    A grammar that fails here, or is very slow, is better refused at once than in mid-answer.
    """
    choose = random.Random(0).choice
    seconds = list[float]()
    while len(seconds) < _TRIAL_TOKENS and not matcher.is_stopped():
        began = time.thread_time()
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        seconds.append(time.thread_time() - began)
        if seconds[-1] > _MAX_MASK_SECONDS:
            raise ValueError(f"one token takes it longer than the limit of {_MAX_MASK_SECONDS} s.")
        if len(allowed := np.flatnonzero(np.unpackbits(mask, bitorder="little"))):
            matcher.consume_token(int(choose(allowed)))
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return sum(seconds) / max(len(seconds), 1)
