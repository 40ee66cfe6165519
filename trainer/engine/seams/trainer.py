"""Small reaches into the Trainer."""

import inspect
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer
from pytorch_lightning.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector
from pytorch_lightning.trainer.connectors.data_connector import _DataConnector
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.autograd import Variable
from torch.optim import Optimizer


def requested_precision() -> str | int | None:
    """The ``precision=`` of the Trainer that is being built.

    On a CPU Lightning turns ``16-mixed`` into bf16 and keeps no record, so the call is the only source.
    """
    return _locals_of(_AcceleratorConnector.__init__).get("precision")


def _locals_of(caller: Callable[..., Any]) -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not caller.__code__:
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)


def hooks_follow(trainer: pl.Trainer) -> bool:
    """Inside a callback's hook at the end of a batch, validation or epoch: whether others have yet to run."""
    found = _locals_of(call._call_callback_hooks)
    name, monitoring = found.get("hook_name"), found.get("monitoring_callbacks")
    if name not in ("on_train_batch_end", "on_validation_end", "on_train_epoch_end"):
        return False
    callbacks = found["callbacks"]
    later = callbacks[[id(callback) for callback in callbacks].index(id(found["callback"])) + 1 :]
    if monitoring is False:
        later += [callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping)]  # type: ignore[attr-defined]
    return (not monitoring and is_overridden(name, trainer.lightning_module)) or any(
        is_overridden(name, callback, pl.Callback)
        for callback in later
        if not isinstance(callback, Checkpoint | ProgressBar | Timer)
    )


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
        strategy: Any = self.trainer.strategy
        connector = self.trainer._accelerator_connector
        wanted = connector.use_distributed_sampler
        shard = wanted and strategy.world_size > 1

        def stock(loader: object) -> object:
            # Lightning takes any subclass of DDPStrategy for several processes.
            connector.use_distributed_sampler = shard
            try:
                return _DataConnector._prepare_dataloader(self, loader, shuffle, mode)
            finally:
                connector.use_distributed_sampler = wanted

        return strategy.prepare_loader(dataloader, mode, shard, stock)


def route_loaders_through_strategy(trainer: pl.Trainer) -> None:
    trainer._data_connector.__class__ = _Loaders


class ReturningLauncher(_MultiProcessingLauncher):
    """Brings the blocks' state back from spawned or forked ranks, as Lightning does the weights."""

    def get_extra_results(self, trainer: pl.Trainer) -> dict[str, Any]:
        strategy: Any = trainer.strategy
        return {**super().get_extra_results(trainer), "chain": strategy.carried.to_bytes()}

    def update_main_process_results(self, trainer: pl.Trainer, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)
        strategy: Any = trainer.strategy
        strategy.carried.load_bytes(extra["chain"])
