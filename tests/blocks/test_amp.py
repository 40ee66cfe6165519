import copy
import math
import pickle

import pytest
import torch
from torch import nn

from tests.blocks.harness import (
    Scripted,
    Task,
    adamw,
    assert_same,
    differs,
    fit,
    mlp,
    random_tensors,
    regression_batches,
    sgd,
    snapshot,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, Clip, Dgc, Ema, Lamb

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MASTERS = Amp(master_weights=True)


def bare_loop(model, batches, dtype, scaler):
    optimizer = adamw()(model)
    for inputs, targets in batches:
        with torch.autocast("cpu", dtype):
            loss = (model(inputs).float() - targets).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return snapshot(model)


@pytest.mark.parametrize("name", DTYPES)
def test_it_equals_torchs_autocast_and_scaler_through_real_overflows(name):
    batches, task = regression_batches(16), Task(mlp(), adamw())
    amp = Amp(
        dtype=name, init_loss_scaling=2**23, decr_every_n_nan_or_inf=1, decr_ratio=0.5, incr_every_n_steps=3
    )
    health = fit(task, batches, [amp]).strategy.chain.metrics()
    scaler = torch.amp.GradScaler("cpu", 2**23, growth_interval=3, enabled=name == "fp16")
    assert_same(task.history[-1], bare_loop(mlp(), batches, DTYPES[name], scaler))
    assert health.get("loss_scale", 1) == scaler.get_scale()
    assert (0 < health["skipped_steps"] < 12) == (name == "fp16")


def output_types(model):
    seen = {}
    for name, module in model.named_children():
        module.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out.dtype}))
    return seen


@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("name", DTYPES)
def test_kept_modules_compute_in_fp32(name, master_weights):
    task = Task(mlp())
    seen = output_types(task.model)
    fit(task, regression_batches(2), [Amp(dtype=name, keep_fp32="3", master_weights=master_weights)])
    assert (seen["0"], seen["3"]) == (DTYPES[name], torch.float32)
    assert not any("forward" in vars(module) for module in task.modules())


def test_a_kept_module_can_fill_the_callers_list():
    class Appending(nn.Linear):
        def forward(self, pair, outputs):
            assert pair[0] is pair[1] and pair[0].dtype == torch.float32
            outputs.append(super().forward(pair[0]))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.kept = nn.Linear(8, 8), Appending(8, 8)

        def forward(self, x):
            self.kept([self.first(x)] * 2, outputs := [])
            return outputs[0]

    task = Task(Model())
    fit(task, regression_batches(2), [Amp(keep_fp32="kept")])
    assert differs(*task.history)


def test_it_says_so_when_a_kept_module_is_never_called(caplog):
    fit(Task(nn.TransformerEncoderLayer(8, 2, 8)), regression_batches(1), [Amp(keep_fp32="out_proj")])
    assert "did not call model.self_attn.out_proj" in caplog.text


@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("name", DTYPES)
def test_an_overflow_moves_no_weight_moment_schedule_average_or_statistic(name, master_weights):
    def build(model):
        optimizer = adamw()(model)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}
        ]

    def run(batches):
        task = Task(mlp(norm=nn.BatchNorm1d), build)
        amp = Amp(dtype=name, master_weights=master_weights, init_loss_scaling=64)
        trainer = fit(task, batches, [amp, Ema(decay=0.5), Lamb()], [0])
        for state in (task.history[-1], task.evaluated[-1]):
            del state["1.num_batches_tracked"]
        return task.history[-1], task.evaluated[-1], trainer.optimizers[0].param_groups[0]["lr"]

    clean = regression_batches(4)
    spoiled = (torch.full((4, 8), math.inf), clean[0][1])
    assert_same(run([spoiled, *clean[:2], spoiled, *clean[2:]]), run(clean))


def test_a_run_that_can_only_skip_says_so(caplog):
    batches = [{"w": torch.full((2,), math.nan)}] * 10
    fit(Scripted({"w": torch.ones(2)}), batches, [Amp(dtype="fp16")])
    assert "steps in a row" not in caplog.text
    task = Scripted({"w": torch.ones(2)})
    fit(task, batches, [Amp(dtype="fp16", use_dynamic_loss_scaling=False)])
    assert "amp has skipped 10 steps in a row" in caplog.text
    assert_same(task.history[-1], {"w": torch.ones(2)})


