"""Overrides as people type them, put into the form that Hydra reads."""

import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from trainer.chain import Refused

_PATH_KEYS = ("resume", "hydra.run.dir", "hydra.sweep.dir", "data.path")


def parse(line: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([line])[0]
    except HydraException as error:
        key, equals, value = line.partition("=")
        fix = f"Quote the value so that the quotes reach the program: \"{key}='{value}'\"."
        raise Refused(
            f"Cannot read the override {line}. {fix if equals else 'Write it as key=value.'}"
        ) from error


def key_of(line: str) -> str:
    return line.partition("=")[0].lstrip("+~")


def value_of(lines: Sequence[str], key: str) -> str | None:
    """The last value given for ``key``, unless that is null."""
    given = [parse(line) for line in lines if key_of(line) == key and not line.startswith("~")]
    if given and given[-1].is_sweep_override():
        raise Refused(f"{key} cannot be swept. Give it one value, in quotes if it holds a comma.")
    return None if not given or given[-1].value() is None else str(given[-1].value())


def quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def tidy(lines: Sequence[str], sweeping: bool) -> list[str]:
    """Quotes paths, and gathers every choice of blocks into one ``+strategy=``."""
    result, choices = [], []
    for line in lines:
        key, value = key_of(line), line.partition("=")[2]
        swept = sweeping and key == "data.path" and "," in value
        if key in _PATH_KEYS and value not in ("", "null") and value[0] not in "'\"" and not swept:
            line = line.removesuffix(value) + quoted(value)
        override = parse(line)
        if key == "strategy" and not override.is_delete() and not value.startswith("{"):
            choices.append(parse(f"+strategy={value}"))
        else:
            result.append(line)
    return [*_gathered(choices), *result]


def _gathered(choices: list[Override]) -> list[str]:
    """One override whose alternatives are all combinations of the given ones."""
    if len(choices) < 2:
        return [str(choice.input_line) for choice in choices]
    combinations: list[list[str]] = [[]]
    for choice in choices:
        options = choice.sweep_iterator() if choice.is_sweep_override() else [choice.value()]
        listed = [list(map(str, option)) if isinstance(option, list) else [str(option)] for option in options]
        combinations = [list(dict.fromkeys([*before, *names])) for before in combinations for names in listed]
    return ["+strategy=" + ",".join(f"[{','.join(names)}]" for names in combinations)]
