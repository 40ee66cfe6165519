"""Built-in blocks refuse a user's block for what it declares, whatever its name."""

import pytest

from trainer.blocks import ASync, Compile, Ema, Lamb, Lars, Sharding
from trainer.chain import Block, Phase, Trait, resolve


def block_with(*traits):
    class Mine(Block):
        claims = (Phase.GRADIENT,)

        def traits(self):
            return traits

    return Mine()


@pytest.mark.parametrize(
    ("block", "excluded"),
    [
        (ASync(), {Trait.DISPATCH_MODE}),
        (Compile(), {Trait.DISPATCH_MODE}),
        (Sharding(stage=1), {Trait.PER_RANK_STATE}),
        (Sharding(stage=2), {Trait.PER_RANK_STATE, Trait.DISPATCH_MODE, Trait.SYNCHRONIZES_SHARDS}),
        (Sharding(stage=2, degree=2), {Trait.DISPATCH_MODE}),
        (Ema(), {Trait.AVERAGES_WEIGHTS}),
        (Lamb(), set()),
    ],
)
def test_a_block_refuses_exactly_the_traits_that_it_cannot_run_with(block, excluded):
    assert not resolve([block, block_with()]).problems
    assert {trait for trait in Trait if resolve([block, block_with(trait)]).problems} == excluded


@pytest.mark.parametrize("cls", [Lamb, Lars])
def test_layerwise_optimizers_declare_the_weight_decay_that_they_replace(cls):
    assert cls(weight_decay=0.25).optimizer_overrides() == {"weight_decay": 0.25}
