"""Every private part of dynamo and inductor that compile uses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._inductor.custom_graph_pass import get_hash_for_files as get_hash_for_files
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def backend_names() -> list[str]:
    """Returns the names of all backends, including those for debugging."""
    return torch.compiler.list_backends(exclude_tags=())


def inductor_modes() -> list[str]:
    """Returns the values that ``mode`` may take."""
    return list(torch._inductor.list_mode_options())


def find_backend(
    name: str, mode: str | None, cuda_graphs: bool = True, graph_pass: CustomGraphPass | None = None
) -> Callable[..., Any]:
    """Returns the backend's compile function, with ``mode`` and the other options of inductor."""
    backend: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    if name != "inductor":
        return backend
    # With torch's own random kernels, dropout draws what it draws without this block.
    options = {**torch._inductor.list_mode_options(mode or "default"), "fallback_random": True}
    if not cuda_graphs:
        options["triton.cudagraphs"] = False
    if graph_pass is not None:
        from torch._inductor import config

        options["post_grad_custom_pre_pass"] = config.post_grad_custom_pre_pass or graph_pass
    return partial(backend, config_patches=options)


def records_cuda_graphs(name: str, mode: str | None) -> bool:
    """Whether the backend records CUDA graphs on a GPU. For inductor the environment can turn them on."""
    if name != "inductor":
        return name == "cudagraphs"
    from torch._inductor import config

    options = torch._inductor.list_mode_options(mode or "default")
    return bool(options.get("triton.cudagraphs", config.triton.cudagraphs))


def has_amx() -> bool:
    """Whether the CPU has matrix units for 16-bit products."""
    return torch.cpu._is_amx_tile_supported()


def missing_tool(device: torch.device) -> str | None:
    """Returns what inductor lacks on this machine and how to get it, or None."""
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Triton, and a GPU that Triton supports. Install triton"
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except (InvalidCxxCompiler, OSError, RuntimeError):
        return "a C++ compiler, and none was found. Install g++ or clang++, or name one in CXX"
    return None


def settings(most_graphs: int, device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context in which dynamo compiles at least ``most_graphs`` graphs for a function."""
    config: Any = torch._dynamo.config
    return config.patch(
        recompile_limit=max(config.recompile_limit, most_graphs),
        accumulated_recompile_limit=max(config.accumulated_recompile_limit, most_graphs),
        # Splitting graphs at DDP's buckets helps only where the all-reduce overlaps with the kernels.
        optimize_ddp=config.optimize_ddp if device.type == "cuda" else False,
    )


def is_failure_to_compile(error: BaseException) -> bool:
    """Whether ``error`` comes from the compiler, and not from the model's code."""
    return isinstance(error, torch._dynamo.exc.ShortenTraceback)


def is_from_compiler(error: BaseException) -> bool:
    """Whether ``error`` was raised while tracing or compiling, which bad arguments can also cause."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def cause_of(error: BaseException) -> str:
    """Returns the start of a compiler's long message."""
    return " ".join(str(error).strip().splitlines()[:2])


def mark_length_dynamic(tensor: torch.Tensor) -> None:
    """Has the graph that is compiled for this flat tensor serve other lengths too."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def is_intercepted() -> bool:
    """Whether a torch function mode, or a checkpoint's hooks on saved tensors, are active."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return has_hooks or torch._C._len_torch_function_stack() > 0


@contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """Takes a torch function mode off the stack, if it is there. dynamo would compile it into each graph."""
    stack = torch.overrides._get_current_function_mode_stack()
    if mode not in stack:
        yield
        return
    above = stack[stack.index(mode) + 1 :]
    _replace_modes(len(above) + 1, above)
    try:
        yield
    finally:
        _replace_modes(len(above), [mode, *above])


def _replace_modes(count: int, modes: list[Any]) -> None:
    for _ in range(count):
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)
