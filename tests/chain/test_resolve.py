import random
from itertools import product

import pytest
import torch

from trainer.blocks import BLOCKS, Amp, Dgc, Ema, GradientMerge, Lamb, Lars
from trainer.chain import Block, Context, Needs, Phase, resolve
from trainer.chain.optimizers import facts_of
from trainer.chain.resolve import OptimizerFacts


def block(name, *claims, **declarations):
    namespace = {"__module__": __name__, "name": name, "claims": claims, **declarations}
    return type("Own", (Block,), namespace)()


def only_problem(blocks, **context):
    (problem,) = resolve(blocks, Context(**context)).problems
    return problem


def test_the_listing_order_changes_neither_plan_nor_problems():
    chance, blocks = random.Random(0), [cls() for cls in BLOCKS.values()]
    context = Context((OptimizerFacts("sgd", frozenset({"maximize"})),), automatic=False, world_size=1)
    for _ in range(50):
        chosen = chance.sample(blocks, chance.randint(2, len(blocks)))
        assert resolve(chosen, context) == resolve(chance.sample(chosen, len(chosen)), context)


def test_blocks_follow_their_phase_then_their_order_then_their_name():
    late, early = block("a", Phase.MODULE, order=60), block("z", Phase.MODULE, order=1)
    both = block("both", Phase.EXCHANGE, Phase.AFTER_UPDATE, order=95)
    plan = resolve([Ema(), both, late, block("m", Phase.MODULE), early, block("b", Phase.MODULE), Amp()])
    assert plan.names == ["amp", "z", "b", "m", "a", "both", "ema"]
    assert [holder.name for holder in plan.holders(Phase.AFTER_UPDATE)] == ["ema", "both"]


@pytest.mark.parametrize(("first", "second"), list(product(Phase, repeat=2)))
def test_two_holders_clash_only_in_a_one_holder_phase(first, second):
    problems = resolve([block("one", first), block("two", second)]).problems
    single = (Phase.PRECISION, Phase.ACCUMULATE, Phase.EXCHANGE, Phase.UPDATE)
    assert len(problems) == (first == second and first in single)
    assert all("one and two" in problem and first.value in problem for problem in problems)


@pytest.mark.parametrize("phase", [Phase.MODULE, Phase.AFTER_UPDATE])
def test_one_side_declaring_a_conflict_is_enough(phase):
    problem = only_problem([GradientMerge(), block("own", phase, conflicts={"gradient_merge": "it is so"})])
    assert all(part in problem for part in ("own", "gradient_merge", "it is so"))


def test_an_exchange_that_steps_tensors_refuses_any_rule_that_it_does_not_know():
    assert "dgc and lars" in only_problem([Lars(), Dgc()])
    assert "dgc and lion" in only_problem(
        [block("lion", Phase.UPDATE), Dgc()], optimizers=(OptimizerFacts("sgd"),)
    )
    assert not resolve([Lamb(), Dgc()], Context((OptimizerFacts("adam"),))).problems


def test_blocks_that_share_no_rule_are_named_together():
    assert "dgc and own" in only_problem([Dgc(), block("own", Phase.GRADIENT, needs=Needs(rules=("Lion",)))])


def test_needs():
    assert "listed twice" in only_problem([Ema(), Ema(decay=0.5)])
    assert "claims no phase" in only_problem([block("own")])
    assert "automatic" in only_problem([Amp(master_weights=True), Ema()], automatic=False)
    assert "at least 2" in only_problem(
        [block("own", Phase.EXCHANGE, needs=Needs(min_ranks=2))], world_size=1
    )
    lbfgs = (facts_of(torch.optim.LBFGS([torch.zeros(1)])),)
    assert "LBFGS makes several" in only_problem([Amp(dtype="fp16"), Ema()], optimizers=lbfgs)


def test_every_problem_is_listed():
    plan = resolve([Lamb(), Lars(), GradientMerge()], Context((OptimizerFacts("sgd"),), automatic=False))
    assert sorted(problem.split()[0] for problem in plan.problems) == ["gradient_merge,", "lamb", "lamb"]


def test_a_subclass_keeps_its_rule_unless_it_steps_differently():
    class Renamed(torch.optim.AdamW): ...

    class Altered(torch.optim.AdamW):
        def step(self, closure=None): ...

    rules = [facts_of(cls([torch.zeros(1)])).rule for cls in (torch.optim.Adam, Renamed, Altered)]
    assert rules == ["adam", "adamw", "Altered"]
