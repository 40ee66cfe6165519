"""Amounts of memory as people write them."""

import math
import re

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_FACTORS = {
    **{unit.lower(): 1024**power for power, unit in enumerate(_UNITS)},
    **{unit: 1000**power for power, unit in enumerate(("kb", "mb", "gb", "tb"), 1)},
}


def parse_bytes(text: str) -> int | None:
    """Returns the bytes in a number with a unit, such as ``2GiB`` or ``1.5 GB``. Other text gives None."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", text.lower())
    return int(float(match[1]) * _FACTORS[match[2]]) if match and match[2] in _FACTORS else None


def show_bytes(size: float) -> str:
    """Formats a number of bytes. It rounds up, so that the text as a budget is enough for ``size``."""
    power = min(len(_UNITS) - 1, int(math.log2(max(size, 1)) // 10))
    scaled = size / 1024**power
    if power == 0:
        return f"{math.ceil(scaled)}B"
    precision = 10 if scaled >= 100 else 100
    return f"{math.ceil(scaled * precision) / precision:g}{_UNITS[power]}"
