"""Loads a checkpoint's weights as its blocks evaluate them, and turns the module into the model to ship."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import RunningStage, TrainerFn
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.blocks.lora.adapter import save_adapter
from trainer.chain import Block, Split, conversion, deferred, resolve
from trainer.chain.checksums import checksums
from trainer.chain.distributed import dtensor
from trainer.chain.resolve import mesh_problems
from trainer.engine.block_arguments import blocks_from
from trainer.engine.checkpoint import deferred_state
from trainer.engine.lightning.packages import PYTORCH_LIGHTNING, package_of
from trainer.engine.strategy import ChainStrategy

Module = TypeVar("Module", bound=pl.LightningModule)


def export(
    module: Module,
    blocks: Iterable[Block],
    checkpoint: str | Path,
    *,
    live: bool = False,
    weights_only: bool = True,
    datamodule: pl.LightningDataModule | None = None,
    adapter: str | Path | None = None,
) -> Module:
    """Turns a newly built ``module`` into the trained model to ship, in one process and on the CPU.

    The blocks convert the module, and it takes the checkpoint's weights as evaluation would use them, such as
    their moving average. Then each block's ``export`` hook runs, for example to merge adapters.

    Args:
        module: The LightningModule, built as for training. It is changed in place.
        blocks: The blocks that it was trained with, in any order.
        checkpoint: A checkpoint file or a sharded checkpoint folder, from any number of ranks.
        live: Take the weights that the optimizer updated, even if a block kept an average.
        weights_only: As for ``torch.load``. False can run code that is in the checkpoint.
        datamodule: For a module whose ``setup`` or ``configure_model`` reads ``self.trainer.datamodule``.
        adapter: Under ``Lora``, a folder to which the adapter is written, in peft's format, before it is
            merged.

    Returns:
        ``module``, in eval mode, with no block running on it.

    Raises:
        Refused: If the checkpoint is damaged, or was written with blocks that convert the model otherwise.
    """
    strategy = EvaluationStrategy(blocks, world_size=1, live=live)
    trainer = import_module(package_of(module) or PYTORCH_LIGHTNING).Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    strategy.load_for_export(trainer, module, datamodule, checkpoint, weights_only)
    if adapter is not None:
        save_adapter(module, None, adapter, strategy.trained_with)
    strategy.finish_export(module)
    return module


class EvaluationStrategy(ChainStrategy):
    """Runs a trained model on any number of processes, and finds out whether its weights are an average.

    Args:
        blocks: The blocks that the model was trained with. Those whose mesh axes do not fit ``world_size``
            still convert and export the model, but do not start: the axes only split the work.
        world_size: The number of processes at hand.
        live: Evaluate the weights that the optimizer updated, even if a block kept an average.
        streams: For the export of a module with deferred weights. They then stay in their files, as do the
            blocks' averages, and no block that splits weights starts.
        **kwargs: As for ``ChainStrategy``.
    """

    def __init__(
        self, blocks: Iterable[Block], world_size: int, live: bool, streams: bool = False, **kwargs: Any
    ) -> None:
        self.trained_with = blocks_from(blocks)
        running = [block for block in self.trained_with if not (streams and block.splits() == Split.WEIGHTS)]
        super().__init__(_blocks_that_fit(running, world_size), **kwargs)
        self.live, self.streams = live, streams
        self.averaged = False
        """Whether a block put other weights in the module for the latest evaluation."""

    def convert_module(self) -> None:
        conversion.convert(self._module, self.trained_with, self.seed)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if self.streams and "chain" in checkpoint:
            checkpoint["chain"]["blocks"] = deferred_state.defer(checkpoint["chain"]["blocks"])
        return checkpoint

    @contextmanager
    def weights_to_evaluate(self) -> Iterator[None]:
        before = _checksums(self._module)
        with self.chain.evaluating(live=self.live):
            # Comparing the weights also finds a user's block that averages without declaring the trait.
            changed = _checksums(self._module) != before
            self.averaged = bool(self.world.all_reduce_numbers([changed], "max")[0])
            yield

    def finish_export(self, module: pl.LightningModule) -> None:
        """Calls the blocks' ``export`` hooks, after ``load_for_export``."""
        if self.streams:
            deferred.defer_all(module)
        with torch.no_grad():
            conversion.export(module, self.trained_with)

    def load_for_export(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        datamodule: pl.LightningDataModule | None,
        checkpoint: str | Path,
        weights_only: bool,
    ) -> None:
        """Leaves ``module`` converted, with the weights that evaluation uses and with no block running."""
        with self.restored(trainer, module, datamodule, checkpoint, weights_only):
            # The blocks put the live weights back as they close.
            chosen = {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors(module).items()}
        with torch.no_grad():
            for name, tensor in _tensors(module).items():
                if name in chosen:
                    # Not copy_, because a quantization observer's buffers can change shape.
                    tensor.data = chosen[name]

    @contextmanager
    def restored(
        self,
        trainer: pl.Trainer,
        module: pl.LightningModule,
        datamodule: pl.LightningDataModule | None,
        checkpoint: str | Path,
        weights_only: bool,
    ) -> Iterator[None]:
        """Inside, the chain runs, autograd is off, and ``module`` holds the weights to evaluate.

        A Trainer restores a model only to run a loop over batches. This needs no batches, and calls the hooks
        that can shape a model or choose its weights, in the order and with the stage of ``Trainer.predict``.
        """
        trainer.state.fn, trainer.state.stage = TrainerFn.PREDICTING, RunningStage.PREDICTING
        module.trainer = trainer
        self.connect(module)
        self.setup_environment()
        configured = module.configure_callbacks() or []
        callbacks = list(configured) if isinstance(configured, Iterable) else [configured]
        try:
            self._build(module, datamodule, callbacks)
            self._load(module, datamodule, callbacks, self.load_checkpoint(checkpoint, weights_only))
            self.setup(trainer)
            with torch.no_grad():
                module.on_predict_model_eval()
                self.begin_evaluation()
                # A module or a callback may put in an average of its own here.
                for callback in callbacks:
                    callback.on_predict_start(trainer, module)
                module.on_predict_start()
                yield
        finally:
            self.teardown()
            self.close()

    def _build(
        self,
        module: pl.LightningModule,
        datamodule: pl.LightningDataModule | None,
        callbacks: list[pl.Callback],
    ) -> None:
        trainer, stage = module.trainer, TrainerFn.PREDICTING
        trainer.datamodule = datamodule  # type: ignore[attr-defined]
        if datamodule is not None:
            datamodule.trainer = trainer
            datamodule.prepare_data()
        module.prepare_data()
        if datamodule is not None:
            datamodule.setup(stage=stage)
        for callback in callbacks:
            callback.setup(trainer, module, stage=stage)
        module.setup(stage=stage)
        with self.tensor_init_context(), self.precision_plugin.module_init_context():
            module.configure_model()

    def _load(
        self,
        module: pl.LightningModule,
        datamodule: pl.LightningDataModule | None,
        callbacks: list[pl.Callback],
        checkpoint: dict[str, Any],
    ) -> None:
        module.on_load_checkpoint(checkpoint)
        self.load_model_state_dict(checkpoint, strict=module.strict_loading)
        if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
            datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
        if "callbacks" in checkpoint:
            for callback in callbacks:
                callback.on_load_checkpoint(module.trainer, module, checkpoint)
                if state := checkpoint["callbacks"].get(callback.state_key):
                    callback.load_state_dict(state)


def _blocks_that_fit(blocks: Iterable[Block], world_size: int) -> list[Block]:
    """Leaves out the blocks that declare, or synchronize along, an axis that ``world_size`` ranks lack."""
    kept: list[Block] = []
    declaring_first = sorted(resolve(blocks).blocks, key=lambda block: not block.mesh_axes())
    for block in declaring_first:
        if not any(mesh_problems(resolve([*kept, block]), world_size)):
            kept.append(block)
    return kept


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's parameters and buffers by name, apart from those of lazy layers that never ran."""
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor for name, tensor in named if not is_lazy(tensor)}


def _checksums(module: nn.Module) -> list[object]:
    """Returns values that change when a tensor does. For a deferred one, that is its recipe."""
    dense = [dtensor.local(each) for each in _tensors(module).values() if each.layout == torch.strided]
    recipes = [tensor.snapshot().recipe for tensor in dense if isinstance(tensor, deferred.Deferred)]
    held = [tensor for tensor in dense if not deferred.is_deferred(tensor) and not tensor.is_meta]
    return [*recipes, *checksums(held).tolist()]
