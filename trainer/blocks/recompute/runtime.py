"""Activation checkpointing of whole layers, through torch's non-reentrant checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from trainer.blocks._common.arguments import rebuild
from trainer.blocks._common.repeated_layers import is_composite, repeated_layers
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks._common.wrapping import ForwardWrapper, callable_layers
from trainer.blocks.recompute import Recompute, cudnn, rrelu
from trainer.blocks.recompute.inputs import KeptTensor
from trainer.blocks.recompute.layer_state import LayerProfile, Snapshot
from trainer.blocks.recompute.planner.heap import Heap
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.patterns import select_modules

# With less, every layer would pay the page faults for all of its activations.
_HEAP_SLACK_BYTES = 256 << 20


def chosen_modules(settings: Recompute, root: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules to checkpoint, by name."""
    if settings.checkpoints:
        return select_modules(root, settings.checkpoints, settings.key("checkpoints"))
    return repeated_layers(root)


class Recomputing(Runtime):
    """The runtime of ``recompute`` without a budget: it wraps the forward of each chosen layer."""

    def __init__(self, settings: Recompute, site: Site) -> None:
        self.site = site
        self.key = settings.key("checkpoints")
        layers = self._wrappable(chosen_modules(settings, site.module))
        if layers and not settings.checkpoints and not any(map(is_composite, layers.values())):
            site.say(
                f"recompute found only single layers, which saves little. Name larger ones in {self.key}."
            )
        if not layers:
            names = [name for name, _ in site.module.named_modules() if name]
            raise Refused(
                f"recompute found no repeated layers. Name the modules to checkpoint in {self.key}; "
                f"the model has: {', '.join(names[:8]) or 'none'}."
            )
        for name, layer in layers.items():
            refuse_lazy(settings.name, [*layer.named_parameters(name), *layer.named_buffers(name)])
        # Any layer may call a recurrent module, even one that is registered elsewhere in the model.
        rnn_dropout = cudnn.has_rnn_dropout(site.module, site.device)
        heap = Heap(0, enabled=site.device.type == "cpu", min_slack=_HEAP_SLACK_BYTES)
        self.wrappers = [
            _Checkpointed(layer, LayerProfile(name), site.device, rnn_dropout, heap).install()
            for name, layer in layers.items()
        ]
        self.checked = False

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if optimizers:
            cudnn.warn_of_benchmark(self.site, has_budget=False)

    def _wrappable(self, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
        """Returns the layers to wrap for ``modules``, and refuses TorchScript, whose forward is fixed."""
        for prefix, module in modules.items():
            layers = {prefix: module}
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                layers |= {f"{prefix}.{name}": member for name, member in module.named_children()}
            for name, layer in layers.items():
                if isinstance(layer, torch.jit.ScriptModule):
                    raise Refused(
                        f"recompute cannot wrap {name}, a TorchScript module. Name others in {self.key}."
                    )
        return callable_layers(modules)

    def assume_nothing_is_overwritten(self) -> None:
        """Skips the first step's precautionary copies, so that a dry run shows the memory of later steps."""
        for wrapper in self.wrappers:
            wrapper.profile.written_params = frozenset()
            wrapper.overwritten_inputs = set()

    def before_update(self, step: Step) -> None:
        if not self.checked and not any(wrapper.called for wrapper in self.wrappers):
            self.site.say(
                f"recompute has saved nothing so far: the first step did not call {self.wrappers[0].name} "
                f"or any other chosen module with gradients on. Check {self.key}."
            )
        self.checked = True

    def describe(self) -> str:
        names = [wrapper.name for wrapper in self.wrappers]
        shown = ", ".join(names) if len(names) <= 3 else f"{names[0]} ... {names[-1]}"
        return f"recomputes {len(names)} modules in backward: {shown}"

    def close(self) -> None:
        for wrapper in self.wrappers:
            wrapper.remove()


class _Checkpointed(ForwardWrapper):
    """Replaces one layer's forward, and runs it under torch's checkpoint."""

    runs_in_backward = True

    def __init__(
        self, module: nn.Module, profile: LayerProfile, device: torch.device, rnn_dropout: bool, heap: Heap
    ) -> None:
        super().__init__(module)
        self.heap = heap
        self.rnn_dropout = rnn_dropout
        self.name = profile.name
        self.profile = profile
        self.device = device
        self.called = False
        self.overwritten_inputs: set[int] | None = None
        """The positions of the tensor arguments that are changed in place before backward.

        It is None until a backward pass has shown them, and until then all are copied.
        """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        self.called = True
        if self.rnn_dropout:
            cudnn.restart_rnn_dropout(self.device)
        call = _Call(self, args, kwargs)
        # From this argument torch learns the device whose random state and autocast it must restore.
        on_device = torch.empty(0, device=self.device)
        return checkpoint(call, on_device, use_reentrant=False)


class _Call:
    """One call of a layer. torch runs it on the original arguments, and later on what was kept of them."""

    def __init__(self, layer: _Checkpointed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.layer = layer
        self.original_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = args, kwargs
        self.tensors: list[KeptTensor] = []
        modules = [layer.module]
        self.arguments = rebuild(self.original_arguments, Tensor, self._keep, modules)
        with torch.no_grad():
            self.snapshot = Snapshot(modules, layer.profile)

    def _keep(self, tensor: Tensor) -> KeptTensor:
        known = self.layer.overwritten_inputs
        may_change = known is None or len(self.tensors) in known
        copied = may_change and not isinstance(tensor, nn.Parameter)
        self.tensors.append(KeptTensor(tensor, copied))
        return self.tensors[-1]

    def __call__(self, _: Tensor) -> Any:
        # This returns what the backward pass of the following layer has freed.
        self.layer.heap.trim_if_grown()
        try:
            return self._recompute() if self.original_arguments is None else self._run_first_time()
        finally:
            # torch ends a recomputation early with an exception.
            self.layer.heap.trim_if_grown()

    def _run_first_time(self) -> Any:
        assert self.original_arguments is not None
        args, kwargs = self.original_arguments
        self.original_arguments = None
        output = self.layer.inner(*args, **kwargs)
        self.snapshot.drop_unchanged()
        return output

    def _recompute(self) -> Any:
        overwritten = {position for position, kept in enumerate(self.tensors) if kept.overwritten}
        if not all(self.tensors[position].copied for position in overwritten):
            raise RuntimeError(
                f"recompute: an input of {self.layer.name} was changed in place, which did not happen on the "
                "first step, so its value is lost. Make that operation out of place, or leave the module out "
                "of strategy.recompute.checkpoints."
            )
        self.layer.overwritten_inputs = overwritten | (self.layer.overwritten_inputs or set())
        args, kwargs = rebuild(self.arguments, KeptTensor, KeptTensor.restore, [])
        with self.snapshot.restored():
            if rrelu.triggered_recomputation():
                return rrelu.run_to_the_end(lambda: self.layer.inner(*args, **kwargs))
            return self.layer.inner(*args, **kwargs)
