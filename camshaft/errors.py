"""Camshaft's errors, whose class says whose fault each is, and helpers for reporting problems."""

import logging
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import cache


class CamshaftError(Exception):
    """The base of all Camshaft's errors."""


class ConfigError(CamshaftError, ValueError):
    """An engine setting is unknown, has a bad value, or can't be met on this machine."""


class ModelError(CamshaftError, ValueError):
    """The model can't be found, is damaged, or isn't supported."""


class InvalidRequestError(CamshaftError, ValueError):
    """The request can never run as it stands. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(InvalidRequestError):
    """The prompt doesn't fit. Clients match each API's own wording before they compact a chat."""

    tokens: int = 0  # the prompt has at least this many
    limit: int = 0


class OverloadedError(CamshaftError):
    """The waiting queue is full. The same request may succeed after `retry_after` seconds."""

    retry_after: int = 1


class QueueTimeoutError(OverloadedError):
    """The request didn't start within its `queue_timeout`."""


class GenerationError(CamshaftError, RuntimeError):
    """This request failed in the engine. Other requests go on."""


class EngineDeadError(CamshaftError, RuntimeError):
    """The engine is closed, or one of its processes has died."""


class KernelFaultError(EngineDeadError):
    """A kernel has cost a starting worker its GPU. The next worker will avoid that kernel."""


class DaemonError(EngineDeadError):
    """The daemon isn't running, can't be started, or has gone away."""


def rebuild_error(class_name: str, message: str, param: str | None = None) -> CamshaftError:
    """Rebuilds an error that another process reported by the name of its class."""
    kind = globals().get(class_name)
    if kind in (InvalidRequestError, PromptTooLongError):
        return InvalidRequestError(message, param)
    is_ours = isinstance(kind, type) and issubclass(kind, CamshaftError)
    return (kind if kind and is_ours else CamshaftError)(message)


def refuse_unknown_names(
    given: Iterable[str], known: Collection[str], noun: str, error: type[CamshaftError]
) -> None:
    for name in given:
        if name in known:
            continue
        if close := get_close_matches(name, known, n=1, cutoff=0.75):
            raise error(f"Unknown {noun} {name!r}. Did you mean {close[0]!r}?")
        raise error(f"Unknown {noun} {name!r}. Remove it, or use one of: {', '.join(known)}.")


def sendable_text(error: Exception) -> str:
    """Returns an error's message without lone surrogates, which msgpack and JSON refuse."""
    return str(error).encode(errors="replace").decode()


@cache
def warn_once(logger: logging.Logger, message: str) -> None:
    """Logs a warning once per process. A program may build a million `SamplingParams`."""
    logger.warning("%s", message)
