"""The Lightning strategy that runs a chain of blocks."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import RunningStage, TrainerFn
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from trainer.chain import Block, Pace, Refused, Split
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor
from trainer.chain.optimizer_modes import STATE_KEY, OptimizerModes
from trainer.engine.checkpoint import block_state, optimizer_state
from trainer.engine.checkpoint.contents import (
    add_to,
    for_second_load,
    load_blocks,
    load_optimizers,
    take_seed,
)
from trainer.engine.checkpoint.replica_states import ReplicaStates
from trainer.engine.checkpoint.sharded.load import by_name, load_weights, with_stand_ins
from trainer.engine.data.base import LoaderContext, ResumableLoader, is_ordinary
from trainer.engine.data.evaluation import shard_for_evaluation, without_lasting_randomness
from trainer.engine.data.iterable import IterableLoader
from trainer.engine.data.map_style import MapStyleLoader
from trainer.engine.distributed.buffers import first_ranks_buffers
from trainer.engine.distributed.deferred_signals import DeferredSignals
from trainer.engine.distributed.process_strategy import ProcessStrategy
from trainer.engine.distributed.replica_check import check_replicas
from trainer.engine.dry_run import quiet_forward
from trainer.engine.lightning import internals
from trainer.engine.lightning.async_loops import make_async
from trainer.engine.lightning.loops import extend_loops
from trainer.engine.lightning.resume_fit_loop import make_exact
from trainer.engine.lightning.supervision import agree
from trainer.engine.resume.state import ResumeState
from trainer.engine.setup import start_chain
from trainer.engine.step import Stepper

log = logging.getLogger("trainer")


class ChainStrategy(ProcessStrategy):
    """Runs ``blocks`` together, in one process or many, or refuses them with the reason.

    Args:
        blocks: In any order.
        exact_resume: Make a run that is resumed from any checkpoint end with the same bits as one that never
            stopped. The order of the data and all randomness then follow from the seed and the position.
        allow_changed_data: Under ``exact_resume``, go on even if the data differs from the checkpoint's.
        validate_every_n_steps: Validate after every n optimizer steps, in place of the Trainer's interval.
        pad_evaluation: Repeat samples until all ranks evaluate equally many, as Lightning does.
        **kwargs: As for ``DDPStrategy``, such as ``timeout`` or ``start_method``.
    """

    strategy_name = "chain"

    def __init__(
        self,
        blocks: Iterable[Block] = (),
        *,
        exact_resume: bool = False,
        allow_changed_data: bool = False,
        validate_every_n_steps: int | None = None,
        pad_evaluation: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        given: Any = (blocks,) if isinstance(blocks, Block | type | str) else blocks
        self.blocks: tuple[Block, ...] = tuple(given)
        for block in self.blocks:
            if not isinstance(block, Block):
                raise Refused(
                    f"ChainStrategy takes a list of block instances, such as [Ema()], but got {block!r}."
                )
        self.splits = max((block.splits() for block in self.blocks), default=Split.NOTHING)
        every = validate_every_n_steps
        if every is not None and (type(every) is not int or every < 1):
            raise Refused(f"validate_every_n_steps={every!r}: it should be a whole number, 1 or more.")
        self._free = any(block.pace is Pace.FREE for block in self.blocks)
        # Workers that go at their own pace need the loops and loaders of exact resume to keep their places.
        self.exact_resume, self.allow_changed_data = exact_resume or self._free, allow_changed_data
        self.validate_every_n_steps, self.pad_evaluation = validate_every_n_steps, pad_evaluation
        self.last_step_skipped = False
        """Whether the latest optimizer step overflowed, and so moved nothing."""
        self.seed = 0
        self.retained = block_state.RetainedState()
        self.resume_state: ResumeState | None = None
        self.replica_states: ReplicaStates | None = None
        self.deferred_saves: list[tuple[str, bool]] = []
        """What a worker was asked to save on its own: the paths, and whether weights only."""
        self.built: dict[str, Any] = {}
        """The optimizers' settings at the start of the latest fit."""
        self.weights: Mapping[str, Tensor] = {}
        """The tensors that its optimizers can update, by name."""
        self._chain: Chain | None = None
        self._stepper: Stepper | None = None
        self._signals: DeferredSignals | None = None
        self._loaded: Any = None
        self._as_read: dict[str, Any] | None = None
        self._fitted = self._carrying = self._evaluating = False
        self._undo, self._evaluation = ExitStack(), ExitStack()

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
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _fitting(self) -> bool:
        return self._module.trainer.state.fn == TrainerFn.FITTING

    def ranks_say(self, message: str) -> None:
        if self.is_global_zero:
            log.warning(message)

    # Setting up and tearing down

    def setup_distributed(self) -> None:
        super().setup_distributed()
        trainer, self._loaded, self._as_read = self._module.trainer, None, None
        internals.route_loaders_through_strategy(trainer)
        extend_loops(trainer)
        if self._fitting:
            self.resume_state, self.last_step_skipped = None, False
            if self.validate_every_n_steps is not None:
                # EarlyStopping and ModelCheckpoint then act after each validation, and not each epoch.
                trainer.check_val_every_n_epoch = None
            if self.exact_resume:
                self.seed = self.ranks.broadcast_object(
                    int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))
                )
                (make_async if self._free and self.world_size > 1 else make_exact)(trainer)

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, fitting = self._module, self._fitting
        if fitting and self._layer_sync and self.world_size > 1:
            if self.root_device.type == "cpu":
                raise Refused(
                    "trainer.sync_batchnorm needs CUDA: torch has no kernel for it on a CPU. Remove it."
                )
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self.replicate(module)
        carrying = self._loaded is None and self.retained.fits(module)
        self._chain = start_chain(self, trainer, fitting, self._undo)
        self._fitted, self._carrying = fitting, carrying
        self._take_over_state(fitting)
        if fitting:
            self.weights = self.chain.site.weights
            self.built = optimizer_state.as_built(self.optimizers, self.lr_scheduler_configs, self.weights)
            self.chain.precision.begin_compute()
            self._stepper = Stepper(self, self._start_exchange(), self.broadcasts_buffers)
            self.chain.precision.end_compute()
            self.retained.state, self.replica_states = None, ReplicaStates(self)
            if not self.is_stock:
                self._signals = DeferredSignals(trainer)
                self.chain.modes = OptimizerModes(self.chain.site, self.optimizers)
                self.chain.modes.train()
            if self.exact_resume:
                self.resume_state = ResumeState(trainer, self.chain)
            if self.is_global_zero and self.chain.runtimes:
                log.info("Chain:\n" + "\n".join(f"  {line}" for line in self.chain.describe()))

    def _take_over_state(self, fitting: bool) -> None:
        loaded, self._loaded, carried = self._loaded, None, self.retained.state
        if loaded is not None:
            load_weights(loaded["state_dict"], self.chain.site)
            # The model has its weights. Freeing the file's makes room for the blocks to copy their state.
            loaded["state_dict"] = {}
            load_blocks(self, loaded, fitting)
        elif carried is not None and self._carrying:
            block_state.load_shared_state(self.chain, carried["shared"])
            if fitting and carried["shares"]:
                block_state.load_own_state(self.chain, carried["shares"])
        elif carried is not None and any(carried["shared"]["blocks"].values()):
            self.ranks_say("The weights have changed since the last fit, so its blocks' state is not used.")
        elif not fitting:
            block_state.say_what_evaluation_lacks(self.chain, None)

    def _start_exchange(self) -> bool:
        """Whether DDP does it."""
        if self._ddp_comm_hook is not None and self.chain.exchanges:
            raise Refused(
                "ddp_comm_hook would never be called, because a block does the exchange. Remove one."
            )
        if self.world_size == 1 or self.chain.exchanges:
            return False
        self.wrap_in_ddp(fixed_buckets=not self.is_stock)
        if self._model_averaging_period is not None:
            if not self.is_stock:
                raise Refused("model_averaging_period works only without blocks and exact_resume. Remove it.")
            self._enable_model_averaging()
        if self._ddp_comm_state is not None and self.exact_resume:
            self.ranks_say(
                "Resume will not be exact if ddp_comm_state changes during the run: it is not saved."
            )
        return True

    def teardown(self) -> None:
        self.end_evaluation()
        stepper, self._stepper, self._signals = self._stepper, None, None
        # After a failure the other ranks may be gone.
        gathers = self.spawns or self.splits_weights
        keep = stepper is not None and not (gathers and self._module.trainer.interrupted)
        if keep:
            own = dtensor.map_leaves(block_state.own_state(self.chain), lambda _, value: dtensor.local(value))
            own = move_data_to_device(own, torch.device("cpu"))
            # Spawned ranks end here, so the first one takes everybody's state back.
            shares = self.ranks.gather_object(own) if self.spawns else [own] * self.world_size
        self._undo.close()
        if keep:
            self.retained.keep(block_state.shared_state(self.chain), shares, self._module)
        super().teardown()

    # Training

    def prepare_loader(
        self, loader: Any, stage: RunningStage, shard: bool, stock: Callable[[Any], Any]
    ) -> Any:
        # Lightning writes what this returns into a CombinedLoader of the user's, and may bring it back.
        prepared = loader if isinstance(loader, ResumableLoader) else getattr(loader, "chain_shard", None)
        loader = loader if prepared is None else prepared.given
        if stage == RunningStage.TRAINING and self.exact_resume:
            context = LoaderContext(self.ranks, lambda: self.seed, self.allow_changed_data)
            if is_ordinary(loader) and not isinstance(loader.dataset, IterableDataset):
                return MapStyleLoader(loader, context, shard)
            stream = IterableLoader(stock(loader), context)
            stream.given = loader
            return stream
        if stage == RunningStage.VALIDATING and self.exact_resume:
            loader = without_lasting_randomness(loader)
        if stage not in (RunningStage.TRAINING, RunningStage.PREDICTING) and self._splits_evaluation:
            sharded = shard_for_evaluation(loader, self.ranks, shard)
            if sharded is not None:
                return sharded
        return stock(loader)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.chain.precision.begin_compute()
        for runtime in self._stepper.rehearsing if self._stepper is not None and args else ():
            forward = quiet_forward(self._module, self.precision_plugin.train_step_context, *args[1:])
            runtime.dry_run(forward, args[0])
        output = self.chain.around_step(partial(super().training_step, *args, **kwargs))
        if self._stepper is not None:
            self._stepper.weigh(output)
        if output is None:
            self.chain.precision.end_compute()
        return output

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

    def on_train_start(self) -> None:
        if self._signals is not None:
            self._signals.install()

    def deliver_signals(self) -> None:
        """Runs Lightning's signal handlers, which were held back until this point between updates."""
        if self._signals is not None:
            self._signals.deliver(partial(agree, self._module.trainer))

    def finish_training(self) -> None:
        """Leaves every rank's module with the run's result."""
        self._check_replicas()
        if self.chain.modes.optimizers:
            with self.resume_state.settling() if self.resume_state else nullcontext():
                self.chain.modes.eval()
                self.chain.weights_changed()
        assert self.replica_states is not None
        self.replica_states.finish()

    def _check_replicas(self) -> None:
        if self._stepper is not None and not self.is_stock and self.chain.pace is Pace.TOGETHER:
            check_replicas(self.chain.site)

    def health(self) -> dict[str, Any]:
        """The rate of the latest step, and each block's figures."""
        return (
            {} if self._stepper is None or self.is_stock else {**self._stepper.rates, **self.chain.metrics()}
        )

    def note_rates(self) -> None:
        if self._stepper is not None:
            self._stepper.note_rates()

    def traffic(self) -> dict[str, float]:
        """The exchange's bytes and seconds for each step since the last call. No two runs agree on them."""
        return {} if self._stepper is None or self.is_stock else self._stepper.traffic()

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
        """Whether the next batch starts from the first rank's buffers on every rank."""
        if not self.broadcasts_buffers or self.chain.pace is not Pace.TOGETHER:
            return False
        if isinstance(self.model, DistributedDataParallel):
            return self.model.require_forward_param_sync
        return self.chain.exchanges and not self.chain.window.count and self._module.automatic_optimization

    def begin_evaluation(self) -> None:
        if self._evaluating:
            return
        self._evaluating, self.uneven_batches = True, self._splits_evaluation
        if self._signals is not None:
            # The sanity check comes before on_train_start.
            self._signals.install()
        self._evaluation.enter_context(self.weights_to_evaluate())
        give_back = self._stepper is not None and not self.buffers_in_step
        if self.broadcasts_buffers and not (give_back and self.is_stock):
            self._evaluation.enter_context(first_ranks_buffers(self._module, self.ranks, give_back))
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
        if self.ranks.collectives_disabled:
            self.deferred_saves.append((str(filepath), "optimizer_states" not in checkpoint))
            return
        with ExitStack() as stack:
            if self._evaluating:
                # A checkpoint holds the live weights, also when a callback takes it during validation.
                self.end_evaluation()
                stack.callback(self.begin_evaluation)
                if not self.is_stock:
                    self._retake_weights(checkpoint)
            if self.replica_states is not None:
                self.replica_states.before_saving(checkpoint)
            self._check_replicas()
            shared, own = self._blocks_state()
            training_weights = self.chain.modes.training_weights() if self._fitted else {}
            if training_weights and own is not None and "optimizer_states" in checkpoint:
                # Replicas that train apart each have their own.
                (shared["blocks"] if self.chain.pace is Pace.TOGETHER else own)[STATE_KEY] = training_weights
            add_to(checkpoint, self, str(filepath), shared, own)
            if training_weights:
                stack.enter_context(self.chain.in_eval_mode(training_weights))
                self._retake_weights(checkpoint)
                if "optimizer_states" in checkpoint:
                    checkpoint["optimizer_states"] = [self.optimizer_state(each) for each in self.optimizers]
            if self.replica_states is not None:
                self.replica_states.add_to(checkpoint, str(filepath))
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def _retake_weights(self, checkpoint: dict[str, Any]) -> None:
        # Lightning's WeightAveraging keeps its average in state_dict, and the live weights beside it.
        state = checkpoint.get("current_model_state", checkpoint["state_dict"])
        state.update({name: value for name, value in self._module.state_dict().items() if name in state})

    def _blocks_state(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """What all ranks share, and this rank's own part if there is a fit to go on with."""
        carried = self.retained.state
        if self._fitted:
            return block_state.shared_state(self.chain), block_state.own_state(self.chain)
        if carried is not None and (self._carrying if self._chain else self.retained.fits(self._module)):
            return carried["shared"], carried["shares"][self.global_rank] if self.built else None
        return block_state.shared_state(self.chain) if self._chain else block_state.no_state([]), None

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if self.exact_resume and self._fitting:
            self._as_read = for_second_load(checkpoint, self._module)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._stepper is not None:
            checkpoint = {
                **checkpoint,
                "state_dict": by_name(checkpoint["state_dict"], self.chain.site),
            }
        super().load_model_state_dict(with_stand_ins(checkpoint, self._module), strict)
        if self._stepper is None:
            self._loaded = checkpoint
        else:
            # The rate finder goes back to a checkpoint inside a fit.
            self.restore_weights(checkpoint["state_dict"])
            load_blocks(self, checkpoint, fitting=True)
        if self.exact_resume and self._fitting:
            take_seed(self, checkpoint)

    def restore_weights(self, state: Mapping[str, Any]) -> None:
        """Loads a state dict into a model that is already set up."""
        self._module.load_state_dict(state, strict=False)
        with torch.no_grad():
            for name, weight in self.chain.site.weights.items():
                if name in state:
                    weight.copy_(state[name])
        self.chain.weights_changed()

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        as_read, self._as_read = self._as_read, None
        if self.resume_state is not None:
            self.resume_state.load(checkpoint, as_read)
        load_optimizers(self, checkpoint)
        if self.chain.modes.optimizers:
            self.chain.modes.train(self._saved_training_weights(checkpoint.get("chain", {})))
            self.chain.weights_changed()

    def _saved_training_weights(self, saved: dict[str, Any]) -> dict[str, Tensor] | None:
        shares = saved.get("ranks", ())
        weights = saved.get("blocks", {}).get(STATE_KEY)
        if weights is None and len(shares) == self.world_size:
            weights = shares[self.global_rank]["blocks"].get(STATE_KEY)
        return by_name(weights, self.chain.site)
