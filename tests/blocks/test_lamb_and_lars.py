"""What the Paddle vectors leave out."""

from itertools import pairwise

import pytest
import torch
from torch.optim import lr_scheduler

from tests.blocks.harness import Scripted, adamw, assert_same, fit, random_tensors, sgd
from trainer import Refused
from trainer.blocks import Lamb, Lars
from trainer.blocks._common import layerwise
from trainer.blocks.lamb import optimizer as lamb_module
from trainer.blocks.lars.optimizer import LarsOptimizer

SHAPES = {"kernel": (4, 3, 2, 2), "matrix": (33, 17), "bias": (5,), "scalar": (), "empty": (0,)}
BOTH = pytest.mark.parametrize(("block", "base"), [(Lamb, adamw), (Lars, sgd)])


def train(block, build, dtype=torch.float32, steps=6, shapes=SHAPES):
    task = Scripted(random_tensors(shapes, 0, dtype=dtype), build)
    if "kernel" in shapes:
        task.model.kernel.data = task.model.kernel.data.to(memory_format=torch.channels_last)
    trainer = fit(task, [random_tensors(shapes, step + 1, dtype=dtype) for step in range(steps)], [block])
    return task.history, trainer


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("decay", [0.0, 0.01])
def test_the_fused_path_equals_the_portable_one(monkeypatch, dtype, tolerance, decay):
    block, calls, real = Lamb(weight_decay=decay, exclude_from_weight_decay="bias"), [], torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: calls.append(len(a[0])) or real(*a, **k))
    fused = train(block, adamw(), dtype)[0]
    assert sum(calls) == 6 * len(SHAPES)
    monkeypatch.setattr(lamb_module, "_fusable", lambda *_: False)
    torch.testing.assert_close(train(block, adamw(), dtype)[0], fused, rtol=0, atol=tolerance)
    assert sum(calls) == 6 * len(SHAPES)


@BOTH
def test_the_size_of_a_chunk_changes_no_bit(monkeypatch, block, base):
    whole = train(block(), base())[0]
    monkeypatch.setitem(layerwise._CHUNK_VALUES, "cpu", 40)
    assert_same(train(block(), base())[0], whole)


def test_kept_scratch_changes_no_bit_when_gradients_change_their_layout(monkeypatch):
    def steps():
        weights = torch.nn.ParameterList(random_tensors({"a": (6, 5), "b": (6, 5)}, 0).values())
        optimizer = LarsOptimizer(torch.optim.SGD(weights, 0.1, 0.9), Lars(coeff=0.1), set())
        for step, transposed in enumerate([False, False, True, True, False]):
            for weight, grad in zip(
                weights, random_tensors({"a": (6, 5), "b": (6, 5)}, step + 1).values(), strict=True
            ):
                weight.grad = grad.T.contiguous().T if transposed else grad
            optimizer.step()
        return torch.stack(list(weights)), optimizer._chunks(0, optimizer.param_groups[0])[0].scratch

    kept, scratch = steps()
    monkeypatch.setattr(layerwise, "_KEPT_VALUES", 0)
    fresh, none = steps()
    assert torch.equal(kept, fresh) and scratch is not None and none is None


@BOTH
def test_a_complex_tensor_steps_as_its_pairs_of_reals(block, base):
    batches = [random_tensors({"w": (6,)}, step, dtype=torch.complex64) for step in range(4)]
    complex_task = Scripted(batches[0], base())
    real_task = Scripted({"w": torch.view_as_real(batches[0]["w"])}, base())
    fit(complex_task, batches[1:], [block()])
    fit(real_task, [{"w": torch.view_as_real(b["w"].conj().resolve_conj())} for b in batches[1:]], [block()])
    torch.testing.assert_close(torch.view_as_real(complex_task.history[-1]["w"]), real_task.history[-1]["w"])


@BOTH
def test_a_bf16_model_follows_the_fp32_one(block, base):
    shapes = {"w": (64,)}
    tasks = [
        Scripted({"w": random_tensors(shapes, 0)["w"].to(dtype)}, base(lr=0.1))
        for dtype in (torch.float32, torch.bfloat16)
    ]
    for task in tasks:
        fit(task, [random_tensors(shapes, 1)] * 3, [block(coeff=1) if block is Lars else block()])
    torch.testing.assert_close(
        tasks[1].history[-1]["w"].float(), tasks[0].history[-1]["w"], rtol=0, atol=0.03
    )


