"""Pickles a value with numbers in place of some of its parts, such as its tensors."""

import io
import pickle
from collections.abc import Callable
from typing import Any


def pack(value: Any, number_of: Callable[[Any], int | None]) -> bytes:
    """Pickles ``value``, without the parts for which ``number_of`` gives a number."""
    _Packer(buffer := io.BytesIO(), number_of).dump(value)
    return buffer.getvalue()


def unpack(pickled: bytes, part_for: Callable[[int], Any]) -> Any:
    """Undoes ``pack``, with ``part_for(number)`` in place of each part that was left out."""
    return _Unpacker(io.BytesIO(pickled), part_for).load()


# A class defined inside a function would keep the activations in its closure until garbage collection.
class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, number_of: Callable[[Any], int | None]) -> None:
        super().__init__(file)
        self.number_of = number_of

    def persistent_id(self, value: Any) -> int | None:
        return self.number_of(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, part_for: Callable[[int], Any]) -> None:
        super().__init__(file)
        self.part_for = part_for

    def persistent_load(self, number: int) -> Any:
        return self.part_for(number)
