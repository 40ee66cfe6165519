"""Finds, saves and seeds random generators: the global ones, and those that objects hold."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from trainer.chain.seeds import derive

AnyGenerator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

# Longer collections hold data and not transforms, so they are not searched.
_MOST_ITEMS = 64
SCALARS = frozenset({bool, int, float, str, type(None)})
"""The types that hold nothing, so that a search for state can pass over them."""


def is_generator(value: object) -> bool:
    """Whether ``value`` is a random generator whose state can be saved."""
    return isinstance(value, AnyGenerator) and not isinstance(value, random.SystemRandom)


def reachable(root: object, depth: int = 5) -> Iterator[Any]:
    """Yields ``root`` and what it holds in attributes and short collections, once each, in stable order."""
    seen: set[int] = set()

    def visit(value: Any, depth: int) -> Iterator[Any]:
        if id(value) in seen or isinstance(value, type | ModuleType):
            return
        seen.add(id(value))
        yield value
        # A Trainer or a LightningModule would lead to every object of the run.
        if depth == 0 or hasattr(type(value), "fit") or hasattr(type(value), "training_step"):
            return
        if isinstance(value, list | tuple | dict):
            if len(value) > _MOST_ITEMS:
                return
            inside: Iterable[Any] = value.values() if isinstance(value, dict) else value
        else:
            inside = getattr(value, "__dict__", {}).values()
        for item in list(inside):
            if type(item) not in SCALARS:
                yield from visit(item, depth - 1)
            elif id(item) not in seen:
                # This runs for each batch, and most of what a data set holds has nothing inside.
                seen.add(id(item))
                yield item

    return visit(root, depth)


def generators_in(root: object) -> list[Any]:
    """Returns the random generators that ``root`` holds, in a stable order."""
    return [value for value in reachable(root) if is_generator(value)]


def get_state(generator: Any) -> Any:
    """Returns the state of a generator, or of the module ``random`` or ``numpy.random``."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Restores what ``get_state`` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def reseed(seed: int, private: Iterable[Any] = (), device: torch.device | None = None) -> None:
    """Seeds torch, Python and NumPy, the generator of a CUDA ``device``, and those in ``private``."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # NumPy's legacy generators take 32 bits, and a derived seed has 63.
    np.random.seed(derive(seed, "numpy") >> 31)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    for position, generator in enumerate(private):
        own = derive(seed, position)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(own).state)
        else:
            generator.seed(own >> 31)


@contextmanager
def preserved(private: Iterable[Any] = ()) -> Iterator[None]:
    """Restores, on exit, the state of the global CPU generators and of those in ``private``."""
    generators = [torch.default_generator, random, np.random, *private]
    states = [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


class GlobalState:
    """The state of the global generators, and of a CUDA ``device``, at the moment of construction."""

    def __init__(self, device: torch.device) -> None:
        self._generators: list[Any] = [torch.default_generator, random, np.random]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self.states = [get_state(generator) for generator in self._generators]

    def restore(self) -> None:
        """Sets the generators back to that state. It can be called any number of times."""
        for generator, state in zip(self._generators, self.states, strict=True):
            set_state(generator, state)
