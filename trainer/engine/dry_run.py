"""Running ``training_step`` outside Lightning's loop, so that a block can look at it first."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from trainer.chain.accumulation import loss_of
from trainer.engine.lightning.internals import method_replaced


@contextmanager
def without_logging(module: pl.LightningModule) -> Iterator[None]:
    """Inside, ``self.log`` and ``self.log_dict`` do nothing."""
    with method_replaced(module, "log", _ignore), method_replaced(module, "log_dict", _ignore):
        yield


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def quiet_forward(
    module: pl.LightningModule, precision: Callable[[], AbstractContextManager[Any]], *rest: Any
) -> Callable[[Any], Tensor]:
    """Returns a function that gives a batch's loss. ``rest`` holds ``training_step``'s other arguments."""

    def forward(batch: Any) -> Any:
        with without_logging(module), precision():
            output = module.training_step(batch, *rest)
        return loss_of(output)

    return forward
