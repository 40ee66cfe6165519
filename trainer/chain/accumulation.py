"""Weights the batches of one update, over gradient accumulation and over the data-parallel ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import Refused
from trainer.chain.optimizers import dense_values


class AccumulationWindow:
    """Makes the accumulated gradient Σwg / Σw, from losses that Lightning has divided by k batches.

    The total weight is not known until the last batch. So earlier batches are weighted relative to the first
    one, which keeps fp16 gradients at their usual size, and their gradients are corrected before the last
    backward pass, in which DDP all-reduces them.

    Args:
        ranks: The ranks that make each update together.
        average: Whether the batches' gradients are averaged, or else summed.
        reduces_in_backward: Whether every backward pass averages over the ranks, as under FSDP. All ranks
            must then weight relative to the same number.
        ranks_may_skip: Whether a rank may have no batch, and so cannot tell if the others' have weights.
    """

    def __init__(
        self, ranks: Ranks, average: bool, reduces_in_backward: bool = False, ranks_may_skip: bool = False
    ) -> None:
        self._ranks, self._average = ranks, average
        self._reduces_in_backward, self._ranks_may_skip = reduces_in_backward, ranks_may_skip
        self.correction = 1.0
        """What the latest ``close`` multiplied the earlier batches' gradients by."""
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self._total = 0.0
        self.unit = 0.0
        """The weight whose batch gets the factor 1, until the window closes."""
        self._weighted = False

    def add(self, weight: float | None, share: float) -> float:
        """Counts a batch, and returns its weight.

        Args:
            weight: The one that ``training_step`` returned, if any.
            share: The size of this rank's batch relative to the mean over the ranks. It differs from 1 only
                where an epoch's last samples divide unevenly, and is 0 for a batch that is only padding.
        """
        if weight is None:
            own = share
            self._total += 1.0
        else:
            own = weight if share > 0 else 0.0
            self._total += own
            self._weighted = True
        self.count += 1
        self.choose_unit(own)
        return own

    def choose_unit(self, weight: float) -> None:
        """Makes a batch of this ``weight`` the one that others are weighted relative to, if none is yet."""
        if not self.unit:
            self.unit = (
                self._ranks.all_reduce_numbers([weight], "max")[0] if self._reduces_in_backward else weight
            )

    def early_factor(self, weight: float) -> float:
        """The factor for the loss of a batch that is not the window's last."""
        return weight / self.unit if weight else 0.0

    def close(self, weight: float, k: int, params: Iterable[Tensor]) -> float:
        """Corrects the gradients of ``params`` so far, and returns the factor for the last batch's loss."""
        total, count = self._total, float(self.count)
        if self._weighted or self._ranks_may_skip:
            total, count = (
                value / self._ranks.size for value in self._ranks.all_reduce_numbers([total, count])
            )
        divisor = total if self._average or not total else total / count
        self.correction = self.unit * k / divisor if divisor else 1.0
        if k > 1 and self.correction != 1.0 and (grads := dense_values(params)):
            torch._foreach_mul_(grads, self.correction)
        self.reset()
        return weight * k / divisor if divisor else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "total": self._total, "unit": self.unit, "weighted": self._weighted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self._total = state["count"], state["total"]
        self.unit, self._weighted = state["unit"], state["weighted"]


def loss_of(output: Any) -> Any:
    """Returns the loss in what ``training_step`` returned, or None if that is None."""
    return output["loss"] if isinstance(output, Mapping) else output


def weight_of(output: Any, strict: bool = True) -> float | None:
    """Returns the ``weight`` in what ``training_step`` returned, if there is one.

    Raises:
        Refused: If ``strict`` and it is not one number, zero or more. Otherwise it counts as absent.
    """
    if not isinstance(output, Mapping) or output.get("weight") is None:
        return None
    given = output["weight"]
    try:
        weight = float(given.detach() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError):
        weight = -1.0
    if not 0 <= weight < float("inf"):
        if not strict:
            return None
        raise Refused(
            f"training_step returned weight={given!r}, but a batch's weight is one number, zero "
            "or more, such as its token count. Fix it, use another key, or pass batch_weights=False to "
            "ChainStrategy."
        )
    return weight
