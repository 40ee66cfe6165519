"""The Lightning strategy that runs a chain of blocks."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.states import RunningStage, TrainerFn
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from trainer.chain import Block, Context, Phase, Refused, Site, resolve
from trainer.chain.chain import Chain
from trainer.chain.optimizers import facts_of
from trainer.chain.problems import Problems
from trainer.chain.ranks import Ranks
from trainer.engine import assembly, block_state, optimizer_state, replicas, storable
from trainer.engine.checkpoint_io import FORMAT_VERSION, SafeCheckpointIO
from trainer.engine.continuation import Continuation
from trainer.engine.data.evaluation import shard_for_evaluation
from trainer.engine.data.indexed import IndexedLoader
from trainer.engine.data.resumable import LoaderContext, is_ordinary
from trainer.engine.data.streams import StreamLoader
from trainer.engine.precision import ChainPrecision
from trainer.engine.seams import trainer as seams
from trainer.engine.seams.loops import extend_loops
from trainer.engine.stepping import Stepper

log = logging.getLogger("trainer")


class ChainStrategy(DDPStrategy):
    """Runs ``blocks`` together, in one process or many, or refuses them with the reason.

    Args:
        blocks: In any order.
        exact_resume: Make a run that is resumed from any checkpoint end with the same bits as one that
            never stopped. The order of the data and all randomness then follow from the seed and the position.
        allow_changed_data: Under ``exact_resume``, go on even if the training data differs from the checkpoint's.
        validate_every_n_steps: Validate after every n optimizer steps, in place of the Trainer's interval.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.blocks = tuple(blocks)
        for block in self.blocks:
            if not isinstance(block, Block):
                raise Refused(
                    f"ChainStrategy takes a list of block instances, such as [Ema()], but got {block!r}."
                )
        self.exact_resume, self.allow_changed_data = exact_resume, allow_changed_data
        self.validate_every_n_steps = validate_every_n_steps
        self.last_step_skipped = False
        """Whether the latest optimizer step overflowed, and so moved nothing."""
        self.ranks = Ranks()
        self.seed = 0
        self.carried = block_state.Carried()
        self.continuation: Continuation | None = None
        self._chain: Chain | None = None
        self._stepper: Stepper | None = None
        self._requested_precision: Any = None
        self._loaded: Mapping[str, Any] | None = None
        self._built: dict[str, Any] = {}
        self._undo, self._evaluation = ExitStack(), ExitStack()
        self._evaluating = False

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
    def checkpoint_io(self) -> Any:
        return SafeCheckpointIO() if self._checkpoint_io is None else super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    # Processes

    def _configure_launcher(self) -> None:
        self._requested_precision = seams.requested_precision()
        if self.num_processes * self.num_nodes == 1:
            self._launcher = None
        elif self._start_method == "popen":
            super()._configure_launcher()
        else:
            self._launcher = seams.ReturningLauncher(self, start_method=self._start_method)

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            super().setup_distributed()
            if self.ranks.size == 1:
                host = (
                    None
                    if dist.get_backend() == "gloo"
                    else dist.new_group(backend="gloo", timeout=self._timeout)
                )
                self.ranks = Ranks(self.global_rank, self.world_size, host)
        if self.exact_resume:
            self.seed = self.ranks.share(int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed())))
        self._loaded = None
        seams.route_loaders_through_strategy(self._module.trainer)
        extend_loops(self._module.trainer)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.world_size > 1:
            super().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return super().broadcast(obj, src) if self.world_size > 1 else obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1:
            return tensor
        if isinstance(tensor, Tensor) and reduce_op in ("mean", "avg") and not tensor.is_floating_point():
            # Lightning rounds the mean of an integer down, and so miscounts samples.
            tensor = tensor.to(torch.get_default_dtype())
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(tensor, group, sync_grads) if self.world_size > 1 else tensor

    # Setting up and tearing down

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        if fitting and self._layer_sync and self.world_size > 1:
            if self.root_device.type == "cpu":
                raise Refused(
                    "trainer.sync_batchnorm needs CUDA: torch has no kernel for it on a CPU. Remove it."
                )
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        if self.world_size > 1:
            replicas.copy_from_first(
                [*module.named_parameters(), *module.named_buffers()], module, self.ranks
            )
        carried = self.carried.state if self._loaded is None and self.carried.fits(module) else None
        stale = self._loaded is None and carried is None and self.carried.state is not None
        self._start_chain(trainer, fitting)
        if stale and any(self.carried.state["shared"]["blocks"].values()):  # type: ignore[index]
            self.chain.site.say(
                "The weights have changed since the last fit, so its blocks' state is not used."
            )
        self._take_over_state(carried, fitting)
        if fitting:
            self._stepper = Stepper(
                self, self._wrap_in_ddp(), self._ddp_kwargs.get("broadcast_buffers", True)
            )
            self.continuation = (
                Continuation(trainer, self.chain, self.allow_changed_data) if self.exact_resume else None
            )
            if self.is_global_zero and self.chain.runtimes:
                log.info("Chain:\n" + "\n".join(f"  {line}" for line in self.chain.describe()))

    def _start_chain(self, trainer: pl.Trainer, fitting: bool) -> None:
        module, plugin, problems = self._module, self.precision_plugin, Problems()
        blocks = list(self.blocks)
        with problems.collect():
            blocks = assembly.requested_blocks(trainer, blocks, self._requested_precision, plugin)
        plan = resolve(blocks)
        site = Site(module, self.root_device, self.ranks, dict(module.named_parameters()))
        self._chain = chain = Chain(plan, site, problems)
        self._undo.callback(chain.close)
        problems.extend(assembly.plugin_problems(plan, plugin))
        optimizers: list[Optimizer] = []
        if fitting:
            if plan.holders(Phase.ACCUMULATE):
                self._undo.callback(
                    setattr, trainer, "accumulate_grad_batches", trainer.accumulate_grad_batches
                )
                trainer.accumulate_grad_batches = chain.batches_per_update
            self.setup_optimizers(trainer)
            facts = tuple(map(facts_of, self.optimizers))
            plan = resolve(blocks, Context(facts, module.automatic_optimization, self.world_size))
        problems.extend(plan.problems)
        problems.refuse()
        if fitting:
            optimizers = self.optimizers = [self._replace(optimizer) for optimizer in self.optimizers]
            self._built = optimizer_state.as_built(optimizers, self.lr_scheduler_configs)
            if not self.is_stock:
                problems.extend(assembly.sparse_gradient_problems(plan, site, optimizers))
        chain.attach(optimizers, problems)
        problems.refuse()
        if plan.holders(Phase.PRECISION):
            self._undo.callback(setattr, self, "precision_plugin", plugin)
            self.precision_plugin = ChainPrecision(chain.precision, assembly.precision_name(plan))
            if str(self._requested_precision) in ("16", "16-mixed") and self.root_device.type == "cpu":
                site.say("The run uses fp16 as asked, whatever Lightning said about bf16.")
        elif fitting:
            self.setup_precision_plugin()

    def _replace(self, optimizer: Optimizer) -> Optimizer:
        new = self.chain.holder(Phase.UPDATE).replace_optimizer(optimizer)
        if new is not optimizer:
            optimizer_state.hand_over(optimizer, new, self.lr_scheduler_configs)
        return new

    def _take_over_state(self, carried: dict[str, Any] | None, fitting: bool) -> None:
        saved = None if self._loaded is None else self._loaded.get("chain")
        self._loaded = None
        if saved is not None:
            if fitting and not self.is_stock:
                block_state.check_changes(self.chain, saved)
            block_state.load_shared_state(self.chain, saved)
        elif carried is not None:
            block_state.load_shared_state(self.chain, carried["shared"])
            if fitting and carried["shares"]:
                block_state.load_own_state(self.chain, carried["shares"])
        if fitting:
            self.carried.state = None

    def _wrap_in_ddp(self) -> bool:
        if self.world_size == 1 or self.chain.exchanges:
            if self._ddp_comm_hook is not None and self.chain.exchanges:
                raise Refused(
                    "ddp_comm_hook would never be called, because a block does the exchange. Remove one."
                )
            return False
        if not self.is_stock and not self._ddp_kwargs.get("static_graph"):
            # This also keeps DDP's buckets fixed, so that sums round alike before and after a resume.
            self._ddp_kwargs.setdefault("find_unused_parameters", True)
        self.configure_ddp()
        if self._ddp_comm_hook is not None and self.root_device.type != "cuda":
            wrap = self._ddp_comm_wrapper or (lambda hook: hook)
            self.model.register_comm_hook(self._ddp_comm_state, wrap(self._ddp_comm_hook))  # type: ignore
        return True

    def teardown(self) -> None:
        self._end_evaluation()
        stepper, self._stepper = self._stepper, None
        keep = stepper is not None and not self._module.trainer.interrupted
        if keep:
            own = block_state.own_state(self.chain)
            # Spawned ranks end here, so the first one takes everybody's state back.
            spawned = self._start_method != "popen"
            shares = self.ranks.collect_on_first(own) if spawned else [own] * self.world_size
        self._undo.close()
        if keep:
            self.carried.keep(block_state.shared_state(self.chain), shares, self._module)
        super().teardown()

    # Training

    def prepare_loader(
        self, loader: Any, stage: RunningStage, shard: bool, stock: Callable[[Any], Any]
    ) -> Any:
        if stage == RunningStage.TRAINING and self.exact_resume:
            context = LoaderContext(self.ranks, lambda: self.seed, self.allow_changed_data)
            if is_ordinary(loader) and not isinstance(loader.dataset, IterableDataset):
                return IndexedLoader(loader, context, shard)
            return StreamLoader(stock(loader), context)
        if stage not in (RunningStage.TRAINING, RunningStage.PREDICTING) and self.world_size > 1:
            sharded = shard_for_evaluation(loader, self.ranks, shard)
            if sharded is not None:
                return sharded
        return stock(loader)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        if self._stepper is not None:
            self._stepper.weigh(output)
        return output

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        factor = 1.0 if self._stepper is None else self._stepper.loss_factor
        return super().backward(
            closure_loss if factor == 1 else closure_loss * factor, optimizer, *args, **kwargs
        )

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        if self._stepper is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        return self._stepper.step(optimizer, closure, **kwargs)

    def health(self) -> dict[str, Any]:
        """The rate of the latest step, and each block's figures."""
        return (
            {} if self.is_stock or self._stepper is None else {**self._stepper.rates, **self.chain.metrics()}
        )

    # Evaluation

    def _begin_evaluation(self) -> None:
        self._evaluation.enter_context(self.chain.evaluating())
        # Ranks may differ in their number of batches, so DDP must not broadcast in a forward pass.
        self._evaluation.callback(setattr, self, "model", self.model)
        self.model = self._module
        if self.world_size > 1 and self._ddp_kwargs.get("broadcast_buffers", True):
            replicas.copy_from_first(self._module.named_buffers(), self._module, self.ranks)
        self._evaluating = True

    def _end_evaluation(self) -> None:
        self._evaluating = False
        self._evaluation.close()

    on_validation_start = on_test_start = on_predict_start = _begin_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    # Checkpoints

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        evaluating = self._evaluating
        if evaluating:
            # A checkpoint holds the live weights, also when a callback takes it during validation.
            self._end_evaluation()
            checkpoint["state_dict"].update(
                {
                    name: value
                    for name, value in self._module.state_dict().items()
                    if name in checkpoint["state_dict"]
                }
            )
        try:
            if self._chain is not None:
                self._add_chain_state(checkpoint, str(filepath))
            super().save_checkpoint(checkpoint, filepath, storage_options)
        finally:
            if evaluating:
                self._begin_evaluation()

    def _add_chain_state(self, checkpoint: dict[str, Any], path: str) -> None:
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["chain"] = block_state.shared_state(self.chain) | {"seed": self.seed, "built": self._built}
        if "optimizer_states" in checkpoint and not self.is_stock:
            own = {"blocks": block_state.own_state(self.chain)}
            if self.continuation is not None:
                own["continuation"] = self.continuation.state_dict()
                self.continuation.loop.note_save(path)
            checkpoint["chain"]["ranks"] = self.ranks.collect_on_first(
                move_data_to_device(own, torch.device("cpu"))
            )
        if self.exact_resume:
            for key in ("hyper_parameters", "datamodule_hyper_parameters"):
                if key in checkpoint:
                    checkpoint[key] = storable.plain(checkpoint[key])
                    checkpoint.pop(key.replace("hyper_parameters", "hparams_type"), None)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        self._loaded = checkpoint
        if self.exact_resume:
            self.seed = checkpoint.get("chain", {}).get("seed", self.seed)

    def restore_weights(self, state: Mapping[str, Any]) -> None:
        """Loads a state dict into a model that is already set up."""
        self._module.load_state_dict(state, strict=False)
        with torch.no_grad():
            for name, weight in self.chain.site.weights.items():
                if name in state:
                    weight.copy_(state[name])
        self.chain.weights_changed()

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        saved = checkpoint.get("chain", {})
        if self.is_stock or not saved.get("built"):
            super().load_optimizer_state_dict(checkpoint)
        else:
            changes = optimizer_state.restore(
                self.optimizers, self.lr_scheduler_configs, checkpoint, self._built
            )
            if changes:
                self.chain.site.say(f"The optimizer goes on under new settings: {'; '.join(changes)}.")
        if "ranks" in saved:
            block_state.load_own_state(self.chain, [share["blocks"] for share in saved["ranks"]])
        if self.continuation is not None:
            self.continuation.load(checkpoint)
