"""The reply to a completion."""

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral.generation import Context, Generation
from camshaft.frontend.apis.openai.logprobs import completion_logprobs
from camshaft.frontend.apis.openai.replies import ChoicesReply
from camshaft.frontend.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from camshaft.frontend.text.offsets import TextOffsets, offsets_in_prompt


class CompletionReply(ChoicesReply):
    id_prefix, body_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    has_prompt_in_each_choice = True

    def __init__(self, request: Generation, body: Json, context: Context) -> None:
        super().__init__(request, body, context)
        self._offsets: dict[int, TextOffsets] = {}
        self._echoes: dict[str, tuple[str, Json]] = {}  # made once, for all choices of a prompt

    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        text, logprobs = self._echo(first) if first and self._echoes_prompt else ("", {})
        written: Json = {"text": text + choice.text, "logprobs": None}
        if choice.logprobs is not None:
            if first:
                skips_special = self.request.params.skip_special_tokens
                self._offsets[index] = TextOffsets(self._tokenizer, len(text), skips_special)
            offsets = list(map(self._offsets[index].add, choice.token_ids))
            entries = list[TokenLogprobs | None](choice.logprobs)
            own = completion_logprobs(choice.token_ids, entries, offsets, self._tokenizer)
            written["logprobs"] = {name: logprobs.get(name, []) + own[name] for name in own}
        return written | self._prompt_fields(first) if first else written

    def _echo(self, first: RequestOutput) -> tuple[str, Json]:
        """The prompt's text, and its logprobs if they were asked for."""
        if first.request_id not in self._echoes:
            tokens, tokenizer, logprobs = first.prompt_token_ids, self._tokenizer, {}
            text = first.prompt or tokenizer.decode(tokens)
            if first.prompt_logprobs and self.request.params.logprobs is not None:
                offsets = offsets_in_prompt(tokens, text, tokenizer)
                logprobs = completion_logprobs(tokens, first.prompt_logprobs, offsets, tokenizer)
            self._echoes[first.request_id] = text, logprobs
        return self._echoes[first.request_id]
