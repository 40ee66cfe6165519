"""Turns command-line overrides, as people type them, into the form that Hydra reads."""

import itertools
import os
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from trainer.app.config.limits import MAX_DEPTH, MAX_FILE_BYTES, check_grid_size
from trainer.chain import Refused

_PATH_KEYS = (
    "resume", "run", "init_from", "hydra.run.dir", "hydra.sweep.dir",
    "predict.input", "predict.output", "cluster.address",
)  # fmt: skip
# In these sections a key such as path, test_path or cache_dir holds a path.
_USERS_PATH_KEY = re.compile(r"(data|model|task)\.(\w+[._])*(path|dir|file|folder|root)")


def parse(line: str) -> Override:
    """Parses one override with Hydra's grammar. Raises ``Refused`` with advice if that fails."""
    if len(line) > MAX_FILE_BYTES >> 4 or _depth(line) > MAX_DEPTH:
        raise Refused(f"The override {line[:40]}... is too long, or nests deeper than {MAX_DEPTH} levels.")
    try:
        return OverridesParser.create().parse_overrides([line])[0]
    except HydraException as error:
        key, equals, value = line.partition("=")
        if not equals or line.startswith("-"):
            fix = "Write it as key=value, with no spaces."
        elif value.startswith("(") and value.endswith(")"):
            fix = f"Write a list as {key}=[{value[1:-1]}]."
        else:
            fix = f"Quote the value so that the quotes reach the program: \"{key}='{value}'\"."
        raise Refused(f"Cannot read the override {line}. {fix}") from error


def _depth(line: str) -> int:
    depths = itertools.accumulate((char in "[{(") - (char in "]})") for char in line)
    return max(line.partition("=")[0].count("."), *depths, 0)


def expanded(text: str) -> str:
    """Expands a leading ``~/`` or ``$NAME/``, as a shell would."""
    if text.startswith("~/"):
        return os.path.expanduser(text)
    return re.sub(r"^\$(\w+)(?=/)", lambda match: os.environ.get(match[1], match[0]), text)


def key_of(line: str) -> str:
    """Returns an override's key, without ``+`` or ``~``."""
    return line.partition("=")[0].lstrip("+~")


def value_of(lines: Sequence[str], key: str) -> str | None:
    """Returns the last value that ``lines`` give ``key``, as text. None if there is none, or it is null."""
    given = [parse(line) for line in lines if key_of(line) == key and not line.startswith("~")]
    if given and given[-1].is_sweep_override():
        raise Refused(f"{key} cannot be swept. Give it one value, in quotes if it holds a comma.")
    named = {str(override.value()) for override in given} - {"None"}
    if key == "resume" and len(named) > 1:
        raise Refused(f"resume is given twice, as {' and '.join(sorted(named))}. Keep one.")
    return None if not given or given[-1].value() is None else str(given[-1].value())


def quoted(text: str) -> str:
    """Returns ``text`` as a quoted value of an override."""
    return QuotedString(text, Quote.single).with_quotes()


def normalize(lines: Sequence[str], sweeping: bool) -> list[str]:
    """Quotes paths and prompts, and merges every choice of blocks into one ``+strategy=``."""
    result, choices = [], []
    for line in lines:
        key, value = key_of(line), line.partition("=")[2]
        text = _as_text(key, value, sweeping)
        if text is not None:
            line = line.removesuffix(value) + quoted(text)
        elif key in ("model", "logger") and value in ("null", "None", "false"):
            line = f"{key}=none"
        line = line.strip(" \u00a0\r")
        override = parse(line)
        if key == "strategy" and not override.is_delete() and not value.startswith("{"):
            choices.append(parse(f"+strategy={line.partition('=')[2]}"))
        else:
            result.append(line)
    return [*_merge_block_choices(choices), *result]


def _as_text(key: str, value: str, sweeping: bool) -> str | None:
    """Returns ``value`` if it is a path or a prompt, which Hydra's grammar should not parse. Else None."""
    if value in ("", "null", "None") or (value[0] in "'\"" and value[-1] == value[0]):
        return None
    if key == "predict.prompt":
        return escaped(value)
    if key not in _PATH_KEYS and not _USERS_PATH_KEY.fullmatch(key):
        return None
    may_be_several = value[0] in "[{" or (sweeping and "," in value and not key.startswith("hydra."))
    if (may_be_several and not os.path.exists(value)) or (
        key not in _PATH_KEYS and value in ("true", "false")
    ):
        return None
    return expanded(re.sub(r"\\([=, ()\[\]])", r"\1", value))


def with_group_prefixes(lines: Sequence[str], groups: Sequence[str], listed: Sequence[str]) -> list[str]:
    """Adds or removes the ``+`` on each choice in one of the config ``groups``.

    Hydra requires it for a group that is not ``listed`` in the root config's defaults, and forbids it for one
    that is.
    """

    def prefixed(line: str) -> str:
        key, value = key_of(line), line.partition("=")[2]
        if key not in groups or line.startswith("~") or value.startswith("{") or value == "null":
            return line
        return f"{'' if key in listed else '+'}{key}={value}"

    return [prefixed(line) for line in lines]


def _merge_block_choices(choices: list[Override]) -> list[str]:
    """Returns one override, which sweeps over all combinations if some of ``choices`` are sweeps."""
    if len(choices) < 2:
        return [str(choice.input_line) for choice in choices]
    check_grid_size(choices)
    combinations: list[list[str]] = [[]]
    for choice in choices:
        options = choice.sweep_iterator() if choice.is_sweep_override() else [choice.value()]
        listed = [list(map(str, option)) if isinstance(option, list) else [str(option)] for option in options]
        combinations = [list(dict.fromkeys([*before, *names])) for before in combinations for names in listed]
    return ["+strategy=" + ",".join(f"[{','.join(names)}]" for names in combinations)]


def escaped(text: str) -> str:
    """Escapes ``text``, so that OmegaConf does not read an interpolation in it."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
