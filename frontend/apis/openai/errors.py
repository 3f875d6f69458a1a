"""Errors as OpenAI's clients expect them."""

import logging

from camshaft.errors import (
    CamshaftError,
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
    sendable_text,
)
from camshaft.frontend.apis.bodies import Json

logger = logging.getLogger(__name__)


class StatusError(InvalidRequestError):
    """A refusal that has a status other than 400."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400) -> None:
        super().__init__(message, param)
        self.status = status


_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "service_unavailable_error",
}


def describe_error(error: Exception) -> tuple[int, Json]:
    """The status and the body."""
    status, message = 500, sendable_text(error)
    if isinstance(error, InvalidRequestError):
        status = error.status if isinstance(error, StatusError) else 400
    elif isinstance(error, OverloadedError | EngineDeadError):
        status = 503
    elif not isinstance(error, CamshaftError):
        logger.error("A request failed because of a bug.", exc_info=error)
        message = "The server failed on this request. Its log has the cause."
    fields = {
        "message": message,
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": getattr(error, "param", None),
        "code": status,
    }
    return status, {"error": fields}
