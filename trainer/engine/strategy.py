"""The Lightning strategy that runs a chain of blocks."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import RunningStage, TrainerFn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainer.chain import Block, Pace, Refused, Site, Split, conversion, resolve
from trainer.chain.asynchronous.exchange import AsyncChain
from trainer.chain.chain import Chain
from trainer.chain.optimizer_modes import OptimizerModes
from trainer.chain.seeds import SharedGenerators
from trainer.engine.block_arguments import blocks_from
from trainer.engine.chain_lifetime import ChainLifetime
from trainer.engine.checkpoint import contents, hyperparameters
from trainer.engine.checkpoint.sharded.load import by_name, with_placeholders
from trainer.engine.data import loaders
from trainer.engine.data.base import LoaderContext
from trainer.engine.data.evaluation import shard_for_evaluation, without_lasting_randomness
from trainer.engine.distributed.buffers import rank_zero_buffers
from trainer.engine.distributed.deferred_signals import DeferredSignals
from trainer.engine.distributed.process_strategy import ProcessStrategy
from trainer.engine.distributed.replica_check import check_replicas
from trainer.engine.lightning import internals, packages, results
from trainer.engine.lightning.async_loops import make_async
from trainer.engine.lightning.loops import extend_loops
from trainer.engine.lightning.resume_fit_loop import make_exact
from trainer.engine.lightning.supervision import agree
from trainer.engine.resume.callback_state import CallbackState
from trainer.engine.resume.state import ResumeState, copy_for_second_load
from trainer.engine.setup import start_chain
from trainer.engine.step import Stepper, StockStepper

log = logging.getLogger("trainer")

# A program that only calls load_from_checkpoint never builds a strategy.
hyperparameters.allow_configs()


class ChainStrategy(ProcessStrategy):
    """Runs ``blocks`` together, in one process or many, or refuses them with the reason.

    Args:
        blocks: In any order. In a LightningCLI file, each has a ``class_path`` and ``init_args``.
        exact_resume: Make a run that is resumed from any checkpoint end with the same bits as one that never
            stopped. The order of the data and all randomness then follow from the seed and the position.
        allow_changed_data: Under ``exact_resume``, continue even if the data differs from the checkpoint's.
        validate_every_n_steps: Validate after every n optimizer steps, in place of the Trainer's interval.
        pad_evaluation: Repeat samples until all ranks evaluate equally many, as Lightning does.
        batch_weights: Average batches and ranks by the ``weight`` that ``training_step`` returns. False
            ignores that output, as Lightning does. None is True, with a warning if there are no blocks.
        **kwargs: As for ``DDPStrategy``, such as ``timeout`` or ``start_method``.

    Raises:
        Refused: Here or in the Trainer's call, if what was asked for cannot run correctly.
    """

    strategy_name = "chain"

    def __init__(
        self,
        blocks: Iterable[Block | Mapping[str, Any]] = (),
        *,
        exact_resume: bool = False,
        allow_changed_data: bool = False,
        validate_every_n_steps: int | None = None,
        pad_evaluation: bool = False,
        batch_weights: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.blocks = blocks_from(blocks)
        every = validate_every_n_steps
        if every is not None and (type(every) is not int or every < 1):
            raise Refused(f"validate_every_n_steps={every!r}: it should be a whole number, 1 or more.")
        self.splits = max((block.splits() for block in self.blocks), default=Split.NOTHING)
        plan = resolve(self.blocks)
        # Both need the loops and loaders of exact resume: asynchronous workers to keep their places in the
        # data, and ranks that split a model to draw the same batches and random numbers.
        self.exact_resume = exact_resume or plan.pace is Pace.FREE or plan.model_parallel_size > 1
        self.allow_changed_data, self.pad_evaluation = allow_changed_data, pad_evaluation
        self.validate_every_n_steps = validate_every_n_steps
        self.batch_weights = True if batch_weights is None and self.blocks else batch_weights
        self.seed = 0
        self.checkpoints = contents.ChainCheckpoints(self, sharded=self.splits != Split.NOTHING)
        self.resume_state: ResumeState | None = None
        self._callback_state: CallbackState | None = None
        self.deferred_saves: list[tuple[str, bool]] = []
        """What an asynchronous worker was asked to save on its own: the paths, and whether weights only."""
        self._chain: Chain | None = None
        self._stepper: Stepper | None = None
        self._signals: DeferredSignals | None = None
        self._checkpoint_copy: dict[str, Any] | None = None
        """What ``copy_for_second_load`` returned for the checkpoint that is being loaded."""
        self._evaluating = False
        self._evaluation = ExitStack()
        self._lifetime = ChainLifetime()

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the settings and the blocks' state, but nothing that only a running call uses."""
        running = ("_chain", "_stepper", "_signals", "_callback_state", "resume_state")
        fresh = {"_lifetime": ChainLifetime(), "_evaluation": ExitStack()}
        return {**super().__getstate__(), **dict.fromkeys(running), **fresh}

    @property
    def chain(self) -> Chain:
        """The started chain of the current, or else the latest, Trainer call."""
        if self._chain is None:
            raise RuntimeError("The chain starts when the Trainer sets the model up.")
        return self._chain

    @property
    def is_stock(self) -> bool:
        """Whether nothing was asked for that Lightning would not do by itself."""
        return not self.exact_resume and not self.chain.plan.blocks

    @property
    def last_step_skipped(self) -> bool:
        """Whether the latest optimizer step overflowed, and so changed nothing."""
        return self._chain is not None and self._chain.last_step_skipped

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _fitting(self) -> bool:
        return self._module.trainer.state.fn == TrainerFn.FITTING

    # Setting up and tearing down

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        data = internals.data_of(model)
        packages.common_package({"the module": model, "the data": data})
        # The call at import did nothing if the command line was the first to import this module.
        hyperparameters.allow_configs()

    def setup_distributed(self) -> None:
        super().setup_distributed()
        plan = resolve(self.blocks)
        self.build_mesh(plan)
        trainer = self._module.trainer
        self.checkpoints.pending = self._checkpoint_copy = None
        extend_loops(trainer, self)
        # After a fit, a checkpoint still needs that fit's seed.
        if (self.blocks or self.exact_resume) and (self._fitting or self.checkpoints.fit is None):
            self.seed = self.world.broadcast_object(_global_seed())
        if self._fitting:
            self.resume_state = None
            if self.validate_every_n_steps is not None:
                # EarlyStopping and ModelCheckpoint then act after each validation, and not each epoch.
                trainer.check_val_every_n_epoch = None
            if plan.pace is Pace.FREE and self.world_size > 1:
                make_async(trainer)
            elif self.exact_resume:
                make_exact(trainer)
            if self.exact_resume:
                # Before the checkpoint is read, which overwrites the callbacks' settings.
                self._callback_state = CallbackState(trainer)

    def convert_module(self) -> None:
        """Applies the blocks' conversions, if the module lacks them."""
        conversion.convert(self._module, self.blocks, self.seed)

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, fitting = self._module, self._fitting
        needs_new_chain = fitting or self.checkpoints.pending is not None
        if self._chain is not None and self._lifetime.reuses_chain(module, needs_new_chain):
            return
        self.convert_module()
        self.checkpoints.base.forget_changed(module)
        if fitting:
            self.apply_sync_batchnorm(module)
        self.precision_plugin.convert_module(module)
        self.replicate(module)
        self.checkpoints.before_start()
        weights, generators = dict(module.named_parameters()), SharedGenerators(self.seed)
        site = Site(module, self.root_device, self.ranks, weights, mesh=self.mesh, generators=generators)
        site = replace(site, saved_states=self._saved_block_states)
        undo = self._lifetime.undo
        undo.callback(self.checkpoints.base.watch, module)
        self._chain = chain = start_chain(self, site, self.blocks, self.exact_resume, undo)
        if self.mesh.splits_model:
            undo.enter_context(results.metrics_synchronized_over(self.ranks, trainer))
        self.checkpoints.start(chain, fitting)
        undo.callback(self.checkpoints.base.forget_changed, module)
        if fitting:
            self._start_fit(trainer, chain)

    def _saved_block_states(self) -> Mapping[str, Any]:
        return (self.checkpoints.pending or {}).get("chain", {}).get("blocks", {})

    def _start_fit(self, trainer: pl.Trainer, chain: Chain) -> None:
        chain.precision.begin_compute()
        self.start_ddp(chain, self.is_stock, self.exact_resume)
        stepper = StockStepper if self.is_stock else Stepper
        self._stepper = stepper(self, chain, self._batch_share, self.batch_weights)
        chain.precision.end_compute()
        if not self.is_stock:
            self._signals = DeferredSignals(trainer)
            chain.modes = OptimizerModes(chain.site, self.optimizers)
            chain.modes.train()
        if self._callback_state is not None:
            self.resume_state = ResumeState(trainer, chain, self._callback_state)
        if self.is_global_zero and chain.runtimes:
            log.info("Chain:\n" + "\n".join(f"  {line}" for line in chain.describe()))

    def teardown(self) -> None:
        self.end_evaluation()
        fitted = self._stepper is not None
        self._stepper = self._signals = None
        if self._lifetime.leave_running(self._module):
            return
        # After a failure the other ranks may be gone, so nothing can be gathered from them.
        lost = (self.spawns or self.splits_weights) and internals.was_interrupted(self._module)
        with self.checkpoints.retaining(self.chain, self.spawns) if fitted and not lost else nullcontext():
            self._lifetime.undo.close()
        super().teardown()

    def close(self) -> None:
        """Stops the blocks of a deferred module, which keep running between Trainer calls."""
        self._lifetime.close()

    def before_spawning(self) -> None:
        # The ranks send their weights back to this process, whose module needs the same parameters.
        self.seed = _global_seed()
        self.convert_module()

    def state_for_main_process(self) -> bytes:
        return self.checkpoints.retained.to_bytes()

    def load_state_from_rank(self, state: bytes) -> None:
        self.checkpoints.retained.load_bytes(state)

    # Training

    def prepare_loader(
        self, loader: Any, stage: RunningStage, shard: bool, stock: Callable[[Any], Any]
    ) -> Any:
        """Wraps a user's loader for ``stage``. ``stock`` prepares one as Lightning would."""
        loader = loaders.unwrapped(loader)
        if stage == RunningStage.TRAINING and self.exact_resume:
            context = LoaderContext(self.ranks, partial(getattr, self, "seed"), self.allow_changed_data)
            return loaders.resumable(loader, context, shard, stock)
        if stage == RunningStage.VALIDATING and self.exact_resume:
            loader = without_lasting_randomness(loader)
        if stage not in (RunningStage.TRAINING, RunningStage.PREDICTING) and self._splits_evaluation:
            sharded = shard_for_evaluation(loader, self.ranks, shard)
            if sharded is not None:
                return sharded
        return stock(loader)

    def _batch_share(self) -> float:
        return 1.0 if self.resume_state is None else self.resume_state.loop.share

    def on_train_start(self) -> None:
        if self._signals is not None:
            self._signals.install()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._stepper is None:
            return super().training_step(*args, **kwargs)
        return self._stepper.training_step(super().training_step, *args, **kwargs)

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._stepper is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        with self._stepper.backward(closure_loss) as loss:
            return super().backward(loss, optimizer, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        if self._stepper is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        return self._stepper.step(optimizer, closure, **kwargs)

    def step_metrics(self) -> dict[str, Any]:
        """The learning rate of the latest step, and what each block logs."""
        return {} if self._stepper is None else self._stepper.metrics()

    def traffic_metrics(self) -> dict[str, float]:
        """The bytes and seconds of communication for each step since the last call."""
        return {} if self._stepper is None else self._stepper.traffic()

    def deliver_signals(self) -> None:
        """Runs Lightning's signal handlers, which were held back until this point between updates."""
        if self._signals is not None:
            self._signals.deliver(partial(agree, self._module.trainer))

    def finish_training(self) -> None:
        """Leaves every rank's module with the run's result."""
        chain, fit = self.chain, self.checkpoints.fit
        self._check_replicas()
        if chain.pace is Pace.TOGETHER and not chain.modes.optimizers:
            return
        with self.resume_state.finalizing_weights() if self.resume_state else nullcontext():
            if chain.modes.optimizers:
                chain.modes.eval()
                chain.weights_changed()
            if isinstance(chain, AsyncChain):
                chain.synchronize(saving=True)
                chain.worker.end_async()
            elif fit is not None and fit.replicas is not None:
                fit.replicas.finish()

    def _check_replicas(self) -> None:
        if self._stepper is not None and not self.is_stock and self.chain.pace is Pace.TOGETHER:
            check_replicas(self.chain.site)

    # Evaluation

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.chain.around_step(partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.chain.around_step(partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.chain.around_step(partial(super().predict_step, *args, **kwargs))

    @property
    def _splits_evaluation(self) -> bool:
        return self.world_size > 1 and not self.pad_evaluation

    @property
    def buffers_in_step(self) -> bool:
        """Whether every rank starts its next batch from the buffers of rank 0."""
        if not self.broadcasts_buffers or self.chain.pace is not Pace.TOGETHER:
            return False
        if isinstance(self.model, DistributedDataParallel):
            return self.model.require_forward_param_sync
        return not self.chain.window.count and self._module.automatic_optimization

    def begin_evaluation(self) -> None:
        """Puts the weights to evaluate in the module, until ``end_evaluation``."""
        if self._evaluating:
            return
        self._evaluating, self.uneven_batches = True, self._splits_evaluation
        if self._signals is not None:
            # The sanity check comes before on_train_start.
            self._signals.install()
        self.chain.site.generators.move_to("evaluate", self._module.global_step)
        self._evaluation.enter_context(self.weights_to_evaluate())
        restore = self._stepper is not None and not self.buffers_in_step
        if self.broadcasts_buffers and not (restore and self.is_stock):
            self._evaluation.enter_context(rank_zero_buffers(self._module, self.ranks, restore))
        # Ranks may differ in their number of batches, so DDP must not broadcast in a forward pass.
        self._evaluation.callback(setattr, self, "model", self.model)
        self.model = self._module

    def weights_to_evaluate(self) -> AbstractContextManager[Any]:
        """Inside, the module holds the weights that validation, test and prediction use."""
        return self.chain.evaluating()

    def end_evaluation(self) -> None:
        self._evaluating = self.uneven_batches = False
        self._evaluation.close()

    on_validation_end = on_test_end = on_predict_end = end_evaluation

    # Checkpoints

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        resumable = "optimizer_states" in checkpoint
        if self.world.collectives_disabled:
            self.deferred_saves.append((str(filepath), not resumable))
            return
        with ExitStack() as stack:
            if self._evaluating:
                # A checkpoint holds the live weights, also when a callback takes it during validation.
                self.end_evaluation()
                stack.callback(self.begin_evaluation)
                if not self.is_stock:
                    self.checkpoints.refresh_weights(checkpoint)
            self.checkpoints.synchronize_workers(checkpoint)
            self._check_replicas()
            resume = self.resume_state.state_dict(str(filepath)) if self.resume_state and resumable else None
            hyperparameters.make_loadable(checkpoint, keep_objects=not self.exact_resume)
            with self.checkpoints.added_to(checkpoint, str(filepath), resume, self.seed):
                super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self.convert_module()
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if self.exact_resume and self._fitting:
            self._checkpoint_copy = copy_for_second_load(checkpoint, self._module)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        contents.check_conversions(checkpoint, self._module)
        with self.checkpoints.base.loading(checkpoint, self._module):
            self._load_weights(checkpoint, strict)
        if self.exact_resume and self._fitting:
            saved = checkpoint.get("chain", {}).get("seed", self.seed)
            if saved != self.seed and "PL_GLOBAL_SEED" in os.environ and self.is_global_zero:
                log.warning(f"The run goes on with the checkpoint's seed, {saved}, and not with {self.seed}.")
            self.seed = saved

    def _load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        if self._stepper is None:
            super().load_model_state_dict(with_placeholders(checkpoint, self._module), strict)
            self.checkpoints.pending = checkpoint
        else:
            # The learning rate finder goes back to a checkpoint inside a fit.
            checkpoint = {**checkpoint, "state_dict": by_name(checkpoint["state_dict"], self.chain.site)}
            super().load_model_state_dict(checkpoint, strict)
            self.chain.load_weights(checkpoint["state_dict"])
            contents.load_blocks(self.chain, checkpoint, fitting=True)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        checkpoint_copy, self._checkpoint_copy = self._checkpoint_copy, None
        if self.resume_state is not None:
            self.resume_state.load(checkpoint, checkpoint_copy)
        self.checkpoints.load_optimizers(checkpoint, self.is_stock)


def _global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))
