"""Small reaches into the Trainer."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, cast

import pytorch_lightning as pl
from pytorch_lightning.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.data_connector import _DataConnector
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.autograd import Variable
from torch.optim import Optimizer

from trainer.engine.lightning.host import host_of


def requested_precision() -> str | int | None:
    """The ``precision=`` of the Trainer that is being built.

    On a CPU Lightning turns ``16-mixed`` into bf16 before the strategy sees it, and keeps no record. So the
    constructor's own argument is the only source.
    """
    constructor, frame = inspect.unwrap(pl.Trainer.__init__).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not constructor:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["precision"]


def show_gradients(trainer: pl.Trainer, optimizer: Optimizer) -> None:
    """Calls the hooks that Lightning calls before a step, except its default clipping, which a block does."""
    module = trainer.lightning_module
    call._call_callback_hooks(trainer, "on_before_optimizer_step", optimizer)
    call._call_lightning_module_hook(trainer, "on_before_optimizer_step", optimizer)
    if clips_itself(module):
        call._call_lightning_module_hook(
            trainer,
            "configure_gradient_clipping",
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )


def clips_itself(module: pl.LightningModule) -> bool:
    return module.automatic_optimization and is_overridden("configure_gradient_clipping", module)


def is_accumulating(trainer: pl.Trainer) -> bool:
    """Whether more batches follow before the next update."""
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def once_gradients_are_computed(loss: Tensor, callback: Callable[[], None]) -> None:
    """Backward calls ``callback`` at its end, ahead of DDP's wait for the exchange, which is queued later."""
    loss.register_hook(lambda _: Variable._execution_engine.queue_callback(callback))


class _Loaders(_DataConnector):
    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        connector = self.trainer._accelerator_connector
        wanted = connector.use_distributed_sampler
        shard = wanted and self.trainer.world_size > 1

        def stock(loader: object) -> object:
            # Lightning takes any subclass of DDPStrategy for several processes.
            connector.use_distributed_sampler = shard
            try:
                return _DataConnector._prepare_dataloader(self, loader, shuffle, mode)
            finally:
                connector.use_distributed_sampler = wanted

        return host_of(self.trainer).prepare_loader(dataloader, mode, shard, stock)


def route_loaders_through_strategy(trainer: pl.Trainer) -> None:
    trainer._data_connector.__class__ = _Loaders


class SpawningStrategy(Protocol):
    """What ``ReturningLauncher`` needs from the strategy."""

    def before_spawning(self) -> None: ...

    def state_for_main_process(self) -> bytes: ...

    def load_state_from_rank(self, state: bytes) -> None: ...


class ReturningLauncher(_MultiProcessingLauncher):
    """Brings the blocks' state back from spawned or forked ranks, as Lightning does the weights."""

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: pl.Trainer | None = None, **kwargs: Any
    ) -> Any:
        if trainer is not None:
            cast(SpawningStrategy, trainer.strategy).before_spawning()
        return super().launch(function, *args, trainer=trainer, **kwargs)

    def get_extra_results(self, trainer: pl.Trainer) -> dict[str, Any]:
        state = cast(SpawningStrategy, trainer.strategy).state_for_main_process()
        return {**super().get_extra_results(trainer), "chain": state}

    def update_main_process_results(self, trainer: pl.Trainer, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)
        cast(SpawningStrategy, trainer.strategy).load_state_from_rank(extra["chain"])
