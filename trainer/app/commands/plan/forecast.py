"""Predicts the memory, compute and traffic of a chain, on a model built from fake tensors."""

import inspect
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import LightningDataModule
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities import CombinedLoader
from torch.optim import Optimizer

from trainer.app.build.data import setup_of
from trainer.app.build.init_from import load_initial_weights, note_if_lasting
from trainer.app.build.optimizer import build_optimizer
from trainer.app.build.task import build_blocks, build_task, check_targets, refuse_if_caused_by_input
from trainer.app.commands.plan.gpu_kernels import gpu_kernels
from trainer.app.commands.plan.grouped_mm import fake_grouped_mm
from trainer.app.config.schema import Settings
from trainer.blocks import Auto
from trainer.blocks._common.function_caches import discarding_cached_results, function_caches
from trainer.blocks.recompute.estimating import estimate, fake_tensors
from trainer.chain import Block, Context, Pace, Phase, Plan, Refused, Runtime, Site, resolve
from trainer.chain.base_weights import initial_file
from trainer.chain.conversion import convert
from trainer.chain.costs import Costs, Estimate, TrainingPass
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.mesh import Mesh, mesh_shape
from trainer.chain.errors import Problems
from trainer.chain.optimizers import facts_of, rule_of
from trainer.engine.dry_run import quiet_forward
from trainer.engine.lightning.packages import in_either
from trainer.engine.schedules import Constant

log = logging.getLogger("trainer")

# The plan is for the largest of this many batches from the start of the training data.
_BATCHES_SAMPLED = 16
_ADAM_STATES = 2


@dataclass(frozen=True)
class Forecast:
    """What one chain will take on each rank."""

    actions: dict[str, str]
    """What each block will do, by name, in the chain's order."""
    costs: Costs
    training_pass: Estimate
    checkpoint_bytes: int
    """The tensors in one checkpoint, from all ranks."""
    world_size: int
    """All ranks of the run. ``costs.world_size`` is the data-parallel size."""
    mesh: dict[str, int]
    """The size of each axis of more than one rank, outermost first."""

    @property
    def sent_by_axis(self) -> dict[str, int]:
        """The bytes that a rank sends for one update along each axis of ``mesh``."""
        sent = {"dp_replicate": self.costs.sent_between_replicas, **self.costs.sent_by_axis}
        if "dp_replicate" not in self.mesh:
            # At stage 1, the ranks that divide the optimizer's state also average their gradients.
            sent["dp_shard"] = sent.get("dp_shard", 0.0) + sent["dp_replicate"]
        return {axis: round(sent.get(axis, 0.0)) for axis in self.mesh}

    def axes_between_nodes(self, per_node: int) -> list[str]:
        """Returns the axes along which some group of ranks spans several nodes."""
        sizes = list(self.mesh.values())
        return [axis for at, axis in enumerate(self.mesh) if per_node % math.prod(sizes[at:])]

    @property
    def total_bytes(self) -> int:
        """The peak memory of a rank."""
        return round(self.costs.resident + self.training_pass.peak_bytes)


