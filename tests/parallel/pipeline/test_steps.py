"""Steps that assume a whole batch, and hooks that assume a whole model, under pipeline on two processes."""

import warnings
from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.lightning.package import pl
from tests.parallel.pipeline.running import Cases, assert_as_unsplit, assert_refused, fit
from tests.parallel.pipeline.tasks import Plain, TokenMean, batches
from trainer.blocks import Pipeline


class Squeezing(Plain):
    """Fails on a single row."""

    def loss(self, tokens, targets):
        scores = self(tokens).mean((1, 2), keepdim=True).squeeze()
        return functional.binary_cross_entropy_with_logits(scores, (tokens[:, 0] > 5).float())


class SkippingSingleRows(Plain):
    def training_step(self, batch, batch_idx):
        return None if len(batch[0]) == 1 else self.loss(*batch)


class Returning(Plain):
    def training_step(self, batch, batch_idx):
        tokens = batch[0]
        counts = {"large": (tokens > 5).sum(), "rows": len(tokens)}
        return {
            "loss": self.loss(*batch),
            "counts": counts,
            "first": tokens[:, 0].tolist(),
            "both": (*batch,),
        }

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.noted = outputs


class FixedRows(Plain):
    def loss(self, tokens, targets):
        return super().loss(tokens, targets.view(7, tokens.size(1)))


class RootOfMean(Plain):
    def loss(self, tokens, targets):
        return (self(tokens).mean(-1) - targets).square().mean().sqrt()


class GradientPenalty(Plain):
    def loss(self, tokens, targets):
        output = self.trunk(x := self.embed(tokens))
        return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()


class HookedLastLayer(Plain):
    """In validation, the first stage would have no features."""

    def __init__(self):
        super().__init__()
        self.features = []
        self.layers[-1].linear.register_forward_hook(lambda _, __, output: self.features.append(output))

    def loss(self, tokens, targets):
        self.features.clear()
        return super().loss(tokens, targets) + sum(each.square().mean() for each in self.features)


class Annealing(Plain):
    calls = 0

    def loss(self, tokens, targets):
        self.calls += 1
        return super().loss(tokens, targets) * min(1, self.calls / 100)


class Teaching(Plain):
    """Its first two layers are an average of the last two."""

    def __init__(self):
        super().__init__()
        self.layers[:2].requires_grad_(False)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for teacher, student in zip(self.layers[:2].parameters(), self.layers[2:].parameters(), strict=True):
            teacher.data.mul_(0.9).add_(student.data, alpha=0.1)


class Saving(Plain):
    def on_train_end(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.state_dict()
        self.noted = [str(each.message) for each in caught]


class Reading(Plain):
    def on_train_end(self):
        self.noted = [weight.sum().item() for weight in self.parameters()]


def large_batches():
    """Their micro-batches have nearly equal means."""
    tokens = torch.randint(11, (2, 1024, 5), generator=torch.Generator().manual_seed(0))
    return [(tokens[0], tokens[1, :, :1].expand(-1, 5))]


EXACT = {"squeeze": Squeezing, "skip": SkippingSingleRows, "outputs": Returning, "large": TokenMean}
REFUSED = {
    "fixed rows": (FixedRows, "works on the whole batch, but on 2 rows it fails with RuntimeError"),
    "root": (RootOfMean, "is a function of a mean"),
    "gradient penalty": (GradientPenalty, "takes a gradient through the layers"),
    "hook": (HookedLastLayer, "layers.3 computes and does not return"),
    "averaging": (Plain, "WeightAveraging averages a copy of the whole model"),
}
TASKS = EXACT | {name: task for name, (task, _) in REFUSED.items()}
TASKS |= {"counter": Annealing, "teacher": Teaching, "saving": Saving, "reading": Reading}


def run(name, split=True):
    data = large_batches() if name in ("root", "large") else batches(count=3)
    callbacks = [pl.callbacks.WeightAveraging()] if name == "averaging" else []
    train = partial(fit, TASKS[name], [Pipeline()] if split else [], data, callbacks=callbacks)
    if name != "reading":
        return train()
    with pytest.raises(RuntimeError) as error:
        train()
    return error.value.__notes__


CASES = Cases(2, run, TASKS, quick=["squeeze", "outputs", "root", "hook", "counter"])


@pytest.mark.parametrize("name", CASES.parameters(EXACT))
def test_micro_batches_give_the_results_and_outputs_of_whole_batches(name):
    assert_as_unsplit(CASES[name], run(name, split=False))
    assert not any("pipeline" in notice for notice in CASES[name][0]["said"])


@pytest.mark.parametrize("name", CASES.parameters(REFUSED))
def test_a_step_that_micro_batches_or_stages_would_change_is_refused(name):
    assert_refused(CASES[name], REFUSED[name][1])


def test_state_that_each_micro_batch_advances_is_announced():
    assert any("changes something that its loss depends on" in each for each in CASES["counter"][0]["said"])


@pytest.mark.long
def test_a_teacher_that_averages_another_stage_stops_the_run():
    assert all("changes the frozen weight layers.0" in of_rank["refusal"] for of_rank in CASES["teacher"])


@pytest.mark.long
def test_a_hook_that_needs_the_weights_of_other_stages_is_told_that_they_are_missing():
    assert all("state_dict() is incomplete" in each["result"]["noted"][0] for each in CASES["saving"])
    assert all("meta tensors" in notes[0] for notes in CASES["reading"])
