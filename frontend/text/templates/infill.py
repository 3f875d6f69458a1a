"""The prompts with which models fill in the middle of a text. A vocabulary shows which one fits."""

from collections.abc import Container
from typing import NamedTuple


class InfillFormat(NamedTuple):
    before_prefix: str
    before_suffix: str
    before_middle: str = ""
    ends: tuple[str, ...] = ()  # tokens that end the middle, though they may not be listed as EOS
    is_suffix_first: bool = False

    def write(self, prefix: str, suffix: str) -> str:
        parts = [self.before_prefix + prefix, self.before_suffix + suffix]
        return "".join(reversed(parts) if self.is_suffix_first else parts) + self.before_middle


_BAR = "\uff5c"
_FORMATS = [
    InfillFormat(  # Qwen, CodeGemma and Granite 4
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ends=(
            "<|endoftext|>",
            "<|fim_pad|>",
            "<|file_sep|>",
            "<|repo_name|>",
            "<|file_separator|>",
        ),
    ),
    InfillFormat(  # StarCoder and Granite 3
        *("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        ends=("<|endoftext|>", "<fim_pad>", "<file_sep>", "<repo_name>"),
    ),
    InfillFormat(  # DeepSeek Coder
        f"<{_BAR}fim\u2581begin{_BAR}>",
        f"<{_BAR}fim\u2581hole{_BAR}>",
        f"<{_BAR}fim\u2581end{_BAR}>",
        ends=(f"<{_BAR}end\u2581of\u2581sentence{_BAR}>",),
    ),
    InfillFormat("[PREFIX]", "[SUFFIX]", is_suffix_first=True),  # Codestral
]


def find_infill_format(added_tokens: Container[str]) -> InfillFormat | None:
    def is_spelt(format: InfillFormat) -> bool:
        return all(marker in added_tokens for marker in format[:3] if marker)

    return next(filter(is_spelt, _FORMATS), None)
