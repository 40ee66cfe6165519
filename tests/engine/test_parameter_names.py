"""Saved optimizer state reaches the parameter of the same name, in whatever order the optimizer has them."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.engine.kit import Net, Run, SaveAtStep, assert_same, make_trainer, rank, run_on, shuffled
from tests.engine.test_exact_resume import Thaw
from tests.lightning.package import pl
from trainer import ChainStrategy, Refused
from trainer.blocks import LocalSgd, Sharding
from trainer.chain import Block, Pace, Phase, Runtime
from trainer.chain.distributed import dtensor
from trainer.engine.checkpoint.io import peek
from trainer.engine.checkpoint.optimizers.parameter_names import members, reorder


def permuted(items, seed):
    items = list(items)
    random.Random(seed).shuffle(items)
    return items


class NeverSynchronized(Block):
    claims = (Phase.EXCHANGE,)
    pace = Pace.APART

    def start(self, site):
        return Runtime()


def net_in_order(seed):
    def optimizer(params):
        params = permuted(params, seed)
        matrices, vectors = ([p for p in params if p.dim() == dims] for dims in (2, 1))
        return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "lr": 0.05}], 0.02)

    return lambda: Net(optimizer)


def named_state(outcome):
    weights, state = outcome.trainer.strategy.chain.site.weights, outcome.trainer.optimizers[0].state
    named = {name: (weight.detach(), state.get(weight, {})) for name, weight in weights.items()}
    return dtensor.gathered(named)


def assert_resumes_in_another_order(run, module_in_order, path):
    whole = run.but(module=module_in_order(0)).fit(callbacks=[SaveAtStep(int(path.stem), path)])
    resumed = run.but(module=module_in_order(10)).fit(path)
    orders = [members(o.trainer.optimizers, o.trainer.strategy.chain.site.weights) for o in (whole, resumed)]
    assert orders[0] != orders[1]
    assert_same(named_state(resumed), named_state(whole))
    assert set(resumed.said) <= set(whole.said)


def resume_each_chain(folder):
    chains = {"owners": Sharding(stage=1), "shards": Sharding(stage=3), "localsgd": LocalSgd(k_steps=2)}
    for name, block in chains.items():
        assert_resumes_in_another_order(Run([block]), net_in_order, folder / name / "5.ckpt")
    # Each rank has its own order, as it would if the parameters came from a set.
    assert_resumes_in_another_order(
        Run([NeverSynchronized()]), lambda seed: net_in_order(seed + rank()), folder / "5.ckpt"
    )


def test_replicas_and_sharded_folders_follow_names(tmp_path):
    run_on(2, resume_each_chain, tmp_path)
    for name in ("owners", "shards"):
        saved = peek(tmp_path / name / "5.ckpt")
        names = [name for group in saved["chain"]["members"][0] for name in group]
        keys = {index: state["exp_avg"].key for index, state in saved["optimizer_states"][0]["state"].items()}
        assert keys == {index: f"optimizer_states.0.state.{name}.exp_avg" for index, name in enumerate(names)}


def test_a_file_follows_names_and_still_loads_in_plain_torch_and_lightning(tmp_path):
    assert_resumes_in_another_order(Run(), net_in_order, tmp_path / "4.ckpt")
    saved = torch.load(tmp_path / "4.ckpt", weights_only=True)
    module = net_in_order(0)()
    optimizer = module.configure_optimizers()["optimizer"]
    optimizer.load_state_dict(saved["optimizer_states"][0])
    assert all(optimizer.state[p]["exp_avg"].shape == p.shape for p in module.parameters())
    trainer = make_trainer("auto", max_steps=6)
    trainer.fit(module, shuffled(), ckpt_path=tmp_path / "4.ckpt")
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {6}


def test_a_group_that_a_fine_tuning_callback_added_comes_back(tmp_path):
    def module_in_order(seed):
        def optimizer(params):
            return torch.optim.AdamW(permuted((p for p in params if p.requires_grad), seed), 0.02)

        return lambda: Net(optimizer, schedule=None)

    assert_resumes_in_another_order(Run(callbacks=lambda: [Thaw()]), module_in_order, tmp_path / "6.ckpt")


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("seed", range(8))
def test_reordering_gives_the_state_dict_that_torch_writes_for_that_order(seed):
    torch.manual_seed(seed)
    weights = {name: nn.Parameter(torch.randn(2)) for name in "abcde"}
    unnamed = [nn.Parameter(torch.randn(2)) for _ in range(2)]
    labels = {param: f"label {number}" for number, param in enumerate([*weights.values(), *unnamed])}

    def build(seed):
        groups = []
        for names in ("aab__", "cde"):
            # Unnamed tensors can only keep their order among themselves.
            others = iter(unnamed)
            params = [weights[n] if n in weights else next(others) for n in permuted(names, seed)]
            groups.append({"params": [(labels[param], param) for param in params]})
        return torch.optim.Adam(groups)

    first, second = build(seed), build(seed + 100)
    # e never gets a gradient, and so has no state.
    sum(param.square().sum() for param in labels if param is not weights["e"]).backward()
    first.step()
    first.state["count"] = 3
    second.state = first.state
    state = first.state_dict()
    untouched = copy.deepcopy(state)
    assert_same(reorder(state, *members([first, second], weights)), second.state_dict())
    assert_same(state, untouched)


class Fitted(pl.LightningModule):
    def __init__(self, reverse):
        super().__init__()
        torch.manual_seed(0)
        self.reverse, self.layer = reverse, nn.Linear(4, 1)

    def training_step(self, batch, index):
        return (self.layer(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        params = list(self.parameters())
        return torch.optim.LBFGS(params[::-1] if self.reverse else params, max_iter=2)


def test_lbfgs_resumes_in_its_own_order_and_refuses_another(tmp_path):
    def fit(reverse, path=None, callbacks=()):
        trainer = make_trainer(ChainStrategy(exact_resume=True), max_steps=4, callbacks=list(callbacks))
        pl.seed_everything(0, verbose=False)
        trainer.fit(module := Fitted(reverse), shuffled(), ckpt_path=path)
        return module.state_dict()

    whole = fit(False, callbacks=[SaveAtStep(2, tmp_path / "2.ckpt")])
    assert_same(fit(False, tmp_path / "2.ckpt"), whole)
    with pytest.raises(Refused, match=r"order of the optimizer's parameters cannot change.*LBFGS"):
        fit(True, tmp_path / "2.ckpt")
