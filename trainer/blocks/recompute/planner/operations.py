"""Describes ATen operations and their tensors: what they write, whether they can be repeated, their cost."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils import flop_counter

from trainer.blocks.recompute.planner import torch_internals

# Atomic additions, racing writes or hidden state can make a second run differ, at least on a GPU.
_UNREPEATABLE = (
    *("index_add", "index_put", "_index_put", "_unsafe_index_put", "index_copy", "index_reduce", "put"),
    *("scatter", "bincount", "histc", "cumsum", "median", "nanmedian", "kthvalue", "max_unpool"),
    *("_cudnn_rnn", "miopen_rnn", "_cudnn_init", "resize", "set_", "_assert", "record_stream"),
)
_UNINITIALIZED = ("empty", "new_empty")
# Batch normalization updates these, although its schema does not say so.
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Facts:
    """What an operator's schema and tags say about it."""

    name: str
    arguments: tuple[str, ...]
    """The names of its arguments, in order."""
    written: tuple[str, ...]
    """The names of the arguments that it may write to."""
    is_view: bool
    is_aten: bool
    collective: bool
    repeatable: bool
    """Whether a second run on the same inputs and random state gives the same bits."""
    random: bool
    uninitialized: bool
    """Whether its output is uninitialized memory, as that of ``empty`` is."""

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], default: Any = None) -> Any:
        """Returns the argument of a call by its name, whether it was given by position or by keyword."""
        if name in self.arguments[: len(args)]:
            return args[self.arguments.index(name)]
        return kwargs.get(name, default)

    def writes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Returns the dense tensors that a call writes to."""
        if not self.written:
            return []
        reads_statistics = not self.argument("training", args, kwargs, default=True)
        names = [name for name in self.written if not (reads_statistics and name in _STATISTICS)]
        return [t for t in tensors_in([self.argument(name, args, kwargs) for name in names]) if is_dense(t)]


@cache
def facts_of(func: torch_internals.OpOverload) -> Facts:
    """Returns the facts about an operator."""
    schema = torch_internals.schema(func)
    namespace, _, name = schema.name.partition("::")
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    is_aten = namespace == "aten"
    collective = "c10d" in namespace
    if collective:
        written = [a.name for a in schema.arguments]  # Their schemas declare no writes.
    return Facts(
        name=name,
        arguments=tuple(a.name for a in schema.arguments),
        written=(*written, *(a.name for a in schema.arguments if a.name in _STATISTICS)),
        is_view=namespace == "prim" or (func.is_view and name != "lift_fresh"),
        is_aten=is_aten,
        collective=collective,
        repeatable=is_aten
        and not func.is_view
        and not name.startswith(_UNREPEATABLE)
        and not {torch.Tag.nondeterministic_bitwise, torch.Tag.inplace_view} & set(func.tags),
        random=torch.Tag.nondeterministic_seeded in func.tags,
        uninitialized=is_aten and name.startswith(_UNINITIALIZED),
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors in nested lists, tuples and dicts. It runs for every operation, so it is minimal."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from tensors_in(item)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's values lie in one ordinary storage."""
    cls = type(tensor)
    wrapper = (
        cls is not torch_internals.FakeTensor and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )
    return tensor.layout == torch.strided and not (wrapper or tensor.is_nested or tensor.is_quantized)


def is_plain(tensor: Tensor) -> bool:
    """Whether a ``View`` and a storage are enough to rebuild the tensor."""
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


def results(written: list[Tensor], inputs: list[Tensor], output: Any) -> list[Tensor]:
    """Returns one tensor for each storage that an operation filled: those it wrote to, then the new ones."""
    found = {id(tensor.untyped_storage()): tensor for tensor in written}
    old = {id(tensor.untyped_storage()) for tensor in inputs if is_dense(tensor)}
    for tensor in filter(is_dense, tensors_in(output)):
        if id(tensor.untyped_storage()) not in old:
            found.setdefault(id(tensor.untyped_storage()), tensor)
    return list(found.values())


