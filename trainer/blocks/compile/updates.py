"""Compiles the formulas that other blocks give to ``Site.kernels``."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.blocks.compile import torch_internals
from trainer.chain import Site
from trainer.chain.kernels import Formula

# A formula needs another graph only for other dtypes, and for shards too short or too long for the usual one.
_MOST_GRAPHS = 256
_EXAMPLE_VALUES = {"cpu": 1 << 16, "cuda": 1 << 22}


class UpdateCompiler:
    """Compiles each formula once, for tensors of any length.

    The compiler tunes a kernel, and with it the order of its sums, to the first tensors that it sees. Those
    are examples of a fixed length here, so that a resumed run gets the same kernels whatever it steps first.
    """

    def __init__(self, backend: Callable[..., Any], site: Site) -> None:
        self.backend, self.site = backend, site
        self.kernels: dict[Hashable, Formula] = {}

    def __call__(self, formula: Formula, tensors: Sequence[Tensor], coefficients: Sequence[Tensor]) -> Any:
        key = formula, tensors[0].device, *(tensor.dtype for tensor in tensors)
        if key not in self.kernels:
            self.kernels[key] = self._compile(formula, tensors, coefficients)
        return self.kernels[key](*tensors, *coefficients)

    def _compile(self, formula: Formula, like: Sequence[Tensor], coefficients: Sequence[Tensor]) -> Formula:
        examples = [tensor.new_zeros(_EXAMPLE_VALUES[tensor.device.type]) for tensor in like]
        for example in examples:
            torch_internals.mark_length_dynamic(example)
        compiled = torch.compile(formula, backend=self.backend, dynamic=False)
        try:
            with torch_internals.settings(_MOST_GRAPHS, self.site.device):
                compiled(*examples, *coefficients)
        except Exception as error:
            if not torch_internals.is_failure_to_compile(error):
                raise
            # Some weights may have been stepped already, so it is too late to refuse the run.
            self.site.say(
                f"compile: the backend failed on {formula.__module__}.{formula.__name__}, so that part of "
                f"the update runs uncompiled: {torch_internals.cause_of(error)}"
            )
            return formula
        return compiled
