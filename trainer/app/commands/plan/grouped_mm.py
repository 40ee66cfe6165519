"""Lets a mixture of experts run on fake tensors in any dtype."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def fake_grouped_mm() -> Iterator[None]:
    """Inside, ``grouped_mm`` takes fake tensors of any dtype. The rule in torch takes only bf16."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("_grouped_mm", _empty_result, "Meta", allow_override=True)
        yield


def _empty_result(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    # If only one factor is a matrix, the groups lie side by side in the result, which is a matrix too.
    groups = () if left.ndim != right.ndim else (len(left if offs is None else offs),)
    return left.new_empty((*groups, left.size(-2), right.size(-1)), dtype=out_dtype)
