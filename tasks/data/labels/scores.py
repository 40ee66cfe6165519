"""Reads labels as numbers, however a spreadsheet or a locale spells them."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import numpy as np

from ..files import abbreviate
from .classes import Samples, normalize_label

log = logging.getLogger(__name__)

DecimalMark = Literal["point", "comma"]

_CURRENCY = "[$¢£¥\u20a0-\u20c0]"
# Spreadsheets put an apostrophe before a number that is stored as text, and parentheses around a loss.
_NUMBER = re.compile(
    rf"'?(?P<loss>\()?{_CURRENCY}? ?(?P<sign>[+-]?){_CURRENCY}?(?P<digits>[0-9.,' ]*[0-9]\.?)"
    rf"(?P<exponent>[eE][+-]?[0-9]+)?(?P<minus>-)? ?(?:(?P<percent>%)|{_CURRENCY})?(?(loss)\))"
)
_PLAIN_CHARACTERS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
# Digits may be grouped in thousands. In India the inner groups have two: 1,23,456.
_DIGITS = {
    name: re.compile(
        rf"(?P<whole>[1-9][0-9]{{0,2}}(?P<gap>[{group}' ])(?:[0-9]{{2,3}}(?P=gap))*[0-9]{{3}}|[0-9]*)"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?"
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
_LARGEST = float(np.finfo(np.float32).max) ** 0.5
_LARGE_SCORES = 100
_FEW_CLASSES = 10


def readings_of(label: str) -> dict[str, float]:
    """Returns the number that ``label`` spells with each decimal mark under which it is a number."""
    text = " ".join(unicodedata.normalize("NFKC", label).translate(_PLAIN_CHARACTERS).split())
    if len(text) > 60 or not (found := _NUMBER.fullmatch(text)):
        return {}
    sign = "-" if found["loss"] or found["minus"] else found["sign"]
    readings = {}
    for mark, pattern in _DIGITS.items():
        if digits := pattern.fullmatch(found["digits"]):
            whole = re.sub(r"\D", "", digits["whole"])
            value = float(f"{sign}0{whole}.{digits['fraction'] or 0}{found['exponent'] or ''}")
            readings[mark] = value / 100 if found["percent"] else value
    return readings


def to_scores(samples: Samples, decimal: DecimalMark | None, usual: str | None = None) -> list[float]:
    """Returns each sample's label as a number.

    Args:
        samples: The samples of one file or folder.
        decimal: The decimal mark. With None, a number such as 1,234 is read with the mark of the others.
        usual: The mark to take if none of the others shows one.

    Raises:
        ValueError: If a label is not a number, or nothing shows which of two numbers it is.
    """
    readings = {label: readings_of(label) for label in dict.fromkeys(samples.labels)}
    if decimal:
        readings = {
            label: {decimal: own[decimal]} if decimal in own else {} for label, own in readings.items()
        }
    for label, own in readings.items():
        if not own:
            kind = f"a number with a decimal {decimal}" if decimal else "a number"
            raise ValueError(
                f"{_describe(samples, label)}, which is not {kind}. Correct it, or use task=classification."
            )
        # The loss squares it in fp32.
        if max(map(abs, own.values())) > _LARGEST:
            raise ValueError(f"{_describe(samples, label)}, which is too large to train on. Correct it.")
    mark = decimal or _decimal_mark(samples, readings, usual)
    scores = {label: own.get(mark, next(iter(own.values()))) for label, own in readings.items()}
    found = [scores[label] for label in samples.labels]
    _warn_of_total(samples, found)
    return found


def _warn_of_total(samples: Samples, scores: list[float]) -> None:
    *others, last = scores
    if len(others) > 3 and last > max(others) and math.isclose(last, sum(others), rel_tol=1e-3):
        log.warning(
            f"{samples.key}: the score of {samples.place(len(others))} is the sum of the others. If that is "
            "a row of totals, remove it."
        )


def shown_decimal_mark(samples: Samples) -> str | None:
    """Returns the decimal mark that the labels show, if they show one and only one."""
    shown = _shown_marks(map(readings_of, set(samples.labels)))
    return shown.pop() if len(shown) == 1 else None


def _shown_marks(readings: Iterable[dict[str, float]]) -> set[str]:
    return {next(iter(own)) for own in readings if len(own) == 1}


def _decimal_mark(samples: Samples, readings: dict[str, dict[str, float]], usual: str | None) -> str:
    """The mark for the labels that are two different numbers, from those that fit only one mark."""
    shown = _shown_marks(readings.values())
    if usual and not shown:
        return usual
    unclear = [label for label, own in readings.items() if len(set(own.values())) > 1]
    if len(shown) == 1 or not unclear:
        return next(iter(shown), "point")
    label = next((label for label in unclear if "," in label), unclear[0])
    problem = f"{_describe(samples, label)}, which is {readings[label]['point']:g} with a decimal point"
    if shown or "," in label:
        raise ValueError(
            f"{problem} and {readings[label]['comma']:g} with a decimal comma. Set data.decimal=point or "
            "data.decimal=comma."
        )
    log.warning(f"{problem}, as it is read. If the point separates thousands, set data.decimal=comma.")
    return "point"


def _describe(samples: Samples, label: str) -> str:
    return f"{samples.key}: {samples.place(samples.labels.index(label))} has the label {label[:60]!r}"


def describe_scores(key: str, scores: list[float]) -> str:
    """Returns a sentence on the training scores, and warns if they are too large to be learned soon."""
    mean, deviation = np.mean(scores), np.std(scores)
    if max(abs(mean), deviation) > _LARGE_SCORES:
        log.warning(
            f"{key}: the scores have a mean of {mean:.4g}, and a new model's outputs start near 0, so it "
            "will learn them slowly. Divide them by a constant, or take their logarithm."
        )
    return f"Scores: {min(scores):g} to {max(scores):g}. Their mean would give a loss of {deviation**2:.4g}."


def warn_of_scores(key: str, labels: list[str]) -> None:
    """Warns if the class names ``labels`` look like scores: fractions, or many whole numbers with gaps."""
    readings = [readings_of(normalize_label(label)) for label in labels]
    numbers = [min(own.values(), key=abs) for own in readings if own]
    # A few cells may hold a note, such as n/a.
    if len(numbers) < max(3, 0.8 * len(labels)):
        return
    has_gaps = len(numbers) > _FEW_CLASSES and max(numbers) - min(numbers) >= len(numbers)
    if has_gaps or not all(number.is_integer() for number in numbers):
        log.warning(
            f"{key}: the labels look like scores ({abbreviate(labels, 5)}), and are taken as {len(labels)} "
            "unrelated classes. To predict a number, set task=regression."
        )
