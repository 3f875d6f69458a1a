"""Reads the body of a Responses API request. Unknown fields are ignored."""

from bisect import bisect_left
from collections.abc import Callable

from camshaft.errors import PromptTooLongError
from camshaft.frontend.apis.bodies import Json, encode, is_over_limit
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context, Conversation
from camshaft.frontend.apis.responses.items import (
    gather_items,
    to_messages,
    truncation_points,
    without_items_before,
)
from camshaft.frontend.apis.responses.reply import ResponseReply
from camshaft.frontend.apis.responses.tools import Toolbox
from camshaft.frontend.requests import checks
from camshaft.frontend.text.templates.chat_template import MAX_PROMPT_CHARACTERS
from camshaft.frontend.text.templates.messages import MAX_MESSAGES

_UNSUPPORTED: fields.Unsupported = {
    "conversation": (),
    "messages": (),
    "moderation": (),
    "prompt": (),
    "response_format": (),
    "top_logprobs": (0,),
}
_MAX_ANSWER_FRACTION = 1 / 8  # of the context, which truncation frees for the answer


def read_response(body: Json, context: Context) -> ResponseReply:
    body = fields.normalize(body, _UNSUPPORTED)
    checks.one_of("truncation", body.get("truncation", "disabled"), ("auto", "disabled"))
    fields.section(body, "text")  # the response repeats it, so it must be an object
    if fields.flag(body, "background"):
        if not fields.flag(body, "store", default=True):
            checks.refuse("background", True, "false in a batch, and with store=false")
        if "queue_timeout" in body:
            checks.refuse("queue_timeout", body["queue_timeout"], "left out with background=true")
    items = gather_items(body, context.stored, context.engine.info.takes_images)
    return make_reply(body, items, context, may_truncate(body))


def make_reply(
    body: Json, items: list[Json], context: Context, truncates: bool = False
) -> ResponseReply:
    """Read the rest of a body, given the whole conversation as `items`."""
    toolbox = Toolbox(body, items)
    sampling = fields.sampling(body)
    if "max_output_tokens" in body:  # the response repeats it, and must do so as an integer
        body["max_output_tokens"] = sampling["max_tokens"] = fields.count(body, "max_output_tokens")
    if fields.flag(fields.section(body, "prompt_cache_options"), "prewarm"):
        sampling["max_tokens"] = 0

    def conversation_of(items: list[Json]) -> Conversation:
        return Conversation(
            body=body,
            messages=to_messages(fields.text(body, "instructions", ""), items),
            tools=toolbox.shown,
            tool_choice=toolbox.read_choice(body),
            sampling=sampling,
            reasoning_effort=fields.section(body, "reasoning").get("effort"),
        )

    if truncates:
        items = _truncate(items, lambda kept: _fits(conversation_of(kept), context))
    is_stored = fields.flag(body, "store", default=True)
    return ResponseReply(conversation_of(items), context, toolbox, items if is_stored else None)


def may_truncate(body: Json) -> bool:
    return body.get("truncation") == "auto"


def _truncate(items: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """Drop the fewest old turns that make the rest fit. If none do, drop all that may go."""
    if fits(items) or not (cuts := truncation_points(items)):
        return items
    found = bisect_left(cuts, True, key=lambda cut: fits(without_items_before(cut, items)))
    return without_items_before(cuts[min(found, len(cuts) - 1)], items)


def _fits(chat: Conversation, context: Context) -> bool:
    """Say whether the prompt leaves room in the context for an answer."""
    prompt = chat.to_prompt()
    engine = context.engine
    limit = engine.info.max_model_len
    most = MAX_PROMPT_CHARACTERS // 2
    if len(chat.messages) > MAX_MESSAGES or is_over_limit(encode(prompt), most):
        return False  # rendering might refuse it for those limits
    room = int(limit * _MAX_ANSWER_FRACTION)
    if isinstance(wanted := chat.sampling.get("max_tokens"), int):
        room = min(room, wanted)
    try:
        tokens = engine.tokenize(prompt, limit, fields.cache_salt(chat.body))
        return len(tokens) + max(room, 1) <= limit
    except PromptTooLongError:
        return False
