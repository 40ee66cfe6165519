"""Awkward models, with everything redone that can be. The dry run and the tape must change nothing."""

import ctypes
import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.blocks import tricky_layers
from tests.blocks.harness import assert_same, snapshot
from tests.blocks.memory import CPU, planner_for, residual_stack
from trainer.blocks.recompute.planner.stores import Disk
from trainer.blocks.recompute.planner.tape import Tape
from trainer.blocks.recompute.planner.timeline import Action, Timeline


class Awkward(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle
        self.cell, self.leaky = nn.GRUCell(8, 8), nn.RReLU()
        self.table = nn.Embedding(4, 8, max_norm=1.0, sparse=True)
        self.array = np.ones(8, dtype=np.float32)
        self.shared = torch.from_numpy(self.array)

    def forward(self, x):
        return self.down(self.middle(self, self.up(x)).tanh())


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.zeros_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def written_through_numpy(self, h):
    scale = torch.ones(8)
    scale.numpy()[:4] = 3
    return h * scale.exp()


def overwritten_through_numpy_after_use(self, h):
    shift = torch.ones(8)
    out = (h + shift).sin() + (h + self.shared).sin()
    shift.numpy()[:] = 5
    self.array += 1
    return out.cos()


def written_in_parts(self, h):
    out = torch.empty_like(h)
    out[:, :3], out[:, 3:] = h[:, 5:].sin(), h[:, :5].cos()
    return out


def overwritten_after_use(self, h):
    first = (h + 1).sin()
    return first * h.mul_(2).t_().t_().sigmoid_()


def under_another_default_type(self, h):
    torch.set_default_dtype(torch.float64)
    ramp = torch.linspace(0, 1, 8)
    torch.set_default_dtype(torch.float32)
    return (h * ramp).float()


MIDDLES = {
    **{f.__name__: f for f in (written_through_numpy, overwritten_through_numpy_after_use, written_in_parts)},
    **{f.__name__: f for f in (overwritten_after_use, under_another_default_type)},
    "own_kernel": lambda self, h: OwnKernel.apply(h).sin(),
    "unsafe_chunks": lambda self, h: self.cell(h, self.cell(h)),
    "noise_argument": lambda self, h: self.leaky(h),
    "renormed_sparse_table": lambda self, h: h * self.table(torch.arange(len(h)) % 4),
    "branch_on_data": lambda self, h: h.sin() if h[0, 0] > 0 else h.cos().sin().exp(),
    "size_from_data": lambda self, h: h * h[h > 0].sin().sum(),
    "complex": lambda self, h: (torch.fft.fft(h).conj() * torch.fft.fft(h.sin())).imag,
    "own_checkpoint": lambda self, h: torch.utils.checkpoint.checkpoint(
        self.cell, h.sin(), use_reentrant=False
    ),
}


def build(name):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return Awkward(MIDDLES[name]) if name in MIDDLES else tricky_layers.Stack(tricky_layers.MODELS[name])


def extreme_plan(model, forward, action, real=False):
    planner = planner_for(model, forward, real)
    line = Timeline(planner.trace)
    if action is not Action.KEEP:
        line.change([(number, action) for number, op in enumerate(line.operations) if op.repeatable])
    line.change(
        [(~n, Action.ONCE) for n, value in enumerate(line.values) if value.producer >= 0 and value.movable]
    )
    return planner.plan_of(line)


def train(name, action=None, real=False):
    model, history, plan = build(name), [], None
    for x in torch.randn(3, 4, 8):

        def forward(x=x):
            return model(x.clone()).square().sum()

        if action is None:
            loss = forward()
        else:
            plan = plan or extreme_plan(model, forward, action, real)
            assert plan.offload if action is Action.KEEP else plan.redo
            with Tape(model, plan, CPU, Disk(None)).recording():
                loss = forward()
        loss.backward()
        grads = [param.grad.to_dense().clone() for param in model.parameters() if param.grad is not None]
        history.append(
            [loss.detach(), grads, snapshot(model), torch.rand(1), random.random(), np.random.rand()]
        )
    return history


@pytest.mark.parametrize("name", [*MIDDLES, *tricky_layers.MODELS])
def test_nothing_changes(name):
    plain = train(name)
    assert_same(train(name, Action.ONCE), plain)
    assert_same(train(name, Action.AGAIN, real=True), plain)
    assert_same(train(name, Action.KEEP, real=True), plain)


def taped(model, forward):
    with Tape(model, extreme_plan(model, forward, Action.AGAIN), CPU, Disk(None)).recording():
        return forward()


def test_a_write_through_numpy_that_the_dry_run_did_not_see():
    def gradient(run):
        torch.manual_seed(0)
        model, x, writes = nn.Linear(8, 8), torch.randn(4, 8), iter([run is not taped, True])

        def forward():
            scale = torch.ones(8)
            if next(writes):
                scale.numpy()[:4] = 3
            return (model(x) * scale).sum()

        run(model, forward).backward()
        return model.weight.grad

    assert_same(gradient(taped), gradient(lambda _, forward: forward()))


@pytest.mark.parametrize(
    "loss",
    [
        lambda h: (h[:, None] @ torch.randn(1, 300, 40)).sin().sum(),
        lambda h: nn.functional.cross_entropy(h, torch.arange(64) % 7, torch.rand(300), label_smoothing=0.1),
        lambda h: (h[0, :64] * torch.linalg.svdvals(h.detach())).sum(),
    ],
    ids=["broadcast", "smoothing", "svdvals"],
)
def test_functions_that_take_another_path_under_a_dispatch_mode(loss):
    def gradient(run, seed):
        torch.manual_seed(seed)
        model, x = nn.Linear(8, 300), torch.randn(64, 8)
        run(model, lambda: loss(model(x).sin())).backward()
        return model.weight.grad

    for seed in range(4):
        assert_same(gradient(taped, seed), gradient(lambda _, forward: forward(), seed))


def test_a_retained_graph_can_run_twice():
    gradients = []
    for run in (lambda _, forward: forward(), taped):
        model, x = residual_stack(), torch.randn(16, 8)
        loss = run(model, lambda model=model, x=x: model(x).square().sum())
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append([param.grad for param in model.parameters()])
    assert_same(*gradients)


def test_overwriting_a_saved_tensor_is_still_an_error():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    loss = taped(model, lambda: model(x).exp().add_(1).sum())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_changing_an_input_of_a_redone_operation_before_backward_is_an_error():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    loss = taped(model, lambda: model(x).sin().sum())
    with torch.no_grad():
        model.bias += 1
    with pytest.raises(RuntimeError, match="changed in place between forward and backward"):
        loss.backward()


@pytest.mark.parametrize("real", [False, True])
def test_a_dry_run_reaches_neither_gradients_nor_their_hooks(real):
    model, x, calls = residual_stack(), torch.randn(16, 8), []
    weight = next(model.parameters())
    weight.register_hook(lambda _: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    before = x.clone()
    assert planner_for(model, lambda: model(x.mul_(2)).sum(), real).trace.real == real
    assert not calls and weight.grad is None and torch.equal(x, before)
    model(x).sum().backward()
    assert calls == ["gradient", "accumulated"]
