"""ema and amp's master weights keep no copy of a frozen weight until it thaws."""

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, assert_same, fit, mlp, regression_batches, snapshot
from tests.processes import on_ranks
from trainer.blocks import Amp, Ema, GradientMerge


class Thawing(Task):
    """Its first layer trains only in the batches ``thawed``."""

    def __init__(self, thawed=()):
        super().__init__(mlp())
        self.model[0].requires_grad_(False)
        self.thawed, self.types, self.averaged = thawed, [], []

    def on_train_batch_start(self, batch, index):
        self.model[0].requires_grad_(index in self.thawed)

    def training_step(self, batch, index):
        self.types.append((self.model[0].weight.dtype, self.model[3].weight.dtype))
        return super().training_step(batch, index)

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        if ema := self.trainer.strategy.chain.runtimes.get("ema"):
            self.averaged.append("model.0.weight" in ema.state_dict()["averages"])


@pytest.mark.parametrize("zero_debias", [True, False])
def test_ema_starts_an_average_at_the_thaw_and_follows_the_formula(zero_debias):
    task = Thawing(thawed=(2, 3))
    start = snapshot(task.model)
    fit(task, regression_batches(6), [Ema(decay=0.7, zero_debias=zero_debias)], [0])
    assert task.averaged == [False] * 2 + [True] * 4
    for name, value in start.items():
        want = torch.zeros_like(value) if zero_debias else value
        for weights in task.history:
            want = 0.7 * want + 0.3 * weights[name]
        torch.testing.assert_close(task.evaluated[-1][name], want / (1 - 0.7**6 * zero_debias))


def test_saved_averages_of_frozen_weights_resume_and_are_dropped(tmp_path):
    whole, resumed, path = Thawing(), Thawing(), tmp_path / "run.ckpt"
    fit(whole, regression_batches(2), [Ema()], [0], max_epochs=2)
    fit(Thawing(), regression_batches(2), [Ema()]).save_checkpoint(path)
    checkpoint = torch.load(path)
    averages = checkpoint["chain"]["blocks"]["ema"]["averages"]
    averages |= {name: checkpoint["state_dict"][name] for name in ("model.0.weight", "model.0.bias")}
    torch.save(checkpoint, path)
    fit(resumed, regression_batches(2), [Ema()], [0], ckpt_path=path, max_epochs=2)
    assert resumed.averaged == [False, False]
    assert_same(resumed.evaluated[-1], whole.evaluated[-1])


def thaw_with_and_without_masters():
    tasks = Thawing(thawed=(2, 3)), Thawing(thawed=(2, 3))
    for task, masters in zip(tasks, (True, False), strict=True):
        fit(task, regression_batches(6), [Amp(master_weights=masters), GradientMerge(k_steps=2)])
    return tasks[0].types, tasks[0].history, tasks[1].history


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_weight_has_a_16_bit_copy_only_while_it_is_thawed(ranks):
    results = on_ranks(ranks, thaw_with_and_without_masters)
    types, history, plain = results[0]
    assert [first == torch.bfloat16 for first, _ in types] == [False, False, True, True, False, False]
    assert {last for _, last in types} == {torch.bfloat16}
    assert not torch.equal(history[3]["0.weight"], history[1]["0.weight"])
    torch.testing.assert_close(history[-1], plain[-1], rtol=0, atol=5e-4)
    assert_same(results[-1][1][-1], history[-1])


def test_a_frozen_embedding_still_gives_16_bit_activations():
    model = nn.Sequential(nn.Embedding(5, 8).requires_grad_(False), nn.Linear(8, 8))
    seen = []
    model[1].register_forward_pre_hook(lambda _, args: seen.append((model[0].weight.dtype, args[0].dtype)))
    fit(Task(model), [(torch.arange(4), torch.zeros(4, 8))], [Amp(master_weights=True)])
    assert seen == [(torch.float32, torch.bfloat16)]
