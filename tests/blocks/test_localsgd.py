import math

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.blocks.harness import (
    CountedCollectives,
    Scripted,
    Task,
    adamw,
    assert_same,
    differs,
    fit,
    mlp,
    random_tensors,
    rank,
    sgd,
    snapshot,
    trainer_for,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, Ema, LocalSgd

SHAPES = {"a": (40, 30), "b": (5,)}
STEPS = 13
CASES = {
    "fixed": LocalSgd(k_steps=3, begin_step=2),
    "from the start": LocalSgd(k_steps=5, begin_step=0),
    "adaptive": LocalSgd(k_steps=4, adaptive=True, max_k_steps=5),
}


def tensors(seed):
    return random_tensors(SHAPES, seed, dtype=torch.float64)


def rate(step):
    """Warms up, then falls."""
    return min(0.05 * (step + 1), 0.1 * 0.85 ** (step - 1))


def loss_at(of_rank, step):
    return (1 + of_rank) / (1 + step) ** 1.5


class Known(Scripted):
    """Its loss has a given value too."""

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return loss - loss.detach() + loss_at(rank(), index)

    def on_train_batch_start(self, *_):
        self.counter.calls = []

    def on_train_batch_end(self, *_):
        self.history.append((snapshot(self.model), sum(size for _, size in self.counter.calls)))


def train(block):
    def build(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    task, batches = Known(tensors(0), build), [tensors(100 * rank() + step + 1) for step in range(STEPS)]
    with CountedCollectives() as task.counter:
        fit(task, batches, [block], [{}], val_check_interval=4)
    return task.history, task.evaluated, snapshot(task.model)


def train_all():
    return {name: train(block) for name, block in CASES.items()}


def mean(models):
    return {name: sum(model[name] for model in models) / len(models) for name in SHAPES}


def reference(block, size):
    """For each step: every rank's weights, and whether they were averaged."""
    models = [tensors(0) for _ in range(size)]
    velocities = [dict.fromkeys(SHAPES, 0) for _ in range(size)]
    k, last = block.k_steps, 0
    for step in range(STEPS):
        for of_rank, (w, u) in enumerate(zip(models, velocities, strict=True)):
            for name, grad in tensors(100 * of_rank + step + 1).items():
                u[name] = 0.9 * u[name] + grad
                w[name] = w[name] - rate(step) * u[name]
        if due := step + 1 <= block.begin_step or step + 1 - last == k:
            models, last = [mean(models) for _ in models], step + 1
            if block.adaptive and step + 1 > block.begin_step:
                ratio = loss_at(0, step) / loss_at(0, 0) * max(map(rate, range(step + 1))) / rate(step)
                k = min(block.max_k_steps, math.ceil(block.k_steps * math.sqrt(ratio)))
        yield [dict(model) for model in models], due


@pytest.fixture(scope="module", params=[1, 3], ids=["one rank", "three ranks"])
def results(request):
    return on_ranks(request.param, train_all)


@pytest.mark.parametrize("name", CASES)
def test_ranks_follow_the_formulas_and_evaluate_their_average(results, name):
    expected = list(reference(CASES[name], len(results)))
    for of_rank, result in enumerate(results):
        history, evaluated, final = result[name]
        for (weights, sent), (models, due) in zip(history, expected, strict=True):
            torch.testing.assert_close(weights, models[of_rank], rtol=0, atol=1e-12)
            assert sent >= 8 * 1205 if due and len(results) > 1 else sent <= 16
        torch.testing.assert_close(evaluated, [mean(expected[step][0]) for step in (3, 7, 11)])
        torch.testing.assert_close(final, mean(expected[-1][0]))
        assert_same(final, results[0][name][2])


def test_the_adaptive_case_does_change_its_period():
    steps = [step + 1 for step, (_, due) in enumerate(reference(CASES["adaptive"], 3)) if due]
    assert steps[:3] == [1, 5, 7]


class SaveEveryStep(pl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(self.folder / f"{trainer.global_step}.ckpt")


def stopped_and_not(folder):
    data = TensorDataset(*torch.randn(2, 60, 8, generator=torch.Generator().manual_seed(0)))

    def run(steps, checkpoint=None, **options):
        task = Task(mlp(norm=nn.BatchNorm1d), adamw())
        blocks = [LocalSgd(k_steps=3, adaptive=True), Ema(decay=0.5), Amp(master_weights=True)]
        trainer = trainer_for(blocks, exact_resume=True, max_steps=steps, max_epochs=-1, **options)
        trainer.fit(task, DataLoader(data, 4, shuffle=True), ckpt_path=checkpoint)
        final = snapshot(task.model)
        trainer.save_checkpoint(folder / f"end-{steps}.ckpt")
        trainer.test(task, DataLoader([0] * 3), verbose=False)
        return final, task.evaluated[-1]

    whole = run(9, callbacks=[SaveEveryStep(folder)])
    shorter = [run(steps)[0] for steps in (3, 5)]
    return whole, shorter, [run(9, folder / f"{name}.ckpt") for name in (2, 4, 5, "end-3", "end-5")]


def test_resume_is_exact_and_a_checkpoint_holds_the_average(tmp_path):
    results = on_ranks(3, stopped_and_not, tmp_path)
    for whole, _, resumed in results:
        for run in (whole, *resumed):
            assert_same(run, results[0][0])
    (final, evaluated), shorter, _ = results[0]
    assert differs(final, evaluated)
    for name in ("3", "end-3"):
        saved = torch.load(tmp_path / f"{name}.ckpt", weights_only=True)
        assert_same({key.removeprefix("model."): w for key, w in saved["state_dict"].items()}, shorter[0])
        assert differs(*(replica["weights"] for replica in saved["chain"]["replicas"][:2]))
    alone = Task(mlp(norm=nn.BatchNorm1d))
    trainer_for([LocalSgd(), Ema()]).test(
        alone, DataLoader([0]), ckpt_path=tmp_path / "9.ckpt", verbose=False
    )
    torch.testing.assert_close(alone.evaluated[-1], evaluated)


def with_a_frozen_tensor():
    task = Scripted(random_tensors(SHAPES, 0), sgd())
    task.model.a.requires_grad_(False)
    with CountedCollectives() as counter:
        fit(task, [random_tensors(SHAPES, rank() + 1)] * 2, [LocalSgd(k_steps=1)])
    return task.model.a.detach(), max(size for name, size in counter.calls if name == "all_reduce")


def test_what_no_rank_has_moved_is_neither_sent_nor_rounded():
    for frozen, largest in on_ranks(3, with_a_frozen_tensor):
        assert_same(frozen, random_tensors(SHAPES, 0)["a"])
        assert largest < 100


def test_a_loss_that_is_not_positive_keeps_k_and_says_so(caplog):
    task = Scripted({"w": -torch.ones(1)})
    chain = fit(task, [{"w": torch.ones(1)}] * 6, [LocalSgd(k_steps=2, adaptive=True)]).strategy.chain
    assert chain.metrics() == {"localsgd_k_steps": 2, "localsgd_averagings": 3}
    assert "needs a positive loss" in caplog.text


@pytest.mark.parametrize("settings", [{"max_k_steps": 8}, {"max_k_steps": 2, "adaptive": True}])
def test_a_cap_without_a_meaning_is_refused(settings):
    with pytest.raises(Refused, match="max_k_steps"):
        LocalSgd(**settings)
