"""Small extensions of the Trainer, and access to what it does not make public."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import pytorch_lightning as pl
from pytorch_lightning.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.data_connector import _DataConnector
from pytorch_lightning.trainer.states import RunningStage
from torch import Tensor
from torch.autograd import Variable
from torch.optim import Optimizer
from torchmetrics import Metric

from trainer.engine.lightning.packages import extend, in_either, is_overridden
from trainer.engine.lightning.protocols import loop_strategy

C = TypeVar("C")
_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


def callbacks_of(trainer: pl.Trainer, kind: type[C]) -> list[C]:
    """Returns the Trainer's callbacks of class ``kind``, in order."""
    return [callback for callback in trainer.callbacks if isinstance(callback, in_either(kind))]  # type: ignore[attr-defined]


def skip_unused_hooks(callback: pl.Callback) -> None:
    """Spares each step Lightning's calls of the hooks that ``callback`` does not define.

    Each call enters the profiler, which shows in a short step. Lightning skips a hook that is None.
    """
    for hook in _STEP_HOOKS:
        if not is_overridden(hook, callback):
            setattr(callback, hook, None)


@contextmanager
def method_replaced(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces a method of one object for the duration."""
    attributes = vars(owner)
    previous = attributes.get(name)
    attributes[name] = replacement
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous


@contextmanager
def method_disabled(owners: Iterable[object], name: str) -> Iterator[None]:
    """Makes a method of each of ``owners`` do nothing for the duration."""
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(method_replaced(owner, name, lambda *args, **kwargs: None))
        yield


def call_before_optimizer_step_hooks(trainer: pl.Trainer, optimizer: Optimizer) -> None:
    """Calls the user's hooks that precede an optimizer step. Lightning's own clipping is left to a block."""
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
    """Whether ``module`` clips gradients in a ``configure_gradient_clipping`` of its own."""
    return module.automatic_optimization and is_overridden("configure_gradient_clipping", module)


def is_accumulating(trainer: pl.Trainer) -> bool:
    """Whether more batches follow before the next update."""
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def validates_by_time(trainer: pl.Trainer) -> bool:
    """Whether ``val_check_interval`` was given as a duration."""
    return trainer._val_check_time_interval is not None  # type: ignore[attr-defined]


def was_interrupted(module: pl.LightningModule) -> bool:
    """Whether the Trainer call has failed. A process that spawns the ranks never attaches its module."""
    return module._trainer is None or module._trainer.interrupted


def data_of(module: pl.LightningModule) -> object:
    """Returns the data of the Trainer's call, which takes the other package's data module for a loader."""
    trainer = module._trainer
    if trainer is None:
        return None
    loop = trainer._active_loop
    loaders = None if loop is None else loop._data_source.instance
    return loaders if trainer.datamodule is None else trainer.datamodule  # type: ignore[attr-defined]


def signal_environment(trainer: pl.Trainer) -> object:
    """Returns the cluster environment for which Lightning installs signal handlers, also on one device."""
    return trainer._accelerator_connector.cluster_environment


def once_gradients_are_computed(loss: Tensor, callback: Callable[[], None]) -> None:
    """Has the backward pass call ``callback`` at its end, before DDP waits for its all-reduce."""
    loss.register_hook(lambda _: Variable._execution_engine.queue_callback(callback))


def latest_value(metric: Metric) -> Any:
    """Returns what the latest call of ``metric`` gave, which Lightning logs as the step's value."""
    return metric._forward_cache


def set_latest_value(metric: Metric, value: Any) -> None:
    """Makes Lightning log ``value`` as the step's value of ``metric``."""
    metric._forward_cache = value


def request_train_dataloader(trainer: pl.Trainer) -> Any:
    """Returns the training data as the user gives it, before the fit loop has asked for it."""
    return trainer.fit_loop._data_source.dataloader()


def prepare_batch(trainer: pl.Trainer, batch: Any) -> Any:
    """Returns a loader's batch as ``training_step`` would receive it: on the device, after any hooks."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)


class _StrategyDataConnector(_DataConnector):
    """Lets the strategy prepare each loader, and offers it Lightning's own preparation as a function."""

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        shard = self.trainer._accelerator_connector.use_distributed_sampler and self.trainer.world_size > 1
        stock = partial(super()._prepare_dataloader, shuffle=shuffle, mode=mode)
        return loop_strategy(self.trainer).prepare_loader(dataloader, mode, shard, stock)


def prepare_loaders_with_strategy(trainer: pl.Trainer) -> None:
    """Makes the Trainer pass every loader through the strategy's ``prepare_loader``."""
    extend(trainer._data_connector, _StrategyDataConnector)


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