def test_a_model_stored_in_fp16_is_refused():
    with pytest.raises(Refused, match=r"model\.0\.weight.*master_weights"):
        fit(Task(mlp().half()), regression_batches(1), [Amp(dtype="fp16")])


@pytest.mark.parametrize("name", DTYPES)
def test_a_16_bit_model_trains_as_autocast_does(name):
    """Autocast rounds fp32 weights to the values that the 16-bit model holds."""

    class Recording(Task):
        def training_step(self, batch, index):
            self.stored = {name: param.dtype for name, param in self.model.named_parameters()}
            return super().training_step(batch, index)

    tasks = []
    for master_weights in (False, True):
        tasks.append(Recording(mlp(norm=nn.LayerNorm), adamw()))
        amp = Amp(dtype=name, master_weights=master_weights, init_loss_scaling=64)
        fit(
            tasks[-1], regression_batches(5), [amp, Lamb(), Ema(decay=0.5), Clip()], [0], val_check_interval=2
        )
    assert_same(tasks[1].history, tasks[0].history)
    assert_same(tasks[1].evaluated, tasks[0].evaluated)
    assert (tasks[1].stored["0.weight"], tasks[1].stored["1.weight"]) == (DTYPES[name], torch.float32)
    assert_same(dict(tasks[1].model.named_parameters()), dict(tasks[0].model.named_parameters()))


def test_masters_keep_updates_that_are_too_small_for_16_bits():
    task = Scripted({"w": torch.ones(3)}, sgd(lr=1e-4, momentum=0))
    fit(task, [{"w": torch.ones(3)}] * 10, [MASTERS])
    torch.testing.assert_close(task.model.w.data, torch.full((3,), 0.999))


class Thawing(Task):
    def on_train_batch_start(self, batch, index):
        self.model[0].requires_grad_(index >= 1)
        self.model[3].bias.requires_grad_(index < 2)


class AddingAGroup(Task):
    def configure_optimizers(self):
        self.model[0].requires_grad_(False)
        return sgd()(self.model[3])

    def on_train_batch_start(self, batch, index):
        if index == 1:
            self.trainer.optimizers[0].add_param_group(
                {"params": self.model[0].requires_grad_().parameters()}
            )


class EditingGradients(Task):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


class EditingWeights(Task):
    def on_train_batch_end(self, outputs, batch, index):
        self.model[0].weight.data[0] = index / 2
        super().on_train_batch_end()


class EditingWeightsInForward(Task):
    def training_step(self, batch, index):
        self.model[0].weight.data[index] = 0.5
        return super().training_step(batch, index)


class EditingMasters(Task):
    def on_train_batch_end(self, outputs, batch, index):
        if index == 3:
            self.trainer.optimizers[0].param_groups[0]["params"][0].data.mul_(0.3)
        super().on_train_batch_end()


class RollingBack(Task):
    def on_train_batch_start(self, batch, index):
        if index == 3:
            self.model.load_state_dict(self.history[0])


@pytest.mark.parametrize(
    "kind",
    [
        Thawing,
        AddingAGroup,
        EditingGradients,
        EditingWeights,
        EditingWeightsInForward,
        EditingMasters,
        RollingBack,
    ],
)
def test_what_the_task_does_to_the_model_reaches_the_masters(kind):
    tasks = [kind(mlp()), kind(mlp())]
    for task, amp in zip(tasks, (Amp(), MASTERS), strict=True):
        if kind is Thawing:
            task.model[0].requires_grad_(False)
        fit(task, regression_batches(4), [amp], [0], val_check_interval=2)
    assert_same(tasks[1].history, tasks[0].history)
    assert_same(snapshot(tasks[1].model), snapshot(tasks[0].model))


