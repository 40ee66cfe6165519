"""Builds the device of stand_in.cpp, and makes it known to torch and Lightning.

torch cannot forget a device, so only the processes that a test starts may call ``install``.
"""

import ctypes
import hashlib
import os
import subprocess
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from pytorch_lightning.accelerators import CPUAccelerator
from torch.utils._pytree import tree_map_only

NAME = "stand_in"
SOURCE = Path(__file__).with_suffix(".cpp")
BUILD = Path(__file__).parents[2] / "build" / NAME
COMPILER = os.environ.get("CXX", "c++")
AUTOCAST_OPERATIONS = ("linear", "matmul", "conv2d", "scaled_dot_product_attention")
LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)

_autocast_library = None


@cache
def library():
    """The compiled device. It is built once for each version of its source and of torch."""
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = BUILD / f"{key}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / "lock"):
        if not path.exists():
            from torch.utils.cpp_extension import include_paths, library_paths

            unfinished = path.with_suffix(".tmp")
            command = [COMPILER, "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", unfinished]
            command += [f"-I{folder}" for folder in include_paths()]
            command += [f"-L{folder}" for folder in library_paths()]
            subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
            unfinished.rename(path)
    return path


def install():
    """Adds the device to this process, and returns it. It must come before the first backward pass."""
    global _autocast_library
    torch.ops.load_library(library())
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    _autocast_library = torch.library.Library("aten", "IMPL")
    for name in AUTOCAST_OPERATIONS:
        cast = partial(_autocast, getattr(torch.ops.aten, name).default)
        _autocast_library.impl(name, cast, "AutocastPrivateUse1")
    return torch.device(NAME, 0)


def _device_module():
    """What torch looks for in ``torch.stand_in``. The kernels draw from the CPU's generator."""
    module = ModuleType(NAME)
    module.is_available = module.is_initialized = lambda: True
    module._initialized = True
    module._is_in_bad_fork = lambda: False
    module.device_count, module.current_device = lambda: 1, lambda: 0
    module.device = module.stream = nullcontext
    module.current_stream = torch.accelerator.current_stream
    module.synchronize = torch.accelerator.synchronize
    module.manual_seed_all = lambda seed: None
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    return module


def _autocast(operation, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor,
        (args, kwargs),
    )
    with torch.autocast(NAME, enabled=False):
        return operation(*args, **kwargs)


@contextmanager
def on_each_wait(callback):
    """Calls ``callback(cause)`` wherever the host would wait for a GPU to finish its queued work."""
    listen = ctypes.CDLL(library()).listen_for_waits
    listener = LISTENER(lambda cause: callback(cause.decode()))
    listen(listener)
    try:
        yield
    finally:
        listen(None)


class StandInAccelerator(CPUAccelerator):
    def setup_device(self, device):
        """The base class would refuse any device but the CPU."""
