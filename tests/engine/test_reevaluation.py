"""A block can evaluate the loss again, sees skipped steps, and shares random numbers with the other ranks."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.engine.kit import Net, Run, check_every_resume, make_trainer, rank, run_on, world_size
from tests.lightning.package import pl
from trainer import ChainStrategy, Refused
from trainer.blocks import Amp, Clip, Ema, Fp16Allreduce, GradientMerge, Recompute, Sharding
from trainer.chain import Block, Phase, Runtime
from trainer.chain.distributed import dtensor

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


class Sam(Block):
    claims = (Phase.GRADIENT,)
    rho: float = 0.5

    def start(self, site):
        rho = self.rho

        class Perturbing(Runtime):
            def reevaluate(self, step, closure):
                scale = rho / step.grad_norm()
                before = [param.clone() for param in step.params.values()]
                for param in step.params.values():
                    param.add_(param.grad * scale)
                closure()
                for param, value in zip(step.params.values(), before, strict=True):
                    param.copy_(value)

        return Perturbing()


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in "ab"))

    def training_step(self, batch, index):
        x = batch.pop()
        weights = 1.0 + (x[:, 0] > 0)
        losses = (self.layers(x) - x.sin()).square().mean(1)
        return {"loss": (losses * weights).sum() / weights.sum(), "weight": weights.sum()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def plain_torch(rho):
    module = Line()
    params = list(module.parameters())
    for rows in X.split(8):
        grads = torch.autograd.grad(module.training_step([rows], 0)["loss"], params)
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        before = [param.detach().clone() for param in params]
        for param, grad in zip(params, grads, strict=True):
            param.data += rho * grad / norm
        grads = torch.autograd.grad(module.training_step([rows], 0)["loss"], params)
        for param, value, grad in zip(params, before, grads, strict=True):
            param.data = value - 0.5 * grad
    return module.state_dict()


def fit(blocks):
    k = next((block.k_steps for block in blocks if isinstance(block, GradientMerge)), 1)
    sampler = DistributedSampler(X, world_size(), rank(), shuffle=False)
    loader = DataLoader(TensorDataset(X), batch_size=8 // k // world_size(), sampler=sampler)
    make_trainer(ChainStrategy([Sam(), *blocks]), max_epochs=1).fit(module := Line(), loader)
    return module.state_dict()


EXACT = [[], [GradientMerge(k_steps=2)], [Recompute()], [Sharding(stage=1)], [Sharding(), GradientMerge()]]
ROUNDED = [[Amp(dtype="fp16", init_loss_scaling=64)], [Amp(master_weights=True), Sharding(stage=2)]]
ROUNDED += [[Amp(master_weights=True), GradientMerge()], [Fp16Allreduce()]]


def fit_each():
    return [fit(blocks) for blocks in EXACT + ROUNDED]


@pytest.mark.parametrize("size", [1, 2])
def test_sam_equals_a_plain_torch_loop_on_the_whole_batch(size):
    expected, without = plain_torch(0.5), plain_torch(0.0)
    assert max((expected[name] - without[name]).abs().max() for name in expected) > 0.05
    for results in run_on(size, fit_each):
        torch.testing.assert_close(results[: len(EXACT)], [expected] * len(EXACT), rtol=0, atol=1e-5)
        torch.testing.assert_close(results[len(EXACT) :], [expected] * len(ROUNDED), rtol=0, atol=1e-2)


def test_a_second_evaluation_repeats_dropout_and_leaves_statistics_and_logs_alone():
    again, once = Run([Sam(rho=0)]).fit(), Run([Clip(max=1e9)]).fit()
    torch.testing.assert_close(again.module.state_dict(), once.module.state_dict(), rtol=0, atol=0)
    assert len(again.module.seen) == 2 * len(once.module.seen)
    assert again.trainer.callback_metrics == once.trainer.callback_metrics


def resume_each(folder):
    return check_every_resume(Run([Sam(rho=0.05), Amp(), Ema(decay=0.5), Watching()]), folder, every=3)[1]


class Watching(Block):
    """Adds the same noise on every rank, and notes each step."""

    claims = (Phase.GRADIENT,)

    def start(self, site):
        class Noting(Runtime):
            steps, draws = [], []

            def transform(self, step):
                for param in step.params.values():
                    noise = torch.randn(param.shape, generator=site.generator)
                    param.grad.add_(dtensor.distribute_like(noise, param), alpha=0.01)
                self.draws.append(noise)

            def end_step(self, step, skipped):
                self.steps.append((step.index, skipped))

        return Noting()


def test_sam_and_shared_noise_resume_exactly_on_two_ranks(tmp_path):
    assert not any("exact" in line for line in run_on(2, resume_each, tmp_path)[0])


def draws():
    torch.manual_seed(rank())
    outcome = Run([Watching(), Sharding()], strategy={"exact_resume": False}).fit(max_steps=3)
    return torch.cat(outcome.trainer.strategy.chain.runtimes["watching"].draws).tolist()


def test_the_shared_generator_agrees_between_ranks_and_differs_between_steps():
    first, second = run_on(2, draws)
    assert first == second and len(set(first)) == 3


class OverflowsOnce(Net):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def training_step(self, batch, index):
        return super().training_step(batch, index) * (torch.inf if len(self.seen) == self.call else 1)


@pytest.mark.parametrize("call", [3, 4], ids=["first pass", "second pass"])
def test_an_overflow_in_either_pass_skips_the_step_and_end_step_sees_it(call):
    run = Run([Sam(), Amp(), Watching()], lambda: OverflowsOnce(call), validation=None)
    one, two, three = (run.fit(max_steps=steps) for steps in (1, 2, 3))
    assert all(map(torch.equal, one.module.parameters(), two.module.parameters()))
    assert three.trainer.strategy.chain.runtimes["watching"].steps == [(0, False), (1, True), (1, False)]


def test_manual_optimization_is_refused():
    module = Line()
    module.automatic_optimization = False
    with pytest.raises(Refused, match="sam evaluates the loss again"):
        make_trainer(ChainStrategy([Sam()]), max_steps=1).fit(module, DataLoader(TensorDataset(X)))
