"""The loss with which a transformers mixture of experts spreads its tokens evenly over the experts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def router_loss_coefficient(model: Any) -> float:
    """Returns the factor of the model's router loss. Raises ValueError if there is no such loss to add."""
    owners = [model]
    if hasattr(getattr(model, "config", None), "get_text_config"):
        owners.append(model.config.get_text_config())
    found = [
        getattr(owner, name, None) for owner in owners for name in ("router_aux_loss_coef", "aux_loss_coef")
    ]
    coefficient = next((value for value in found if value is not None), None)
    if coefficient is None:
        raise ValueError(
            f"task.aux_loss: {type(model).__name__} has no router loss. It is for transformers' mixtures of "
            "experts that have one, such as Mixtral. Set task.aux_loss=false."
        )
    if coefficient == 0:
        raise ValueError(
            "task.aux_loss: the model's coefficient for its router loss is 0, so nothing would be added. Set "
            "one, as with +model.config.router_aux_loss_coef=0.01, or set task.aux_loss=false."
        )
    return float(coefficient)


class WithRouterLoss:
    """A call of a model, which returns the logits and leaves the router loss in ``loss``.

    Args:
        model: A transformers mixture of experts.
        inputs: Token ids, or a mapping of the model's keyword arguments.
        options: More keyword arguments.
    """

    loss: Tensor

    def __init__(self, model: nn.Module, inputs: Any, options: dict[str, Any]) -> None:
        self.model = model
        self.arguments = {**options, **(inputs if isinstance(inputs, Mapping) else {"input_ids": inputs})}

    def __call__(self) -> Tensor:
        output = self.model(**{**self.arguments, "output_router_logits": True})
        if not isinstance(getattr(output, "aux_loss", None), Tensor):
            raise ValueError(
                f"task.aux_loss: {type(self.model).__name__} gave no router loss. Set task.aux_loss=false."
            )
        self.loss = output.aux_loss
        return output.logits
