"""Every private part of ``fully_shard`` and of autograd that sharding uses."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.tensor import DTensor

Interceptor = Callable[[Callable[[], None]], None]

_HOOK_TABLES = tuple(
    name for name, value in vars(nn.Module()).items() if "hooks" in name and value is not None
)


class Group:
    """The parameters that one call of ``fully_shard`` has sharded: FSDP's parameter group."""

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        self._group = self._state._fsdp_param_group
        self._params = self._group.fsdp_params
        self.shards: list[Tensor] = [param.sharded_param for param in self._params]

    def intercept(
        self,
        *,
        all_gather: Interceptor,
        install: Interceptor,
        free: Interceptor,
        backward_done: Interceptor,
    ) -> None:
        """Calls each interceptor in place of its event, with a function that lets the event happen.

        Args:
            all_gather: The start of an all-gather.
            install: Putting the unsharded weights in the modules.
            free: Putting the shards back, and freeing the unsharded weights.
            backward_done: The end of the layer's backward pass.
        """
        methods = {
            "unshard": all_gather,
            "_to_unsharded": install,
            "_to_sharded": free,
            "post_backward": backward_done,
        }
        for name, interceptor in methods.items():
            setattr(self._group, name, _intercepted(interceptor, getattr(self._group, name)))

    def intercept_inputs(self, replace: Callable[[Any, Any], Any]) -> None:
        """The layer gets ``replace(given, passed)`` for each argument, where it would get ``passed``."""
        real = self._group._register_post_backward_hook

        def register(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            new_args, new_kwargs = real(args, kwargs)
            named = {name: replace(kwargs[name], value) for name, value in new_kwargs.items()}
            return tuple(map(replace, args, new_args)), named

        self._group._register_post_backward_hook = register

    @property
    def is_unsharded(self) -> bool:
        return self._group.is_unsharded

    @property
    def is_being_gathered(self) -> bool:
        return self._group._all_gather_result is not None

    @property
    def unsharded(self) -> list[Tensor]:
        """The parameters that the model computes with. The list is empty before the first all-gather."""
        return [param._unsharded_param for param in self._params if hasattr(param, "_unsharded_param")]

    def gather(self) -> None:
        """All-gathers the weights and puts them in the modules."""
        self._group.unshard()
        self._group.wait_for_unshard()

    def free(self) -> None:
        """Puts the shards in the modules and frees the unsharded weights."""
        self._group._to_sharded()

    def put_in_module(self, values: Iterable[Tensor]) -> None:
        """Sets the modules' attributes to ``values``, without changing FSDP's state."""
        for param, value in zip(self._params, values, strict=True):
            param._setattr_on_modules(value)

    def padded_shards(self) -> list[Tensor]:
        """Returns what this rank sends in an all-gather, in that order."""
        return [param._sharded_param_data for param in self._params]

    @torch.no_grad()
    def follow_shards(self) -> None:
        """Makes the next all-gather send the shards' current values, even if their memory was replaced."""
        for param in self._params:
            own, sent = param.sharded_param._local_tensor, param._sharded_param_data
            if not own.numel() or (own.data_ptr() == sent.data_ptr() and own.is_contiguous()):
                continue
            if own.numel() == sent.numel() and own.is_contiguous():
                param._sharded_param_data = own.view(-1)
            else:
                param._sharded_param_data = nn.functional.pad(own.reshape(-1), (0, len(sent) - own.numel()))
            self.wait_for_writes()

    def wait_for_writes(self) -> None:
        """Orders all-gathers, which on a GPU have their own stream, after earlier writes to the shards."""
        self._group.comm_ctx.all_gather_copy_in_stream.wait_stream(self._group.device_handle.current_stream())


def _intercepted(interceptor: Interceptor, real: Callable[..., None]) -> Callable[..., None]:
    return lambda *args, **kwargs: interceptor(lambda: real(*args, **kwargs))


class Root:
    """Drives the outermost sharded module, whose own forward is never called."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._state = module._get_fsdp_state()
        self._state._lazy_init()

    def begin_forward(self) -> None:
        """Runs FSDP's pre-forward hook, which all-gathers the root unit."""
        self._state._pre_forward(self._module, (), {})

    def end_forward(self) -> None:
        """Runs FSDP's post-forward hook."""
        self._state._post_forward(self._module, None, None)

    def begin_backward(self, at_end: Callable[[], None]) -> None:
        """Has autograd call ``at_end`` when the running backward pass is over."""
        # Otherwise FSDP would take the end of a nested, reentrant backward pass for the end of this one.
        self._state._state_ctx.post_backward_final_callback_queued = True
        torch.autograd.Variable._execution_engine.queue_callback(at_end)

    def end_pass(self) -> None:
        """Runs FSDP's end-of-backward callback, which resets the state of every unit."""
        self._state._root_post_backward_final_callback()


class Original:
    """A module as it was before ``fully_shard`` changed its class, its attributes and its hooks."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.cls = type(module)
        self.before = self._entries()
        self.added: list[tuple[str, Any]] = []

    def _entries(self) -> set[tuple[str, Any]]:
        """Returns each hook as its table's name and its key, and each attribute as "" and its name."""
        attributes = vars(self.module)
        tables = {table: attributes.get(table) for table in _HOOK_TABLES}
        hooks = {(table, key) for table, keys in tables.items() if isinstance(keys, dict) for key in keys}
        return hooks | {("", name) for name in attributes}

    def note_changes(self) -> None:
        """Records the hooks and attributes that have been added so far, for ``restore`` to remove."""
        self.added = list(self._entries() - self.before)

    def restore(self) -> None:
        """Removes the recorded additions, and gives the module its class back."""
        attributes = vars(self.module)
        for table, key in self.added:
            (attributes[table] if table else attributes).pop(key, None)
        self.module.__class__ = self.cls
        _composable_state._module_state_mapping.pop(self.module, None)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Returns the dict in which ``module`` keeps its own parameters."""
    return vars(module)["_parameters"]


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def has_hooks(param: Tensor) -> bool:
    """Whether gradient hooks are registered on ``param``."""
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def version(tensor: Tensor) -> int:
    """Returns how often the tensor has been changed in place."""
    return tensor._version


def is_in_transform() -> bool:
    """Whether ``torch.func`` is transforming the running code."""
    return torch._C._are_functorch_transforms_active()


def set_local_tensor(tensor: DTensor, local: Tensor) -> None:
    """Replaces this rank's shard of ``tensor``, without copying."""
    tensor._local_tensor = local


def saved_tensors_are_hooked() -> bool:
    """Whether a ``saved_tensors_hooks`` context is active."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def collective(name: str) -> Callable[..., Any]:
    """Returns ``all_gather`` or ``reduce_scatter`` for flat tensors, whose names vary by torch version."""
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{name}_single", None) or getattr(dist, older[name])
