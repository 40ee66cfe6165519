"""A tensor without memory, which records what is done to it."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.chain.deferred.recipes import Call, Recipe, Stored, View, evaluate, generator_of
from trainer.chain.trees import flatten, map_leaves

aten = torch.ops.aten

# These do not read what they write to.
_OVERWRITING = {aten.copy_, aten.fill_, aten.normal_, aten.uniform_, aten.zero_}
# These take only the shape and the type from their input. Whoever calls one wants memory.
_ALLOCATING = {
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros),
}


class NotDeferrable(NotImplementedError):
    """An operation needs a deferred tensor to have memory."""


@dataclass
class _Storage:
    """What a tensor shares with its views. A write replaces the recipe."""

    recipe: Recipe


class Deferred(Tensor):
    """Has a shape, a type and a device, and in place of memory a recipe for its values.

    Views, writes, and operations on deferred tensors alone are recorded. An operation that also takes an
    ordinary tensor computes the values that it needs, gives an ordinary result, and frees them again.
    """

    _shared: _Storage

    @staticmethod
    def __new__(cls: Any, view: View, shared: _Storage | None = None) -> "Deferred":
        recipe = view.recipe
        with torch.inference_mode(False):
            tensor = Tensor._make_wrapper_subclass(
                cls, view.shape, view.strides, view.offset, dtype=recipe.dtype, device=recipe.device
            )
        tensor._shared = shared or _Storage(recipe)
        return tensor

    def __init__(self, view: View, shared: _Storage | None = None) -> None:
        pass

    def snapshot(self) -> View:
        """Returns the tensor's present values, which later writes do not change."""
        return View(self._shared.recipe, tuple(self.shape), self.stride(), int(self.storage_offset()))

    def materialize(self, value: Tensor) -> None:
        """Turns this very object into an ordinary tensor or parameter with the memory of ``value``."""
        attributes = dict(vars(self))
        del attributes["_shared"]
        if attributes.pop("_is_param", False):
            value = nn.Parameter(value, self.requires_grad)
        else:
            value = value.detach().requires_grad_(self.requires_grad)
        vars(value).update(attributes)
        for hook in (self._backward_hooks or {}).values():
            value.register_hook(hook)
        for hook in (self._post_accumulate_grad_hooks or {}).values():
            value.register_post_accumulate_grad_hook(hook)
        torch.utils.swap_tensors(self, value)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, Deferred):
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self._shared = value._shared
        else:
            self.materialize(value)

    def tolist(self) -> Any:
        return evaluate(self.snapshot()).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return evaluate(self.snapshot()).numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Deferred":
        duplicate = Deferred(self.snapshot())
        duplicate.requires_grad = self.requires_grad
        attributes = {name: value for name, value in vars(self).items() if name != "_shared"}
        vars(duplicate).update(copy.deepcopy(attributes, memo))
        return duplicate

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(kind is not cls for kind in types):
            # A DTensor unwraps itself first.
            return NotImplemented
        if (
            func is aten.set_.source_Tensor
            and isinstance(args[0], Deferred)
            and args[0].shape == args[1].shape
        ):
            # Parametrizations hand values over in this way.
            return args[0] if args[0] is args[1] else args[0].copy_(args[1])
        if func.namespace == "c10d" or torch.Tag.inplace_view in func.tags:
            raise NotDeferrable(f"{func} cannot be applied to a weight that has no memory yet.")
        # In inference mode, operations such as linear arrive whole.
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        if func is aten._foreach_copy_.default:
            for target, source in zip(args[0], args[1], strict=True):
                target.copy_(source)
            return None
        if _writes_to_deferred(func, args, kwargs):
            return _record_write(func, args, kwargs)
        if func.overloadpacket in _ALLOCATING:
            return func(args[0].snapshot().on_meta(), *args[1:], **_with_device(kwargs, args[0].device))
        result = _view(func, args, kwargs) if func.is_view else _record_call(func, args, kwargs)
        if result is not None:
            return result
        args, kwargs = _replace_deferred((args, kwargs), evaluate)
        return func(*args, **kwargs)


def _replace_deferred(tree: Any, function: Any) -> Any:
    return map_leaves(tree, lambda _, leaf: function(leaf.snapshot()) if isinstance(leaf, Deferred) else leaf)


