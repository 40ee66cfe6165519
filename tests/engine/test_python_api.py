"""ChainStrategy in a user's own Trainer."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.engine.kit import (
    History,
    Net,
    Points,
    SaveAtBoundaries,
    assert_same,
    each_step,
    make_trainer,
    notices,
    on_plateau,
    rank,
    run_on,
    sample,
    shuffled,
    world_size,
)
from tests.engine.test_exact_resume import Adversarial, Thaw, trainable
from tests.lightning.package import pl, tuner
from trainer import ChainStrategy, Refused
from trainer.blocks import Amp, Clip, Dgc, Ema, GradientMerge, Lamb, Recompute


def validation():
    return DataLoader(Points(4, augment=False), 2)


def fit(strategy, module=Net, data=shuffled, ckpt_path=None, **options):
    module = module()
    pl.seed_everything(0, verbose=False)
    trainer = make_trainer(strategy, logger=History(), **{"max_epochs": 2} | options)
    trainer.fit(module, data(), validation(), ckpt_path=ckpt_path)
    return trainer, module


def lbfgs(params):
    return torch.optim.LBFGS(params, 0.1, max_iter=2)


STOCK = [
    (Net, {}),
    (Net, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
    (Net, {"precision": "bf16-mixed", "gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    (lambda: Net(schedule=on_plateau), {"precision": "64-true", "val_check_interval": 2}),
    (Adversarial, {}),
]


def against_stock(number):
    module, options = STOCK[number]
    results = []
    for strategy in (pl.strategies.DDPStrategy() if world_size() > 1 else "auto", ChainStrategy()):
        trainer, trained = fit(strategy, module, **options)
        state = [trained.state_dict(), [optimizer.state_dict() for optimizer in trainer.optimizers]]
        results.append([state, trained.seen, trainer.logger.rows])
    assert_same(results[1][:2], results[0][:2])
    for (step, row), (stock_step, stock_row) in zip(results[1][2], results[0][2], strict=True):
        # Over ranks the same totals are summed in another order.
        assert (step, row) == (stock_step, pytest.approx(stock_row, rel=1e-6 * (world_size() - 1), abs=0))


def all_against_stock():
    for number in range(len(STOCK)):
        against_stock(number)


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_blocks_it_is_stock_lightning(ranks):
    run_on(ranks, all_against_stock)


def test_a_short_window_that_lightning_shrinks_is_named():
    with notices() as said:
        fit(ChainStrategy(), accumulate_grad_batches=3)
    assert len(said) == 1 and "GradientMerge(k_steps=3)" in said[0]


@pytest.mark.parametrize("optimizer", [lbfgs, torch.optim.Adam])
def test_blocks_that_leave_the_arithmetic_alone_give_stock_bits(optimizer):
    class Steady(Net):
        def __init__(self):
            super().__init__(optimizer, None)

    stock = fit("auto", Steady)[1]
    assert_same(fit(ChainStrategy([Recompute(), Ema()]), Steady)[1].state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("options", "block"),
    [
        ({"precision": "bf16-mixed"}, Amp(dtype="bf16")),
        ({"precision": "16-mixed"}, Amp(dtype="fp16")),
        ({"gradient_clip_val": 0.1}, Clip(max=0.1)),
        ({"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}, Clip(by="value", max=0.1)),
        ({"accumulate_grad_batches": 3}, GradientMerge(k_steps=3)),
    ],
)
def test_lightnings_spellings_are_the_blocks(options, block):
    expected = fit(ChainStrategy([Lamb(), block]))[1].state_dict()
    assert_same(fit(ChainStrategy([Lamb()]), **options)[1].state_dict(), expected)
    assert_same(fit(ChainStrategy([Lamb(), block]), **options)[1].state_dict(), expected)
    assert not fit(ChainStrategy([Lamb()]))[1].last.weight.equal(expected["last.weight"])


def test_fp16_on_a_cpu_is_fp16():
    assert fit(ChainStrategy(), precision="16-mixed", max_steps=1)[0].strategy.chain.plan.blocks == (
        Amp(dtype="fp16"),
    )


def test_every_disagreement_is_listed():
    blocks = [Amp(dtype="fp16"), Clip(max=2), GradientMerge(k_steps=2)]
    with pytest.raises(Refused) as refusal:
        fit(ChainStrategy(blocks), precision="bf16-mixed", gradient_clip_val=1, accumulate_grad_batches=4)
    keys = [problem.partition("=")[0] for problem in refusal.value.problems]
    assert keys == ["Trainer(precision", "Trainer(gradient_clip_val", "Trainer(accumulate_grad_batches"]


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: ChainStrategy([Ema]), "block instances"),
        (lambda: ChainStrategy("ema"), "got 'ema'"),
        (lambda: ChainStrategy(exact_resum=True), "Did you mean exact_resume"),
        (lambda: ChainStrategy(validate_every_n_steps=0), "validate_every_n_steps=0"),
        (lambda: fit(ChainStrategy(), callbacks=[SaveAtBoundaries("unused")]), "exact_resume=True"),
        (lambda: fit(ChainStrategy([GradientMerge()]), Adversarial), "gradient_merge.*optimizes manually"),
        (lambda: fit(ChainStrategy([Dgc()]), Adversarial), "dgc.*optimizes manually"),
        (lambda: fit(ChainStrategy([Dgc()], ddp_comm_hook=print)), "ddp_comm_hook would never be called"),
        (
            lambda: fit(
                ChainStrategy([Ema()]),
                plugins=pl.plugins.precision.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
            ),
            "loss scaler would not be used",
        ),
    ],
)
def test_refusals(attempt, reason):
    with pytest.raises(Refused, match=reason):
        attempt()


def test_an_optimizer_swapped_in_during_the_run_is_refused():
    class Swapping(Net):
        def on_train_epoch_end(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    with pytest.raises(Refused, match="took the place of the optimizer"):
        fit(ChainStrategy([Lamb()]), Swapping)


def nested(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.StepLR(optimizer, 2)]
    inner = lr_scheduler.SequentialLR(optimizer, phases, [3])
    outer = lr_scheduler.ChainedScheduler([inner, lr_scheduler.ExponentialLR(optimizer, 0.9)])
    return {"scheduler": outer, "interval": "step"}


def one_cycle(optimizer):
    return {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, 12), "interval": "step"}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("schedule", [nested, one_cycle, on_plateau])
def test_schedulers_drive_the_optimizer_that_replaces_theirs(schedule):
    def rates(strategy):
        monitor = pl.callbacks.LearningRateMonitor("step")
        fit(strategy, lambda: Net(schedule=schedule), callbacks=[monitor], max_epochs=3)
        return next(iter(monitor.lrs.values()))

    expected = rates("auto")
    assert rates(ChainStrategy([Lamb()])) == expected
    assert len(set(expected)) > 1


def test_manual_optimization_steps_every_optimizer_through_the_blocks():
    class Watched(Adversarial):
        def on_train_start(self):
            self.norms = []
            for optimizer in self.trainer.optimizers:
                optimizer.register_step_post_hook(self.note)

        def note(self, optimizer, *_):
            grads = [param.grad for param in optimizer.param_groups[0]["params"]]
            self.norms.append((type(optimizer).__name__, torch.nn.utils.get_total_norm(grads).item()))

    module = fit(ChainStrategy([Lamb(), Clip(max=1e-3), Amp(dtype="fp16", init_loss_scaling=64)]), Watched)[1]
    assert module.norms == [("LambOptimizer", pytest.approx(1e-3, rel=1e-4))] * 12


def thaw_on_ranks():
    module = fit(ChainStrategy([Lamb()]), lambda: Net(trainable, None), callbacks=[Thaw()])[1]
    return module.first.weight.detach()


def test_what_a_callback_thaws_is_trained_and_averaged_over_ranks():
    first, second = run_on(2, thaw_on_ranks)
    assert first.equal(second) and not first.equal(Net().first.weight)


class Evaluated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.loss(batch).item()

    def on_validation_start(self):
        self.weight_at_start = self.last.weight.detach().clone()


def plain_loss(state):
    module = Evaluated().eval()
    module.load_state_dict(state, strict=False)
    return sum(module.loss(batch).item() for batch in validation()) / 2


def test_every_entry_point_sees_the_average_and_leaves_the_live_weights(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(
        tmp_path, "best", monitor="val_loss", mode="max", save_on_train_epoch_end=False
    )
    trainer, module = fit(ChainStrategy([Ema(decay=0.9)]), Evaluated, callbacks=[saver], max_epochs=1)
    live, averages = copy.deepcopy(module.state_dict()), trainer.strategy.chain.runtimes["ema"].averages
    averaged = pytest.approx(plain_loss(live | averages))
    assert plain_loss(live) != averaged
    assert module.weight_at_start.equal(averages["last.weight"])
    assert trainer.callback_metrics["val_loss"].item() == averaged
    assert trainer.validate(module, validation(), verbose=False)[0]["val_loss"] == averaged
    assert trainer.test(module, validation(), verbose=False)[0]["val_loss"] == averaged
    assert sum(trainer.predict(module, validation())) / 2 == averaged
    assert trainer.test(module, validation(), "best", verbose=False)[0]["val_loss"] == averaged
    other = make_trainer(ChainStrategy([Ema(decay=0.9)]))
    assert (
        other.test(Evaluated(), validation(), tmp_path / "best.ckpt", verbose=False)[0]["val_loss"]
        == averaged
    )
    assert_same(module.state_dict(), live)
    assert_same(torch.load(tmp_path / "best.ckpt")["state_dict"], live)


def test_an_average_is_not_used_for_other_weights():
    trainer, _ = fit(ChainStrategy([Ema()]), Evaluated, max_steps=2)
    for evaluator in (trainer, make_trainer(ChainStrategy([Ema()]))):
        with notices() as said:
            result = evaluator.validate(Evaluated(), validation(), verbose=False)
        assert result[0]["val_loss"] == pytest.approx(plain_loss(Evaluated().state_dict()))
        assert len(said) == 1


def test_a_callback_that_swaps_weights_for_validation_keeps_the_live_ones():
    class Swap(pl.Callback):
        def on_validation_start(self, trainer, module):
            self.kept = module.last.weight.detach().clone()
            module.last.weight.data.zero_()

        def on_validation_end(self, trainer, module):
            module.last.weight.data.copy_(self.kept)

    assert_same(fit(ChainStrategy([Ema()]), callbacks=[Swap()])[1].state_dict(), fit("auto")[1].state_dict())


@pytest.mark.parametrize("exact", [False, True])
def test_a_second_fit_goes_on_with_the_blocks_state(exact):
    trainer, module = fit(ChainStrategy([Recompute(), Ema(), GradientMerge()], exact_resume=exact))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, shuffled(), validation())
    assert trainer.global_step == 6
    assert trainer.strategy.chain.runtimes["ema"].counts == [6]
    assert sorted(index for batch in module.seen[8:] for index in batch) == list(range(14))


def test_early_stopping_stops_where_it_does_in_stock_lightning():
    def steps(strategy):
        return fit(strategy, callbacks=[pl.callbacks.EarlyStopping("val_loss", 10, 2)], max_epochs=9)[
            0
        ].global_step

    assert steps(ChainStrategy([Lamb(), Ema()], exact_resume=True)) == steps("auto") == 12


@pytest.mark.parametrize("exact", [False, True])
def test_the_learning_rate_finder_leaves_no_trace(exact, tmp_path):
    def weights(search):
        module, strategy = (
            Net(schedule=each_step),
            ChainStrategy([Lamb(), Ema(decay=0.5)], exact_resume=exact),
        )
        trainer = make_trainer(strategy, max_steps=3, default_root_dir=tmp_path)
        pl.seed_everything(0)
        if search:
            tuner.Tuner(trainer).lr_find(module, shuffled(), num_training=5, update_attr=False)
            pl.seed_everything(0)
        trainer.fit(module, shuffled())
        return module.state_dict(), strategy.chain.runtimes["ema"].state_dict()

    assert_same(weights(search=True), weights(search=False))


def structure(module):
    return [
        (name, type(part), "forward" in vars(part), len(part._forward_hooks), len(part._state_dict_hooks))
        for name, part in module.named_modules()
    ] + [(name, id(param), param.dtype, param.requires_grad) for name, param in module.named_parameters()]


class Broken(Net):
    def configure_optimizers(self):
        raise KeyError("broken")


class FailsLater(Net):
    def validation_step(self, batch, batch_idx):
        raise KeyError("broken")


@pytest.mark.parametrize(
    ("module", "extra", "error"),
    [
        (Net, Lamb(exclude_from_weight_decay="nothing"), Refused),
        (lambda: Net(lambda params: torch.optim.SGD(params, 0.1)), Lamb(), Refused),
        (Broken, Lamb(), KeyError),
        (FailsLater, Lamb(), KeyError),
    ],
)
def test_a_failed_fit_leaves_the_module_and_the_trainer_as_they_were(module, extra, error):
    module = module()
    before, weights = structure(module), copy.deepcopy(module.state_dict())
    blocks = [Recompute(), Amp(master_weights=True, keep_fp32="last"), GradientMerge(), Ema(), extra]
    trainer = make_trainer(ChainStrategy(blocks), max_epochs=1)
    with pytest.raises(error):
        trainer.fit(module, shuffled(), validation())
    assert structure(module) == before
    assert_same(module.state_dict(), weights)
    assert (trainer.accumulate_grad_batches, trainer.precision) == (1, "32-true")


class Weighted(pl.LightningModule):
    """A batch is a list of samples, and its weight is their number."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))

    def loss(self, indices):
        x, y = (torch.stack([sample(index)[part] for index in indices]) for part in (0, 1))
        return (x @ self.weight - y[:, 0]).square().mean()

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch) if batch else self.weight.sum(), "weight": len(batch)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def uneven_batches(of_rank):
    sizes = [[0, 5, 1, 2, 3], [4, 1, 0, 7, 1]][of_rank]
    return [
        list(range(10 * number + of_rank, 10 * number + of_rank + size)) for number, size in enumerate(sizes)
    ]


