"""The memory, compute and traffic of a chain, from a model whose tensors take no memory."""

import inspect
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities import CombinedLoader
from torch.optim import Optimizer

from trainer.app.build.data import setup_of
from trainer.app.build.optimizer import build_optimizer
from trainer.app.build.task import blame_input, build_task, check_targets
from trainer.app.commands.plan.gpu_kernels import gpu_kernels
from trainer.app.config.schema import Settings
from trainer.blocks import Recompute
from trainer.blocks.recompute.estimating import Estimate, estimate
from trainer.blocks.recompute.planner.torch_internals import FakeTensorMode, start_autograd
from trainer.chain import Block, Context, Pace, Phase, Refused, Site, resolve
from trainer.chain.costs import Costs
from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import Problems
from trainer.chain.optimizers import facts_of, rule_of
from trainer.engine.dry_run import quiet_forward
from trainer.engine.schedules import Constant

log = logging.getLogger("trainer")

_BATCHES_SEEN = 16


@dataclass(frozen=True)
class Forecast:
    actions: dict[str, str]
    """What each block will do, in the chain's order."""
    costs: Costs
    training_pass: Estimate
    checkpoint_bytes: int
    """The tensors in one checkpoint, from all ranks."""

    @property
    def total_bytes(self) -> int:
        return round(self.costs.resident + self.training_pass.peak_bytes)


