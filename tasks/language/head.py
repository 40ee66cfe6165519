"""Computes a language model's loss from the input of its output head, so that the full logits never exist.

The model is called as usual, with its hooks and wrappers, but for that call its head only records its input.
What the model does after the head, such as soft-capping, is measured once beforehand.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..batches import IGNORED, call_options, logits_of
from ..models.gpt import GPT
from .chunked_loss import LogitTransform, LossOptions, linear_cross_entropy
from .probe_models import Unsupported, has_values, is_fake, sharing_weights, without_layers

# A chunk is this part of the batch, within bounds that keep the matrix products efficient and a chunk small.
_CHUNKS = 16
_FEWEST_ROWS = {"cpu": 64, "accelerator": 1024}
_MOST_LOGITS = {"cpu": 1 << 24, "accelerator": 1 << 27}
# Far beyond any soft cap.
_SATURATING = 2.0**20


def head_of(model: Any) -> nn.Module | None:
    """Returns the output head of the built-in GPT or of a transformers model, and None for other models."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


class ChunkedHead:
    """Computes the cross-entropy of a model that has been shown to end in its head and a known transform.

    Args:
        model: The built-in GPT or a transformers model. Its weights may be on the meta device.

    Raises:
        Unsupported: If the model's logits are anything else.
    """

    def __init__(self, model: nn.Module) -> None:
        head = head_of(model)
        self.vocabulary = vocabulary_of(model)
        if head is None or not self.vocabulary:
            raise Unsupported("it has no get_output_embeddings that returns a linear layer")
        # Wrappers that are installed later, for precision or compilation, leave the function as it is.
        self.has_own_forward = "forward" in vars(head)
        self.transform = _measure_transform(model)

    def loss(self, model: nn.Module, call: Callable[[], Any], targets: Tensor, count: int) -> Tensor:
        """Calls the model, and passes the tokens that have a target through its head.

        Args:
            model: The model, whose head may have been wrapped or replaced since it was checked.
            call: Calls the model.
            targets: A token or ``IGNORED`` for each position.
            count: The number of targets that are not ignored.

        Returns:
            The mean cross-entropy.
        """
        head: Any = head_of(model)
        with _forward_replaced(head, _Recorder()) as recorder:
            call()
        recorded = recorder.hidden
        if recorded is None or recorded.shape[:-1] != targets.shape:
            shape = None if recorded is None else tuple(recorded.shape)
            raise ValueError(
                f"task: the model gave its output head an input of shape {shape} for targets of shape "
                f"{tuple(targets.shape)}. A language model needs a target and a row of logits for each token."
            )
        kind = "cpu" if targets.is_cpu else "accelerator"
        rows = min(targets.numel() // _CHUNKS, _MOST_LOGITS[kind] // self.vocabulary)
        rows = max(rows, _FEWEST_ROWS[kind])
        hidden, targets = recorded.flatten(0, -2), targets.flatten()
        if count < len(targets):
            # Unlike nonzero, this does not wait for the device. With no target at all, one ignored row
            # still gives every weight a gradient.
            chosen = (targets == IGNORED).to(torch.uint8).argsort(stable=True)[: max(count, 1)]
            hidden, targets = hidden.index_select(0, chosen), targets[chosen]

        if (weights := self._linear_weights(head)) is not None:
            # Autocast, or a wrapper that turns it off for the head, decides the precision.
            with torch.no_grad():
                dtype = head.forward(hidden[None, :1]).dtype
            total = linear_cross_entropy(hidden, *weights, targets, LossOptions(rows, dtype, self.transform))
        else:
            total = self._recomputed_loss(head, hidden.split(rows), targets.split(rows))
        return total / (targets != IGNORED).sum().clamp(min=1)

    def _linear_weights(self, head: Any) -> tuple[Tensor, Tensor | None] | None:
        """The weight and the bias, if the head is one product with an ordinary matrix."""
        if type(head).forward is not nn.Linear.forward or self.has_own_forward:
            return None
        weight = head.weight
        return (weight, head.bias) if type(weight) in (Tensor, nn.Parameter) or is_fake(head) else None

    def _recomputed_loss(self, head: Any, hidden: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        """The summed loss for any head, such as one that is split or adapted. Backward calls it again."""

        def loss(chunk: Tensor, wanted: Tensor) -> Tensor:
            # The head's own hooks have run already.
            scores = self.transform(head.forward(chunk[None]).flatten(0, -2).float())
            return functional.cross_entropy(scores, wanted, ignore_index=IGNORED, reduction="sum")

        pairs = zip(hidden, targets, strict=True)
        return torch.stack([checkpoint(loss, *pair, use_reentrant=False) for pair in pairs]).sum()


def vocabulary_of(model: nn.Module) -> int:
    """Returns the number of logits that the model's head gives for a token, or 0 if that is unknown."""
    return getattr(head_of(model), "out_features", 0)


class _Recorder:
    """Stands in for the head's forward. It keeps the input, and returns one number in place of the logits."""

    hidden: Any = None

    def __call__(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.detach()[(slice(1),) * hidden.dim()].clone()


@contextmanager
def _forward_replaced(module: nn.Module, forward: Any) -> Iterator[Any]:
    previous = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield forward
    finally:
        del vars(module)["forward"]
        if previous is not None:
            vars(module)["forward"] = previous


def _measure_transform(model: nn.Module) -> LogitTransform:
    """Has the head return known values, and fits a scale and a cap to the logits that the model returns."""
    if is_fake(model) or (type(model).forward is GPT.forward and not has_values(model)):
        # Fake tensors serve only to estimate memory, which hardly depends on the transform.
        return LogitTransform()
    try:
        probe = sharing_weights(model) if has_values(model) else without_layers(model)
        given, returned = _logits_for_known_values(probe)
        small, saturated = returned[:2].tolist()
        scale = small / given[0].item()
        cap = None if math.isclose(saturated, scale * _SATURATING, rel_tol=1e-4) else saturated
        transform = LogitTransform(scale, cap)
        fits = returned.shape == given.shape and torch.allclose(transform(given), returned, 1e-5, 1e-6)
    except Exception as error:  # Models that need more than tokens fail in many ways.
        raise Unsupported(f"a trial call failed with {error!r}") from error
    if not fits:
        raise Unsupported("it changes its logits in another way than by a scale and a soft cap")
    return transform


def _logits_for_known_values(model: nn.Module) -> tuple[Tensor, Tensor]:
    """The values that the head was made to return for a token, and the logits that came of them."""
    device = next(model.parameters()).device
    given = torch.linspace(-60, 60, vocabulary_of(model), device=device)
    given[:2] = given.new_tensor([2.0**-10, _SATURATING])
    calls = []

    def forward(hidden: Tensor) -> Tensor:
        calls.append(hidden.shape[:-1])
        return given.repeat(*hidden.shape[:-1], 1)

    head = head_of(model)
    assert head is not None
    tokens = torch.ones(1, 1, dtype=torch.long, device=device)
    with _forward_replaced(head, forward), torch.no_grad(), torch.random.fork_rng(devices=[]):
        logits = logits_of(model, tokens, call_options(model))
    if calls != [tokens.shape]:
        raise ValueError("the head was not called once, on all tokens")
    return given, logits[0, -1].float()
