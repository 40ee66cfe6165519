"""Running ``training_step`` outside Lightning's loop, so that a block can look at it first."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytorch_lightning as pl
from torch import Tensor


@contextmanager
def without_logging(module: pl.LightningModule) -> Iterator[None]:
    """Inside, ``self.log`` and ``self.log_dict`` do nothing."""
    attributes = vars(module)
    before: dict[str, Any] = {name: attributes[name] for name in ("log", "log_dict") if name in attributes}
    attributes.update(log=_ignore, log_dict=_ignore)
    try:
        yield
    finally:
        del attributes["log"], attributes["log_dict"]
        attributes.update(before)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def quiet_forward(
    module: pl.LightningModule, precision: Callable[[], AbstractContextManager[Any]], *rest: Any
) -> Callable[[Any], Tensor]:
    """Returns a function that gives a batch's loss. ``rest`` holds ``training_step``'s other arguments."""

    def forward(batch: Any) -> Any:
        with without_logging(module), precision():
            output = module.training_step(batch, *rest)
        return output["loss"] if isinstance(output, Mapping) else output

    return forward
