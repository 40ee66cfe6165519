"""Wrapping a module's forward without changing its class, its names or its copies."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from torch import nn


class ForwardWrapper:
    """Replaces ``module.forward``. Unlike a closure, it pickles, and in a deep copy it calls that copy."""

    runs_in_backward: ClassVar[bool] = False
    """Whether it calls the module a second time, during the backward pass."""
    hides_from_compiler: bool = False
    """Whether it breaks a compiler's graph by itself, so that the modules around it can still be compiled."""
    is_discontinuous: ClassVar[bool] = False
    """Whether it rounds or selects values, so that a rounding error in its input can change its result."""
    bypassed = False
    """Set on such a wrapper while two computations are compared. It must then only call ``inner``."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous = vars(module).get("forward")

    @property
    def inner(self) -> Callable[..., Any]:
        """The forward that this wrapper calls: the next wrapper, or the module's own."""
        return self.previous or type(self.module).forward.__get__(self.module)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets ``inspect.signature`` see the real arguments."""
        return self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self) -> Self:
        """Makes this the module's outermost wrapper."""
        vars(self.module)["forward"] = self
        return self

    def remove(self) -> None:
        """Undoes ``install``. Wrappers must be removed in the reverse order of installing them."""
        del vars(self.module)["forward"]
        if self.previous is not None:
            vars(self.module)["forward"] = self.previous


def has_own_forward(module: nn.Module) -> bool:
    """Whether a block or a user has set ``forward`` on this instance, in place of its class's method."""
    return "forward" in vars(module)


def wrappers_of(module: nn.Module) -> Iterator[ForwardWrapper]:
    """Yields the wrappers that are installed on ``module``, outermost first."""
    wrapper = vars(module).get("forward")
    while isinstance(wrapper, ForwardWrapper):
        yield wrapper
        wrapper = wrapper.previous


def callable_layers(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Returns the outermost of ``modules``, with a container that has no forward replaced by its members."""
    layers: dict[str, nn.Module] = {}
    covered: set[nn.Module] = set()

    def add(name: str, module: nn.Module) -> None:
        is_container = inspect.getattr_static(type(module), "forward") is nn.Module.forward
        if is_container and not has_own_forward(module):
            for child_name, child in module.named_children():
                add(f"{name}.{child_name}", child)
        elif module not in covered:
            layers[name] = module
            covered.update(module.modules())

    for name, module in modules.items():
        add(name, module)
    return layers
