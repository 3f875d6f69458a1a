"""Writes settings.md from the settings' own declarations. Run it with `make docs`."""

from pathlib import Path

import msgspec

from camshaft.config import EngineConfig

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Engine settings

Each is a keyword of `LLM` and `AsyncLLM`, and a flag with dashes: `max_num_seqs=32` is
`--max-num-seqs 32`. An unknown name or a bad value raises `ConfigError`. `make docs` writes this
page from `camshaft/config.py`.

| setting | default | meaning |
|---|---|---|
"""


def render() -> str:
    rows = []
    fields = msgspec.json.schema(EngineConfig)["$defs"]["EngineConfig"]["properties"]
    for name, field in fields.items():
        default = "" if field.get("default") is None else f"`{field['default']}`"
        choices = ", ".join(f"`{choice}`" for choice in field.get("enum", ()))
        meaning = field["description"] + (f" Values: {choices}." if choices else "")
        rows.append(f"| `{name}` | {default} | {meaning} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())
