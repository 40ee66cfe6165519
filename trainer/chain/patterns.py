"""The one pattern rule: a glob over a dotted name or any dotted tail of it, or a class name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from trainer.chain.errors import Problems, suggest

if TYPE_CHECKING:
    from torch import Tensor, nn

_WILDCARDS = {"**": ".*", "*": "[^.]*", "?": "[^.]"}


def compile_glob(pattern: str) -> re.Pattern[str]:
    """``*`` and ``?`` stop at a dot, ``**`` does not, and ``[0-3]`` is a set of characters."""

    def translate(token: str) -> str:
        if token.startswith("[") and len(token) > 2:
            return "[^." + token[2:] if token[1] == "!" else token
        return _WILDCARDS.get(token) or re.escape(token)

    tokens = re.findall(r"\*\*|\[!?\w[\w-]*\]|.", pattern)
    try:
        return re.compile(r"(?:.*\.)?" + "".join(map(translate, tokens)))
    except re.error:
        return re.compile(re.escape(pattern))


def select_modules(root: nn.Module, patterns: Sequence[str], key: str) -> dict[str, nn.Module]:
    """Finds the submodules of ``root`` that match any of ``patterns``.

    Args:
        root: Usually ``site.module``.
        patterns: Globs over dotted names, or class names.
        key: The config key that holds the patterns, for messages.

    Returns:
        Each matching module once, by name, in the model's order.

    Raises:
        Refused: If a pattern matches nothing.
    """
    chosen = _select(root, patterns, key, [])
    return {name: module for name, module in root.named_modules() if id(module) in chosen}


def select_tensors(root: nn.Module, patterns: Sequence[str], key: str, buffers: bool = False) -> set[str]:
    """Finds the parameters that match any of ``patterns``, or that belong to a module that does.

    Args:
        root: Usually ``site.module``.
        patterns: Globs over dotted names, or class names.
        key: The config key that holds the patterns, for messages.
        buffers: Whether to look at buffers too.

    Returns:
        Their names. A tied tensor matches under any of its names, and all of them are returned.

    Raises:
        Refused: If a pattern matches nothing.
    """
    tensors: list[tuple[str, Tensor]] = list(root.named_parameters(remove_duplicate=False))
    if buffers:
        tensors += root.named_buffers(remove_duplicate=False)
    chosen = _select(root, patterns, key, tensors, buffers)
    return {name for name, tensor in tensors if id(tensor) in chosen}


def _select(
    root: nn.Module,
    patterns: Sequence[str],
    key: str,
    tensors: list[tuple[str, Tensor]],
    buffers: bool = False,
) -> set[int]:
    modules = [(name, module) for name, module in root.named_modules(remove_duplicate=False) if name]
    chosen: set[int] = set()
    problems = Problems()
    for pattern in patterns:
        glob = compile_glob(pattern)
        found = {id(tensor) for name, tensor in tensors if glob.fullmatch(name)}
        for name, module in modules:
            if glob.fullmatch(name) or pattern in _class_names(module):
                inside = [*module.parameters(), *(module.buffers() if buffers else ())]
                found.update(map(id, inside if tensors else [module]))
        if not found:
            names = [name for name, _ in tensors or modules]
            classes = [name for _, module in modules for name in _class_names(module)]
            hint = suggest(pattern, _candidates(pattern, names, classes), "Names")
            problems.append(f"{key}: '{pattern}' matches no {'parameter' if tensors else 'module'}. {hint}")
        chosen |= found
    problems.refuse()
    return chosen


def _class_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__ if cls.__name__ not in ("Module", "object")]


def _candidates(pattern: str, names: Iterable[str], classes: Iterable[str]) -> Iterator[str]:
    for name in names:
        parts = [("*" if "*" in pattern and part.isdigit() else part) for part in name.split(".")]
        yield from (".".join(parts[start:]) for start in range(len(parts)))
    yield from classes
