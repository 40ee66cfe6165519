"""Reports what ``lora`` trains, and warns of adapters that the model does not use."""

from trainer.blocks.lora import Lora, describe_base
from trainer.blocks.lora.converting import adapter_layers
from trainer.chain import Runtime, Site, Step


class Adapting(Runtime):
    """The runtime of ``lora``. The adapters are part of the model, so it has no state."""

    def __init__(self, settings: Lora, site: Site) -> None:
        self.settings, self.site = settings, site
        self.layers = adapter_layers(site.module)
        self.checked = False

    def before_update(self, step: Step) -> None:
        if self.checked:
            return
        self.checked = True
        idle = [name for name, param in step.params.items() if param.grad is None and ".lora_" in name]
        # A rank of a split model, or one that shards the optimizer, has only some of the gradients.
        if idle and self.site.world.size == 1:
            self.site.say(
                f"{self.settings.name}: the adapter of {idle[0].partition('.lora_')[0]} had no gradient in "
                "the first step. If the model reads that layer's weight without calling it, the adapter has "
                f"no effect: leave it out of {self.settings.key('targets')}."
            )

    def describe(self) -> str:
        trained = {name: weight for name, weight in self.site.weights.items() if weight.requires_grad}
        parts = [f"adapters of rank {self.settings.rank} on {len(self.layers)} layers"]
        if self.settings.quantize:
            parts.append("frozen linear layers in nf4")
        if whole := [name for name in trained if ".lora_" not in name]:
            parts.append(f"also trains {', '.join(whole[:2])}{', ...' if len(whole) > 2 else ''}")
        count = sum(weight.numel() for weight in trained.values())
        return f"{', '.join(parts)}; {count:,} trained values{describe_base(self.site.module)}"
