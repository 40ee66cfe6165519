"""Under compile, the loss that a training step calls runs as a graph, with the eager path's result."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.blocks.harness import Task, assert_same, fit, mlp, sgd
from trainer.blocks import Amp, Compile, Lamb, Recompute
from trainer.chain import kernels

RUNS = []
"""For each run of a graph without weights, its operations."""


@torch._dynamo.register_backend(name="recording_losses")
def _recording(graph, inputs):
    def run(*args):
        if not any(isinstance(arg, nn.Parameter) for arg in args):
            RUNS.append(graph.code)
        return graph(*args)

    return run


RECORDED = Compile(backend="recording_losses")


@pytest.fixture(autouse=True)
def _no_runs():
    RUNS.clear()


class WithLoss(Task):
    def training_step(self, batch, index):
        self.log("size", float(len(batch[0])))
        return self.loss(self.model(batch[0]).float(), batch[1], index)


def train(blocks, loss, targets=(0, 7, -100, 3), task=WithLoss):
    task = task(mlp())
    vars(task)["loss"] = loss
    batches = [(inputs, torch.tensor(targets)) for inputs in torch.randn(3, 4, 8)]
    fit(task, batches, blocks)
    return task.history


def soft(targets):
    return functional.one_hot(targets.clamp(min=0), 8).float()


COMPILED = {
    "cross_entropy": lambda x, y, _: functional.cross_entropy(x, y),
    "binary_cross_entropy_with_logits": lambda x, y, _: nn.BCEWithLogitsLoss()(x, soft(y)),
    "mse_loss": lambda x, y, _: functional.mse_loss(input=x, target=soft(y)),
}
LEFT_ALONE = {
    "selection": lambda x, y, index: functional.cross_entropy(x[: index + 1], y[: index + 1]),
    "scheduled": lambda x, y, index: functional.cross_entropy(x, y, label_smoothing=0.1 * (index + 1)),
    "checkpointed": lambda x, y, _: checkpoint(functional.cross_entropy, x, y, use_reentrant=False),
}


@pytest.mark.parametrize("name", COMPILED)
def test_a_users_loss_runs_as_a_graph_in_each_step(name):
    assert_same(train([RECORDED], COMPILED[name]), train([], COMPILED[name]))
    assert len(RUNS) == 3 and all(name in code for code in RUNS)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_loss_that_would_need_a_graph_for_each_batch_or_is_recomputed_stays_eager(name):
    assert_same(train([RECORDED], LEFT_ALONE[name]), train([], LEFT_ALONE[name]))
    assert not RUNS


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [((0, 8, 1, 1), IndexError, "Target 8 is out"), ((0, 1, 1), ValueError, "batch_size")],
)
def test_bad_targets_get_torchs_own_error(targets, error, message):
    with pytest.raises(error, match=message):
        train([RECORDED], COMPILED["cross_entropy"], targets)
    assert not RUNS and not torch.overrides.has_torch_function((torch.ones(1),))


class Manual(WithLoss):
    def __init__(self, model):
        super().__init__(model, lambda model: torch.optim.AdamW(model.parameters()))
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        with torch.device("cpu"):
            outputs = self.model(batch[0])
        self.manual_backward(self.loss(outputs, batch[1], index))
        self.optimizers().step()


def test_manual_optimization_compiles_its_loss_and_its_update(monkeypatch):
    monkeypatch.setitem(kernels._FEWEST_VALUES, "cpu", 64)
    loss = COMPILED["cross_entropy"]
    torch.testing.assert_close(
        train([RECORDED, Lamb()], loss, task=Manual), train([Lamb()], loss, task=Manual)
    )
    assert sum("cross_entropy" in code for code in RUNS) == 3 < sum("sqrt" in code for code in RUNS)


class Language(LanguageModel):
    def configure_optimizers(self):
        return sgd()(self)


def language_model(blocks, chunked):
    torch.manual_seed(0)
    task = Language(GPT(50, 40, layers=2, width=16, heads=2), chunked_head=chunked)
    batches = [tuple(torch.randint(50, (2, 4, 40))) for _ in range(3)]
    for step, (_, targets) in enumerate(batches):
        targets[0, :step] = -100
    runtimes = fit(task, batches, blocks).strategy.chain.runtimes
    return task.state_dict(), runtimes["compile"].other_graphs if "compile" in runtimes else 0


@pytest.mark.parametrize(("chunked", "runs"), [(False, 3), (True, 6)])
def test_a_language_models_loss_has_one_graph_whatever_the_number_of_targets(chunked, runs):
    found, graphs = language_model([RECORDED, Recompute()], chunked)
    torch.testing.assert_close(found, language_model([], chunked)[0])
    assert (graphs, len(RUNS)) == (1, runs)


@pytest.mark.long
@pytest.mark.parametrize(
    ("chunked", "others", "tolerance"),
    [(False, [], 1e-5), (True, [], 1e-5), (True, [Amp(dtype="bf16")], 3e-3)],
)
def test_inductors_loss_gives_the_eager_result(chunked, others, tolerance):
    found, graphs = language_model([Compile(), *others], chunked)
    torch.testing.assert_close(found, language_model(others, chunked)[0], rtol=0, atol=tolerance)
    assert graphs == 1
