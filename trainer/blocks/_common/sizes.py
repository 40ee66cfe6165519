"""Amounts of memory as people write them."""

import math
import re

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_FACTORS = {
    **{unit.lower(): 1024**power for power, unit in enumerate(_UNITS)},
    **{unit: 1000**power for power, unit in enumerate(("kb", "mb", "gb", "tb"), 1)},
}


def parse_bytes(text: str) -> int | None:
    """None unless the text is a number and a unit, such as ``2GiB`` or ``1.5 GB``."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", text.lower())
    return int(float(match[1]) * _FACTORS[match[2]]) if match and match[2] in _FACTORS else None


def show_bytes(size: float) -> str:
    """Rounded up, so that the text, given as a budget, is enough for ``size``."""
    power = min(len(_UNITS) - 1, int(math.log2(max(size, 1)) // 10))
    scaled = size / 1024**power
    digits = 10 ** (0 if power == 0 else 1 if scaled >= 100 else 2)
    return f"{math.ceil(scaled * digits) / digits:g}{_UNITS[power]}"