SCHEDULERS = {
    "nested": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(o, 6)], [2]
    ),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=8),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_sets_the_length_of_each_lamb_step(name):
    def build(model):
        optimizer = adamw()(model)
        return [optimizer], [{"scheduler": SCHEDULERS[name](optimizer), "interval": "step"}]

    shapes = {"w": (50,)}
    history = [
        random_tensors(shapes, 0, dtype=torch.float64),
        *train(Lamb(), build, torch.float64, 6, shapes)[0],
    ]
    (optimizer,), (config,) = build(torch.nn.Linear(1, 1))
    for before, after in pairwise(history):
        # LAMB moves each tensor by the rate times its norm.
        moved = (after["w"] - before["w"]).norm() / before["w"].norm()
        assert moved.item() == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        config["scheduler"].step()


@BOTH
def test_a_groups_own_decay_stays_and_its_own_zero_excludes(block, base):
    def grouped(model):
        groups = [
            {"params": [model.a]},
            {"params": [model.b], "weight_decay": 0.3},
            {"params": [model.c], "weight_decay": 0.0},
        ]
        optimizer = base(weight_decay=0.02)(model)
        return type(optimizer)(groups, lr=optimizer.defaults["lr"], weight_decay=0.02, **extra)

    extra, shapes = {"momentum": 0.9} if block is Lars else {}, dict.fromkeys("abc", (6,))
    got = train(block(weight_decay=0.1), grouped, shapes=shapes)[0][-1]
    alone = {"a": {"weight_decay": 0.1}, "b": {"weight_decay": 0.3}, "c": {"exclude_from_weight_decay": "c"}}
    for name, settings in alone.items():
        assert_same(got[name], train(block(**settings), base(), shapes=shapes)[0][-1][name])


@pytest.mark.parametrize("nesterov", [False, True])
def test_lars_gives_excluded_tensors_torchs_momentum_step(nesterov):
    task = Scripted(random_tensors(SHAPES, 0), sgd(nesterov=nesterov))
    fit(task, [random_tensors(SHAPES, step + 1) for step in range(6)])
    excluded = train(Lars(exclude_from_weight_decay="*"), sgd(nesterov=nesterov))[0]
    torch.testing.assert_close(excluded, task.history)


def test_lars_adapts_without_decay():
    start = random_tensors({"w": (9,)}, 0)["w"]
    history, trainer = train(Lars(weight_decay=0, coeff=0.5), sgd(lr=0.1), steps=1, shapes={"w": (9,)})
    assert (history[0]["w"] - start).norm().item() == pytest.approx(0.05 * start.norm().item(), rel=1e-5)
    ratio = 0.5 * start.norm() / random_tensors({"w": (9,)}, 1)["w"].norm()
    torch.testing.assert_close(trainer.strategy.chain.metrics()["trust_ratio_mean"], ratio)


@BOTH
def test_hooks_on_the_replaced_optimizer_still_run(block, base):
    calls = []

    def build(model):
        optimizer = base()(model)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        return optimizer

    train(block(), build, steps=2)
    assert calls == ["before", "after"] * 2


def test_lamb_takes_over_moments_that_adam_was_given():
    def build(model):
        optimizer = adamw(lr=0.0)(model)
        model.w.grad = torch.ones(3)
        optimizer.step()
        return optimizer

    (state,) = train(Lamb(), build, steps=2, shapes={"w": (3,)})[1].optimizers[0].state.values()
    assert state["step"] == 3


@BOTH
def test_it_says_so_when_it_replaces_a_chosen_decay(caplog, block, base):
    train(block(), base(), steps=1)
    assert "replaces" not in caplog.text
    train(block(), base(weight_decay=0.2), steps=1)
    assert "replaces the optimizer's weight_decay=0.2" in caplog.text


@pytest.mark.parametrize(
    ("block", "build", "message"),
    [
        (Lamb(), sgd(), "lamb works over adamw or adam, but the optimizer is sgd"),
        (Lars(), adamw(), "lars works over sgd, but the optimizer is adamw"),
        (Lamb(), adamw(amsgrad=True), "amsgrad"),
        (Lars(), sgd(dampening=0.1), "dampening"),
        (Lamb(exclude_from_weight_decay="baias"), adamw(), "Did you mean bias"),
    ],
)
def test_refusals(block, build, message):
    with pytest.raises(Refused, match=message):
        train(block, build)
