import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.blocks.harness import (
    Scripted,
    Task,
    assert_same,
    fit,
    random_tensors,
    rank,
    regression_batches,
    sgd,
)
from tests.processes import on_ranks
from trainer.blocks import Amp, Dgc, Fp16Allreduce, GradientMerge
from trainer.blocks.fp16_allreduce import runtime

# Each tensor's shape, and the size of its gradients: beyond fp16's range at both ends.
TENSORS = {"plain": ((40, 30), 1.0), "huge": ((501,), 1e9), "tiny": ((7,), 1e-12), "one_rank": ((3,), 1.0)}
SHAPES = {name: shape for name, (shape, _) in TENSORS.items()}
BITS = {"fp16": 11, "bf16": 8}
DESCEND = sgd(lr=1.0, momentum=0)


def gradients(of_rank):
    grads = {name: grad * TENSORS[name][1] for name, grad in random_tensors(SHAPES, of_rank + 1).items()}
    return {name: grad for name, grad in grads.items() if name != "one_rank" or of_rank == 0}


def zeros():
    return {name: torch.zeros(shape) for name, shape in SHAPES.items()}


def rounded(values, bits):
    mantissa, exponent = torch.frexp(values.double())
    return torch.ldexp(torch.round(mantissa * 2**bits), exponent - bits)


def train(blocks, batches):
    task = Scripted(zeros(), DESCEND)
    strategy = fit(task, batches, blocks).strategy
    return task.history[-1], strategy.ranks.bytes_sent, strategy.chain.metrics()


class Reusing(nn.Module):
    """With reentrant checkpoints, one layer gets its gradient in two parts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shared = nn.Linear(8, 8), nn.Linear(8, 8)
        self.sent_before_the_end = []

    def forward(self, x):
        x = self.first(x)
        x.register_hook(lambda _: self.sent_before_the_end.append(runtime.Transfer.call_count))
        return checkpoint(self.shared, checkpoint(self.shared, x, use_reentrant=True), use_reentrant=True)


def overlapping():
    task = Task(Reusing(), DESCEND)
    with mock.patch.object(runtime, "Transfer", wraps=runtime.Transfer):
        fit(task, [batch_of(rank())], [Fp16Allreduce()])
    return task.history[-1], task.model.sent_before_the_end


def batch_of(of_rank):
    return regression_batches(1, seed=of_rank)[0]


class Skipping(Scripted):
    def training_step(self, batch, index):
        if batch["weight"] is not None:
            loss = super().training_step({"w": batch["grad"]}, index)
            return {"loss": loss, "weight": batch["weight"]} if batch["weight"] else loss
        return None


def skipping(block, weighted):
    """The first rank skips the whole of the first update, and half of the second."""
    batches = [
        {
            "grad": torch.full((1,), 1.0 + rank()),
            "weight": None if step < 3 and not rank() else weighted * (1 + rank()),
        }
        for step in range(4)
    ]
    task = Skipping({"w": torch.zeros(1)}, DESCEND)
    fit(task, batches, [block, GradientMerge(k_steps=2)])
    return [task.history[step]["w"].item() for step in (1, 3)]


class Recording(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.rows = [*getattr(self, "rows", []), dict(metrics)]

    def save(self):
        pass


def logged(blocks, folder):
    logger = Recording(folder)
    fit(Scripted(zeros()), [random_tensors(SHAPES, 1)] * 4, blocks, logger=logger, log_every_n_steps=2)
    return [row for row in logger.rows if "bytes_sent_per_step" in row]


def everything(folder):
    runtime._BUCKET_VALUES = 8
    own = gradients(rank())
    spoiled = {**own, "tiny": own["tiny"] * (math.inf if rank() == 0 else 1)}
    return {
        **{dtype: train([Fp16Allreduce(dtype=dtype)], [own]) for dtype in BITS},
        "twice": train([Fp16Allreduce()], [own, own]),
        "merged": train([Fp16Allreduce(), GradientMerge()], [own, own]),
        "scaled": train([Fp16Allreduce(), Amp(dtype="fp16")], [spoiled, own]),
        "overlapping": overlapping(),
        "skipping": [skipping(block, w) for block in (Fp16Allreduce(), Dgc()) for w in (False, True)]
        if dist.is_initialized()
        else [],
        "logged": [logged(blocks, folder) for blocks in ([GradientMerge(k_steps=1)], [Fp16Allreduce()])],
    }


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def results(request, tmp_path_factory):
    return on_ranks(request.param, everything, tmp_path_factory.mktemp("logs"))


@pytest.mark.parametrize("dtype", BITS)
def test_the_update_is_the_mean_of_rounded_gradients_of_any_size(results, dtype):
    size, bits = len(results), BITS[dtype]
    for name, weight in results[0][dtype][0].items():
        mean = sum(rounded(gradients(r).get(name, torch.zeros(1)), bits) for r in range(size)) / size
        # More than two ranks send the mean in 16 bits too.
        slack = 2.0**-bits if size > 2 else 1e-7
        torch.testing.assert_close(-weight.double(), mean, rtol=slack, atol=1e-7 * TENSORS[name][1])
    for other in results:
        assert_same(other[dtype][0], results[0][dtype][0])


def test_an_update_sends_half_the_bytes_and_a_merged_batch_none(results):
    size, once = len(results), results[0]["fp16"][1]
    dense = 2 * (size - 1) / size * 4 * sum(map(math.prod, SHAPES.values()))
    assert results[0]["twice"][1] - once == pytest.approx(dense / 2, rel=0.01)
    assert results[0]["merged"][1] == once


def test_loss_scaling_changes_nothing_and_an_overflow_on_one_rank_skips_all(results):
    for result in results:
        assert_same(result["scaled"][0], result["fp16"][0])
        assert result["scaled"][2]["skipped_steps"] == 1


def test_buckets_leave_during_backward_and_again_if_their_gradients_grow(results):
    model = Reusing()
    with mock.patch.object(runtime, "Transfer"):
        for inputs, targets in map(batch_of, range(len(results))):
            ((model(inputs) - targets).square().mean() / len(results)).backward()
    weights, sent_before_the_end = results[0]["overlapping"]
    assert sent_before_the_end == [2]
    expected = {name: (param - param.grad).detach() for name, param in model.named_parameters()}
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-3)


def test_a_rank_whose_step_returns_none_does_not_count(results):
    size = len(results)
    for result in results:
        assert len(result["skipping"]) == 4 * (size > 1)
        for (first, second), weighted in zip(result["skipping"], [False, True] * 2, strict=False):
            total = sum(2 * (1 + r) ** weighted for r in range(1, size))
            moment = sum(2 * (1 + r) ** (1 + weighted) for r in range(1, size))
            assert [-first, first - second] == pytest.approx(
                [moment / total, (moment + 1) / (total + 1)], 2e-3
            )


def test_loggers_get_the_bytes_and_seconds_of_ddp_and_of_a_block(results):
    size, (plain, halved) = len(results), results[0]["logged"]
    dense = 2 * (size - 1) / size * 4 * 1711
    for rows, sent in ((plain, dense), (halved, dense / 2)):
        assert [row["bytes_sent_per_step"] for row in rows] == pytest.approx(
            [sent] * 2 * (size > 1), rel=0.01
        )
        assert all(row["exchange_seconds_per_step"] > 0 for row in rows)
