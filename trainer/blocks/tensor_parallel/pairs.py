"""Finds attention and MLP pairs: column-wise projections, and the row-wise one that takes their results.

Names, order and shapes give only a guess. A wrong one costs traffic, because the check then gathers the
activations, but it never changes a result.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import nn

from trainer.blocks.tensor_parallel.linear import Linear

COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")

_OUTPUT_NAME = re.compile(
    r"(to_|w_?|fc_|linear_)?(o|out|output|down)(_?(proj|projection|lin|linear|layer))?|(c_)?proj|dense", re.I
)
_INPUT_NAME = re.compile(
    r"(to_|w_?|linear_)?([qkv]+|query|keys?|values?|gate|up)(_?(proj|lin|linear))?", re.I
)


@dataclass(eq=False)
class Pair:
    """Projections between which each rank may keep only its own heads or hidden units."""

    columns: list[Linear] = field(default_factory=list)
    rows: list[Linear] = field(default_factory=list)

    @property
    def modules(self) -> list[nn.Module]:
        return [linear.module for linear in (*self.columns, *self.rows)]


def find_pairs(
    root: nn.Module,
    linears: Mapping[nn.Module, Linear],
    styles: dict[nn.Module, str],
    layers: Iterable[nn.Module],
) -> dict[nn.Module, list[Pair]]:
    """Groups linear layers into pairs, and gives a style to each that has ``auto`` in ``styles``.

    Returns:
        The pairs, under the innermost module with a forward that holds all of their projections.
    """
    found: dict[nn.Module, list[Pair]] = {}
    layers, seen = set(layers), set()

    def unpaired_in(module: nn.Module) -> list[Linear]:
        if module in seen:
            return []
        seen.add(module)
        if module in linears:
            return [linears[module]] if styles.get(module) in ("auto", "colwise", "rowwise") else []
        loose = [linear for child in module.children() for linear in unpaired_in(child)]
        if module is root or type(module).forward is nn.Module.forward:
            return loose
        if module not in layers and not layers.isdisjoint(module.modules()):
            return []
        pairs, loose = _group(loose, styles, isinstance(module, nn.Sequential))
        if pairs:
            found[module] = pairs
        return [] if module in layers else loose

    unpaired_in(root)
    for pair in (pair for pairs in found.values() for pair in pairs):
        styles.update({linear.module: "colwise" for linear in pair.columns})
        styles.update({linear.module: "rowwise" for linear in pair.rows})
    styles.update({module: "colwise_gather_output" for module, style in styles.items() if style == "auto"})
    return found


def _group(
    linears: list[Linear], styles: Mapping[nn.Module, str], chained: bool
) -> tuple[list[Pair], list[Linear]]:
    """Returns the pairs among one module's ``linears``, and those that are left."""

    def is_named(linear: Linear, pattern: re.Pattern[str]) -> bool:
        words = [word for word in linear.name.split(".") if not word.isdigit()]
        return bool(words and pattern.fullmatch(words[-1]))

    def is_row(linear: Linear, columns: list[Linear]) -> bool:
        if styles[linear.module] != "auto":
            return styles[linear.module] == "rowwise"
        if not any(linear.inputs <= column.outputs for column in columns):
            return False
        if chained or linear.inputs != columns[0].inputs:
            return not is_named(linear, _INPUT_NAME)
        fits = linear.outputs <= linear.inputs and not is_named(linear, _INPUT_NAME)
        return fits and (is_named(linear, _OUTPUT_NAME) or linear is linears[-1])

    if len(linears) > 1 and is_row(linears[0], linears[1:]):
        first = linears[0]
        widens = first.outputs > first.inputs and styles[first.module] == "auto"
        if styles[first.module] == "rowwise" or (is_named(first, _OUTPUT_NAME) and not widens):
            linears = [*linears[1:], first]
    pairs: list[Pair] = []
    pending: list[Linear] = []
    loose: list[Linear] = []
    for linear in linears:
        if not is_row(linear, pending):
            pending.append(linear)
        elif pending:
            pairs.append(Pair(pending, [linear]))
            pending = []
        else:
            (pairs[-1].rows if pairs else loose).append(linear)
    for linear in pending:
        # A gated MLP may list its second column-wise projection last.
        last = pairs[-1].columns[0] if pairs and not chained else None
        is_twin = last is not None and (last.inputs, last.outputs) == (linear.inputs, linear.outputs)
        (pairs[-1].columns if is_twin else loose).append(linear)
    return pairs, loose
