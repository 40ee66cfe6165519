"""Reads samples that have any number of labels each, for multi-label classification."""

import ast
import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from ..files import abbreviate
from .classes import Samples, find_names, normalize_label, to_targets

log = logging.getLogger(__name__)

_SEPARATORS = ",;|\n"
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def flag_of(cell: str) -> bool | None:
    """Returns whether a cell of a label's own column says that the label applies, or None if unclear."""
    return _FLAGS.get(normalize_label(unicodedata.normalize("NFKC", cell)).casefold())


class LabelSets:
    """The labels of each of ``samples``, whose ``labels`` are the cells that list them.

    A cell is a list as JSON, Python or NumPy writes it, a tuple or a set, labels with a separator between
    them, or empty. If every cell is a list of zeros and ones, they are multi-hot vectors.

    Args:
        samples: The samples of one file or folder.
        separator: What stands between labels. None finds a comma, semicolon, vertical bar or line break.
        names: The run's labels, if they are known. They name a vector's positions.
    """

    def __init__(self, samples: Samples, separator: str | None, names: Sequence[str] | None) -> None:
        lists = {cell: _listed(cell) for cell in dict.fromkeys(samples.labels)}
        joined = [cell for cell, own in lists.items() if own is None]
        separator = separator or _find_separator(samples, joined, names or ())
        sets = {
            cell: [
                label.strip() for label in (cell.split(separator) if own is None else own) if label.strip()
            ]
            for cell, own in lists.items()
        }
        self.size = len(samples.labels)
        self.vector_names = _vector_names(samples.key, list(sets.values()), names)
        if positions := self.vector_names:
            sets = {
                cell: [name for name, flag in zip(positions, own, strict=True) if flag_of(flag)]
                for cell, own in sets.items()
            }
        # With one entry for each use of a label, the rules for single labels apply.
        self.owners = owners = [index for index, cell in enumerate(samples.labels) for _ in sets[cell]]
        labels = [label for cell in samples.labels for label in sets[cell]]
        self.uses = Samples(samples.key, None, labels, [], lambda use: samples.place(owners[use]))

    def find_names(self, case_sensitive: bool) -> list[str]:
        """Returns the labels of the training data, in natural order."""
        if self.vector_names:
            return self.vector_names
        if not self.owners:
            raise ValueError(f"{self.uses.key}: no row has a label. Check data.label_column.")
        names = find_names(self.uses, case_sensitive)
        if len(set(self.owners)) == len(self.owners):
            log.warning(
                f"{self.uses.key}: no row has two labels, and the labels are {abbreviate(names, 3)}. "
                "If a space or another mark stands between labels, set data.label_separator."
            )
        return names

    def targets(self, names: Sequence[str], case_sensitive: bool) -> list[list[int]]:
        """Returns the sorted indices among ``names`` of each sample's labels."""
        targets: list[set[int]] = [set() for _ in range(self.size)]
        for owner, index in zip(self.owners, to_targets(self.uses, names, case_sensitive), strict=True):
            targets[owner].add(index)
        return [sorted(own) for own in targets]


def _listed(cell: str) -> list[str] | None:
    """The items of a cell that is written as a list, or None."""
    if cell in ("()", "set()"):
        return []
    # A label may itself be in parentheses, so a tuple is known by its quotes.
    is_tuple = re.fullmatch(r"""\(['"].*['"],?\)""", cell) is not None
    is_set = re.fullmatch(r"\{[^:]*\}", cell) is not None
    if not (is_tuple or is_set or (cell.startswith("[") and cell.endswith("]"))):
        return None
    with suppress(ValueError, RecursionError):
        return [str(item) for item in json.loads(cell) if item is not None]
    # NumPy leaves out the commas, and Python would then join the strings.
    if quoted := re.findall(_QUOTED, cell):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in quoted]
    return [item.rstrip(".") for item in cell[1:-1].split("," if "," in cell else None)]


def _find_separator(samples: Samples, cells: list[str], names: Sequence[str]) -> str:
    cells = [cell for cell in cells if cell not in names]
    found = {mark: cell for cell in reversed(cells) for mark in _SEPARATORS if mark in cell}
    if len(found) > 1:
        places = [f"{mark!r} ({samples.place(samples.labels.index(cell))})" for mark, cell in found.items()]
        raise ValueError(
            f"{samples.key}: the labels contain {' and '.join(places)}. Set data.label_separator to the one "
            "that stands between labels."
        )
    # No text that is read holds a zero byte, so without a separator each cell is one label.
    return next(iter(found), "\0")


def _vector_names(key: str, sets: list[list[str]], names: Sequence[str] | None) -> list[str] | None:
    """The label at each position if ``sets`` are multi-hot vectors, and otherwise None."""
    width = len(sets[0])
    if width < 2 or any(len(own) != width or None in map(flag_of, own) for own in sets):
        return None
    if names is not None and len(names) != width:
        raise ValueError(
            f"{key}: each row has {width} zeros and ones, but the run has {len(names)} labels. Give one "
            "value for each of data.labels."
        )
    return list(names or map(str, range(width)))


def warn_of_label_sets(key: str, names: list[str]) -> None:
    """Warns if some of the class ``names`` are lists of other classes."""
    known = set(names)
    parts = {name: _listed(name) or re.split(rf"\s*[{_SEPARATORS}]\s*", name) for name in names}
    lists = [name for name, own in parts.items() if len(own) > 1 and (known & {*own} or name[0] == "[")]
    if lists:
        log.warning(
            f"{key}: {abbreviate([repr(name) for name in lists], 3)} look(s) like several labels, and each "
            "is taken as one class. For several labels on a text, set task.multi_label=true."
        )
