"""Measures the scratch memory that kernels allocate internally, which a dispatch mode cannot see."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.operations import (
    View,
    facts_of,
    is_plain,
    kernel_settings,
    signature,
    tensors_in,
)
from trainer.chain import randomness

# For a model that exists only as fake tensors, larger kernels are not run.
_MAX_BYTES = 1 << 28
_MAX_FLOPS = 1e10
_MAX_CACHED = 20_000

# Prefixes of the names of operations whose integer inputs are only seeds and workspaces.
_UNCHECKED = ("_scaled_dot_product", "cudnn_batch_norm", "_cudnn_rnn")
# Prefixes of the names of operations for which zeros are valid in every integer and boolean input.
_TAKE_ZEROS = (
    *("_to_copy", "clone", "copy_", "cat", "stack", "sum", "mean", "any", "all", "cumsum", "sort", "topk"),
    *("masked_fill", "native_dropout", "index", "_index_put", "gather", "scatter", "nll_loss"),
    *("embedding_dense_backward", "max_pool", "adaptive_max_pool"),
)


class _Measurement(NamedTuple):
    """A kernel's scratch bytes, and the layouts of its outputs. There are none if the kernel failed."""

    scratch: int
    views: list[View | None]


_known: dict[Any, _Measurement] = {}


def is_safe_with(func: torch_internals.OpOverload, dummies: list[Tensor], inputs: list[Tensor]) -> bool:
    """Whether the operation's own checks pass when ``dummies``, some of ``inputs``, get dummy values.

    A GPU checks indices and counts with assertions on the device, and cannot be used after one fails.
    """
    if all(tensor.is_floating_point() or tensor.is_complex() for tensor in dummies):
        return True
    name = facts_of(func).name
    if torch.Tag.pointwise in func.tags or name.startswith(_UNCHECKED):
        return True
    # Zero is no valid index into an empty tensor.
    return name.startswith(_TAKE_ZEROS) and all(tensor.numel() for tensor in inputs)


class Kernels:
    """Runs each distinct operation once, on a thread that has no autocast, dispatch modes or profiler.

    Args:
        device: The device whose memory is measured.
        skips_large: Whether to leave out large operations, because the model exists only as fake tensors.
        is_stale: Whether a real tensor lacks a write, because that write was only simulated.
    """

    def __init__(self, device: torch.device, skips_large: bool, is_stale: Callable[[Tensor], bool]) -> None:
        self.device = device
        self.skips_large = skips_large
        self.is_stale = is_stale
        self.rejection_is_fatal = device.type != "cpu"
        self.settings = kernel_settings()
        # Asking for the number of threads gives a new thread the process's number.
        self.thread = ThreadPoolExecutor(1, initializer=torch.get_num_threads)
        self.enabled = device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())

    def close(self) -> None:
        self.thread.shutdown()

    def measure(
        self, func: torch_internals.OpOverload, args: Any, kwargs: Any, output: Any, flops: int
    ) -> tuple[int, Any]:
        """Returns the operation's scratch bytes, and ``output`` in the real kernel's layout."""
        facts = facts_of(func)
        inputs, outputs = list(tensors_in((args, kwargs))), list(tensors_in(output))
        tensors = inputs + outputs
        if not (self.enabled and facts.is_aten and outputs and all(map(is_plain, tensors))):
            return 0, output
        if facts.uninitialized or func.is_view or torch.Tag.inplace_view in func.tags:
            return 0, output
        if self.skips_large and (flops > _MAX_FLOPS or sum(tensor.nbytes for tensor in tensors) > _MAX_BYTES):
            return 0, output
        dummies = [t for t in inputs if isinstance(t, torch_internals.FakeTensor) or self.is_stale(t)]
        if self.rejection_is_fatal and not is_safe_with(func, dummies, inputs):
            return 0, output
        grad = torch.is_grad_enabled()
        key = (func, signature((args, tuple(kwargs.items()))), grad, self.device, self.settings)
        if key not in _known:
            if len(_known) > _MAX_CACHED:
                _known.clear()
            # Fake tensors must not be touched from another thread.
            dummy_ids = set(map(id, dummies))
            sources = {
                id(t): (View.of(t), None if id(t) in dummy_ids else t.untyped_storage()) for t in inputs
            }
            written = set(map(id, facts.writes(args, kwargs)))
            _known[key] = self.thread.submit(self._run, func, args, kwargs, sources, written, grad).result()
        scratch, views = _known[key]
        if torch_internals.schema(func).is_mutable:
            return scratch, output
        return scratch, _corrected(output, views)

    def _run(
        self,
        func: torch_internals.OpOverload,
        args: Any,
        kwargs: Any,
        sources: dict[int, tuple[View, UntypedStorage | None]],
        written: set[int],
        grad: bool,
    ) -> _Measurement:
        """Runs the operation on the real storages in ``sources``, and on dummy values where there is none."""

        def sample(tensor: Tensor) -> Tensor:
            view, storage = sources[id(tensor)]
            if storage is not None:
                return view.on(storage.clone() if id(tensor) in written else storage)
            span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
            # Zero is a valid index, and a half is a valid probability and divisor.
            fill = 0.5 if view.dtype.is_floating_point else 0
            memory = torch.full((max(span, 0),), fill, dtype=view.dtype, device=view.device)
            return memory.as_strided(view.shape, view.strides)

        generators = [
            item for item in torch_internals.tree_leaves((args, kwargs)) if isinstance(item, torch.Generator)
        ]
        if self.device.type == "cuda":
            generators += torch.cuda.default_generators
        try:
            with randomness.preserved(generators), torch.set_grad_enabled(grad):
                args, kwargs = torch_internals.tree_map_only(Tensor, sample, (args, kwargs))
                scratch, output = torch_internals.scratch_bytes(lambda: func(*args, **kwargs), self.device)
        except (RuntimeError, IndexError, ValueError):
            return _Measurement(0, [])  # The kernel rejects the dummy values.
        return _Measurement(scratch, _views(output))


def _views(output: Any) -> list[View | None]:
    items = output if isinstance(output, list | tuple) else [output]
    return [View.of(item) if isinstance(item, Tensor) else None for item in items]


def _corrected(output: Any, views: list[View | None]) -> Any:
    """Returns ``output`` with the real kernel's dtypes, sizes and strides.

    Some fake kernels get these wrong, for example that of LSTM for its workspace.
    """

    def correct(item: Any, view: View | None) -> Any:
        if (
            not isinstance(item, torch_internals.FakeTensor)
            or view is None
            or view.offset
            or view == View.of(item)
        ):
            return item
        return view.fake(item.fake_mode)

    if not views:
        return output
    if isinstance(output, list | tuple):
        return type(output)(list(map(correct, output, views))) if len(output) == len(views) else output
    return correct(output, views[0])