def _with_device(kwargs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {**kwargs, "device": kwargs.get("device") or device}


def _writes_to_deferred(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    if not any(isinstance(leaf, Deferred) for leaf in flatten(written).values()):
        return False
    if len(written) > 1 or written[0] is not args[0] or not isinstance(args[0], Deferred):
        raise NotDeferrable(f"{func} cannot write to a weight that has no memory yet.")
    return True


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns deferred views that share the input's storage, or None for a view of another type."""
    base = args[0]
    views = func(base.snapshot().on_meta(), *args[1:], **kwargs)
    if isinstance(views, Tensor) and views.dtype != base.dtype:
        return None

    def wrap(_: Any, meta: Tensor) -> Deferred:
        view = View(base._shared.recipe, tuple(meta.shape), meta.stride(), int(meta.storage_offset()))
        return Deferred(view, base._shared)

    return map_leaves(views, wrap)


def _record_write(func: Any, args: Any, kwargs: dict[str, Any]) -> Deferred:
    target, view = args[0], args[0].snapshot()
    blank = Recipe(view.recipe.length, target.dtype, target.device)
    if func.overloadpacket in _OVERWRITING and target.is_contiguous() and target.numel() == blank.length:
        view = replace(view, recipe=blank)
        source = args[1] if func is aten.copy_.default else None
        if isinstance(source, Deferred) and source.shape == target.shape and _is_stored_range(source):
            target._shared.recipe = _cast(source.snapshot(), target.dtype, target.device)
            return target

    def frozen(_: Any, leaf: Any) -> Any:
        if isinstance(leaf, Deferred):
            return leaf.snapshot()
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    others, keywords = map_leaves((tuple(args[1:]), kwargs), frozen)
    state = None
    if torch.Tag.nondeterministic_seeded in func.tags:
        if target.device.type != "cpu":
            raise NotDeferrable(f"{func} can only be recorded on the CPU.")
        state = generator_of(kwargs).get_state()
        # The numbers are drawn and dropped, so that every later tensor gets the ones it would otherwise get.
        func(view.of(blank.allocate()), *_replace_deferred(tuple(args[1:]), evaluate), **kwargs)
    target._shared.recipe = Call(
        blank.length, blank.dtype, blank.device, func, (view, *others), keywords, None, state
    )
    return target


def _record_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the deferred result of an operation, or None if it has to be computed now."""
    tensors = [leaf for leaf in flatten((args, kwargs)).values() if isinstance(leaf, Tensor)]
    returns_tensor = [str(result.type) for result in func._schema.returns] == ["Tensor"]
    has_effects = func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags
    if has_effects or not returns_tensor or not all(isinstance(tensor, Deferred) for tensor in tensors):
        return None
    device = torch.device(kwargs.get("device") or tensors[0].device)
    meta_args, meta_kwargs = _replace_deferred((args, kwargs), View.on_meta)
    if "device" in kwargs:
        meta_kwargs["device"] = torch.device("meta")
    try:
        meta = func(*meta_args, **meta_kwargs)
    except RuntimeError:
        # The result's shape depends on the values, or else computing it raises the usual error.
        return None
    if device.type == "meta":
        return meta
    if device.type != "cpu" and device.index is None:
        device = torch.empty(0, device=device).device
    recipe: Recipe
    if (
        func in (aten._to_copy.default, aten.clone.default)
        and meta.is_contiguous()
        and _is_stored_range(args[0])
    ):
        recipe = _cast(args[0].snapshot(), meta.dtype, device)
    else:
        length = View(Recipe(0, meta.dtype, device), tuple(meta.shape), meta.stride()).extent
        arguments, keywords = _replace_deferred((tuple(args), kwargs), lambda view: view)
        recipe = Call(length, meta.dtype, device, func, arguments, keywords, meta.stride())
    return Deferred(View(recipe, tuple(meta.shape), meta.stride()))


def _is_stored_range(tensor: Deferred) -> bool:
    return isinstance(tensor._shared.recipe, Stored) and tensor.is_contiguous()


def _cast(view: View, dtype: torch.dtype, device: torch.device) -> Stored:
    """A copy of a range of a file. Unlike a ``Call``, it lets a rank read its own rows alone."""
    source, offset = view.recipe, view.offset
    assert isinstance(source, Stored)
    return Stored(
        view.extent,
        dtype,
        device,
        lambda start, stop: source.read(offset + start, offset + stop).to(device, dtype),
    )
