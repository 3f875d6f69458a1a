"""What an answer consists of, in no API's terms. Every reply is written from these."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """A whole tool call. One that was cut short or malformed is `Text`."""

    name: str
    arguments: str  # a JSON object
    text: str = field(default="", compare=False)  # as the model wrote it


Event: TypeAlias = Text | Thought | Call


def join_neighbours(events: Iterable[Event]) -> list[Event]:
    """Makes one event of each run of text or thought."""
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        run = list(group)
        joined += run if isinstance(run[0], Call) else [kind("".join(each.text for each in run))]
    return joined