def test_weights_that_the_task_swaps_for_validation_come_back():
    class Swapping(Task):
        def on_validation_start(self):
            self.kept = self.model[0].weight.detach().clone()
            self.model[0].weight.data.zero_()

        def on_validation_end(self):
            self.model[0].weight.data.copy_(self.kept)

    task = Swapping(mlp())
    fit(task, regression_batches(2), [MASTERS], [0])
    assert not task.evaluated[-1]["0.weight"].any()
    assert_same(task.model[0].weight.detach(), task.kept)


def test_a_16_bit_model_can_be_copied_and_pickled():
    class Copying(Task):
        def training_step(self, batch, index):
            self.copies = [copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model))]
            return super().training_step(batch, index)

    task = Copying(mlp())
    fit(task, regression_batches(1), [MASTERS])
    for model in task.copies:
        assert_same(snapshot(model), snapshot(mlp().bfloat16()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.mix = nn.LSTM(8, 8), nn.GRU(8, 8), nn.Bilinear(8, 8, 8)
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.mix(self.lstm(x)[0], self.gru(x)[0]) * self.gain


@pytest.mark.parametrize("build", [Recurrent, lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0)])
@pytest.mark.parametrize("amp", [Amp(dtype="fp16"), MASTERS], ids=["fp16", "master weights"])
def test_other_architectures_follow_fp32(build, amp):
    results = []
    for blocks in ([], [amp]):
        torch.manual_seed(0)
        task = Task(build(), sgd(lr=0.5))
        start = snapshot(task.model)
        fit(task, regression_batches(3), blocks)
        results.append(torch.cat([(task.history[-1][name] - start[name]).view(-1) for name in start]))
    assert (results[1] - results[0]).norm() < 0.1 * results[0].norm()


@pytest.mark.parametrize("master_weights", [False, True])
def test_the_scale_and_the_masters_resume(tmp_path, master_weights):
    def run(**options):
        task = Task(mlp(), adamw())
        amp = Amp(dtype="fp16", master_weights=master_weights, init_loss_scaling=2**17, incr_every_n_steps=2)
        trainer = fit(task, regression_batches(7), [amp], **options)
        return trainer, (task.history[-1], trainer.strategy.chain.metrics())

    run()[0].save_checkpoint(tmp_path / "half.ckpt")
    assert_same(run(max_epochs=2, ckpt_path=tmp_path / "half.ckpt")[1], run(max_epochs=2)[1])


def masters_on_ranks():
    results = []
    for blocks in ([], [MASTERS], [MASTERS, Dgc(rampup_begin_step=99)]):
        task = Thawing(mlp())
        task.model[0].requires_grad_(False)
        fit(task, regression_batches(4), [Clip(), *blocks])
        results.append(task.history[-1])
    return results


def test_master_weights_on_two_ranks_stay_equal_and_near_fp32():
    first, second = on_ranks(2, masters_on_ranks)
    assert_same(second, first)
    for mixed in first[1:]:
        torch.testing.assert_close(mixed, first[0], rtol=0, atol=1e-3)


def test_gradients_of_every_type_are_unscaled():
    weights = {
        "a": torch.ones(2, dtype=torch.bfloat16),
        "b": torch.ones(2).double(),
        "c": torch.ones(2).cfloat(),
    }
    tasks = [Scripted(weights), Scripted(weights)]
    for task, blocks in zip(tasks, ([], [Amp(dtype="fp16")]), strict=True):
        fit(task, [random_tensors(dict.fromkeys(weights, (2,)), 1)], blocks)
    assert_same(tasks[1].history, tasks[0].history)


@pytest.mark.parametrize("has_bf16", [True, False])
def test_native_is_bf16_where_the_cpu_has_it_and_otherwise_fp32(has_bf16, monkeypatch):
    monkeypatch.setattr("trainer.blocks.amp.runtime.is_native", lambda *_: has_bf16)
    batches, native, expected = regression_batches(3), Task(mlp(), adamw()), Task(mlp(), adamw())
    fit(native, batches, [Amp(dtype="native")])
    fit(expected, batches, [Amp(dtype="bf16")] if has_bf16 else [])
    assert_same(native.history[-1], expected.history[-1])