WEIGHING = [
    (3, [GradientMerge(k_steps=3)], {}),
    (3, [], {"accumulate_grad_batches": 3}),
    (2, [GradientMerge(), Dgc(sparsity=0, min_numel=1)], {}),
    (1, [], {}),
]


def train_by_weight():
    results = []
    for _, blocks, options in WEIGHING:
        data = DataLoader(uneven_batches(rank()), None)
        trainer = make_trainer(ChainStrategy(blocks), max_epochs=1, use_distributed_sampler=False, **options)
        trainer.fit(module := Weighted(), data)
        results.append(module.weight.detach())
    return results


@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_give_the_mean_over_all_samples_of_an_update(ranks):
    for (k, _, _), actual in zip(WEIGHING, run_on(ranks, train_by_weight)[-1], strict=True):
        module = Weighted()
        optimizer = module.configure_optimizers()
        for start in range(0, 5, k):
            indices = [
                i for r in range(ranks) for batch in uneven_batches(r)[start : start + k] for i in batch
            ]
            if indices:
                optimizer.zero_grad()
                module.loss(indices).backward()
                optimizer.step()
        torch.testing.assert_close(actual, module.weight.detach())


@pytest.mark.parametrize("weight", [-1, float("nan"), torch.ones(2)])
def test_a_weight_that_is_no_count_is_refused(weight):
    class Wrong(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "weight": weight}

    with pytest.raises(Refused, match="weight"):
        fit(ChainStrategy([Ema()]), Wrong)


