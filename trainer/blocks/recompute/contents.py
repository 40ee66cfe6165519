"""Takes a shallow snapshot of dicts, lists and sets, and restores them in place."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate, chain, compress, count
from operator import is_, is_not, methodcaller
from typing import Any

from torch import Tensor

# A longer collection is restored too, but its items are not searched for further state.
MAX_ITEMS = 64
_VALUES = methodcaller("values")


class Contents:
    """What some containers hold at the moment when this object is created.

    All members are kept in one flat list, which is quick to compare: a layer has about a hundred containers,
    and hardly ever changes one.

    Args:
        dicts: The dicts to record.
        others: The lists, deques and sets to record.
    """

    def __init__(self, dicts: list[Any], others: list[Any]) -> None:
        self.dicts = dicts
        self.others = others
        self.lengths, self.members = self._read()

    def _read(self) -> tuple[list[int], list[Any]]:
        """Returns the containers' lengths, and their members: keys, the others' items, then values."""
        containers = self.dicts + self.others
        return list(map(len, containers)), list(chain(*containers, *map(_VALUES, filter(len, self.dicts))))

    def current(self) -> "Contents":
        """Returns a new snapshot of the same containers."""
        return Contents(self.dicts, self.others)

    def put_back(self, substitutes: Mapping[int, Tensor]) -> None:
        """Restores the containers.

        A tensor whose id is a key of ``substitutes`` is replaced by that entry.
        """
        starts = [0, *accumulate(self.lengths)]
        keys_end, values_start = starts[len(self.dicts)], starts[-1]
        wanted = self.members[:keys_end] + _substituted(self.members[keys_end:], substitutes)
        lengths, members = self._read()
        changed: Iterable[int] = range(len(lengths))
        if lengths == self.lengths:
            differing = compress(count(), map(is_not, wanted, members))
            # A dict's value lies ``values_start`` after its key, so the remainder locates both.
            changed = {bisect_right(starts, index % values_start) - 1 for index in differing}
        for number in changed:
            start, end = starts[number : number + 2]
            if number < len(self.dicts):
                values = wanted[values_start + start : values_start + end]
                _fill_dict(self.dicts[number], wanted[start:end], values)
            else:
                _fill(self.others[number - len(self.dicts)], wanted[start:end])


def _substituted(items: list[Any], substitutes: Mapping[int, Tensor]) -> list[Any]:
    def swap(value: Any) -> Any:
        if isinstance(value, tuple) and len(value) <= MAX_ITEMS:
            members = list(map(swap, value))
            return value if _identical(members, value) else getattr(value, "_make", type(value))(members)
        return substitutes.get(id(value), value)

    return list(map(swap, items)) if substitutes else items


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _fill_dict(container: Any, keys: list[Any], values: list[Any]) -> None:
    """Refills a dict, but only if it differs, because some subclasses are read-only."""
    if not (_identical(container, keys) and _identical(container.values(), values)):
        container.clear()
        for key, value in zip(keys, values, strict=True):
            container[key] = value


def _fill(container: Any, items: list[Any]) -> None:
    if not _identical(container, items):
        container.clear()
        if isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)
