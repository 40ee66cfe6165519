"""What a run will hold and send on each rank, as blocks foretell it without running."""

from dataclasses import dataclass, field


@dataclass
class Costs:
    """Starts as plain data-parallel training. Each block's ``forecast`` then changes it. All in bytes."""

    world_size: int
    trainable: list[tuple[int, int]]
    """For each trainable tensor, its number of values and the bytes of one."""
    weights: float
    states_per_weight: float
    """How many tensors of a weight's size the optimizer keeps for it."""
    gradients: float = field(init=False)
    optimizer_state: float = field(init=False)
    block_state: float = 0.0
    batches_per_step: int = 1
    buffers: float = field(init=False)
    """The exchange's copy of the gradients."""
    sent_per_step: float = field(init=False)
    saved_optimizer_state: float = field(init=False)
    """The optimizer's state in a checkpoint, which holds all of it however the ranks divide it."""
    saved_block_state: float = 0.0
    """What blocks put in a checkpoint once, through ``state_dict``."""
    saved_rank_state: float = 0.0
    """What blocks put in a checkpoint for each rank, through ``rank_state_dict``."""

    def __post_init__(self) -> None:
        self.gradients = sum(values * size for values, size in self.trainable)
        self.optimizer_state = self.saved_optimizer_state = self.states_per_weight * self.gradients
        self.buffers = self.gradients * (self.world_size > 1)
        self.sent_per_step = self.all_reduce(self.gradients)

    def all_reduce(self, size: float) -> float:
        """What a rank sends in a ring all-reduce of ``size`` bytes."""
        return 2 * size * (self.world_size - 1) / self.world_size

    @property
    def resident(self) -> float:
        """All but what a forward and backward pass allocates, which includes the gradients."""
        return self.weights + self.optimizer_state + self.block_state + self.buffers
