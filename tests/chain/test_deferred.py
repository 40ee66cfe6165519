"""Deferred tensors against the same operations on ordinary ones."""

import copy
import random

import pytest
import torch
from torch import nn

from tasks.models.gpt import GPT
from trainer.chain import deferred


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.table = nn.Embedding(20, 6, padding_idx=2)
        self.attention = nn.MultiheadAttention(8, 2)
        self.norm = nn.BatchNorm1d(4)
        self.half_precision = nn.Linear(5, 7).bfloat16()
        self.truncated = nn.Parameter(nn.init.trunc_normal_(torch.empty(30, 9)))
        self.orthogonal = nn.Parameter(nn.init.orthogonal_(torch.empty(6, 4)))
        self.seeded = nn.Parameter(torch.empty(40).normal_(generator=torch.Generator().manual_seed(3)))
        self.drawn = nn.Parameter(torch.randn(5))
        self.drawn.data = torch.empty(5).uniform_()
        self.scaled = nn.Linear(4, 4)
        self.scaled.weight.data = self.scaled.weight.data * 2 + self.scaled.bias.data
        self.scaled.bias.data = torch.ones(4)


@pytest.mark.parametrize("build", [lambda: GPT(50, 16, 2, 16, 2), Unusual])
def test_a_seed_gives_the_weights_and_the_generator_state_of_an_ordinary_build(build):
    torch.manual_seed(5)
    expected, state = build(), torch.get_rng_state()
    torch.manual_seed(5)
    with deferred.building():
        model = build()
    params = list(model.parameters())
    assert sum(map(deferred.is_deferred, params)) > len(params) / 2
    deferred.load([*reversed(params), *model.buffers()])
    assert torch.equal(torch.get_rng_state(), state)
    assert all(now is before for now, before in zip(model.parameters(), params, strict=True))
    assert {type(param) for param in params} == {nn.Parameter}
    assert [param.stride() for param in params] == [param.stride() for param in expected.parameters()]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_forward_pass_computes_without_loading(mode):
    with deferred.building():
        model = GPT(50, 16, 2, 16, 2)
    tokens = torch.arange(12).view(2, 6)
    expected = deferred.loaded_copy(model)(tokens)
    with mode():
        torch.testing.assert_close(model(tokens), expected)
    assert all(map(deferred.is_deferred, model.parameters()))


def from_file(values, reads):
    def read_range(start, stop):
        reads.append((start, stop))
        return values.flatten()[start:stop].clone()

    return deferred.stored(values.shape, values.dtype, read_range)


def test_only_the_rows_that_are_needed_are_read():
    values, reads = torch.randn(8, 5).bfloat16(), []
    layer = nn.Linear(5, 8)
    with deferred.building():
        layer.weight = nn.Parameter(torch.empty(8, 5))
    layer.load_state_dict({"weight": from_file(values, reads)}, strict=False)
    part = copy.deepcopy(layer).double().weight.detach().chunk(4)[2].clone()
    assert not reads
    assert torch.equal(deferred.read(part), values[4:6].double())
    assert reads == [(20, 30)]


STEPS = [
    lambda a, b: a.add_(b),
    lambda a, b: a.mul_(a),
    lambda a, b: a.copy_(b),
    lambda a, b: a[1:3].copy_(b[2:]),
    lambda a, b: a[:, 1].zero_(),
    lambda a, b: a.normal_(),
    lambda a, b: a[::2].uniform_(),
    lambda a, b: a.add_(torch.arange(4.0)),
    lambda a, b: a.copy_(torch.cat([b[:1], a[1:]]).t()),
    lambda a, b: a.copy_((a @ b).tanh()),
    lambda a, b: a.sub_(b.max().item()),
    lambda a, b: a.copy_(b.bfloat16().clone()),
]


@pytest.mark.parametrize("seed", range(20))
def test_any_sequence_of_operations_gives_the_ordinary_result(seed):
    torch.manual_seed(seed)
    plain = [torch.randn(4, 4), torch.randn(4, 4)]
    lazy = [from_file(tensor.clone(), []) for tensor in plain]
    for tensors in (plain, lazy):
        choices = random.Random(seed)
        torch.manual_seed(seed)
        for _ in range(12):
            choices.choice(STEPS)(*choices.sample(tensors, 2))
    assert all(map(deferred.is_deferred, lazy))
    torch.testing.assert_close(list(map(deferred.read, lazy)), plain)


def test_a_long_history_does_not_exhaust_the_stack():
    with deferred.building():
        table = torch.empty(1100, 2)
    for row in range(len(table)):
        table[row].fill_(row)
    assert table[:, 1].tolist() == list(range(1100))


def test_loading_keeps_attributes_and_gradient_hooks():
    with deferred.building():
        layer = nn.Linear(2, 1, bias=False)
    layer.weight.note = "kept"
    layer.weight.register_hook(lambda grad: 3 * grad)
    deferred.load(layer.parameters())
    layer(torch.ones(2)).backward()
    assert vars(layer.weight) == {"note": "kept"}
    assert layer.weight.grad.tolist() == [[3, 3]]
