"""Errors as OpenAI's clients expect them."""

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import status_and_message

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "service_unavailable_error",
    507: "insufficient_storage_error",
}


def describe_error(error: Exception) -> tuple[int, Json]:
    """The status and the body."""
    status, message = status_and_message(error)
    fields = {
        "message": message,
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": getattr(error, "param", None),
        "code": status,
    }
    return status, {"error": fields}
