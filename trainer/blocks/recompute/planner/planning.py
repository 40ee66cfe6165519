"""From a model and Recompute's settings to a plan, or to the reason why there is none."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainer.blocks._common.repeated_layers import repeated_layers
from trainer.blocks._common.sizes import show_bytes
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks.recompute import Recompute
from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.plan import Plan, Planner
from trainer.blocks.recompute.planner.steps import Options
from trainer.blocks.recompute.planner.trace import Trace
from trainer.blocks.recompute.planner.tracing import COMPILED, trace_pass
from trainer.chain import Refused
from trainer.chain.patterns import select_modules

# Parts of torch's messages about what cannot run under saved-tensor hooks or ``autograd.grad``.
_OBSTACLES = {
    "use_reentrant=True": "it uses torch's reentrant checkpoint. Remove that, or pass it use_reentrant=False",
    "no rule registered for": "it uses a higher-order operator, as flex_attention is. Use checkpoints alone",
    COMPILED: "it calls a compiled function, which would run uncompiled. Use checkpoints alone",
    "saved tensor hooks": "it takes gradients with torch.func. Use torch.autograd.grad there",
}


class Planning:
    def __init__(self, module: nn.Module, settings: Recompute, device: torch.device) -> None:
        self.module, self.settings, self.device = module, settings, device
        self.key = settings.key("offload" if settings.offload and settings.budget is None else "budget")
        refuse_lazy(self.key, [*module.named_parameters(), *module.named_buffers()])
        if settings.offload == "host" and device.type != "cuda":
            raise Refused(
                f"{settings.key('offload')}=host needs CUDA: on a {device.type.upper()}, it would save "
                "nothing. Use disk."
            )
        for name, member in module.named_modules():
            if torch_internals.is_compiled(member) or isinstance(member, torch.jit.ScriptModule):
                raise Refused(
                    f"{self.key} acts on single operations, which compilation hides in "
                    f"{name or 'the task'}. Do not compile it, or use only {settings.key('checkpoints')}."
                )
        named = settings.checkpoints
        layers = (
            select_modules(module, named, settings.key("checkpoints")) if named else repeated_layers(module)
        )
        # A list is never called, so its members stand for it.
        names = [name for prefix, layer in layers.items() for name, _ in layer.named_modules(prefix=prefix)]
        self.options = Options(names, bool(named), settings.offload is not None)

    def on_fake_tensors(self, forward: Callable[[], Any], batch: Any = None) -> Trace | None:
        """None if the model cannot run on them."""
        try:
            return trace_pass(self.module, forward, self.device, real=False, batch=batch)
        except Exception as error:
            if any(isinstance(weight, torch_internals.FakeTensor) for weight in self.module.parameters()):
                raise Refused(
                    f"The model cannot run on fake tensors ({type(error).__name__}: {error}), so only a "
                    "real one can be planned."
                ) from error
            # A fault of the model's own shows again on real tensors, with its true traceback.
            return None

    def on_real_tensors(self, forward: Callable[[], Any], batch: Any = None) -> Trace:
        try:
            return trace_pass(self.module, forward, self.device, True, batch, self.settings.scratch)
        except RuntimeError as error:
            for sign, reason in _OBSTACLES.items():
                if sign in str(error):
                    raise Refused(f"{self.key} cannot plan this model, because {reason}.") from error
            raise

    def planner(self, trace: Trace) -> Planner:
        return Planner(trace, self.options, prefetches=self.settings.offload == "host")

    def refusal(self, lowest: Plan, basis: int, batch: str = "this model and batch") -> Refused:
        """``basis`` is the plain peak that a fractional budget refers to."""
        settings = self.settings
        fraction = math.ceil(1000 * (lowest.peak + 1) / basis) / 1000
        fixes = ["Raise it", "use smaller batches with gradient_merge"]
        if settings.checkpoints:
            fixes.append(f"empty {settings.key('checkpoints')}")
        if settings.offload is None:
            fixes.append(f"set {settings.key('offload')}")
        return Refused(
            f"{self.key}={settings.budget} cannot be met: the smallest budget for {batch} is "
            f"{show_bytes(lowest.peak)}, or {min(fraction, 1):g} of the plain peak of {show_bytes(basis)}. "
            f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
        )
