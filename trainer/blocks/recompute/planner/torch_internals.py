"""Every private torch API that the planner uses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._C._profiler import _ExperimentalConfig
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "Mode", "tree_leaves", "tree_map_only", "unset_fake_temporarily"]


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch would otherwise import its compiler, and pay for it on every operation.
        return False


def schema(func: Any) -> Any:
    return func._schema


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def witness(tensor: Tensor) -> Tensor:
    """An empty tensor that shares ``tensor``'s count of in-place changes, also inside a dispatch mode."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


def unseen() -> AbstractContextManager[Any]:
    """Hides operations on real tensors from dispatch modes."""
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
    """Call before faking. Without a GPU, a CUDA build then feigns eight, and autograd would start a thread
    for each, which together reserve over 500 MiB of address space."""
    torch.ones((), device="cpu", requires_grad=True).backward()


def new_fake_mode() -> FakeTensorMode:
    start_autograd()
    # A custom kernel that asks for an address must fail, and not be handed a null pointer.
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_fallback_kernels=False)


def fake_tensor(mode: FakeTensorMode, on_meta: Tensor, device: torch.device) -> Tensor:
    """Many times faster than a factory function under the mode."""
    return FakeTensor(mode, on_meta, device)


@contextmanager
def hooks_muted(tensor: Tensor) -> Iterator[None]:
    """Keeps a leaf's own gradient hooks from running."""
    hooks = tensor._backward_hooks or {}
    kept = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(kept)


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    return [tensor._indices(), tensor._values()] if tensor.layout == torch.sparse_coo else []


def scratch_bytes(call: Callable[[], Any], device: torch.device) -> tuple[int, Any]:
    """The most that ``call`` allocates beyond what it leaves behind, and its result.

    The older profiler belongs to one thread, so on a thread of its own it never disturbs a user's.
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