class Forecaster:
    """Builds a config's task once, and forecasts any number of chains on it.

    The model is converted by the config's blocks, so that added and frozen parameters count. It is built from
    fake tensors, which take no memory, unless it needs real values.

    Args:
        settings: The run's config.
        world_size: The number of ranks to plan for.
        on_gpu: Whether to count what a GPU's kernels keep for backward. Tracing is always on the CPU.
    """

    def __init__(self, settings: Settings, world_size: int, on_gpu: bool = False) -> None:
        self.settings = settings
        self.world_size = world_size
        self.on_gpu = on_gpu
        check_targets(settings)
        self.blocks = [block for block in build_blocks(settings) if not isinstance(block, Auto)]
        """The blocks that the config names, without ``auto``."""
        self.optimizers: list[Optimizer] = []
        self._estimates: dict[tuple[str, int, bool], Estimate] = {}
        self._memos: dict[tuple[str, int], dict[Any, Any]] = {}
        self.is_fake = True
        if not self._build_fake():
            # If the config itself is at fault, the error is now raised in its usual form.
            self._build_real()
        try:
            self.batch = _largest_batch(self.data)
        except Exception as error:
            refuse_if_caused_by_input(error, self.data)
            raise

    def _build_fake(self) -> bool:
        """Returns whether the task could be built from fake tensors."""
        mode = fake_tensors()
        problems = Problems()
        # torch logs each operation that fails on fake tensors.
        logging.disable(logging.ERROR)
        try:
            self._build_task(mode)
            for cached in function_caches(self.task):
                cached.cache_clear()
            # Real values would not change a block's refusal, and a large model may not fit in memory.
            with problems.collect(), mode:
                convert(self.task, self.blocks, self.settings.seed)
            self.optimizers = self._build_optimizers()
        except Exception:
            return False
        finally:
            logging.disable(logging.NOTSET)
            problems.refuse()
        return True

    def _build_real(self) -> None:
        self.is_fake = False
        self._memos.clear()
        self._build_task(nullcontext())
        if path := initial_file(self.task):
            # Whether checkpoints can refer to the file depends on the values.
            load_initial_weights(self.task, path, self.blocks, self.settings.seed)
        convert(self.task, self.blocks, self.settings.seed)
        self.optimizers = self._build_optimizers()
        log.info("The model needs real values, so it was allocated for the plan.")

    def _build_task(self, around_model: AbstractContextManager[Any]) -> None:
        self.task, self.data = build_task(
            self.settings, Ranks(), 0, around_model=around_model, shapes_only=self.is_fake
        )
        setup_of(self.data).now()
        if self.settings.init_from:
            note_if_lasting(self.task, self.settings.init_from)
        with around_model, self._mock_trainer():
            self.task.setup("fit")
            self.task.configure_model()

    def _build_optimizers(self) -> list[Optimizer]:
        if not self.settings.own_optimizer:
            return [build_optimizer(self.task, self.settings)[0]]
        found: list[Optimizer] = []
        with suppress(Exception), self._mock_trainer():
            apply_to_collection(self.task.configure_optimizers(), Optimizer, found.append)
        if not found:
            log.info("configure_optimizers needs a running Trainer, so the plan assumes Adam's state.")
        return found

    @contextmanager
    def _mock_trainer(self) -> Iterator[None]:
        """Gives the task a ``trainer`` with the attributes that tasks commonly read."""
        steps = self.settings.trainer.max_steps or 1000
        optimizers, logger = self.optimizers, DummyLogger()
        self.task.trainer = SimpleNamespace(  # type: ignore[assignment]
            global_step=0, current_epoch=0, global_rank=0, local_rank=0, world_size=self.world_size,
            max_steps=steps, max_epochs=self.settings.trainer.max_epochs, estimated_stepping_batches=steps,
            is_global_zero=True, training=True, logger=logger, loggers=[logger], datamodule=self.data,
            optimizers=optimizers, strategy=SimpleNamespace(_lightning_optimizers=optimizers),
            lr_scheduler_configs=[SimpleNamespace(scheduler=Constant(each)) for each in optimizers],
        )  # fmt: skip
        try:
            yield
        finally:
            self.task.trainer = None

    def problems(self, blocks: Sequence[Block]) -> tuple[str, ...]:
        """Returns the reasons why ``blocks`` cannot run with this task, optimizer and world size."""
        optimizers = tuple(map(facts_of, self.optimizers))
        context = Context(optimizers, self.task.automatic_optimization, self.world_size)
        return resolve(blocks, context).problems

    def costs(self, blocks: Sequence[Block], batch: Any = None) -> tuple[Costs, dict[str, str | None]]:
        """Returns the costs under ``blocks``, and what each block's ``forecast`` returned, by name."""
        plan = resolve(blocks)
        params = list(self.task.parameters())
        costs = Costs(
            data_parallel_size(plan, self.world_size),
            [(param.numel(), param.element_size()) for param in params if param.requires_grad],
            sum(tensor.numel() * tensor.element_size() for tensor in (*params, *self.task.buffers())),
            max(map(_states_per_weight, self.optimizers), default=_ADAM_STATES),
            on_gpu=self.on_gpu,
            partners=0 if plan.pace is Pace.TOGETHER else plan.axes.get("dp_shard", 1),
            module=self.task,
            batch=self.batch if batch is None else batch,
            forward=partial(self._forward, plan),
            memo=self._memos.setdefault((repr(plan.holders(Phase.PRECISION)), batch_bytes(batch)), {}),
        )
        # Sharding divides what the other blocks have added, so the module phase comes last.
        ordered = sorted(plan.blocks, key=lambda block: Phase.MODULE in block.phases())
        summaries = {block.name: block.forecast(costs) for block in ordered}
        for finish in costs.at_end:
            finish()
        return costs, summaries

    def forecast(self, blocks: Sequence[Block], batch: Any = None) -> Forecast:
        """Returns the forecast for ``blocks`` on ``batch``, which by default is the largest one.

        Raises:
            Refused: If a run with these blocks would be refused.
        """
        plan = resolve(blocks)
        problems = Problems(self.problems(blocks))
        costs, summaries = self.costs(blocks, batch)
        actions = {}
        for block in plan.blocks:
            with problems.collect():
                actions[block.name] = summaries[block.name] or self._describe(block, plan)
        problems.refuse()

        whole = sum(
            param.numel() * param.element_size() for param in self.task.parameters() if param.requires_grad
        )
        unsharded = costs.gradients >= whole and costs.activation_share == 1
        training_pass = self._estimate(plan, self.batch if batch is None else batch, unsharded)
        if not unsharded:
            # The estimate freed every gradient, but this rank keeps its shards of them.
            shards = round(costs.gradients)
            training_pass = replace(
                training_pass,
                peak_bytes=round(training_pass.peak_bytes * costs.activation_share) + shards,
                plain_peak_bytes=round(training_pass.plain_peak_bytes * costs.activation_share) + shards,
            )
        if estimator := _estimator(plan):
            actions[estimator.name] = training_pass.description
        checkpoint_bytes = self._checkpoint_bytes(costs, plan.pace)
        return Forecast(
            actions, costs, training_pass, checkpoint_bytes, self.world_size, self._mesh(plan, costs)
        )

    def _mesh(self, plan: Plan, costs: Costs) -> dict[str, int]:
        axes = dict(plan.axes)
        if "dp_shard" in costs.sent_by_axis:
            axes.setdefault("dp_shard", costs.world_size)
        return {axis: size for axis, size in mesh_shape(self.world_size, axes).items() if size > 1}

    def _checkpoint_bytes(self, costs: Costs, pace: Pace) -> int:
        # Tied weights are saved once, and buffers that are not persistent not at all.
        state = {id(value): value for value in self.task.state_dict(keep_vars=True).values()}
        model = batch_bytes(list(state.values())) + costs.saved_block_state
        optimizer = costs.saved_optimizer_state
        size = model + optimizer + self.world_size * costs.saved_rank_state
        if pace is Pace.APART:
            # Each replica's model is saved beside the average. Rank 0's optimizer state is counted above.
            size += costs.replicas * model + (costs.replicas - 1) * optimizer
        return round(size)

    def _started(self, block: Block, plan: Plan) -> AbstractContextManager[Runtime]:
        """Starts ``block`` in this process alone, where every axis of the mesh has one rank."""
        ranks = Ranks()
        mesh = Mesh(ranks, dict.fromkeys(plan.axes, 1))
        weights = dict(self.task.named_parameters())
        site = Site(self.task, torch.device("cpu"), ranks, weights, mesh=mesh, block_name=block.name)
        return closing(block.start(site))

    def _describe(self, block: Block, plan: Plan) -> str:
        """Returns what the block's runtime says that it does, or else the first line of its docstring."""
        summary = (inspect.getdoc(type(block)) or "").partition("\n")[0]
        if axes := block.mesh_axes():
            # Such a block splits the model over ranks that are not here, so it cannot be started.
            return f"{summary} ({', '.join(f'{axis}={size}' for axis, size in axes.items())})"
        try:
            with self._started(block, plan) as runtime:
                return runtime.describe() or summary
        except Refused:
            raise
        except Exception:
            # A user's block may need real values to start.
            return summary

    def _estimate(self, plan: Plan, batch: Any, keeps_gradients: bool) -> Estimate:
        """Returns the estimate of a training pass. It is cached, because ``auto`` tries many chains."""
        if not self.task.automatic_optimization:
            raise Refused(
                "A task that optimizes manually cannot be planned: its training_step updates weights."
            )
        key = repr((_estimator(plan), plan.holders(Phase.PRECISION))), batch_bytes(batch), keeps_gradients
        if key not in self._estimates:
            try:
                self._estimates[key] = self._trace(plan, batch, keeps_gradients)
            except Refused as refusal:
                # A refusal with a cause means that the model failed on fake tensors.
                needs_real_values = self.is_fake and refusal.__cause__ is not None
                if not needs_real_values or 3 * self.costs([])[0].weights > psutil.virtual_memory().available:
                    raise
                self._build_real()
                self._estimates[key] = self._trace(plan, batch, keeps_gradients)
        return self._estimates[key]

    def _forward(self, plan: Plan, batch: Any) -> Any:
        with self._stepping(plan) as forward:
            return forward(batch)

    @contextmanager
    def _stepping(self, plan: Plan) -> Iterator[Callable[[Any], Any]]:
        """Gives a function that returns a batch's loss, in the plan's precision."""
        with ExitStack() as stack:
            stack.enter_context(self._mock_trainer())
            stack.enter_context(discarding_cached_results(self.task))
            stack.enter_context(fake_grouped_mm())
            if self.on_gpu:
                stack.enter_context(gpu_kernels())
            precision = Runtime()
            if holders := plan.holders(Phase.PRECISION):
                precision = stack.enter_context(self._started(holders[0], plan))
            takes_batch_index = len(inspect.signature(self.task.training_step).parameters) > 1
            batch_index = [0] if takes_batch_index else []
            yield quiet_forward(self.task, precision.forward_context, *batch_index)

    def _trace(self, plan: Plan, batch: Any, keeps_gradients: bool) -> Estimate:
        with self._stepping(plan) as step:
            forward = partial(step, batch)
            if estimator := _estimator(plan):
                return estimator.estimate_pass(TrainingPass(self.task, forward, keeps_gradients, self.on_gpu))
            return estimate(self.task, forward, keeps_gradients=keeps_gradients)


