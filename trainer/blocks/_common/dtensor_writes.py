"""Makes reads and writes of sharded weights and gradients act as they do on unsharded tensors.

DTensor silently drops some writes. Assigning ``.data`` leaves its local tensor as it was, and a view across
ranks, as in ``weight[0] = 1``, is really an all-gathered copy. While a model is sharded, this module replaces
DTensor's ``__torch_function__``, and acts on the tensors of that model's meshes.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from trainer.chain import Refused
from trainer.chain.distributed import dtensor
from trainer.chain.trees import map_leaves

_DTENSORS_OWN = vars(DTensor)["__torch_function__"]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_IN_PLACE_OPERATORS = {
    f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul", "div", "pow", "and", "or", "xor")
} | {"__setitem__": "index_put_", "__itruediv__": "div_", "__imod__": "remainder_"}
_SAME_ON_SHARDS = {"copy_", "fill_", "zero_"}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}
# DTensor answers these from its local tensor, even if that is only this rank's term of a sum or a norm.
_READS = {"item", "tolist", "numpy", "__float__", "__int__", "__index__", "__bool__", "__format__"}
_COMPARISONS = {"equal", "allclose"}
_ORIGIN = "_view_of"
"""The attribute of a view of a gathered copy that holds that copy and the sharded tensor it stands for."""
_MESHES: list[DeviceMesh] = []
"""Those of all blocks that have split the model."""
_WITH_PLAIN_SCALARS: list[DeviceMesh] = []


@contextmanager
def unsharded_semantics(meshes: Collection[DeviceMesh]) -> Iterator[None]:
    """Inside, operations on the DTensors of ``meshes`` act as on unsharded tensors, on all ranks together."""
    _MESHES.extend(meshes)
    try:
        with _torch_function(classmethod(_handle)):
            yield
    finally:
        for mesh in meshes:
            _MESHES.remove(mesh)


@contextmanager
def _torch_function(handler: Any) -> Iterator[None]:
    cls: Any = DTensor
    before, cls.__torch_function__ = vars(cls)["__torch_function__"], handler
    try:
        yield
    finally:
        cls.__torch_function__ = before


@contextmanager
def plain_scalars(meshes: Collection[DeviceMesh]) -> Iterator[None]:
    """Inside, a single number that is computed from DTensors of ``meshes`` is reduced to a plain tensor.

    So a penalty on weights can join a loss. Its gradient is right if the ranks of a mesh have the same loss.
    """
    _WITH_PLAIN_SCALARS.extend(meshes)
    try:
        yield
    finally:
        for mesh in meshes:
            _WITH_PLAIN_SCALARS.remove(mesh)


def _handle(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function in (torch.autograd.grad, torch.autograd.backward):
        # What a checkpoint recomputes in there may use other tensor subclasses, which must stay enabled.
        with _torch_function(_DTENSORS_OWN):
            return function(*args, **(kwargs or {}))
    with torch._C.DisableTorchFunctionSubclass():
        result = _call(_MESHES, function, args, kwargs or {})
        if function is torch.norm and isinstance(result, DTensor) and result.device_mesh in _MESHES:
            # DTensor cannot write to norms that it has not reduced yet, and Adafactor squares them in place.
            reduced = [Replicate() if each.is_partial() else each for each in result.placements]
            result = result.redistribute(placements=reduced) if result.ndim else result
        if isinstance(result, DTensor) and not result.ndim and result.device_mesh in _WITH_PLAIN_SCALARS:
            return result.full_tensor()
        return result


def _call(
    meshes: Collection[DeviceMesh], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Runs one torch function: as an assignment, a write or a view if it is one, and otherwise as it is."""
    name = _name_of(function)
    tensors = list(_tensors([*args, *kwargs.values()]))
    if not any(isinstance(tensor, DTensor) and tensor.device_mesh in meshes for tensor in tensors):
        return function(*args, **kwargs)
    first = tensors[0]
    if function == _SET_DATA or (name == "set_" and len(tensors) == len(args) == 2):
        _assign_data(first, args[1])
        return first if name == "set_" else None
    if function == _SET_GRAD:
        return function(first, None if args[1] is None else _distributed_like(first, args[1], "grad"))
    if name in _READS:
        # torch.tensor, with which Lightning's grad_norm collects the norms, asks with DTensor's dispatch off.
        keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with excluded(keys.Python, False), excluded(keys.PythonTLSSnapshot, False):
            return _call_unsharded(function, args, kwargs)
    targets = _targets(name, args, kwargs, first)
    # Through a gathered copy, each rank's gradient would reach the shards without being averaged.
    needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors if not _is_plain(t))
    if needs_gradient and any(_is_plain(target) or target.grad_fn is not None for target in targets):
        return function(*args, **kwargs)
    if targets:
        return _write(function, name, targets, args, kwargs)
    if isinstance(first, DTensor) and _makes_view(name):
        return _view(function, first, args, kwargs)
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        loses_gradient = needs_gradient and name not in _COMPARISONS
        if loses_gradient or name.startswith("_fused_") or not _is_unsupported(error):
            raise
    return _call_unsharded(function, args, kwargs)


