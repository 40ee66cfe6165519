"""Builds a Trainer of the Lightning package that the user's classes come from."""

from importlib import import_module
from typing import Any, TypeVar

import pytorch_lightning as pl

from trainer.engine.lightning import packages

T = TypeVar("T", bound=pl.Trainer)


def build_trainer(cls: type[T], task: object, data: object, **arguments: Any) -> T:
    """Returns ``cls(**arguments)``, and adapts the built-in tasks, data modules and callbacks to its package.

    Loggers and profilers do not count, because either Trainer can use those of either package.

    Raises:
        Refused: If the user's classes come from both packages.
    """
    parts = {"task": task, "data": data}
    for key, name in (("callbacks", "callbacks"), ("plugins", "trainer.plugins")):
        parts |= {f"{name}[{index}]": part for index, part in enumerate(arguments.get(key) or ())}
    package = packages.common_package(parts)
    packages.adapt_all([*parts.values(), arguments["strategy"].cluster_environment], package)
    # A subclass of both packages' Trainers would run both constructors.
    trainer = import_module(package).Trainer(**arguments)
    return packages.extend(trainer, cls)
