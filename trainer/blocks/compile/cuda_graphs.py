"""Support for CUDA graphs, whose results lie in memory that the next step overwrites."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainer.blocks._common.wrapping import wrappers_of
from trainer.blocks.compile import Compile, torch_internals
from trainer.chain import Refused, Site


def uses_cuda_graphs(settings: Compile, device: torch.device) -> bool:
    """Whether compiling with these settings on ``device`` records CUDA graphs."""
    return device.type == "cuda" and torch_internals.records_cuda_graphs(settings.backend, settings.mode)


class CudaGraphs:
    """Tells torch where each step begins, and copies the gradients that must outlive a step."""

    def __init__(self, settings: Compile, site: Site) -> None:
        self.settings = settings
        self.site = site
        self.copied: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """The gradients that are known to lie outside the graphs' memory."""

    def check_layers(self) -> None:
        """Refuses layers that another block runs again, or whose weights it moves in memory."""
        for name, module in self.site.module.named_modules():
            if module in self.site.layout.eager and self.site.layout.staged:
                reason = "a graph keeps one pass's activations, and pipeline overlaps several passes through"
            elif module in self.site.layout.eager:
                reason = "a graph needs weights at fixed addresses, and sharding frees and gathers those of"
            elif any(wrapper.runs_in_backward for wrapper in wrappers_of(module)):
                reason = "graphs replay in a fixed order and keep their memory, and recompute reruns"
            else:
                continue
            if self.settings.backend == "inductor":
                fix = f"Set {self.settings.key('mode')} to default or max-autotune-no-cudagraphs"
            else:
                fix = f"Choose another {self.settings.key('backend')}"
            raise Refused(f"compile cannot use CUDA graphs here: {reason} {name or 'the task'}. {fix}.")

    def run_step(self, run: Callable[[], Any]) -> Any:
        """Calls ``run`` as one step, and returns its result."""
        self._copy_gradients()
        # Otherwise torch takes each compiled call for a new step, and frees the previous call's output.
        torch.compiler.cudagraph_mark_step_begin()
        return run()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _copy_gradients(self) -> None:
        """Autograd uses a graph's output as ``.grad``, and gradient accumulation adds to it a step later."""
        grads = {
            param: param.grad
            for param in self.site.module.parameters()
            if param.grad is not None and not param.grad.is_sparse and param.grad not in self.copied
        }
        if grads:
            # One kernel for many tensors, where clone would launch one for each.
            for param, copy in zip(grads, torch._foreach_mul(list(grads.values()), 1), strict=True):
                param.grad = copy
                self.copied[copy] = True


def copy_outputs(output: Any) -> Any:
    """Returns a copy of a graph's output. A task may keep it beyond the step, as for an epoch's metrics."""
    return torch_internals.tree_map_only(Tensor, Tensor.clone, output)
