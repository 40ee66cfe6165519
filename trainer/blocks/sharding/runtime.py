"""What the runtimes of all stages share, and the one for a group of a single rank."""

from collections.abc import Sequence

from torch.optim import Optimizer

from trainer.blocks.sharding import Sharding
from trainer.blocks.sharding.offload import Offload
from trainer.chain import Runtime, Site, Step


class ShardingRuntime(Runtime):
    """Knows the ranks that share one replica, and offloads the optimizer's state."""

    def __init__(self, settings: Sharding, site: Site) -> None:
        self.settings = settings
        self.site = site
        self.group = site.mesh[settings.exchange_axis()]
        """The ranks that divide one replica among themselves."""
        self.offloads: dict[Optimizer, Offload] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if not self.settings.offload:
            return
        site, key = self.site, self.settings.key("offload")
        site.layout.state_on_host.update(site.weights)
        if optimizers and site.device.type == "cpu":
            site.say(f"{key} saves no memory here, because the run's device is the host.")
        for optimizer in optimizers:
            offload = self.offloads[optimizer] = Offload(optimizer, site)
            if not offload.in_buckets:
                site.say(
                    f"{key}: {type(optimizer).__name__} may take statistics across tensors, so all of its "
                    "state is on the device during an update. It is on the host during the passes."
                )

    def end_step(self, step: Step, skipped: bool) -> None:
        if step.optimizer in self.offloads:
            self.offloads[step.optimizer].finish()

    def describe(self) -> str:
        return self.settings.describe_options(self.site.ranks.size)

    def close(self) -> None:
        for offload in self.offloads.values():
            offload.close()


class OneShard(ShardingRuntime):
    """Stages 2 and 3 in a group of one rank, where there is nothing to shard."""

    def exchange(self, step: Step) -> None:
        self.group.average_gradients_(list(step.params.values()))

    def describe(self) -> str:
        return (
            f"stage {self.settings.stage} in one process, whose shard is the whole model" + super().describe()
        )
