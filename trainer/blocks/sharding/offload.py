"""Keeps the optimizer's state in host memory, and brings it to the device a bucket at a time."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.layerwise import LayerwiseOptimizer
from trainer.blocks.sharding import OFFLOAD_BUCKET_BYTES
from trainer.chain import Site
from trainer.chain.distributed import dtensor


def steps_tensors_independently(optimizer: Optimizer) -> bool:
    """Whether stepping the tensors in several parts is known to equal stepping them all at once."""
    return type(optimizer).__module__.startswith(("torch.optim.", "trainer."))


class Offload:
    """Moves one optimizer's state. The arithmetic stays on the device, so the result does not change.

    torch's ``CPUOffloadPolicy`` would also move the weights and gradients, and serves neither stage 1 nor a
    single device.
    """

    def __init__(self, optimizer: Optimizer, site: Site) -> None:
        self.optimizer = optimizer
        self.device = site.device
        self.in_buckets = steps_tensors_independently(optimizer)
        self.host_copies: dict[tuple[Tensor, str], Tensor] = {}
        """Where the state that is on the device goes back to."""
        self.hidden_grads: dict[Tensor, Tensor] = {}
        self.loading: dict[Any, dict[str, Any]] = {}
        """While a state dict is being loaded, its large tensors by parameter."""
        self.hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]
        self.finish()

    # The update

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure")
        if closure is None:
            self._to_device(self._params_with_gradients())
            return None
        return args, {**kwargs, "closure": partial(self._update_after, closure)}

    def _update_after(self, closure: Callable[[], Any]) -> Any:
        """Runs the closure and then steps the buckets. The optimizer's own step then finds no gradient."""
        loss = closure()
        params = self._params_with_gradients()
        if not self.in_buckets:
            self._to_device(params)
            return loss
        optimizer = self.optimizer
        # Without its wrappers, so that the optimizer's hooks run once for the update.
        step = partial(inspect.unwrap(type(optimizer).step), optimizer)
        update = optimizer.update if isinstance(optimizer, LayerwiseOptimizer) else step
        self.hidden_grads = {param: param.grad for param in params if param.grad is not None}
        for param in params:
            param.grad = None
        with torch.no_grad():
            for bucket in _buckets(params):
                self._to_device(bucket)
                for param in bucket:
                    param.grad = self.hidden_grads[param]
                update()
                for param in bucket:
                    param.grad = None
                self._to_host(bucket)
        return loss

    def _after_step(self, *_: Any) -> None:
        for param, grad in self.hidden_grads.items():
            param.grad = grad
        self.hidden_grads = {}

    def _params_with_gradients(self) -> list[Tensor]:
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        return [param for param in dict.fromkeys(params) if param.grad is not None]

    def finish(self) -> None:
        """Moves to the host whatever state is still on the device, and waits until all of it is there."""
        self._to_host([key for key in self.optimizer.state if isinstance(key, Tensor)])
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    # Copying. All copies are in the device's current stream, and so follow the arithmetic.

    def _to_device(self, params: Sequence[Tensor]) -> None:
        for param in params:
            state = self.optimizer.state.get(param, {})
            for key, value in _large(state).items():
                if value.device != param.device:
                    self.host_copies[param, key] = value
                    state[key] = value.to(param.device, non_blocking=True)

    def _to_host(self, params: Sequence[Tensor]) -> None:
        pinned = self.device.type == "cuda"
        for param in params:
            state = self.optimizer.state.get(param, {})
            for key, value in _large(state).items():
                if value.is_cpu or value.is_meta:
                    continue
                host = self.host_copies.pop((param, key), None)
                if host is not None and _can_receive(host, value, pinned):
                    dtensor.local(host).copy_(dtensor.local(value), non_blocking=pinned)
                    state[key] = host
                else:
                    # A copy that does not block goes to pinned memory.
                    state[key] = value.to("cpu", non_blocking=pinned)

    # Loading. torch would put all of the state on the device.

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        indices = (index for group in saved["param_groups"] for index in group["params"])
        params = (param for group in optimizer.param_groups for param in group["params"])
        rest = dict(saved["state"])
        for index, param in zip(indices, params, strict=False):
            if index in rest and self.in_buckets:
                large = self.loading[param] = _large(saved["state"][index])
                rest[index] = {key: value for key, value in rest[index].items() if key not in large}
        return {**saved, "state": rest}

    def _after_load(self, optimizer: Optimizer) -> None:
        for param, large in self.loading.items():
            optimizer.state[param].update({key: value.to(param.dtype) for key, value in large.items()})
        self.loading = {}
        self.finish()

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()


def _large(state: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors of a weight's state, but for scalars such as the step count."""
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.dim()}


def _can_receive(host: Tensor, value: Tensor, pinned: bool) -> bool:
    if (host.shape, host.dtype) != (value.shape, value.dtype) or value.layout != torch.strided:
        return False
    return not pinned or dtensor.local(host).is_pinned()


def _buckets(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Divides ``params`` by their whole sizes, so that ranks with uneven shards divide them alike."""
    bucket: list[Tensor] = []
    size = 0
    for param in params:
        nbytes = param.numel() * param.element_size()
        if bucket and size + nbytes > OFFLOAD_BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(param)
        size += nbytes
    if bucket:
        yield bucket
