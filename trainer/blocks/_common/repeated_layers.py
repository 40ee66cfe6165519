"""Finding a model's repeated layers."""

from collections import Counter
from collections.abc import Iterable

from torch import nn
from torch.nn.utils import parametrize

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def repeated_layers(root: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers that a model repeats, such as a transformer's blocks, by name.

    Layers made of several modules are preferred. If there are none, it returns repeated single modules.
    """
    return _search(root, composite=True) or _search(root, composite=False)


def is_composite(module: nn.Module) -> bool:
    """Whether ``module`` has children or a user's class, and so probably runs several operations."""
    return bool(_children(module)) or not _class_of(module).__module__.startswith("torch.nn")


def _class_of(module: nn.Module) -> type:
    # torch gives each parametrized module a class of its own.
    return parametrize.type_before_parametrizations(module)


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    # named_children() would count a layer that a list holds several times only once.
    return [
        (name, child)
        for name, child in module._modules.items()
        if child is not None and name != "parametrizations"
    ]


def _search(parent: nn.Module, composite: bool) -> dict[str, nn.Module]:
    if "base_layer" in parent._modules:
        # peft's wrapper of one layer holds its two matrices in containers of the same class.
        return {}
    children = [
        (name, child) for name, child in _children(parent) if next(child.parameters(), None) is not None
    ]
    class_counts = Counter(_class_of(child) for _, child in children)
    listed = isinstance(parent, _CONTAINERS)
    found: dict[str, nn.Module] = {}
    for name, child in children:
        # Outside a list, a model's own childless class is usually a norm or a projection.
        large = bool(_children(child)) or (listed and is_composite(child))
        repeated = class_counts[_class_of(child)] > 1 and (large or not composite)
        # Stages, and an encoder beside its decoder, are repeated too, but the layers inside save more.
        is_layer = repeated and listed and not _is_stage(child)
        inside = {} if is_layer else _search(child, composite)
        # A hybrid model lists layers of several classes, and some of them only once.
        single = listed and bool(_children(child)) and not isinstance(child, _CONTAINERS)
        if inside and (not single or _lists_any(child, inside)):
            found.update({f"{name}.{path}": layer for path, layer in inside.items()})
        elif repeated or single:
            found[name] = child
    return found


def _is_stage(module: nn.Module) -> bool:
    """Whether ``module`` is a sequence of layers, as a stage of a ResNet is."""
    return (
        isinstance(module, _CONTAINERS)
        or type(module).__name__.endswith("Stage")
        or isinstance(module._modules.get("blocks"), _CONTAINERS)
    )


def _lists_any(module: nn.Module, paths: Iterable[str]) -> bool:
    """Whether any of the submodules at ``paths`` is a direct member of a container."""
    return any(isinstance(module.get_submodule(path.rpartition(".")[0]), _CONTAINERS) for path in paths)
