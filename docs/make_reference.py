"""Writes reference.md from the code and the config files: ``python -m docs.make_reference``."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from trainer.app.cli import BUILT_IN, ROOT_CONFIG
from trainer.app.config.compose import start_hydra
from trainer.app.config.keys import TARGET_GROUPS, Key, choices_of, fields_of, summary_of
from trainer.app.config.schema import SECTIONS, Settings
from trainer.app.config.yaml_files import read_config
from trainer.blocks import CHOICES
from trainer.engine.param_groups import ParamGroup

PAGE = Path(__file__).with_name("reference.md")

INTRODUCTION = """\
# Reference of keys

Generated from the code and the config files by `python -m docs.make_reference`. Do not edit it by hand.
[config.md](config.md) explains how keys are set. A default of `from_data` comes from the data module, and
one like `${...}` follows another key.
"""


def cell(text: str) -> str:
    """Returns a docstring's text as Markdown that fits a table's cell, with YAML's words for Python's."""
    text = re.sub(r"\b(None|True|False)\b", lambda word: f"`{word[1].lower().replace('none', 'null')}`", text)
    return re.sub(r"`+", "`", text).replace("|", r"\|")


def default_of(key: Key) -> str:
    if key.default == "???":
        return "required"
    is_word = isinstance(key.default, str) and key.default
    return f"`{key.default if is_word else json.dumps(key.default)}`"


def words_in(schema: dict[str, Any]) -> list[str]:
    """Returns the words that a value may be."""
    own = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    return [*map(str, own), *(word for each in schema.get("anyOf", ()) for word in words_in(each))]


def table(keys: Mapping[str, Key], otherwise: str = "") -> str:
    """Returns a row for each key. One that has no description gets ``otherwise``."""
    rows = []
    for name, key in keys.items():
        meaning, words = key.description or otherwise, words_in(key.schema)
        if any(word not in meaning for word in words):
            listed = ", ".join(f"`{word}`" for word in words)
            meaning += f" One of {listed}." if len(words) > 1 else f" It can be {listed}."
        if key.listed:
            rows.append(f"| `{name}` | {default_of(key)} | {cell(meaning.strip())} |\n")
    return "".join(["| Key | Default | Meaning |\n|---|---|---|\n", *rows]) if rows else "It has no keys.\n"


def render() -> str:
    root = read_config(BUILT_IN / "config.yaml")[1]
    ConfigStore.instance().store(ROOT_CONFIG, root)
    loader = start_hydra([BUILT_IN]).config_loader
    nested = {*SECTIONS, *TARGET_GROUPS}
    top = {name: key for name, key in fields_of(Settings, root).items() if name not in nested}
    parts = [INTRODUCTION, "## The run\n", table(top), "### `param_groups`\n", table(fields_of(ParamGroup))]
    for name, section in SECTIONS.items():
        otherwise = "As in `pl.Trainer`." if name == "trainer" else ""
        parts += [f"### `{name}`\n", table(fields_of(section, root.get(name)), otherwise)]
    parts.append(
        "## Blocks\n\nAdd one with `+strategy=NAME`, and set a key with `strategy.NAME.KEY=VALUE`.\n"
    )
    for name, block in sorted(CHOICES.items()):
        parts += [f"### `{name}`\n", f"{cell(summary_of(block))}\n", table(fields_of(block))]
        if fixed := getattr(block, "fixed_on_resume", ()):
            parts.append(f"A resumed run cannot change {', '.join(f'`{key}`' for key in fixed)}.\n")
    for group in TARGET_GROUPS:
        parts.append(f"## `{group}`\n")
        for name, choice in choices_of(loader, ROOT_CONFIG, group).items():
            parts.append(f"### `{group}={name}`\n")
            if choice.target.startswith("trainer."):
                parts += [f"{cell(choice.summary)}\n", table(choice.keys)]
            else:
                listed = (f"`{key}`: {default_of(each)}" for key, each in choice.keys.items() if each.listed)
                parts.append(f"`{choice.target}`, with its own arguments. Defaults: {', '.join(listed)}.\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
