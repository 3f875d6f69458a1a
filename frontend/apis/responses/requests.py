"""Reads the body of a request for a response. Unknown fields are ignored."""

from typing import Any

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.conversation import Conversation
from camshaft.frontend.apis.neutral.generation import Context
from camshaft.frontend.apis.responses.items import gather_items, to_messages
from camshaft.frontend.apis.responses.reply import ResponseReply
from camshaft.frontend.apis.responses.tools import Toolbox

# Fields that would change the answer, and the values with which they change nothing
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "conversation": (),
    "messages": (),
    "prompt": (),
    "response_format": (),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}


def read_response(body: Json, context: Context) -> ResponseReply:
    body = fields.tidy(body, _UNSUPPORTED)
    items = gather_items(body, context.stored)
    toolbox = Toolbox(body, items)
    given = fields.section(fields.section(body, "text"), "format")
    shape = fields.answer_format("text.format", given.get("type", "text"), given.get("schema"))
    sampling = fields.sampling(body, shape, "text.format")
    if "max_output_tokens" in body:
        sampling["max_tokens"] = fields.count(body, "max_output_tokens")
    conversation = Conversation(
        body=body,
        messages=to_messages(fields.text(body, "instructions", ""), items),
        tools=toolbox.shown,
        tool_choice=toolbox.read_choice(body),
        sampling=sampling,
        effort=fields.section(body, "reasoning").get("effort"),
    )
    is_stored = fields.flag(body, "store", default=True)
    return ResponseReply(conversation, context, toolbox, items if is_stored else None)
