"""Connects the block's settings to tracing and planning, and explains why a model cannot be planned."""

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
from trainer.blocks.recompute.planner.moves import Options
from trainer.blocks.recompute.planner.plan import Plan, Planner
from trainer.blocks.recompute.planner.recorder import CompiledFunctionError
from trainer.blocks.recompute.planner.trace import Trace
from trainer.blocks.recompute.planner.tracing import trace_pass
from trainer.chain import Refused
from trainer.chain.patterns import select_modules

# Parts of torch's messages about what cannot run under saved-tensor hooks or ``autograd.grad``.
# torch raises all of these as a plain RuntimeError, so only the text tells them apart.
_UNSUPPORTED = {
    "use_reentrant=True": "it uses torch's reentrant checkpoint. Remove that, or pass it use_reentrant=False",
    "no rule registered for": "it uses a higher-order operator, as flex_attention is. Use checkpoints alone",
    "saved tensor hooks": "it takes gradients with torch.func. Use torch.autograd.grad there",
}


class Planning:
    """Traces passes of ``module``, and makes planners for them under ``settings``.

    Raises:
        Refused: If the model is lazy, compiled or scripted, or the device cannot offload as asked.
    """

    def __init__(self, module: nn.Module, settings: Recompute, device: torch.device) -> None:
        self.module = module
        self.settings = settings
        self.device = device
        self.key = settings.key("offload" if settings.offload and settings.budget is None else "budget")
        """The config key to name in messages."""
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
        if settings.checkpoints:
            layers = select_modules(module, settings.checkpoints, settings.key("checkpoints"))
        else:
            layers = repeated_layers(module)
        # A ModuleList is never called itself, so the names of its members are needed too.
        names = [name for prefix, layer in layers.items() for name, _ in layer.named_modules(prefix=prefix)]
        self.options = Options(names, bool(settings.checkpoints), settings.offload is not None)

    def on_fake_tensors(self, forward: Callable[[], Any], batch: Any = None) -> Trace | None:
        """Returns the trace of ``forward`` on fake tensors, or None if only real ones will do.

        Raises:
            Refused: If it fails and the model has no real weights.
        """
        try:
            return trace_pass(self.module, forward, self.device, real=False, batch=batch)
        except Exception as error:
            if any(isinstance(weight, torch_internals.FakeTensor) for weight in self.module.parameters()):
                raise Refused(
                    f"The model cannot run on fake tensors ({type(error).__name__}: {error}), so only a "
                    "real one can be planned."
                ) from error
            # An error in the model itself is raised again on real tensors, with its true traceback.
            return None

    def on_real_tensors(self, forward: Callable[[], Any], batch: Any = None) -> Trace:
        """Returns the trace of ``forward`` on real tensors, with the activations kept on disk.

        Raises:
            Refused: If the model uses a feature of torch that cannot be traced.
        """
        try:
            return trace_pass(self.module, forward, self.device, True, batch, self.settings.scratch)
        except CompiledFunctionError as error:
            raise Refused(
                f"{self.key} cannot plan this model, because it calls a compiled function, which would run "
                "uncompiled. Use checkpoints alone."
            ) from error
        except RuntimeError as error:
            for phrase, reason in _UNSUPPORTED.items():
                if phrase in str(error):
                    raise Refused(f"{self.key} cannot plan this model, because {reason}.") from error
            raise

    def planner(self, trace: Trace) -> Planner:
        """Returns the planner for ``trace``."""
        return Planner(trace, self.options, prefetches=self.settings.offload == "host")

    def refusal(self, lowest: Plan, plain_peak: int, batch: str = "this model and batch") -> Refused:
        """Returns the error for a budget that cannot be met.

        Args:
            lowest: The plan with the lowest peak that was found.
            plain_peak: The peak that a fractional budget refers to.
            batch: The words for what was planned.
        """
        settings = self.settings
        fraction = math.ceil(1000 * (lowest.peak + 1) / plain_peak) / 1000
        fixes = ["Raise it", "use smaller batches with gradient_merge"]
        if settings.checkpoints:
            fixes.append(f"empty {settings.key('checkpoints')}")
        if settings.offload is None:
            fixes.append(f"set {settings.key('offload')}")
        return Refused(
            f"{self.key}={settings.budget} cannot be met: the smallest budget for {batch} is "
            f"{show_bytes(lowest.peak)}, or {min(fraction, 1):g} of the plain peak of "
            f"{show_bytes(plain_peak)}. "
            f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
        )
