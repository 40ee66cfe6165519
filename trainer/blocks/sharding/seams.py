"""Every private part of ``fully_shard`` and of autograd that sharding reaches into."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state

_HOOK_TABLES = tuple(
    name for name, value in vars(nn.Module()).items() if "hooks" in name and value is not None
)


class Group:
    """The parameters that one call of ``fully_shard`` took."""

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        self._group = self._state._fsdp_param_group
        self._params = self._group.fsdp_params
        self.shards: list[Tensor] = [param.sharded_param for param in self._params]

    def intercept(self, **wrappers: Callable[[Callable[[], None]], None]) -> None:
        """Each wrapper is called in place of its event, with a function that lets the event happen."""
        methods = {
            "gather": "unshard",
            "show": "_to_unsharded",
            "free": "_to_sharded",
            "reduce": "post_backward",
        }
        for event, wrapper in wrappers.items():
            real = getattr(self._group, methods[event])
            setattr(self._group, methods[event], _through(wrapper, real))

    @property
    def is_whole(self) -> bool:
        return self._group.is_unsharded

    @property
    def is_on_its_way(self) -> bool:
        return self._group._all_gather_result is not None

    @property
    def wholes(self) -> list[Tensor]:
        """The parameters that the model computes with. None exists before the first gather."""
        return [param._unsharded_param for param in self._params if hasattr(param, "_unsharded_param")]

    def gather(self) -> None:
        self._group.unshard()
        self._group.wait_for_unshard()

    def free(self) -> None:
        self._group._to_sharded()

    def put_in_module(self, values: Iterable[Tensor]) -> None:
        for param, value in zip(self._params, values, strict=True):
            param._setattr_on_modules(value)

    def padded_shards(self) -> list[Tensor]:
        """What this rank adds to an all-gather, in its order."""
        return [param._sharded_param_data for param in self._params]


def _through(wrapper: Callable[[Callable[[], None]], None], real: Callable[..., None]) -> Callable[..., None]:
    return lambda *args, **kwargs: wrapper(lambda: real(*args, **kwargs))


class Root:
    """Drives the outermost sharded module, whose own forward is never called."""

    def __init__(self, module: Any) -> None:
        self._module, self._state = module, module._get_fsdp_state()
        self._state._lazy_init()

    def begin_forward(self) -> None:
        self._state._pre_forward(self._module, (), {})

    def end_forward(self) -> None:
        self._state._post_forward(self._module, None, None)

    def begin_backward(self, at_end: Callable[[], None]) -> None:
        # Or else a nested, reentrant backward pass would be taken for the whole one.
        self._state._state_ctx.post_backward_final_callback_queued = True
        torch.autograd.Variable._execution_engine.queue_callback(at_end)

    def end_pass(self) -> None:
        self._state._root_post_backward_final_callback()


class Original:
    """A module as it was before ``fully_shard`` changed its class, its attributes and its hooks."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.cls = module, type(module)
        self.before = self._marks()
        self.added: list[tuple[str, Any]] = []

    def _marks(self) -> set[tuple[str, Any]]:
        attributes = vars(self.module)
        tables = {table: attributes.get(table) for table in _HOOK_TABLES}
        hooks = {(table, key) for table, keys in tables.items() if isinstance(keys, dict) for key in keys}
        return hooks | {("", name) for name in attributes}

    def note_changes(self) -> None:
        self.added = list(self._marks() - self.before)

    def restore(self) -> None:
        attributes = vars(self.module)
        for table, key in self.added:
            (attributes[table] if table else attributes).pop(key, None)
        self.module.__class__ = self.cls
        _composable_state._module_state_mapping.pop(self.module, None)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return vars(module)["_parameters"]


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def has_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def collective(name: str) -> Callable[..., Any]:
    """``all_gather`` or ``reduce_scatter`` between flat tensors, under this version's name for it."""
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{name}_single", None) or getattr(dist, older[name])