def data_parallel_size(plan: Plan, world_size: int) -> int:
    """Returns the number of replicas of the model. A mesh that does not fit is refused elsewhere."""
    return max(1, world_size // max(1, plan.model_parallel_size))


def _estimator(plan: Plan) -> Block | None:
    """Returns the block that supplies the estimate of a training pass, if there is one."""
    return next((block for block in plan.blocks if block.estimates_pass()), None)


def batch_bytes(batch: Any) -> int:
    """Returns the bytes of all tensors in a nested collection."""
    sizes: list[int] = []
    apply_to_collection(batch, torch.Tensor, lambda tensor: sizes.append(tensor.nbytes), allow_frozen=True)
    return sum(sizes)


def _largest_batch(data: LightningDataModule) -> Any:
    largest_batch = getattr(data, "largest_batch", None)
    if callable(largest_batch):
        return largest_batch()
    loader = data.train_dataloader()
    if not isinstance(loader, in_either(CombinedLoader)):
        loader = CombinedLoader(loader, "max_size_cycle")
    batches = (batch for batch, *_ in itertools.islice(iter(loader), _BATCHES_SAMPLED))
    largest = max(batches, key=batch_bytes, default=None)
    if largest is None:
        raise Refused("data: there is no training batch. Check the data and data.batch_size.")
    return largest


def _states_per_weight(optimizer: Optimizer) -> float:
    """Returns the size of the optimizer's state, as a multiple of the size of the weights."""
    rule, options = rule_of(optimizer), facts_of(optimizer).options
    if rule == "sgd":
        return 1 if "momentum" in options else 0
    if rule in ("adam", "adamw"):
        return _ADAM_STATES + 1 if "amsgrad" in options else _ADAM_STATES
    # Any other optimizer is measured, by one step on a small weight.
    weight = torch.zeros(64, 64, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    group = {**optimizer.param_groups[0], "params": [weight]}
    try:
        small = type(optimizer)([group], lr=1e-3)  # type: ignore[call-arg]
        small.step()
    except Exception:
        return _ADAM_STATES
    return batch_bytes(small.state[weight]) / weight.nbytes
