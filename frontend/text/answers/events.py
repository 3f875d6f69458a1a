"""The parts of an answer, independent of any API. Every reply is written from these events."""

from dataclasses import dataclass, field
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
