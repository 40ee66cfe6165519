"""Every private part of dynamo and inductor that compile uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch.utils._pytree import tree_map_only as tree_map_only


def backend_names() -> list[str]:
    """Returns the names of all backends, including those for debugging."""
    return torch.compiler.list_backends(exclude_tags=())


def inductor_modes() -> list[str]:
    """Returns the values that ``mode`` may take."""
    return list(torch._inductor.list_mode_options())


def find_backend(name: str, mode: str | None) -> Callable[..., Any]:
    """Returns the backend's compile function, with the options of ``mode``."""
    backend: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    if name != "inductor":
        return backend
    # With torch's own random kernels, dropout draws what it draws without this block.
    options = {**torch._inductor.list_mode_options(mode or "default"), "fallback_random": True}
    return partial(backend, config_patches=options)


def records_cuda_graphs(name: str, mode: str | None) -> bool:
    """Whether the backend records CUDA graphs on a GPU. For inductor the environment can turn them on."""
    if name != "inductor":
        return name == "cudagraphs"
    from torch._inductor import config

    options = torch._inductor.list_mode_options(mode or "default")
    return bool(options.get("triton.cudagraphs", config.triton.cudagraphs))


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
