"""The ways of splitting a model over the ranks that ``auto`` tries, in order."""

from collections.abc import Iterator
from typing import NamedTuple

from trainer.blocks import Sharding


class Layout(NamedTuple):
    """The sizes of the model's axes. The ranks that are left are data-parallel."""

    tensor: int
    stages: int

    @property
    def ranks(self) -> int:
        """The ranks that hold one replica of the model."""
        return self.tensor * self.stages


def shardings(replicas: int, per_node: int) -> Iterator[tuple[Sharding, str]]:
    """Yields the ways to shard, each with its reason. Those that send less between nodes come first.

    Args:
        replicas: The data-parallel size.
        per_node: How many of those ranks share a node.
    """
    lowest = "stage {} is the lowest at which the weights and their state leave room"
    yield Sharding(stage=1), lowest.format(1)
    if 1 < per_node < replicas:
        for stage in (2, 3):
            reason = f"stage {stage} leaves room within a node, so only gradients travel between nodes"
            yield Sharding(stage=stage, degree=per_node), reason
    for stage in (2, 3):
        yield Sharding(stage=stage), lowest.format(stage)


def model_layouts(world_size: int, per_node: int) -> list[Layout]:
    """Returns the splits of the model, those over the fewest ranks first.

    Tensor parallelism waits for collectives in every layer, so its groups stay inside a node. It has no
    bubble, so among splits over as many ranks the one with the fewest stages comes first.
    """
    layouts = [
        Layout(tensor, stages) for tensor in _divisors(per_node) for stages in _divisors(world_size // tensor)
    ]
    return sorted(layouts, key=lambda layout: (layout.ranks, layout.stages))[1:]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
