"""Runs the unsplit model with the weights of only one layer at a time on the device."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from trainer.chain import deferred
from trainer.chain.distributed import dtensor

# A prime, so that the rows of a made-up weight differ.
_PERIOD = 1021


@contextmanager
def one_layer_at_a_time(
    module: nn.Module,
    layers: Mapping[str, nn.Module],
    private: Container[str],
    device: torch.device,
    around_copies: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Iterator[None]:
    """Inside, ``module`` can be called. Weights that are not loaded yet get made-up values.

    Args:
        module: The LightningModule.
        layers: Its layers, by name.
        private: The names of the weights that a single layer holds. The others stay on the device.
        device: Where it runs.
        around_copies: Gives a context for moving a layer's weights.
    """
    with ExitStack() as stack, ExitStack() as one_layer:
        of_layers = {param for name, param in module.named_parameters() if name in private}
        stack.enter_context(_on_device(module, device, skipped=of_layers))

        def release(*_: object) -> None:
            with around_copies():
                one_layer.close()

        def fetch(layer: nn.Module, _: object) -> None:
            with around_copies():
                one_layer.enter_context(_on_device(layer, device))

        for layer in layers.values():
            stack.enter_context(layer.register_forward_pre_hook(fetch))
            stack.enter_context(layer.register_forward_hook(release, always_call=True))
        yield


@contextmanager
def _on_device(root: nn.Module, device: torch.device, skipped: Container[Tensor] = ()) -> Iterator[None]:
    made_up: dict[Tensor, nn.Parameter] = {}
    with ExitStack() as undo:
        for owner in root.modules():
            for name, param in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                if param in skipped:
                    continue
                if deferred.is_deferred(param):
                    if param not in made_up:
                        made_up[param] = _made_up(param, device)
                    undo.callback(setattr, owner, name, param)
                    setattr(owner, name, made_up[param])
                elif param.device.type != device.type:
                    undo.callback(setattr, param, "data", param.data)
                    param.data = param.data.to(device)
        yield


def _made_up(param: Tensor, device: torch.device) -> nn.Parameter:
    """Reading the real values would cost every rank a pass over all of the model's files."""
    shape = dtensor.local(param).shape
    pattern = (torch.arange(_PERIOD, device=device).square() % _PERIOD / _PERIOD - 0.5) / 10
    values = pattern.to(param.dtype).repeat(math.ceil(shape.numel() / _PERIOD))[: shape.numel()]
    return nn.Parameter(dtensor.from_local(values.view(shape), param), param.requires_grad)
