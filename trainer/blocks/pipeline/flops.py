"""Counts the FLOPs of a forward pass."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class FlopCounter(TorchDispatchMode):
    """Sums torch's formulas for the operations that run inside.

    torch's own ``FlopCounterMode`` also hooks the gradient of every module's inputs. Without gradients that
    fails for a view of a weight, such as a slice of learned positions.
    """

    supports_higher_order_operators = True
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(getattr(func, "overloadpacket", None)):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result
