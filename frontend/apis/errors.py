"""The status and the message that an error gets, in any API."""

import logging

from camshaft.errors import (
    CamshaftError,
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
    sendable_text,
)

logger = logging.getLogger(__name__)


class StatusError(InvalidRequestError):
    """A refusal that has a status other than 400."""

    status = 400  # a subclass may have another default

    def __init__(self, message: str, param: str | None = None, *, status: int = 0) -> None:
        super().__init__(message, param)
        self.status = status or self.status


def status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, InvalidRequestError):
        return error.status if isinstance(error, StatusError) else 400, sendable_text(error)
    if isinstance(error, OverloadedError | EngineDeadError):
        return 503, sendable_text(error)
    if isinstance(error, CamshaftError):
        return 500, sendable_text(error)
    logger.error("A request failed because of a bug.", exc_info=error)
    return 500, "The server failed on this request. Its log has the cause."
