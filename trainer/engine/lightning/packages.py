"""Lightning's two packages, ``pytorch_lightning`` and ``lightning.pytorch``, from one code path.

They hold the same code under two names, and neither recognizes the other's classes. Ours derive from those of
``pytorch_lightning``. For a Trainer of the other package, ``adapt`` gives one of our objects a subclass whose
method resolution order has that package's base class between our code and the base class that we named. Our
``super()`` calls then reach the Trainer's own package. Nothing is chosen for the whole process, so the order
of the user's imports does not matter.
"""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, TypeVar, cast

import pytorch_lightning as pl
from lightning_utilities.core import overrides

from trainer.chain import Refused

T = TypeVar("T")

PYTORCH_LIGHTNING = "pytorch_lightning"
LIGHTNING = "lightning.pytorch"

_MODULES_IN_LIGHTNING = {PYTORCH_LIGHTNING: LIGHTNING, "lightning_fabric": "lightning.fabric"}
_OUR_PACKAGE = __name__.partition(".")[0]


def _package_defining(cls: type) -> str | None:
    root = cls.__module__.partition(".")[0]
    return LIGHTNING if root == "lightning" else PYTORCH_LIGHTNING if root in _MODULES_IN_LIGHTNING else None


def package_of(value: object) -> str | None:
    """Returns the package whose class ``value`` derives from, or None if there is none."""
    return next(filter(None, map(_package_defining, type(value).__mro__)), None)


def _in_lightning(cls: type) -> type:
    root, dot, rest = cls.__module__.partition(".")
    return getattr(import_module(f"{_MODULES_IN_LIGHTNING[root]}{dot}{rest}"), cls.__name__)


@cache
def _class_for_lightning(cls: type) -> type:
    base = next(parent for parent in cls.__mro__ if _package_defining(parent))
    if _package_defining(base) == LIGHTNING:
        return cls
    if base is cls:
        return _in_lightning(cls)
    both_bases = type(base.__name__, (_in_lightning(base), base), {})

    def reduce(self: Any, protocol: int) -> Any:
        # pickle cannot find this class by its name.
        return _new_for_lightning, (cls,), *object.__reduce_ex__(self, 2)[2:]

    # Checkpoints hold the state of callbacks and data modules under the class's name.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls, both_bases), {**names, "__reduce_ex__": reduce, "_adapted_from": cls})


def _new_for_lightning(cls: type) -> Any:
    adapted: Any = _class_for_lightning(cls)
    return adapted.__new__(adapted)


def _original_class(value: object) -> type:
    return getattr(value, "_adapted_from", type(value))


def class_like(cls: type[T], other: object) -> type[T]:
    """Returns ``cls``, which is or extends a class of ``pytorch_lightning``, for ``other``'s package."""
    return _class_for_lightning(cast(type, cls)) if package_of(other) == LIGHTNING else cls


def adapt(value: T, other: object) -> T:
    """Makes ``value``, one of our objects, work with the package of ``other``. Returns ``value``."""
    value.__class__ = class_like(_original_class(value), other)
    return value


def extend(value: Any, cls: type[T]) -> T:
    """Gives ``value``, an object that Lightning has built, our subclass ``cls``. Returns ``value``."""
    name, value.__class__ = type(value).__name__, class_like(cls, value)
    if not _package_defining(cls):
        # The profiler names its rows after the loops' classes.
        type(value).__name__ = name
    return value


def in_either(*classes: type[T]) -> tuple[type[T], ...]:
    """Returns ``classes`` and those of the same names in ``lightning``, for ``isinstance`` and ``except``."""
    if LIGHTNING not in sys.modules:
        return classes
    return (*classes, *(_in_lightning(cls) for cls in classes if _package_defining(cls)))


def is_overridden(hook: str, owner: object) -> bool:
    """Whether a LightningModule, a data module or a callback defines ``hook``. None defines nothing."""
    for base in (pl.LightningModule, pl.LightningDataModule, pl.Callback):
        if isinstance(owner, in_either(base)):
            return overrides.is_overridden(hook, owner, class_like(base, owner))
    return False


def is_ours(value: object) -> bool:
    """Whether ``value`` has its Lightning base class through one of our classes, and so can be adapted."""
    return any(
        cls.__module__.partition(".")[0] == _OUR_PACKAGE and any(map(_package_defining, cls.__bases__))
        for cls in type(value).__mro__
    )


def common_package(parts: Mapping[str, object]) -> str:
    """Returns the package of the user's ``parts``, which are given by the names that a message should use.

    Raises:
        Refused: If they are from both packages, or from a version of ``lightning`` that we cannot extend.
    """
    found: dict[str, list[str]] = {}
    for name, part in parts.items():
        if (package := package_of(part)) and not is_ours(part):
            found.setdefault(package, []).append(f"{name} ({type(part).__name__})")
    if len(found) > 1:
        raise Refused(
            f"The project mixes Lightning's two packages, which do not accept each other's classes. From "
            f"lightning: {', '.join(found[LIGHTNING])}. From pytorch_lightning: "
            f"{', '.join(found[PYTORCH_LIGHTNING])}. Import all of them from one package. Either will do."
        )
    if LIGHTNING in found:
        _check_version()
    return next(iter(found), PYTORCH_LIGHTNING)


def _check_version() -> None:
    theirs, ours = sys.modules[LIGHTNING].__version__, pl.__version__
    if theirs.split(".")[:2] != ours.split(".")[:2]:
        raise Refused(
            f"lightning {theirs} is installed, but ChainStrategy extends the loops of version {ours}. "
            f"Run: pip install lightning=={ours}"
        )


def adapt_all(values: Iterable[object], package: str) -> None:
    """Makes those of ``values`` that are ours work with ``package``."""
    for value in values:
        if is_ours(value):
            original = _original_class(value)
            value.__class__ = _class_for_lightning(original) if package == LIGHTNING else original
