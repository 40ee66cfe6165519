"""What the strategy needs of a Trainer that is still being built.

Lightning hands the strategy neither the Trainer nor its arguments until a fit starts, which is too late for
these. So they are read from the constructors' stack frames.
"""

import inspect
import logging
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import pytorch_lightning as pl
from lightning_utilities.core import rank_zero
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector
from wrapt import register_post_import_hook

from trainer.engine.lightning import packages


class _Connector(_AcceleratorConnector):
    """One process is not distributed. Lightning would refuse its tuner there, and add samplers."""

    @property
    def is_distributed(self) -> bool:
        return self.strategy.world_size > 1


def _constructor_arguments(cls: type) -> Mapping[str, Any]:
    classes: tuple[Any, ...] = packages.in_either(cls)
    codes = [inspect.unwrap(each.__init__).__code__ for each in classes]
    frame = inspect.currentframe()
    while frame is not None and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def register_in_other_package(cls: type) -> None:
    """Makes ``cls`` a virtual subclass of ``lightning``'s Strategy, so that its Trainer accepts one."""
    register_post_import_hook(
        lambda module: module.Strategy.register(cls), f"{packages.LIGHTNING}.strategies"
    )


def join_trainer(strategy: object) -> None:
    """Fits ``strategy`` and our callbacks to the package of the Trainer that is being built, if one is.

    Raises:
        Refused: If a callback is from the other package.
    """
    arguments = _constructor_arguments(pl.Trainer)
    if not arguments:
        return
    trainer, given = arguments["self"], arguments["callbacks"]
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    named = {f"callbacks[{index}]": callback for index, callback in enumerate(callbacks)}
    package = packages.common_package({"the Trainer": trainer, **named})
    packages.adapt_all([strategy, *callbacks], package)
    # The packages share this logger, and the one imported last has named it. Users silence their own by name.
    rank_zero.log = logging.getLogger(f"{package}.utilities.rank_zero")
    if connector := _constructor_arguments(_AcceleratorConnector).get("self"):
        packages.extend(connector, _Connector)
    # Lightning rejects a module of the other package before the strategy sees it, and does not say why.
    for name in ("fit", "validate", "test", "predict"):
        setattr(trainer, name, partial(_call_in_one_package, trainer, name))


def _call_in_one_package(trainer: pl.Trainer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    module = args[0] if args else kwargs.get("model")
    package = packages.common_package({"the Trainer": trainer, "the module": module})
    # A Trainer of the command line is ours, like a built-in task, so a callback has decided its package.
    packages.adapt_all([*args, *kwargs.values()], packages.package_of(trainer) or package)
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def requested_precision() -> str | int | None:
    """Returns the ``precision`` argument of the Trainer that is being built, or None if there is none.

    On a CPU Lightning turns ``16-mixed`` into bf16 before the strategy sees it, and keeps no record.
    """
    return _constructor_arguments(pl.Trainer).get("precision")


def is_interactive(strategy: object) -> bool:
    """Whether Lightning takes this process for a notebook, whose script cannot be started again."""
    module = f"{packages.package_of(strategy)}.trainer.connectors.accelerator_connector"
    return import_module(module)._IS_INTERACTIVE
