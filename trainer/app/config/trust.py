"""Decides what a saved config may call without ``checkpoint.trust=true``. docs/trust.md has the rules."""

import functools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from trainer.app.config import targets
from trainer.app.config.coercion import annotated_types
from trainer.app.config.saved import value_at
from trainer.app.config.schema import COMMANDS_ON_A_RUN, Config
from trainer.chain import Refused
from trainer.chain.errors import Problems

_BASE_CLASSES = {
    "data": ["pytorch_lightning.LightningDataModule"],
    "model": ["torch.nn.Module"],
    "task": ["pytorch_lightning.LightningModule"],
    "optimizer": ["torch.optim.Optimizer"],
    "scheduler": ["torch.optim.lr_scheduler.LRScheduler"],
    "strategy": ["trainer.chain.Block"],
    "callbacks": ["pytorch_lightning.Callback"],
    "logger": ["pytorch_lightning.loggers.Logger"],
    "trainer.profiler": ["pytorch_lightning.profilers.Profiler"],
    "trainer.plugins": [
        "pytorch_lightning.plugins.Precision",
        "pytorch_lightning.plugins.CheckpointIO",
        "pytorch_lightning.plugins.ClusterEnvironment",
        "pytorch_lightning.plugins.LayerSync",
    ],
}
_ARGUMENT_BASE_CLASSES = [
    "torch.nn.Module",
    "torch.optim.Optimizer",
    "torch.optim.lr_scheduler.LRScheduler",
    "torch.utils.data.Dataset",
    "torch.utils.data.Sampler",
    "transformers.PreTrainedConfig",
]
# Classes of the standard library that only hold a value. Those that could assemble options or calls
# where this check cannot see them need a run folder that is still where it was written.
_VALUE_CLASSES = ("datetime.timedelta", "pathlib.Path", "builtins.tuple", "builtins.list", "builtins.float")
_LOCAL_VALUE_CLASSES = (
    *(f"builtins.{name}" for name in ("bool", "dict", "frozenset", "int", "range", "set", "slice", "str")),
    "argparse.Namespace",
    "collections.OrderedDict",
    "fractions.Fraction",
    "functools.partial",
    "types.SimpleNamespace",
)
# These import the name that they are given, so that name is checked instead.
_LOOKUPS = tuple(f"hydra.utils.get_{what}" for what in ("class", "method", "static_method", "object"))

_FIX = "If you trust the run, add checkpoint.trust=true."
_ONLY_IN_PLACE = "Only a run folder that lies where it was written may use that."

_Location = Literal["standard library", "trainer", "installed", "own"]


@dataclass(frozen=True)
class Origin:
    """What is known of the run that a config comes from."""

    saved: Config
    local_calls: frozenset[str]
    """What the run's own config calls, if its folder is still where it was written."""
    code_folder: str
    """The folder that the run imported the user's code from."""
    foreign_folder: str | None
    """Code in this folder may have come with the run."""


@dataclass(frozen=True)
class Call:
    """A ``_target_``, or an option that lets a library run code from a file or a hub."""

    path: tuple[Any, ...]
    name: str

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))


def calls_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[Call]:
    """Yields every ``_target_`` in a config, and every option that can run code."""
    if not isinstance(value, dict | list):
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if key == "_target_":
            yield Call((*path, key), str(item))
        elif _runs_code(key, item):
            yield Call((*path, key), f"{key}={item}")
        yield from calls_in(item, (*path, key))


def _runs_code(option: Any, value: Any) -> bool:
    if option in ("trust_remote_code", "trust_repo", "allow_pickle", "allow_all_kernels"):
        return value not in (False, None)
    if option == "weights_only":
        return value not in (True, None)
    # transformers fetches an implementation that is named as a hub repository.
    return str(option).endswith("_implementation") and "/" in str(value)


def check_saved_calls(config: Config, unresolved: Any, origin: Origin) -> None:
    """Refuses the calls in ``config`` that come from the saved run and need trust.

    This looks at the config that will run, since a saved interpolation can take another value by then.
    """
    saved = {call.name for call in calls_in(origin.saved)}
    given = {call for call in calls_in(unresolved) if call.name not in saved}
    calls = [call for call in calls_in(config) if call not in given]
    # Importing a target can initialize CUDA, after which this process could not fork its ranks.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(1, context) as child:
        child.submit(_check_all, calls, config, origin).result()


def _check_all(calls: list[Call], config: Config, origin: Origin) -> None:
    problems = Problems()
    for call in calls:
        with problems.collect():
            _CallCheck(call, config, origin).run()
    problems.refuse()


class _Untrusted(Refused):
    """A refusal that ``checkpoint.trust=true`` would lift."""


