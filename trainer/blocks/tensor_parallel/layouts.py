"""The ways in which a pair's activations might stay split. The check tries them in order.

Weights always keep the model's own order. Where one matrix holds queries, keys and values, or a gate and its
values, the ranks exchange columns of its output, so that each has its own heads of every part.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.blocks.tensor_parallel.collectives import Columns
from trainer.blocks.tensor_parallel.linear import Linear
from trainer.blocks.tensor_parallel.pairs import Pair
from trainer.blocks.tensor_parallel.state import Change

_HEAD_COUNT = re.compile(r"(?!.*(dim|size|width|per|scale)).*head.*|n?h", re.I)
_HEAD_SIZE = re.compile(r"(attention_)?head_(dim|size)|(dim|d)_(head|k)")
_QUERIES_PER_KEY = re.compile(r".*(key_value_groups|n_rep|per_kv)")


@dataclass(frozen=True)
class Layout:
    """One way to keep a pair's activations split."""

    wanted: dict[nn.Module, Columns]
    """For each projection whose output is exchanged, the columns that each rank takes."""
    sizes: tuple[Change, ...]
    """The attributes, such as a count of heads, that must describe one rank's part while the pair runs."""


def candidates(owner: nn.Module, pair: Pair, degree: int, skipped: set[nn.Module]) -> Iterator[Layout]:
    """Yields layouts for ``pair``, the most likely first.

    Args:
        owner: The module that calls the pair's projections.
        pair: The projections.
        degree: The number of ranks.
        skipped: The submodules whose attributes do not describe the pair.
    """
    width = pair.rows[0].inputs
    if any(row.inputs % degree for row in pair.rows):
        return
    own = [change for module in owner.modules() if module not in skipped for change in _integers(module)]
    numbers = [*own, *_integers(getattr(owner, "config", None))]
    head_size = next((value for _, name, value in own if _HEAD_SIZE.fullmatch(name)), 1)
    heads = [(o, name, value) for o, name, value in numbers if _HEAD_COUNT.fullmatch(name)]
    for parts in _divisions(pair):
        wanted: dict[nn.Module, Columns] = {}
        for column, lengths in zip(pair.columns, parts, strict=True):
            columns = _columns(lengths, head_size, degree)
            if columns is None:
                break
            if len(lengths) > 1 or len(columns[0][0]) * degree != column.outputs:
                wanted[column.module] = columns
        else:
            lengths = [length for part in parts for length in part]
            # Where ranks share a key-value head, fewer queries are left for it.
            groups = [
                (o, name, min(value, width // head_size // degree))
                for o, name, value in own
                if _QUERIES_PER_KEY.fullmatch(name)
            ]
            is_width = {width, *lengths, *(column.outputs for column in pair.columns)}
            widths = _divided([each for each in own if each[2] in is_width], degree)
            others = [
                each for each in own if each not in heads and not width % each[2] and not each[2] % degree
            ]
            counts = [[], _divided(heads, degree), *(_divided([each], degree) for each in others)]
            options = [(*groups, *count, *more) for count in counts for more in ([], widths)]
            for index, sizes in enumerate(options):
                if sizes not in options[:index]:
                    yield Layout(wanted, sizes)


def _integers(owner: Any) -> list[Change]:
    attributes = getattr(owner, "__dict__", {})
    return [(owner, name, value) for name, value in attributes.items() if type(value) is int and value > 1]


def _divided(attributes: Sequence[Change], degree: int) -> list[Change]:
    return [(owner, name, max(1, value // degree)) for owner, name, value in attributes]


def _divisions(pair: Pair) -> Iterator[list[list[int]]]:
    """Yields guesses at the lengths of the parts that each column-wise projection's output consists of."""
    width = pair.rows[0].inputs

    def parts(column: Linear) -> list[int]:
        if column.outputs > width and not column.outputs % width:
            return [width] * (column.outputs // width)
        return [column.outputs]

    undivided = [[column.outputs] for column in pair.columns]
    # Under this name, transformers' models keep each head's query, key and value side by side.
    guesses = [undivided] if pair.columns[0].name.endswith("query_key_value") else []
    guesses.append([parts(column) for column in pair.columns])
    first, *rest = (column.outputs for column in pair.columns)
    if not rest and first > width and not (first - width) % 2:
        # Queries, and fewer keys and values.
        guesses.append([[width, (first - width) // 2, (first - width) // 2]])
    if len(rest) == 1 and not rest[0] % 2:
        # Queries, and one matrix for keys and values.
        guesses.append([[first], [rest[0] // 2] * 2])
    guesses.append(undivided)
    yield from (guess for index, guess in enumerate(guesses) if guess not in guesses[:index])


def _columns(lengths: Sequence[int], head_size: int, degree: int) -> list[list[range]] | None:
    """Returns each rank's heads of every part, or None if they cannot be shared out equally."""
    columns: list[list[range]] = [[] for _ in range(degree)]
    start = 0
    for length in lengths:
        unit = 1 if length % head_size else head_size
        count = length // unit
        if count % degree and degree % count:
            return None
        for rank, spans in enumerate(columns):
            first = start + rank * count // degree * unit
            spans.append(range(first, first + max(1, count // degree) * unit))
        start += length
    return columns
