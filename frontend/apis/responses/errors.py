"""Errors as the Responses API has them: OpenAI's usual shape, but with a word for a code."""

from camshaft.errors import PromptTooLongError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.openai import errors

_CODES = {401: "invalid_api_key", 404: "not_found", 500: "server_error", 503: "server_error"}


def describe_error(error: Exception) -> tuple[int, Json]:
    status, body = errors.describe_error(error)
    is_overflow = isinstance(error, PromptTooLongError)
    body["error"]["code"] = "context_length_exceeded" if is_overflow else _CODES.get(status)
    return status, body