def _is_unsupported(error: RuntimeError) -> bool:
    """Whether DTensor has no rule for a call. It says so on every rank, before it sends anything."""
    phrases = "mixed torch.Tensor and DTensor", "require placement changes"
    return isinstance(error, NotImplementedError) or any(phrase in str(error) for phrase in phrases)


def _call_unsharded(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves((args, kwargs), lambda _, value: _unsharded(value))
    return function(*args, **kwargs)


# What an operation does


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    return _IN_PLACE_OPERATORS.get(name, name)


def _overloads(name: str) -> list[Any]:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if packet is None or not hasattr(packet, "overloads"):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


@functools.cache
def _has_tag(name: str, tag: torch.Tag) -> bool:
    return any(tag in overload.tags for overload in _overloads(name))


@functools.cache
def _makes_view(name: str) -> bool:
    if name in ("__getitem__", "T", "data"):
        return True
    return name not in ("to", "contiguous") and any(overload.is_view for overload in _overloads(name))


def _targets(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], first: Tensor) -> list[Tensor]:
    """Returns the tensors whose values the call changes."""
    if kwargs.get("out") is not None:
        return list(_tensors([kwargs["out"]]))
    in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace") is True
    if not in_place or name in _KEEP_VALUES or _has_tag(name, torch.Tag.inplace_view):
        return []
    if name.startswith("_fused_"):
        return []  # DTensor handles the optimizers' fused kernels itself.
    return list(_tensors(args[:1])) or [first]


def _works_on_shards(name: str, targets: list[Tensor]) -> bool:
    if any(_is_plain(target) or _ORIGIN in vars(target) for target in targets):
        return False
    return name in _SAME_ON_SHARDS or name.startswith("_foreach_") or _has_tag(name, torch.Tag.pointwise)


# Writing


def _assign_data(tensor: Any, value: Tensor) -> None:
    if not isinstance(tensor, DTensor):
        tensor.data = _unsharded(value).detach()
        return
    # What was read from .data before keeps the old values, so the memory is replaced and not overwritten.
    shard = dtensor.local(_distributed_like(tensor, value, "data"))
    dtensor.replace_local(tensor, shard.detach().contiguous())


@torch.no_grad()
def _distributed_like(like: Any, value: Any, attribute: str) -> Tensor:
    """Returns ``value`` with the placements of ``like``, to be assigned to that ``attribute`` of it."""
    if not isinstance(like, DTensor):
        return _unsharded(value)
    if (value.shape, value.dtype) != (like.shape, like.dtype):
        raise Refused(
            f"A sharded tensor of shape {tuple(like.shape)} and type {like.dtype} was assigned a "
            f".{attribute} of shape {tuple(value.shape)} and type {value.dtype}. Both are fixed when the "
            "run starts. Change them before that, or under sharding use stage 1."
        )
    if isinstance(value, DTensor) and value.placements == like.placements:
        return value
    part = _own_shard(_unsharded(value).to(like.device), like)
    # A view would keep the unsharded tensor in memory.
    return dtensor.from_local(part.clone(memory_format=torch.contiguous_format), like)


