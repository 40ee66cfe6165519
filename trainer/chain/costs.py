"""The memory, compute and traffic that blocks predict for a run, for ``command=plan`` and ``auto``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def ring_all_reduce_bytes(size: float, ranks: int) -> float:
    """Returns what each of ``ranks`` ranks sends in a ring all-reduce of ``size`` bytes."""
    return 2 * size * (ranks - 1) / ranks


@dataclass
class Costs:
    """What one rank holds and sends, in bytes.

    It starts as the costs of plain data-parallel training, and each block's ``forecast`` then changes it.
    """

    world_size: int
    """The data-parallel size: the world size divided by the ranks that split one replica of the model."""
    trainable: list[tuple[int, int]]
    """For each trainable tensor, its number of elements and the bytes of one element."""
    weights: float
    """All parameters and buffers, frozen ones too."""
    states_per_weight: float
    """How many tensors of a weight's size the optimizer keeps for it."""
    gradients: float = field(init=False)
    optimizer_state: float = field(init=False)
    block_state: float = 0.0
    """What blocks keep in memory, such as a moving average of the weights."""
    batches_per_step: int = 1
    """The number of batches whose gradients are accumulated for one update."""
    buffers: float = field(init=False)
    """Communication buffers, such as DDP's copy of the gradients."""
    sent_per_step: float = field(init=False)
    """What the rank sends for one update."""
    saved_optimizer_state: float = field(init=False)
    """The optimizer's state in a checkpoint, which holds all of it however the ranks divide it."""
    saved_block_state: float = 0.0
    """What blocks put in a checkpoint once, through ``state_dict``."""
    saved_rank_state: float = 0.0
    """What blocks put in a checkpoint for each rank, through ``rank_state_dict``."""
    on_gpu: bool = False
    """Whether the run uses GPUs."""
    sent_by_axis: dict[str, float] = field(default_factory=dict)
    """The parts of ``sent_per_step`` that come from splitting the model or its state, by mesh axis. The rest
    is the synchronization of the replicas."""
    shards: int = 1
    """How many data-parallel ranks divide one replica's gradients among themselves."""
    passes_per_batch: int = 1
    """The number of forward and backward passes that a batch is cut into, as by a pipeline."""
    pass_starts_per_batch: int = 1
    """A batch's forward passes, and those of its backward passes that do not directly follow one."""
    sent_outside_layers: dict[str, float] = field(default_factory=dict)
    """The parts of ``sent_by_axis`` that come from outside the repeated layers, which no pipeline divides."""
    skipped_layers: float = 0.0
    """The share of its layers that an interleaved stage calls again, without running them, in a later run."""
    unused: set[str] = field(default_factory=set)
    """The parameters that the rank holds but only other stages of a pipeline use, by name."""
    narrow_weights: bool = False
    """Whether passes use 16-bit copies of the trained weights."""
    bubble: float = 0.0
    """The share of a batch's time in which a rank waits for the other stages of a pipeline."""
    sent_for_shared_gradients: float = 0.0
    """The part of a pipeline's traffic that sums gradients, and so shrinks if those are sharded."""
    activation_share: float = 1.0
    """A rank's activations, relative to those of the unsplit model on the whole batch. Blocks multiply it."""
    held: dict[str, float] = field(default_factory=dict)
    """For the parameters that a model axis divides, by name, the share of each that the rank holds."""
    module: nn.Module | None = None
    """The unsplit LightningModule, on the CPU. Its weights are usually fake tensors, which have no values."""
    batch: Any = None
    """The training batch that the plan is for."""
    forward: Callable[[Any], Any] | None = None
    """Runs the module on a batch, in the run's precision, and returns the loss."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """For what a block has measured. Forecasts of the same module, batch and precision share it."""
    on_recompute: list[Callable[[Collection[nn.Module]], None]] = field(default_factory=list)
    """Functions that add what a split costs more when the given modules run again in backward."""
    partners: int = 0
    """The data-parallel ranks that make each update together. All of them, unless replicas train apart."""
    at_end: list[Callable[[], None]] = field(default_factory=list)
    """Called after all forecasts, for costs that depend on how later blocks split the model."""

    def __post_init__(self) -> None:
        self.partners = self.partners or self.world_size
        self.gradients = sum(numel * size for numel, size in self.trainable)
        self.optimizer_state = self.saved_optimizer_state = self.states_per_weight * self.gradients
        self.buffers = self.gradients if self.world_size > 1 else 0
        self.sent_per_step = self.all_reduce(self.gradients)

    def all_reduce(self, size: float) -> float:
        """Returns what a rank sends in a ring all-reduce of ``size`` bytes over the replicas."""
        return ring_all_reduce_bytes(size, self.replicas)

    @property
    def frozen(self) -> float:
        """The parameters of the unsplit model that are not trained."""
        params = () if self.module is None else self.module.parameters()
        return sum(param.numel() * param.element_size() for param in params if not param.requires_grad)

    @property
    def replicas(self) -> int:
        """The number of ranks that hold the same gradients, or the same shard of them."""
        return self.world_size // self.shards

    @property
    def sent_between_replicas(self) -> float:
        """What a rank sends for one update to synchronize the replicas. Exchange blocks set it."""
        return self.sent_per_step - sum(self.sent_by_axis.values())

    @sent_between_replicas.setter
    def sent_between_replicas(self, size: float) -> None:
        self.sent_per_step = size + sum(self.sent_by_axis.values())

    def hold(self, shares: Mapping[str, float]) -> None:
        """Leaves the rank only a share of what it holds so far of each named parameter, and of its state."""
        assert self.module is not None
        params = dict(self.module.named_parameters())

        def held_bytes(trained_only: bool) -> float:
            counted = {name: p for name, p in params.items() if p.requires_grad or not trained_only}
            return sum(p.numel() * p.element_size() * self.held.get(name, 1.0) for name, p in counted.items())

        weights, trained = held_bytes(False), held_bytes(True)
        self.held.update({name: self.held.get(name, 1.0) * share for name, share in shares.items()})
        self.weights -= weights - held_bytes(False)
        self.trainable = [
            (round(param.numel() * self.held.get(name, 1.0)), param.element_size())
            for name, param in params.items()
            if param.requires_grad and self.held.get(name, 1.0)
        ]
        share = held_bytes(True) / max(1.0, trained)
        self.gradients *= share
        self.optimizer_state *= share
        self.block_state *= share
        self.buffers *= share
        self.sent_between_replicas *= share

    def send_along(self, axis: str, size: float) -> None:
        """Adds ``size`` bytes for each update to the traffic along a mesh axis that splits something."""
        self.sent_by_axis[axis] = self.sent_by_axis.get(axis, 0.0) + size
        self.sent_per_step += size

    @property
    def resident(self) -> float:
        """The memory held between passes. Gradients count towards the peak of a pass instead."""
        return self.weights + self.optimizer_state + self.block_state + self.buffers


@dataclass(frozen=True)
class TrainingPass:
    """A forward and backward pass that ``Block.estimate_pass`` is asked about."""

    module: nn.Module
    """The LightningModule, on the CPU. Its weights are usually fake tensors, which have no values."""
    forward: Callable[[], Any]
    """Runs the module on a batch, in the run's precision, and returns the loss."""
    keeps_gradients: bool = True
    """False if each gradient is freed once it is complete, as under sharding."""
    on_gpu: bool = False
    """Whether the run that is being planned uses GPUs."""


@dataclass(frozen=True)
class Estimate:
    """The memory and compute of one forward and backward pass."""

    peak_bytes: int
    """The most memory that the pass holds at once. New gradients count, and weights do not."""
    plain_peak_bytes: int
    """The same without activation checkpointing."""
    extra_flops: float
    """The added compute, as a fraction of the plain pass's matrix products, convolutions and attention."""
    description: str
    """What is done to which modules."""
    flops: int = 0
    """The FLOPs of the plain pass."""
