"""What dicts, lists and sets held at one moment, and putting that back."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate, chain, compress, count
from operator import is_, is_not, methodcaller
from typing import Any

from torch import Tensor

# Longer collections are rewound, but what they hold is not looked into.
MOST_ITEMS = 64
_VALUES = methodcaller("values")


class Contents:
    """Kept in flat lists, because a layer has a hundred containers, and hardly ever changes one."""

    def __init__(self, dicts: list[Any], others: list[Any]) -> None:
        self.dicts, self.others = dicts, others
        self.lengths, self.members = self._read()

    def _read(self) -> tuple[list[int], list[Any]]:
        """The members are the dicts' keys, the others' items, and then the values in the keys' order."""
        containers = self.dicts + self.others
        return list(map(len, containers)), list(chain(*containers, *map(_VALUES, filter(len, self.dicts))))

    def again(self) -> "Contents":
        return Contents(self.dicts, self.others)

    def put_back(self, substitutes: Mapping[int, Tensor]) -> None:
        """``substitutes`` stand in for the tensors whose ids they are filed under."""
        starts = [0, *accumulate(self.lengths)]
        keys, values = starts[len(self.dicts)], starts[-1]
        wanted = self.members[:keys] + _substituted(self.members[keys:], substitutes)
        lengths, members = self._read()
        changed: Iterable[int] = range(len(lengths))
        if lengths == self.lengths:
            places = compress(count(), map(is_not, wanted, members))
            changed = {bisect_right(starts, place % values) - 1 for place in places}
        for number in changed:
            start, end = starts[number : number + 2]
            if number < len(self.dicts):
                _fill_dict(self.dicts[number], wanted[start:end], wanted[values + start : values + end])
            else:
                _fill(self.others[number - len(self.dicts)], wanted[start:end])


def _substituted(items: list[Any], substitutes: Mapping[int, Tensor]) -> list[Any]:
    def swap(value: Any) -> Any:
        if isinstance(value, tuple) and len(value) <= MOST_ITEMS:
            members = list(map(swap, value))
            return value if _same(members, value) else getattr(value, "_make", type(value))(members)
        return substitutes.get(id(value), value)

    return list(map(swap, items)) if substitutes else items


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _fill_dict(container: Any, keys: list[Any], values: list[Any]) -> None:
    """Writes only where there is a difference, since some collections are read-only."""
    if not (_same(container, keys) and _same(container.values(), values)):
        container.clear()
        for key, value in zip(keys, values, strict=True):
            container[key] = value


def _fill(container: Any, items: list[Any]) -> None:
    if not _same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