class View(NamedTuple):
    """A tensor's metadata, without its storage."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(
            tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        )

    def on(self, storage: UntypedStorage) -> Tensor:
        """Returns the tensor with this metadata on ``storage``."""
        tensor: Any = torch.empty(0, dtype=self.dtype, device=self.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)

    def fake(self, mode: torch_internals.FakeTensorMode) -> Tensor:
        """Returns a fake tensor with this dtype, device, shape and strides."""
        on_meta = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return torch_internals.fake_tensor(mode, on_meta, self.device)


def signature(value: Any) -> Any:
    """Returns a hashable key for an operation's arguments, in which tensors count by metadata only."""
    if isinstance(value, Tensor):
        return View.of(value)._replace(offset=0)
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    return (type(value), value) if isinstance(value, int | float | str | torch.dtype) else repr(value)


def as_bytes(storage: UntypedStorage) -> Tensor:
    """Returns a uint8 tensor over all of ``storage``."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def kernel_settings() -> tuple[Any, ...]:
    """Returns the process-wide settings that select kernels. A model may change them during its forward."""
    backends: Any = torch.backends
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        *(backends.mkldnn.enabled, backends.mkldnn.matmul.fp32_precision),
        *(backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        *(backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision),
    )


def _lstm_flops(x: Tensor, input_weight: Tensor, hidden_weight: Tensor, *_: Any) -> int:
    return 2 * x.shape[:-1].numel() * (input_weight.numel() + hidden_weight.numel())


# torch's own table lacks these CPU kernels.
_EXTRA_FLOP_FORMULAS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": lambda *args: flop_counter.sdpa_flop_count(
        *(tensor.shape for tensor in args[:3])
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda *args: (
        flop_counter.sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
    ),
    "mkldnn_rnn_layer": _lstm_flops,
    "mkldnn_rnn_layer_backward": lambda *args: 2 * _lstm_flops(*args),
}


def flops_of(
    func: torch_internals.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> int:
    """Returns the FLOPs of a matrix product, convolution or attention as ``FlopCounterMode`` does, else 0."""
    try:
        if formula := flop_counter.flop_registry.get(func.overloadpacket):
            return int(formula(*args, **kwargs, out_val=output))
        own = _EXTRA_FLOP_FORMULAS.get(facts_of(func).name)
        return own(*args) if own else 0
    except (AssertionError, RuntimeError):
        return 0  # The formulas reject some valid inputs, such as nested tensors.


class OperationIds:
    """Gives each operation of a forward pass an id. Use it as a context manager around the pass.

    Operations are counted within their module's call, so a branch in one module changes no id in another.
    """

    def __init__(self, root: nn.Module) -> None:
        self.names = {id(module): name for name, module in root.named_modules() if name}
        self.calls: dict[str, int] = {}
        self.stack: list[tuple[str, str, dict[str, int]]] = [("", "#0", {})]
        """For each module that is running: its name, the id of this call, and the counts of its operations.
        """

    def __enter__(self) -> "OperationIds":
        self.handles = [
            nn.modules.module.register_module_forward_pre_hook(self._enter),
            nn.modules.module.register_module_forward_hook(self._leave, always_call=True),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self.handles:
            handle.remove()

    def _enter(self, module: nn.Module, _: Any) -> None:
        if name := self.names.get(id(module)):
            count = self.calls.get(name, -1) + 1
            self.calls[name] = count
            self.stack.append((name, f"{name}#{count}", {}))

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self.stack[-1][0] == self.names.get(id(module)):
            self.stack.pop()

    def next(self, operation: str) -> str:
        """Returns an id such as ``blocks.0.mlp#0/gelu#0``: the module and its call, the operator and its
        call.
        """
        _, call, counts = self.stack[-1]
        count = counts.get(operation, -1) + 1
        counts[operation] = count
        return f"{call}/{operation}#{count}"


def split_op_id(op_id: str) -> tuple[str, str]:
    """Returns the module's name and the operator's name in an operation id."""
    call, _, operation = op_id.rpartition("/")
    return call.rpartition("#")[0], operation.partition("#")[0]
