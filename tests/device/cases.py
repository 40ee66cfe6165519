"""The runs that every device must get right, and those of them that the stand-in device cannot carry."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tests.blocks.harness import QUICK_SETTINGS
from trainer.blocks import BLOCKS
from trainer.chain import Context, Split, resolve

README_CHAIN = ("recompute", "lamb", "dgc", "ema", "amp")


@dataclass(frozen=True)
class Case:
    names: tuple[str, ...]
    ranks: int
    settings: Mapping[str, Mapping] = field(default_factory=dict)
    early_optimizer: bool = False
    """The optimizer, with its state, is built before the model moves to the device."""

    def blocks(self, defaults=QUICK_SETTINGS):
        return [BLOCKS[name](**defaults.get(name, {}) | self.settings.get(name, {})) for name in self.names]

    def __str__(self):
        parts = ["+".join(self.names) or "no_blocks"]
        parts += [f"{key}={value}" for values in self.settings.values() for key, value in values.items()]
        if self.early_optimizer:
            parts.append("early_optimizer")
        return "-".join([*parts, f"ranks={self.ranks}"])


def _on_one_and_two(*names, **options):
    cases = [Case(names, ranks, **options) for ranks in (1, 2)]
    return [case for case in cases if not resolve(case.blocks(), Context(world_size=case.ranks)).problems]


CASES = [
    *(case for name in sorted(BLOCKS) for case in _on_one_and_two(name)),
    *_on_one_and_two(*README_CHAIN),
    *_on_one_and_two(early_optimizer=True),
    *_on_one_and_two("amp", settings={"amp": {"master_weights": True}}),
    Case(("amp", "clip"), 2, {"amp": {"dtype": "fp16"}}),
    Case(("diloco", "ema"), 2, {"diloco": {"fragments": 2, "bits": 8}}),
    *(Case(("a_sync", name), 2) for name in ("lamb", "lars", "ema")),
    Case(("a_sync", "ema"), 2, {"a_sync": {"k_steps": 2}}),
    *(Case(("sharding", "ema"), 2, {"sharding": {"stage": stage}}) for stage in (1, 2)),
    *_on_one_and_two("sharding", settings={"sharding": {"offload": True}}),
    Case(("sharding", "lamb"), 2, {"sharding": {"stage": 1, "offload": True}}),
]


def exemption(case):
    """Why the stand-in device cannot run ``case``, which ``make gpu`` then does. None if it can."""
    if "compile" in case.names:
        return "torch.compile has no code generator for the device"
    if case.ranks > 1 and any(block.splits() == Split.WEIGHTS for block in case.blocks()):
        return "FSDP and DTensors need the streams and the device mesh of a real accelerator"
    return None


CARRIED = [case for case in CASES if exemption(case) is None]
EXEMPT = [case for case in CASES if exemption(case) is not None]
