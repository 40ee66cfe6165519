"""The private APIs of torch that the planner uses, in one place to check when torch is upgraded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._C._profiler import _ExperimentalConfig
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "tree_leaves",
    "tree_map_only",
    "unset_fake_temporarily",
]


class DispatchMode(TorchDispatchMode):
    """A ``TorchDispatchMode`` that does not load torch's compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch would otherwise import its compiler, and pay for it on every operation.
        return False


def schema(func: OpOverload) -> torch.FunctionSchema:
    return func._schema


def version(tensor: Tensor) -> int:
    """Returns the tensor's count of in-place changes. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def version_alias(tensor: Tensor) -> Tensor:
    """Returns an empty tensor that shares ``tensor``'s version counter, also inside a dispatch mode."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Returns a context that hides operations on real tensors from dispatch modes."""
    return torch._C._DisableTorchDispatch()


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def in_compiled_function() -> bool:
    eval_frame: Any = torch._C._dynamo.eval_frame
    return eval_frame.get_eval_frame_callback() is not None


def start_autograd() -> None:
    """Starts autograd's threads. Call it before creating a ``FakeTensorMode``.

    Under that mode, a CUDA build without a GPU reports eight GPUs. Autograd would start a thread for each,
    and together they reserve over 500 MiB of address space.
    """
    torch.ones((), device="cpu", requires_grad=True).backward()


def new_fake_mode() -> FakeTensorMode:
    start_autograd()
    # A custom kernel that asks for an address must fail, and not be handed a null pointer.
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_fallback_kernels=False)


def fake_tensor(mode: FakeTensorMode, on_meta: Tensor, device: torch.device) -> Tensor:
    """Wraps a meta tensor as a fake one, many times faster than a factory function under the mode would."""
    return FakeTensor(mode, on_meta, device)


@contextmanager
def hooks_muted(tensor: Tensor) -> Iterator[None]:
    """Keeps a leaf tensor's own gradient hooks from running."""
    hooks = tensor._backward_hooks or {}
    kept = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(kept)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """Returns the indices and values of a sparse COO tensor, and nothing for any other."""
    return [tensor._indices(), tensor._values()] if tensor.layout == torch.sparse_coo else []


def scratch_bytes(call: Callable[[], Any], device: torch.device) -> tuple[int, Any]:
    """Returns the most that ``call`` allocates beyond what it leaves allocated, and its result.

    The legacy profiler belongs to one thread, so on a thread of its own it never disturbs a user's profiler.
    """
    autograd: Any = torch.autograd
    flags = (False, True, False, False, False)
    config = autograd.ProfilerConfig(autograd.ProfilerState.CPU, *flags, _ExperimentalConfig())
    autograd._enable_profiler_legacy(config)
    try:
        result = call()
    finally:
        threads = autograd._disable_profiler_legacy()
    changes = [
        event.cuda_memory_usage() if device.type == "cuda" else event.cpu_memory_usage()
        for events in threads
        for event in events
        if event.kind() == "memory_alloc"
    ]
    levels = list(accumulate(changes, initial=0))
    return max(levels) - levels[-1], result
