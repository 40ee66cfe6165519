"""Finding a model's repeated layers."""

from collections import Counter

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def repeated_layers(root: nn.Module) -> dict[str, nn.Module]:
    """Layers made of several modules if the model repeats any, or else its repeated single modules."""
    return _search(root, "", composite=True) or _search(root, "", composite=False)


def is_composite(module: nn.Module) -> bool:
    return next(module.children(), None) is not None or not type(module).__module__.startswith("torch.nn")


def _search(parent: nn.Module, prefix: str, composite: bool) -> dict[str, nn.Module]:
    # named_children() would count a layer that a list holds several times only once.
    children = [
        (name, child)
        for name, child in parent._modules.items()
        if child is not None and next(child.parameters(), None) is not None
    ]
    kinds = Counter(type(child) for _, child in children)
    found: dict[str, nn.Module] = {}
    for name, child in children:
        repeated = kinds[type(child)] > 1 and (not composite or _is_layer(child, parent))
        # Stages, and an encoder beside its decoder, are repeated too, but the layers inside save more.
        holds_layers = isinstance(child, _CONTAINERS) or type(child).__name__.endswith("Stage")
        is_layer = repeated and isinstance(parent, _CONTAINERS) and not holds_layers
        inside = {} if is_layer else _search(child, f"{prefix}{name}.", composite)
        found.update(inside or ({prefix + name: child} if repeated else {}))
    return found


def _is_layer(module: nn.Module, parent: nn.Module) -> bool:
    """Outside a list, a model's own childless class is usually a norm or a projection."""
    return is_composite(module) and (
        isinstance(parent, _CONTAINERS) or next(module.children(), None) is not None
    )