SCRIPT = """
import os

import torch

from tests.engine.kit import make_trainer, shuffled
from tests.engine.test_python_api import Evaluated, validation
from tests.lightning.package import pl
from trainer import ChainStrategy
from trainer.blocks import Dgc, Ema

if __name__ == "__main__":
    # The default launcher runs this script again for the second rank.
    for method in ["popen"] if "LOCAL_RANK" in os.environ else ["fork", "spawn", "popen"]:
        pl.seed_everything(0)
        blocks = [Dgc(sparsity=0.5, min_numel=1), Ema(decay=0.9)]
        strategy = ChainStrategy(blocks, exact_resume=True, start_method=method)
        trainer = make_trainer(strategy, devices=2, max_steps=3)
        trainer.fit(module := Evaluated(), shuffled(batch_size=2))
        trainer.save_checkpoint(f"{method}.ckpt")
        if method != "spawn":
            result = trainer.validate(module, validation(), verbose=False)
            if trainer.is_global_zero:
                torch.save(result, f"{method}.pt")
        os.environ.pop("MASTER_PORT", None)
"""


@pytest.mark.long
def test_lightnings_launchers_give_the_same_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    files = [torch.load(tmp_path / f"{method}.ckpt") for method in ("popen", "spawn", "fork")]
    states = [(saved["state_dict"], saved["chain"]["blocks"]["ema"]["averages"]) for saved in files]
    assert_same(states[1:], [states[0]] * 2)
    for method in ("popen", "fork"):
        loss = torch.load(tmp_path / f"{method}.pt")[0]["val_loss"]
        assert loss == pytest.approx(plain_loss(states[0][0] | states[0][1]))
