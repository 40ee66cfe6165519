"""A linear output layer and its cross-entropy, computed for a few rows at a time.

Each chunk's gradients are computed right after its loss, so the logits are neither kept nor computed twice.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import wrap_torch_function

from ..batches import IGNORED


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: a factor, and then ``cap * tanh(x / cap)``."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale


@dataclass(frozen=True)
class LossOptions:
    """How ``linear_cross_entropy`` computes."""

    rows: int
    """The number of rows in a chunk."""
    dtype: torch.dtype
    """The type of the matrix products. The softmax and all sums are in at least fp32."""
    transform: LogitTransform = LogitTransform()


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: LossOptions
) -> Tensor:
    """Returns the summed cross-entropy of ``options.transform(linear(hidden, weight, bias))``.

    Args:
        hidden: Of shape (rows, width).
        weight: Of shape (vocabulary, width).
        bias: Of shape (vocabulary,), or None.
        targets: A token for each row, or ``IGNORED``.
        options: The chunk size, the precision and so on.
    """
    if torch.is_grad_enabled():
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, options)
    return _loss_and_gradients(hidden, weight, bias, targets, options, (False, False, False))[0]


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: LossOptions
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.options = options
        loss, ctx.gradients = _loss_and_gradients(
            hidden, weight, bias, targets, options, ctx.needs_input_grad[:3]
        )
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, since the weight's is large. A second backward pass computes them anew.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            hidden, weight, bias, targets = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:3]
            gradients = _loss_and_gradients(hidden, weight, bias, targets, ctx.options, wanted)[1]
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: LossOptions,
    wanted: tuple[bool, ...],
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss, and its gradients for those of ``hidden``, ``weight`` and ``bias`` that are wanted."""
    wide = torch.promote_types(options.dtype, torch.float32)
    gradients = [
        tensor.new_zeros(tensor.shape, dtype=wide) if tensor is not None and want else None
        for tensor, want in zip((hidden, weight, bias), wanted, strict=True)
    ]
    of_hidden, of_weight, of_bias = gradients
    total = torch.zeros((), dtype=wide, device=hidden.device)
    weight = weight.to(options.dtype)
    bias = None if bias is None else bias.to(options.dtype)
    with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
        for start in range(0, len(hidden), options.rows):
            rows = slice(start, start + options.rows)
            inputs = hidden[rows].to(options.dtype)
            logits = torch.nn.functional.linear(inputs, weight, bias)
            # The length of a last, short chunk changes with each batch, which does not suit a compiler.
            loss_of = _full_chunk_ if len(logits) == options.rows else _cross_entropy_
            total += loss_of(logits, targets[rows], options, wide, any(wanted))
            if of_hidden is not None:
                of_hidden[rows] = logits @ weight
            if of_weight is not None and options.dtype == wide:
                of_weight.addmm_(logits.T, inputs)
            elif of_weight is not None:
                of_weight += logits.T @ inputs
            if of_bias is not None:
                of_bias += logits.sum(0, dtype=wide)
            del logits
    return total, gradients


def _cross_entropy_(
    logits: Tensor, targets: Tensor, options: LossOptions, wide: torch.dtype, differentiate: bool
) -> Tensor:
    """Returns a chunk's summed loss. With ``differentiate``, ``logits`` is overwritten by its gradient."""
    transform = options.transform
    counts = (targets != IGNORED)[:, None]
    columns = targets[:, None].where(counts, 0)
    scores = transform(logits.to(wide))
    log_probabilities = scores.log_softmax(-1)
    of_target = log_probabilities.gather(1, columns)
    loss = -of_target.where(counts, 0).sum()
    if not differentiate:
        return loss
    # The gradient of the scores is the softmax, less 1 at the target. That difference is taken before it is
    # rounded to 16 bits, which would lose it for a confident prediction.
    gradient = log_probabilities.exp_().scatter_(1, columns, of_target.expm1())
    if transform.cap is not None:
        gradient *= scores.div_(transform.cap).square_().neg_().add_(1)
    torch.mul(gradient, counts.to(wide) * transform.scale, out=logits)
    return loss


# torch function modes see this as one call, as they see torch's own losses, and may compile it.
_full_chunk_: Any = wrap_torch_function(lambda logits, *_: (logits,))(_cross_entropy_)
_full_chunk_.compilable = True
