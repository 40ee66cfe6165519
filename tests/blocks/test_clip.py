import pytest
import torch

from tests.blocks.harness import Scripted, assert_same, fit, random_tensors, rank, sgd
from tests.processes import on_ranks
from trainer.blocks import Clip, Dgc

SHAPES = {"a": (30, 4), "b": (3,), "empty": (0,)}
WAYS = pytest.mark.parametrize("by", ["global_norm", "norm", "value"])


def applied(grads, blocks):
    """The gradients that the optimizer saw, and the chain's figures."""
    task = Scripted({name: torch.zeros_like(grad) for name, grad in grads.items()}, sgd(lr=1.0, momentum=0))
    health = fit(task, [grads], blocks).strategy.chain.metrics()
    return {name: -weight for name, weight in task.history[-1].items()}, health


def total_norm(grads):
    return sum(grad.to(torch.complex128).abs().square().sum() for grad in grads.values()).sqrt().item()


def expected(grads, by, limit):
    if by == "value":
        return {name: grad.clamp(-limit, limit) for name, grad in grads.items()}
    norms = {name: total_norm(grads if by == "global_norm" else {name: grad}) for name, grad in grads.items()}
    return {name: grad * (limit / max(limit, norms[name])) for name, grad in grads.items()}


@WAYS
def test_gradients_within_the_limit_keep_every_bit(by):
    grads = random_tensors(SHAPES, 0)
    assert_same(applied(grads, [Clip(by=by, max=49.0)])[0], grads)


@WAYS
def test_gradients_of_mixed_types(by):
    grads = random_tensors({"a": (30,), "b": (30,), "c": (30,)}, 0)
    grads = {"a": grads["a"].bfloat16(), "b": grads["b"].double(), "c": grads["c"]}
    got, health = applied(grads, [Clip(by=by, max=0.5)])
    torch.testing.assert_close(got, expected(grads, by, 0.5))
    assert health["grad_norm"].item() == pytest.approx(total_norm(grads))


def test_complex_gradients():
    got = applied(random_tensors(SHAPES, 0, dtype=torch.complex64), [Clip(max=0.5)])[0]
    assert total_norm(got) == pytest.approx(0.5)


@WAYS
def test_in_one_process_dgc_changes_nothing_about_clipping(by):
    grads = random_tensors(SHAPES, 0)
    got, health = applied(grads, [Clip(by=by, max=0.5), Dgc(sparsity=0, min_numel=100)])
    torch.testing.assert_close(got, expected(grads, by, 0.5))
    assert health["grad_norm"].item() == pytest.approx(total_norm(grads))


def clipped_on_ranks():
    return applied(random_tensors(SHAPES, rank()), [Clip(max=0.5)])[0]


def test_ranks_clip_their_mean():
    mean = {
        name: (grad + random_tensors(SHAPES, 1)[name]) / 2 for name, grad in random_tensors(SHAPES, 0).items()
    }
    for got in on_ranks(2, clipped_on_ranks):
        torch.testing.assert_close(got, expected(mean, "global_norm", 0.5))
