"""What an answer consists of, in no API's terms. Every reply is written from these."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A call's pieces add up to one JSON object, or to the start of one if the call breaks off."""

    json: str
    string: str = ""  # the part of a string value that `json` spells, without escapes


@dataclass(frozen=True, slots=True)
class CallEnded:
    broken_text: str | None = None  # what the model wrote, if the call was cut short or malformed


Event: TypeAlias = Text | Thought | CallBegun | CallArguments | CallEnded


def join_neighbours(events: Iterable[Event]) -> list[Event]:
    """Makes one event of each run of text, thought or arguments."""
    runs: list[list[Event]] = []
    for event in events:
        if runs and type(runs[-1][0]) is type(event) and not isinstance(event, CallBegun):
            runs[-1].append(event)
        else:
            runs.append([event])
    return [run[0] if len(run) == 1 else _join(run) for run in runs]


def broken_calls_as_text(events: Iterable[Event]) -> list[Event]:
    """For a reply that isn't streamed, where a call that has begun can still be taken back."""
    kept: list[Event] = []
    call_start = 0
    for event in events:
        if isinstance(event, CallBegun):
            call_start = len(kept)
        if isinstance(event, CallEnded) and event.broken_text is not None:
            kept[call_start:] = [Text(event.broken_text)]
        else:
            kept.append(event)
    return join_neighbours(kept)


def _join(run: list[Event]) -> Event:
    if arguments := [event for event in run if isinstance(event, CallArguments)]:
        return CallArguments(
            "".join(each.json for each in arguments), "".join(each.string for each in arguments)
        )
    text = "".join(event.text for event in run if isinstance(event, Text | Thought))
    return Text(text) if isinstance(run[0], Text) else Thought(text)