def _write(function: Any, name: str, targets: list[Any], args: Any, kwargs: Any) -> Any:
    if _works_on_shards(name, targets):
        mesh = targets[0].device_mesh

        def operand(_: Any, value: Any) -> Any:
            return _replicated(value, mesh) if _is_plain(value) and value.dim() else value

        new_args, new_kwargs = map_leaves((args, kwargs), operand)
        try:
            return function(*new_args, **new_kwargs)
        except RuntimeError as error:
            is_partial = any(each.is_partial() for target in targets for each in target.placements)
            if is_partial or not _is_unsupported(error):
                raise
    return _write_unsharded(function, targets, args, kwargs)


def _write_unsharded(function: Any, targets: list[Tensor], args: Any, kwargs: Any) -> Any:
    """Runs the operation on unsharded tensors, and keeps this rank's part of what it wrote."""
    sharded = [target for target in targets if isinstance(target, DTensor)]
    if not sharded:
        return _call_unsharded(function, args, kwargs)
    with torch.no_grad():
        # The operands are read first, since one may be a view of a copy that is about to be refreshed.
        operands = {id(t): _unsharded(t) for t in _tensors([*args, *kwargs.values()])}
        copies = {}
        for target in sharded:
            copy, source = vars(target).get(_ORIGIN) or (operands[id(target)], target)
            if source is not target:
                copy.copy_(_unsharded(source))
            copies[id(copy)] = copy, source
        args, kwargs = map_leaves((args, kwargs), lambda _, value: operands.get(id(value), value))
        result = function(*args, **kwargs)
        for copy, source in copies.values():
            dtensor.local(source).copy_(_own_shard(copy, source))
    return targets[0] if isinstance(result, Tensor) else result


def _view(function: Callable[..., Any], tensor: DTensor, args: Any, kwargs: Any) -> Any:
    """A view that spans ranks is taken of a gathered copy, and remembers where writes to it belong."""
    origin = vars(tensor).get(_ORIGIN)
    is_sharded = dtensor.is_split(tensor)
    if origin is None and (not is_sharded or _name_of(function) in ("data", "detach")):
        return function(*args, **kwargs)
    if origin is None:
        try:
            view = function(*args, **kwargs)
        except RuntimeError:
            pass  # DTensor cannot express it. If the call itself is wrong, it fails again below.
        else:
            if all(_shares_memory(part, tensor) for part in _tensors([view])):
                return view
    gathered = _unsharded(tensor)
    origin = origin or (gathered.detach(), tensor)
    args, kwargs = map_leaves((args, kwargs), lambda _, v: gathered if v is tensor else _unsharded(v))

    def wrap(_: Any, part: Any) -> Any:
        view = _replicated(part, tensor.device_mesh)
        if isinstance(part, Tensor) and _shares_memory(part, gathered):
            vars(view)[_ORIGIN] = origin
        return view

    return map_leaves(function(*args, **kwargs), wrap)


# Between unsharded and sharded tensors


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor)


def _unsharded(value: Any) -> Any:
    if not isinstance(value, DTensor):
        return value
    if all(placement.is_replicate() for placement in value.placements):
        return value.to_local()
    if value.requires_grad and torch.is_grad_enabled():
        return value.full_tensor()
    return dtensor.unsharded(value)


def _replicated(value: Any, mesh: DeviceMesh) -> Any:
    """Makes a plain tensor a replicated DTensor. It must be the same on all ranks, as without sharding."""
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim) if _is_plain(value) else value


def _own_shard(gathered: Tensor, like: DTensor) -> Tensor:
    if not any(placement.is_partial() for placement in like.placements):
        return dtensor.own_shard(gathered, like)
    return _replicated(gathered, like.device_mesh).redistribute(placements=like.placements).to_local()


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return dtensor.local(first).untyped_storage() is dtensor.local(second).untyped_storage()
