"""What takes the place of the output of an earlier stage's layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.pipeline.values import Call, Template, tensors_in
from trainer.chain import Refused
from trainer.chain.trees import map_leaves


class StandIns:
    """Builds outputs with the structure and the shapes that a layer would give, without running it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._inferred: dict[tuple[Any, ...], Template] = {}

    def output(
        self,
        name: str,
        layer: nn.Module,
        template: Template,
        arguments: tuple[Any, Any],
        filler: float,
        next_scalar: Callable[[], Tensor],
    ) -> Any:
        """Returns an output of ``layer``, which has this ``name``.

        Args:
            name: The layer's name.
            layer: The layer, whose weights may be meta tensors.
            template: What it returned for the first batch.
            arguments: The positional and the keyword arguments of this call.
            filler: The value of its floating-point tensors.
            next_scalar: Gives the real values of the single numbers that it returns.
        """
        tensors = tensors_in(arguments)
        keeps_shapes = all(s.is_scalar or s.passed_on or s.like in tensors for s in template.slots)
        inferred = None if keeps_shapes else self._infer(name, layer, arguments).slots

        def tensor_for(number: int) -> Tensor | None:
            slot = template.slots[number]
            if slot.passed_on:
                return tensors.get(slot.like or ())
            if slot.is_scalar:
                return next_scalar().clone()
            shape = tensors[slot.like or ()].shape if inferred is None else inferred[number].shape
            value = filler if slot.dtype.is_floating_point else 0
            return torch.full(shape, value, dtype=slot.dtype, device=self.device)

        return template.fill(tensor_for)

    def _infer(self, name: str, layer: nn.Module, arguments: tuple[Any, Any]) -> Template:
        """Finds the shapes of a layer that changes them, by running it on meta tensors."""
        key = name, *((path, tensor.shape) for path, tensor in tensors_in(arguments).items())
        if key not in self._inferred:
            try:
                self._inferred[key] = Call((), {}).describe(_on_meta(layer, arguments))[0]
            except (RuntimeError, NotImplementedError) as error:
                raise Refused(
                    f"{name} changes its input's shape, and a later stage cannot tell how without running "
                    f"it: {error}. Leave it out of strategy.pipeline.layers."
                ) from error
        return self._inferred[key]


def overwritten(stand_in: Tensor, received: Tensor) -> Tensor:
    """Returns ``received`` as a tensor that a layer may change in place.

    If it can, that is ``stand_in`` itself, which the caller may use again, as in ``x = x + layer(x)``.
    """
    if stand_in._base is not None:
        return received.clone()
    stand_in.detach_()
    stand_in.data = torch.empty_like(received)
    return stand_in.copy_(received)


class _Forward(nn.Module):
    """Calls a layer's own ``forward``, without its hooks and wrappers."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.layer).forward(self.layer, *args, **kwargs)


@torch.no_grad()
def _on_meta(layer: nn.Module, arguments: tuple[Any, Any]) -> Any:
    def meta(_: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return torch.empty(value.shape, dtype=dtype, device="meta")

    bare = _Forward(layer)
    state = map_leaves(dict([*bare.named_parameters(), *bare.named_buffers()]), meta)
    return torch.func.functional_call(bare, state, *map_leaves(arguments, meta))
