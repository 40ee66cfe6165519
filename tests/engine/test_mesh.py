"""Blocks that declare mesh axes, on four real processes, against the same run in one."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

from tests.engine.kit import SaveAtBoundaries, assert_same, make_trainer, run_on
from tests.lightning.package import pl
from trainer import ChainStrategy, Refused
from trainer.blocks import ASync, Clip, Ema, Fp16Allreduce, Lars, LocalSgd
from trainer.chain import Block, Context, Pace, Phase, Runtime, Split, resolve
from trainer.chain.distributed import dtensor

X = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))


class SplitMlp(Block):
    claims = (Phase.MODULE,)

    def mesh_axes(self):
        return {"tp": 2}

    def splits(self):
        return Split.WEIGHTS

    def start(self, site):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(site.module, site.mesh.device_mesh(site.device.type, "tp"), plan)
        return Runtime()


class AcrossNodes(Block):
    """Averages gradients between groups of two ranks. Inside a group, DDP does."""

    claims = (Phase.EXCHANGE,)

    def mesh_axes(self):
        return {"dp_shard": 2}

    def exchange_axis(self):
        return "dp_replicate"

    def start(self, site):
        ranks = site.mesh[self.exchange_axis()]

        class Averaging(Runtime):
            def exchange(self, step):
                ranks.average_gradients_(list(step.params.values()))

        return Averaging()


class InsideNodes(AcrossNodes):
    def exchange_axis(self):
        return "dp_shard"


class Mlp(pl.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.dropout, self.samples = nn.Dropout(dropout), SumMetric()

    def loss(self, x):
        return (self.down(self.up(self.dropout(self.first(x))).tanh()) - x.sin()).square().mean()

    def training_step(self, batch, index):
        return {"loss": self.loss(batch[0]), "weight": len(batch[0])}

    def validation_step(self, batch, index):
        self.samples.update(len(batch[0]))
        self.log("val_loss", self.loss(batch[0]), batch_size=len(batch[0]))
        self.log("samples", self.samples)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9, foreach=False)


def fit(blocks, replicas, dropout=0.0, ckpt_path=None, callbacks=()):
    pl.seed_everything(0, verbose=False)
    strategy = ChainStrategy([*blocks, Clip(max=0.2), Ema(decay=0.5)], exact_resume=True)
    trainer = make_trainer(strategy, max_steps=6, callbacks=list(callbacks))
    train = DataLoader(TensorDataset(X), batch_size=8 // replicas, shuffle=True)
    trainer.fit(module := Mlp(dropout), train, DataLoader(TensorDataset(X[:7]), 2), ckpt_path=ckpt_path)
    assert strategy.chain.site.ranks.size == replicas
    weights = dtensor.gathered({name: param.detach() for name, param in module.named_parameters()})
    return {"weights": weights, "metrics": dict(trainer.callback_metrics), **strategy.chain.metrics()}


def on_a_mesh(folder):
    results = {
        "tp": fit([SplitMlp()], 2, callbacks=[SaveAtBoundaries(folder)]),
        "tp, lars": fit([SplitMlp(), Lars(coeff=0.1)], 2),
        "outer": fit([AcrossNodes()], 4),
        "both": fit([AcrossNodes(), InsideNodes()], 4),
    }
    # Ranks that split the model must draw the same masks, or the check of the replicas fails.
    whole = fit([SplitMlp()], 2, dropout=0.3, callbacks=[SaveAtBoundaries(folder / "dropout")])
    assert_same(fit([SplitMlp()], 2, dropout=0.3, ckpt_path=folder / "dropout/3.ckpt"), whole)
    return results


def test_a_run_on_a_mesh_equals_the_run_in_one_process_and_resumes_on_any_layout(tmp_path):
    plain, lars = fit([], 1), fit([Lars(coeff=0.1)], 1)
    assert plain["metrics"]["samples"] == 7 and plain["grad_norm"] > 0.2
    for results in run_on(4, on_a_mesh, tmp_path):
        expected = {name: lars if "lars" in name else plain for name in results}
        torch.testing.assert_close(results, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(fit([], 1, ckpt_path=tmp_path / "2.ckpt"), plain, rtol=0, atol=1e-5)


def test_axes_that_do_not_divide_the_ranks_are_refused():
    with pytest.raises(Refused, match=r"split_mlp \(tp=2\) needs a multiple of 2 processes"):
        fit([SplitMlp()], 1)


class Apart(InsideNodes):
    pace = Pace.APART


@pytest.mark.parametrize(
    ("blocks", "reason"),
    [
        ([AcrossNodes(), InsideNodes()], None),
        ([SplitMlp(), AcrossNodes()], None),
        ([AcrossNodes(), Fp16Allreduce()], "one holder"),
        ([InsideNodes(), LocalSgd()], "one holder"),
        ([SplitMlp(), ASync()], "never wait"),
        ([Apart()], "dp or dp_replicate"),
    ],
)
def test_each_axis_has_one_exchange(blocks, reason):
    problems = resolve(blocks, Context(world_size=4)).problems
    assert reason in " ".join(problems) if reason else not problems
