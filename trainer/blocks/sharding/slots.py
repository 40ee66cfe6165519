"""Checks that no hook has replaced or added a parameter, which ``fully_shard`` would silently ignore."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from trainer.blocks.sharding import torch_internals
from trainer.chain import Refused


class Slots:
    """Records which parameter each module holds under each attribute name.

    ``fully_shard`` puts its own tensors in a module before each call, whatever the module held.

    Args:
        root: The sharded module, as it is between steps.
    """

    def __init__(self, root: nn.Module) -> None:
        self.names: dict[Tensor, str] = {param: name for name, param in root.named_parameters()}
        self.modules = list(root.modules())
        # Modules cannot be the keys, because the hash of a torchmetrics Metric changes with its state.
        self._expected: dict[int, dict[str, Tensor]] = {
            id(owner): dict(owner.named_parameters(recurse=False, remove_duplicate=False))
            for owner in self.modules
        }
        self.sharded_of: dict[Tensor, Tensor] = {}
        """For each tensor that a pass computes with, the DTensor that the module holds between steps."""

    def expected(self, owner: nn.Module) -> dict[str, Tensor]:
        """Returns the parameters that ``owner`` holds between steps, by attribute name."""
        return self._expected[id(owner)]

    def check(self, owners: Iterable[nn.Module]) -> None:
        """Refuses if one of ``owners`` no longer holds its parameters."""
        for owner in owners:
            table = torch_internals.parameter_table(owner)
            for name, weight in self.expected(owner).items():
                # This bypasses the table's own methods, which would all-gather the weight.
                held: Any = dict.get(table, name) if isinstance(table, dict) else table[name]
                if self.sharded_of.get(held, held) is not weight:
                    raise Refused(
                        f"{self.names[weight]} was replaced or removed during the run, which sharding at "
                        "stages 2 and 3 cannot follow. Write the new values with .data.copy_(), change the "
                        "module before the run starts, or use stage 1."
                    )

    def check_all(self) -> None:
        """Runs ``check`` on every module."""
        self.check(self.modules)

    def refuse_gradients(self, weights: Iterable[Tensor]) -> None:
        """Refuses a gradient at the end of a forward pass, because the next zero_grad would miss it."""
        for weight in weights:
            if weight.grad is not None:
                raise Refused(
                    f"The step left a gradient on {self.names[self.sharded_of[weight]]}, by assigning it or "
                    "by calling backward, which sharding at stages 2 and 3 would add to the batch's. Call "
                    "zero_grad on the module before the step returns, change gradients in on_after_backward, "
                    "or use stage 1."
                )

    def refuse_new(self, params: Mapping[str, Tensor]) -> None:
        """Refuses parameters that the module did not have when it was sharded."""
        if any(param not in self.names for param in params.values()):
            raise Refused(
                "The optimizer holds a parameter that was made during the run, whose gradients sharding at "
                "stages 2 and 3 would not average. Build it with the model, frozen if need be."
            )