class Forecaster:
    def __init__(self, settings: Settings, world_size: int, on_gpu: bool = False) -> None:
        """The model is always traced on the CPU. With ``on_gpu``, it keeps what a GPU's kernels would."""
        self.settings, self.world_size, self.on_gpu = settings, world_size, on_gpu
        check_targets(settings)
        self.optimizers: list[Optimizer] = []
        self._passes: dict[Any, Estimate] = {}
        start_autograd()
        try:
            # torch logs each operation that fails on fake tensors.
            logging.disable(logging.ERROR)
            self._build(FakeTensorMode(allow_non_fake_inputs=True))
        except Exception:
            self.is_fake = False
        else:
            self.is_fake = True
        finally:
            logging.disable(logging.NOTSET)
        if not self.is_fake:
            # An error of the config's own comes again now, in its true form.
            self._allocate()
        try:
            self.batch = _largest_batch(self.data)
        except Exception as error:
            blame_input(error, self.data)
            raise

    def _allocate(self) -> None:
        self.is_fake = False
        self._build(nullcontext())
        log.info("The model needs real values, so it was allocated for the plan.")

    def _build(self, around: AbstractContextManager[Any]) -> None:
        self.task, self.data = build_task(self.settings, Ranks(), 0, around_model=around)
        setup_of(self.data).now()
        with around, self._stand_in_trainer():
            self.task.setup("fit")
            self.task.configure_model()
        self.optimizers = self._optimizers()

    def _optimizers(self) -> list[Optimizer]:
        if not self.settings.own_optimizer:
            return [build_optimizer(self.task, self.settings)[0]]
        found: list[Optimizer] = []
        with suppress(Exception), self._stand_in_trainer():
            apply_to_collection(self.task.configure_optimizers(), Optimizer, found.append)
        if not found:
            log.info("configure_optimizers needs a running Trainer, so the plan assumes Adam's state.")
        return found

    @contextmanager
    def _stand_in_trainer(self) -> Iterator[None]:
        """What a task is likely to ask of its Trainer."""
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
        context = Context(
            tuple(map(facts_of, self.optimizers)), self.task.automatic_optimization, self.world_size
        )
        return resolve(blocks, context).problems

    def costs(self, blocks: Sequence[Block]) -> tuple[Costs, dict[str, str | None]]:
        params = list(self.task.parameters())
        costs = Costs(
            self.world_size,
            [(param.numel(), param.element_size()) for param in params if param.requires_grad],
            sum(tensor.numel() * tensor.element_size() for tensor in (*params, *self.task.buffers())),
            max(map(_states_per_weight, self.optimizers), default=2),
        )
        # Sharding divides what the other blocks have added, so the module phase comes last.
        ordered = sorted(resolve(blocks).blocks, key=lambda block: Phase.MODULE in block.phases())
        return costs, {block.name: block.forecast(costs) for block in ordered}

    def forecast(self, blocks: Sequence[Block], batch: Any = None) -> Forecast:
        """Refuses what a run would refuse."""
        problems, plan = Problems(self.problems(blocks)), resolve([*map(self._traceable, blocks)])
        costs, told = self.costs(blocks)
        actions = {}
        for block in plan.blocks:
            with problems.collect():
                actions[block.name] = told[block.name] or self._describe(block)
        problems.refuse()
        whole = costs.gradients >= sum(values * size for values, size in costs.trainable)
        training_pass = self._pass(plan.blocks, self.batch if batch is None else batch, whole)
        if not whole:
            # Only this rank's shards of the gradients stay.
            shards = round(costs.gradients)
            peak, plain = training_pass.peak_bytes + shards, training_pass.plain_peak_bytes + shards
            training_pass = replace(training_pass, peak_bytes=peak, plain_peak_bytes=plain)
        if Recompute.name in actions:
            actions[Recompute.name] = training_pass.description
        return Forecast(actions, costs, training_pass, self._checkpoint_bytes(costs, plan.pace))

    def _traceable(self, block: Block) -> Block:
        """Pinned memory needs a GPU. Offloading to disk frees the same tensors."""
        if self.on_gpu and isinstance(block, Recompute) and block.offload == "host":
            return block.model_copy(update={"offload": "disk"})
        return block

    def _checkpoint_bytes(self, costs: Costs, pace: Pace) -> int:
        # Tied weights are saved once, and buffers that are not persistent not at all.
        state = {id(value): value for value in self.task.state_dict(keep_vars=True).values()}
        model = batch_bytes(list(state.values())) + costs.saved_block_state
        optimizer, ranks = costs.saved_optimizer_state, self.world_size
        size = model + optimizer + ranks * costs.saved_rank_state
        if pace is Pace.APART:
            # Each rank's own model is saved beside the average. Rank 0's optimizer state is counted above.
            size += ranks * model + (ranks - 1) * optimizer
        return round(size)

    def _start(self, block: Block, stack: ExitStack) -> Any:
        site = Site(self.task, torch.device("cpu"), Ranks(), dict(self.task.named_parameters()))
        runtime = block.start(site)
        stack.callback(runtime.close)
        return runtime

    def _describe(self, block: Block) -> str:
        try:
            with ExitStack() as stack:
                return self._start(block, stack).describe()
        except Refused:
            raise
        except Exception:
            # A user's block may need real values to start.
            return (inspect.getdoc(type(block)) or "").partition("\n")[0]

    def _pass(self, blocks: Sequence[Block], batch: Any, keeps_gradients: bool) -> Estimate:
        if not self.task.automatic_optimization:
            raise Refused(
                "A task that optimizes manually cannot be planned: its training_step updates weights."
            )
        recompute = next((block for block in blocks if isinstance(block, Recompute)), None)
        precision = next((block for block in blocks if Phase.PRECISION in block.phases()), None)
        key = recompute, precision, batch_bytes(batch), keeps_gradients
        if key not in self._passes:
            try:
                self._passes[key] = self._trace(precision, recompute, batch, keeps_gradients)
            except Refused as refusal:
                room = psutil.virtual_memory().available
                if not self.is_fake or refusal.__cause__ is None or 3 * self.costs([])[0].weights > room:
                    raise
                self._allocate()
                self._passes[key] = self._trace(precision, recompute, batch, keeps_gradients)
        return self._passes[key]

    def _trace(
        self, precision: Block | None, recompute: Recompute | None, batch: Any, keeps: bool
    ) -> Estimate:
        with ExitStack() as stack:
            stack.enter_context(self._stand_in_trainer())
            if self.on_gpu:
                stack.enter_context(gpu_kernels())
            context = self._start(precision, stack).forward_context if precision else nullcontext
            index = [0] * (len(inspect.signature(self.task.training_step).parameters) > 1)
            forward = quiet_forward(self.task, context, *index)
            return estimate(self.task, lambda: forward(batch), recompute, keeps)


def batch_bytes(batch: Any) -> int:
    sizes: list[int] = []
    apply_to_collection(batch, torch.Tensor, lambda tensor: sizes.append(tensor.nbytes), allow_frozen=True)
    return sum(sizes)


def _largest_batch(data: Any) -> Any:
    if callable(getattr(data, "largest_batch", None)):
        return data.largest_batch()
    loader = data.train_dataloader()
    loader = loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader, "max_size_cycle")
    batches = (batch for batch, *_ in itertools.islice(iter(loader), _BATCHES_SEEN))
    largest = max(batches, key=batch_bytes, default=None)
    if largest is None:
        raise Refused("data: there is no training batch. Check the data and data.batch_size.")
    return largest


def _states_per_weight(optimizer: Optimizer) -> float:
    rule, options = rule_of(optimizer), facts_of(optimizer).options
    if rule in ("adam", "adamw", "sgd"):
        return ("momentum" in options) if rule == "sgd" else 2 + ("amsgrad" in options)
    weight = torch.zeros(64, 64, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    try:
        small = type(optimizer)([{**optimizer.param_groups[0], "params": [weight]}], lr=1e-3)  # type: ignore
        small.step()
    except Exception:
        return 2
    return batch_bytes(small.state[weight]) / weight.nbytes