class _CallCheck:
    """Checks one call of a saved config. ``run`` raises ``Refused`` if it needs trust."""

    def __init__(self, call: Call, config: Config, origin: Origin) -> None:
        self.call = call
        self.config = config
        self.origin = origin
        self.is_local = call.name in origin.local_calls
        self.section = value_at(config, call.path[:-1])
        self.key = call.key.removesuffix("._target_")
        self.name = call.name
        # The section whose argument this is, if it is one, and the argument's name.
        self.owner: Config | None = None
        self.argument = None
        for length in range(len(call.path) - 1):
            outer = value_at(config, call.path[:length])
            if isinstance(outer, dict) and "_target_" in outer:
                self.owner, self.argument = outer, call.path[length]

    def refusal(self, reason: str) -> _Untrusted:
        return _Untrusted(f"{self.call.key}: the saved config names {self.name}. {reason} {_FIX}")

    def run(self) -> None:
        if self.call.path[-1] != "_target_":
            if not self.is_local:
                raise self.refusal(f"That can run code from a file or a hub. {_ONLY_IN_PLACE}")
            return
        if self.owner is not None and self.name in _LOOKUPS:
            self.name = str(self.section.get("path") or value_at(self.section, ("_args_", 0)))
        is_value = self.name in _VALUE_CLASSES or (self.is_local and self.name in _LOCAL_VALUE_CLASSES)
        if self.owner is not None and is_value:
            return
        target = self._find()
        if target is not None:
            self._check_target(target)

    def _find(self) -> Any:
        """Returns the target, or None if it cannot be imported and this command does not need it."""
        if "__" in (part[:2] for part in self.name.split(".")):
            raise self.refusal("That name leads through Python's internals.")
        try:
            return targets.find(self.key, self.name, self._import)
        except _Untrusted:
            raise
        except Exception as error:
            # What trained on a cluster can be used where its logger is not installed.
            unused = self.call.path[0] in ("optimizer", "scheduler", "logger", "callbacks", "trainer")
            if unused and self.config.get("command") in COMMANDS_ON_A_RUN:
                return None
            folder = self.origin.code_folder
            if folder not in sys.path and PathFinder.find_spec(self.name.partition(".")[0], [folder]):
                raise self.refusal(f"That is code in {folder}, which is not the current folder.") from None
            if isinstance(error, Refused):
                raise
            raise self.refusal(f"It cannot be checked, because importing it raised {error!r}.") from None

    def _import(self, module: str) -> Any:
        """Imports a module after checking where its file is, because importing runs it."""
        spec = find_spec(module)
        foreign = self.origin.foreign_folder
        if spec and foreign and _leads_into(spec, Path(foreign)):
            raise self.refusal(f"That is code in {foreign}, which may have come with the run.")
        if spec and _location_of(spec) == "standard library":
            raise self.refusal("That is part of Python's standard library.")
        return import_module(module)

    def _check_target(self, target: Any) -> None:
        if self.is_local and not callable(target):
            return
        while isinstance(target, functools.partial):
            target = target.func
        for option, value in zip(targets.parameters(target), self.section.get("_args_") or (), strict=False):
            if _runs_code(option, value) and not self.is_local:
                raise self.refusal(f"Its argument {option} can run code. {_ONLY_IN_PLACE}")
        module = str(getattr(target, "__module__", None) or type(target).__module__)
        location = _location_of(_spec_of(module))
        if location == "standard library":
            raise self.refusal("That is part of Python's standard library.")
        if location == "own" or not callable(target) or self._has_expected_base(target):
            return
        if location == "trainer" and module.startswith("trainer.tasks.") and "._" not in self.name:
            return
        if location == "trainer" or module.startswith(("hydra.", "omegaconf.")):
            raise self.refusal("That is not a class of the kind that this key takes.")
        if not self.is_local:
            raise self.refusal(f"That is not a class of the kind that this key takes. {_ONLY_IN_PLACE}")

    def _has_expected_base(self, target: Any) -> bool:
        """Whether ``target`` derives from a class that its config key takes."""
        if not isinstance(target, type):
            return False
        names = [
            name
            for key in _BASE_CLASSES
            if f"{self.key}.".startswith(f"{key}.")
            for name in _BASE_CLASSES[key]
        ]
        names += [name.replace("pytorch_lightning", "lightning.pytorch") for name in names]
        bases = []
        if self.owner is not None:
            names += _ARGUMENT_BASE_CLASSES
            bases = self._annotated_classes(self.owner)
        # A class cannot derive from one in a package that is not imported.
        bases += [targets.find(self.key, name) for name in names if name.partition(".")[0] in sys.modules]
        return any(kind in target.__mro__ for kind in bases)

    def _annotated_classes(self, owner: Config) -> list[type]:
        """Returns the classes in the argument's annotation, except those as wide as ``object``."""
        outer = targets.find(self.key, owner["_target_"], self._import)
        parameter = targets.parameters(outer).get(str(self.argument))
        annotated = annotated_types(outer, parameter) if parameter else None
        return [
            kind
            for kind in annotated or ()
            if isinstance(kind, type) and _location_of(_spec_of(kind.__module__)) != "standard library"
        ]


def _leads_into(spec: ModuleSpec, folder: Path) -> bool:
    """Whether the module's name walks into ``folder``. An import path inside it is the user's own choice."""
    if not spec.origin or f"{spec.name}.".startswith("trainer.tasks."):
        return False
    file = Path(spec.origin).resolve()
    depth = spec.name.count(".") + (1 if spec.submodule_search_locations else 0)
    return folder in file.parents[:depth]


def _spec_of(module: str) -> ModuleSpec | None:
    """Returns an imported module's spec, or its package's if it is part of an extension module."""
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in (module, module.partition(".")[0]))
    return next((spec for spec in specs if spec is not None and spec.origin), None)


def _location_of(spec: ModuleSpec | None) -> _Location:
    if spec is None or spec.origin in ("built-in", "frozen"):
        return "standard library"
    if spec.name.partition(".")[0] == "trainer":
        return "trainer"
    # A namespace package has no file, and runs nothing.
    file = Path(spec.origin or ".")
    if {"site-packages", "dist-packages"} & set(file.parts):
        return "installed"
    return "standard library" if file.is_relative_to(Path(os.__file__).parent) else "own"
