"""Errors as Anthropic's clients expect them."""

from camshaft.errors import PromptTooLongError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import status_and_message

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def describe_error(error: Exception) -> tuple[int, Json]:
    status, message = status_and_message(error)
    if isinstance(error, PromptTooLongError):  # clients read both numbers, to see how much to cut
        message = (
            f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum. {message}"
        )
    cause = {"type": _TYPES.get(status, "invalid_request_error"), "message": message}
    return status, {"type": "error", "error": cause}
