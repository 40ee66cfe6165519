"""Weighs the batches of one update, over a merge window and over ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainer.chain.distributed.group import Ranks
from trainer.chain.optimizers import dense_values


class AccumulationWindow:
    """Makes the accumulated gradient Σwg / Σw, given losses that come divided by the nominal count k.

    Early batches are weighed against the first one, so that fp16 gradients keep their size. The total is
    known before the last backward pass, which is when DDP exchanges; the correction is made then.
    """

    def __init__(self, ranks: Ranks, average: bool, mixed: bool = False, skips: bool = False) -> None:
        """``mixed``: every backward pass averages over ranks, so all must weigh against the same unit.

        ``skips``: a rank may count no batch, and so cannot tell whether the others' have weights.
        """
        self._skips = skips
        self.correction = 1.0
        """What the latest ``close`` multiplied the earlier batches' gradients by."""
        self._ranks, self._average, self._mixed = ranks, average, mixed
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self._total = 0.0
        self._unit = 0.0
        self._weighted = False

    def add(self, weight: float | None, share: float) -> float:
        """Counts a batch and returns its weight.

        ``weight`` is the task's, if it gives one. ``share`` is the size of this rank's batch against the
        mean over ranks, which differs from 1 only where an epoch's last samples divide unevenly.
        """
        self._weighted |= weight is not None
        own = share if weight is None else weight * (share > 0)
        self.count += 1
        self._total += 1.0 if weight is None else own
        self._unit = self._unit or (self._ranks.all_reduce_numbers([own], "max")[0] if self._mixed else own)
        return own

    def early_factor(self, weight: float) -> float:
        return weight / self._unit if weight else 0.0

    def close(self, weight: float, k: int, params: Iterable[Tensor]) -> float:
        """Corrects the gradients so far, and returns the factor for the last batch's loss."""
        total, count = self._total, float(self.count)
        if self._weighted or self._skips:
            total, count = (
                value / self._ranks.size for value in self._ranks.all_reduce_numbers([total, count])
            )
        divisor = total if self._average or not total else total / count
        self.correction = earlier = self._unit * k / divisor if divisor else 1.0
        if k > 1 and earlier != 1.0 and (grads := dense_values(params)):
            torch._foreach_mul_(grads, earlier)
        self.reset()
        return weight * k / divisor if divisor else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "total": self._total, "unit": self._unit, "weighted": self._weighted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self._total = state["count"], state["total"]
        self._unit, self._weighted = state["unit"], state["weighted"]
