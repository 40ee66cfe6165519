"""What only CUDA's kernels can break: CUDA graphs, cuDNN's dropout, and assertions on the device."""

from collections import defaultdict

import pytest
import torch
from torch import nn

from tests.blocks.harness import Batches, Task, assert_same
from tests.device.cases import Case
from tests.device.training import WIDTH, flat, loader, train, trainer_on
from tests.gpu.device import DEVICE, needs_a_gpu
from tests.processes import on_ranks
from trainer.blocks import Recompute
from trainer.chain import Refused

CUDA_GRAPHS = {"compile": {"mode": "reduce-overhead"}}


def with_cuda_graphs():
    from torch._dynamo.utils import counters

    settings = CUDA_GRAPHS | {"gradient_merge": {"k_steps": 2}}
    # The CPU has no graphs, so its side of the comparison goes without compile.
    expected = train(Case(("gradient_merge",), 1, settings), [torch.device("cpu")])
    found = train(Case(("compile", "gradient_merge"), 1, settings), [DEVICE])
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]
    for name in ("weights", "buffers"):
        assert (found[name] - expected[name]).norm() < 0.01 * expected[name].norm(), name


@needs_a_gpu
def test_cuda_graphs_keep_accumulated_gradients():
    on_ranks(1, with_cuda_graphs)


@needs_a_gpu
def test_cuda_graphs_are_refused_under_recompute():
    with pytest.raises(Refused, match="CUDA graphs"):
        train(Case(("compile", "recompute"), 1, CUDA_GRAPHS), [DEVICE])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.5), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.out(self.lstm(x)[0])


def test_recompute_repeats_the_dropout_masks_of_recurrent_layers():
    model, outputs = nn.Sequential(Recurrent(), Recurrent(), Recurrent()), defaultdict(list)
    for layer in model:
        layer.lstm.register_forward_hook(lambda lstm, _, output: outputs[lstm].append(output[0].detach()))
    trainer_on([DEVICE], [Recompute()], max_steps=2, limit_val_batches=0).fit(Task(model), loader(16))
    assert len(outputs) == len(model)
    for first, first_again, second, second_again in outputs.values():
        assert_same([first_again, second_again], [first, second])


class Routed(nn.Module):
    """As in a mixture of experts. Counts that do not sum to ``output_size`` fail an assertion on a GPU."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.linspace(0.5, 1.5, 4)[:, None])
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        counts = (x[:, :4].argmax(1, keepdim=True) == torch.arange(4, device=x.device)).sum(0)
        return x + self.linear(x * self.gains.repeat_interleave(counts, 0, output_size=len(x))).tanh()


def routed_weights(blocks):
    torch.manual_seed(0)
    task = Task(nn.Sequential(*(Routed() for _ in range(4))))
    batches = [tuple(torch.randn(2, 1024, WIDTH)) for _ in range(2)]
    trainer_on([DEVICE], blocks, max_steps=2, limit_val_batches=0).fit(task, Batches(batches))
    return flat(task.parameters())


def routed_with_and_without_a_budget():
    return routed_weights([Recompute(budget=0.8)]), routed_weights([])


def test_planning_a_budget_trips_no_assertion_on_the_device():
    # In a process of its own, because CUDA is unusable after such an assertion.
    ((budgeted, plain),) = on_ranks(1, routed_with_and_without_a_budget)
    torch.testing.assert_close(budgeted, plain)
