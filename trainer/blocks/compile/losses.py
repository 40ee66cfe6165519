"""Compiles the loss functions that a training step calls, without tracing the step itself.

A step logs, counts and branches, which would break or multiply its graphs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.blocks.compile import torch_internals
from trainer.chain import Site

_ON_CLASSES = frozenset({functional.cross_entropy, functional.nll_loss})
_LOSSES = _ON_CLASSES | {
    functional.binary_cross_entropy_with_logits,
    functional.kl_div,
    functional.l1_loss,
    functional.mse_loss,
}
# All of a step's losses share one limit.
_MOST_GRAPHS = 256
_IGNORED = -100


def _loss(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class CompiledLosses(TorchFunctionMode):
    """While it is entered, torch's losses run compiled, and so do functions that are marked ``compilable``.

    Whether a call is compiled depends only on that call and its step, so a resumed run decides alike.
    """

    def __init__(self, backend: Callable[..., Any], dynamic: bool, site: Site) -> None:
        super().__init__()
        self.compiled = torch.compile(_loss, backend=backend, dynamic=dynamic)
        self.site = site
        self.output_sizes: set[int] = set()
        """The sizes of the tensors that compiled modules have returned in this step."""
        self.has_failed = False

    def __enter__(self) -> "CompiledLosses":
        self.output_sizes = set()
        return super().__enter__()

    def note_output(self, output: Any) -> None:
        """Receives what a compiled module has returned."""
        leaves = [output] if isinstance(output, Tensor) else torch_internals.tree_leaves(output)
        self.output_sizes.update(leaf.numel() for leaf in leaves if type(leaf) is Tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._takes(func, args, kwargs):
            return func(*args, **kwargs)
        try:
            with torch_internals.settings(_MOST_GRAPHS, self.site.device):
                return self.compiled(getattr(func, "__wrapped__", func), args, kwargs)
        except Exception as error:
            if not torch_internals.is_from_compiler(error):
                raise
            cause = torch_internals.cause_of(error)
        # If the arguments are at fault, this raises torch's own error.
        result = func(*args, **kwargs)
        self.has_failed = True
        self.site.say(f"compile: the backend failed on the loss, which runs uncompiled from now on: {cause}")
        return result

    def _takes(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        is_marked = getattr(func, "compilable", False) is True
        if not (is_marked or func in _LOSSES) or self.has_failed:
            return False
        scores, targets = args[:2]
        # A subclass or another mode may have its own version of the loss. A checkpoint would recompute it
        # outside the step, and so uncompiled.
        if type(scores) is not Tensor or type(targets) is not Tensor or torch_internals.is_intercepted():
            return False
        if not is_marked:
            # A selection of the model's outputs, or a scheduled label smoothing, would need a graph a batch.
            if scores.numel() not in self.output_sizes or kwargs.get("label_smoothing"):
                return False
            if not (scores.requires_grad and torch.is_grad_enabled()):
                return False
        if targets.shape == scores.shape:
            return True
        on_classes = (is_marked or func in _ON_CLASSES) and targets.dtype == torch.int64 and scores.dim() > 1
        return on_classes and _are_classes(targets, scores.shape[1], kwargs.get("ignore_index", _IGNORED))


def _are_classes(targets: Tensor, count: int, ignored: int) -> bool:
    """On a CPU, torch's own kernel names a target that is out of range, and a compiled one may abort."""
    return not targets.is_cpu or bool(((targets == ignored) | ((targets >= 0) & (targets < count))).all())
