"""muon in one process, against torch's Muon and AdamW and against the formula."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.blocks.harness import Scripted, Task, adamw, assert_same, fit, random_tensors, regression_batches
from trainer import Refused
from trainer.blocks import GradientMerge, Muon
from trainer.blocks.muon.newton_schulz import newton_schulz
from trainer.blocks.muon.selection import hidden_matrices
from trainer.chain.costs import Costs

MATRICES = {"wide": (128, 384), "tall": (384, 128), "square": (48, 48), "twin": (48, 48), "small": (16, 40)}
OTHERS = {"vector": (7,), "pos_embed": (9, 16), "row": (1, 16)}


def orthogonalized(matrix, steps=5):
    """The iteration as a polynomial of the singular values."""
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(steps):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return (u * s @ v).float()


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("nesterov", [True, False])
def test_matrices_follow_torchs_muon_and_the_rest_adamw(dtype, nesterov):
    shapes = MATRICES | OTHERS
    start, grads = random_tensors(shapes, 0), [random_tensors(shapes, seed) for seed in (1, 2, 3)]
    task = Scripted(start, adamw(weight_decay=0.1, fused=nesterov))
    fit(task, grads, [Muon(lr_scale=1, nesterov=nesterov, dtype=dtype)])

    want = {name: nn.Parameter(value.clone()) for name, value in start.items()}
    muon = torch.optim.Muon(
        [want[name] for name in MATRICES], 0.01, 0.1, nesterov=nesterov, adjust_lr_fn="match_rms_adamw"
    )
    adam = torch.optim.AdamW([want[name] for name in OTHERS], 0.01, weight_decay=0.1, fused=nesterov)
    for step in grads:
        for name, param in want.items():
            param.grad = step[name]
        muon.step(), adam.step()
    got = task.history[-1]
    assert_same({name: got[name] for name in OTHERS}, {name: want[name].detach() for name in OTHERS})
    for name in MATRICES:
        assert (got[name] - want[name]).norm() < 0.02 * (start[name] - want[name]).norm(), name


@pytest.mark.parametrize("seed", range(4))
def test_the_iteration_is_its_polynomial_for_any_shape(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, more, steps = (int(torch.randint(1, limit, (), generator=generator)) for limit in (40, 300, 8))
    rows += 128 * (seed % 2)
    batch = torch.randn(3, rows, 2 * rows + more, generator=generator)
    batch = batch.mT.contiguous() if seed > 1 else batch
    for count in (steps, 5):
        want = torch.stack([orthogonalized(matrix, count) for matrix in batch])
        torch.testing.assert_close(newton_schulz(batch, count), want, atol=1e-4, rtol=0)
    assert not newton_schulz(torch.zeros(1, rows, rows), steps).any()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adam])
def test_convolutions_experts_groups_schedules_and_accumulation(optimizer):
    shapes = {"filters": (6, 3, 2, 2), "experts": (3, 5, 8)}
    start, grads = random_tensors(shapes, 0), [random_tensors(shapes, seed) for seed in range(1, 5)]

    def build(model):
        groups = [{"params": [model.filters], "lr": 0.03}, {"params": [model.experts], "weight_decay": 0}]
        built = optimizer(groups, lr=0.01, weight_decay=0.2)
        return [built], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(built, 0.5), "interval": "step"}
        ]

    task = Scripted(start, build)
    fit(task, grads, [Muon(lr_scale=3, momentum=0.5, ns_steps=4, dtype="fp32"), GradientMerge()])
    for name, lr, decay, shape in (("filters", 0.03, 0.2, (1, 6, 12)), ("experts", 0.01, 0, (3, 5, 8))):
        weight, momentum = start[name], 0
        for first, second in (grads[:2], grads[2:]):
            grad = (first[name] + second[name]) / 2
            if optimizer is torch.optim.Adam:
                grad = grad + decay * weight
            else:
                weight = weight * (1 - lr * decay)
            momentum = (momentum + grad) / 2
            update = torch.stack([orthogonalized(each, 4) for each in ((grad + momentum) / 2).view(shape)])
            weight = weight - lr * 3 * 0.2 * math.sqrt(max(shape[1:])) * update.view_as(weight)
            lr /= 2
        torch.testing.assert_close(task.history[-1][name], weight, atol=1e-5, rtol=0)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))


def test_embeddings_heads_and_vectors_stay_with_adamw():
    model = nn.ModuleDict(
        {
            "words": nn.Embedding(9, 8),
            "conv": nn.Conv1d(8, 6, 3),
            "attention": nn.MultiheadAttention(8, 2),
            "norm": nn.LayerNorm((4, 8)),
            "skipped": nn.Linear(8, 8),
            "head": nn.Linear(8, 9),
        }
    )
    want = {
        "conv.weight": (1, 6, 24),
        "attention.in_proj_weight": (1, 24, 8),
        "attention.out_proj.weight": (1, 8, 8),
    }
    assert hidden_matrices(model, Muon(exclude="skipped")) == want
    with pytest.raises(Refused, match="muon would have no effect"):
        fit(Task(nn.Linear(8, 8), adamw()), regression_batches(1), [Muon()])
    with pytest.raises(Refused, match="muon works over adamw or adam"):
        fit(Task(small_model()), regression_batches(1), [Muon()])


def test_the_forecast_counts_the_state_that_a_run_keeps():
    task = Task(small_model(), adamw())
    (optimizer,) = fit(task, regression_batches(1), [Muon()]).optimizers
    kept = sum(value.nbytes for state in optimizer.state.values() for value in state.values() if value.ndim)
    sizes = [(param.numel(), 4) for param in task.parameters()]
    costs = Costs(1, sizes, 0, 2, module=task)
    Muon().forecast(costs)
    assert costs.optimizer_state == pytest.approx(kept) and costs.saved_optimizer_state == kept
    copy.deepcopy(optimizer).step()
