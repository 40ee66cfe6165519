"""asp in one process, against torch's own sparsifier and a plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier

from tests.blocks.harness import Task, adamw, assert_same, fit, regression_batches, sgd, snapshot
from trainer import Refused, export
from trainer.blocks import Asp, Clip, Ema, Lora, Muon
from trainer.blocks.asp.masks import magnitude_mask
from trainer.chain import conversion


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def most_kept(weight, m=4):
    return int((weight != 0).unflatten(1, (-1, m)).sum(2).max())


def torchs_sparsifier(model, n=2, m=4):
    sparsifier = WeightNormSparsifier(1.0, (1, m), zeros_per_block=m - n)
    sparsifier.prepare(model, [{"tensor_fqn": f"{index}.weight"} for index in (0, 2)])
    sparsifier.step()
    return sparsifier


@pytest.mark.parametrize(("n", "m", "begin"), [(2, 4, 0), (1, 8, 2)])
def test_it_trains_as_torchs_sparsifier_does(n, m, begin):
    batches, task, want = regression_batches(5), Task(network(), sgd(weight_decay=0.1)), network()
    fit(task, batches, [Asp(n=n, m=m, begin_step=begin), Clip(max=0.1)])
    optimizer = sgd(weight_decay=0.1)(want)
    for step, (inputs, targets) in enumerate(batches):
        if step == begin:
            sparsifier = torchs_sparsifier(want, n, m)
        optimizer.zero_grad()
        (want(inputs) - targets).square().mean().backward()
        nn.utils.clip_grad_norm_(want.parameters(), 0.1)
        optimizer.step()
    sparsifier.squash_mask()
    torch.testing.assert_close(snapshot(task.model), snapshot(want), atol=1e-6, rtol=0)
    assert [most_kept(state["0.weight"], m) for state in task.history] == [m] * begin + [n] * (5 - begin)


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_keeps_the_largest_and_the_first_of_equals(seed):
    generator = torch.Generator().manual_seed(seed)
    m = 2 + 3 * seed
    n = int(torch.randint(1, m, (), generator=generator))
    weight = torch.randint(-3, 4, (5, 2 * m, 3), generator=generator).float()
    groups = weight.abs().unflatten(1, (2, m))
    best = groups.argsort(dim=2, descending=True, stable=True)[:, :, :n]
    assert magnitude_mask(weight, n, m).equal(
        torch.zeros_like(groups).scatter(2, best, 1).flatten(1, 2).bool()
    )


class Probed(Task):
    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.validated = self.model(PROBE)


PROBE = regression_batches(1, seed=7)[0][0]


@pytest.mark.parametrize("begin", [2, 100])
def test_validation_measures_the_export_with_an_average_and_before_pruning_begins(tmp_path, begin):
    blocks, task = [Asp(begin_step=begin), Ema(decay=0.9), Muon()], Probed(network(), adamw())
    fit(task, regression_batches(5), blocks, [0]).save_checkpoint(tmp_path / "end.ckpt")
    shipped = export(Probed(network()), blocks, tmp_path / "end.ckpt").model
    assert_same(shipped(PROBE).detach(), task.validated)
    assert most_kept(shipped[0].weight) == most_kept(shipped[2].weight) == 2
    if begin == 2:
        masks = [state["0.weight"] != 0 for state in (*task.history[2:], task.evaluated[-1])]
        assert all(mask.equal(shipped[0].weight != 0) for mask in masks)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.conv = nn.Conv1d(1, 8, 1), nn.Conv1d(8, 8, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.frozen, self.dense = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, x):
        return self.dense(self.frozen(self.layer(self.conv(self.first(x[:, None])).mT))).mean(1)


def test_convolutions_attention_frozen_layers_and_what_is_left_out(tmp_path, caplog):
    blocks, task = [Asp(exclude="dense")], Probed(Mixed())
    fit(task, regression_batches(2), blocks, [0]).save_checkpoint(tmp_path / "end.ckpt")
    assert "asp skips model.first.weight: the number of inputs is not a multiple of 4" in caplog.text
    assert_same(task.model.frozen.weight, Mixed().frozen.weight)
    shipped = export(Probed(Mixed()), blocks, tmp_path / "end.ckpt").model
    torch.testing.assert_close(shipped(PROBE), task.validated)
    weights = {name: param for name, param in shipped.named_parameters() if param.ndim > 1}
    assert weights.pop("first.weight").all() and weights.pop("dense.weight").all()
    assert len(weights) == 6 and {most_kept(weight) for weight in weights.values()} == {2}


@pytest.mark.parametrize(("family", "quantize"), [("llama", None), ("gpt2", None), ("gpt2", "nf4")])
def test_under_lora_the_merged_weight_is_sparse(tmp_path, family, quantize):
    pytest.importorskip("bitsandbytes" if quantize else "peft")
    from tests.blocks import lora_models as models

    blocks = [Lora(rank=2, dropout=0.1, quantize=quantize), Asp()]
    task, path = models.Tuning(models.tiny(family)), tmp_path / "end.ckpt"
    fit(task, models.token_batches(3), blocks, [models.PROBE]).save_checkpoint(path)
    shipped = export(models.Tuning(models.tiny(family)), blocks, path).model
    torch.testing.assert_close(models.logits(shipped), task.validated)
    untrained = models.Tuning(models.tiny(family))
    conversion.convert(untrained, blocks)
    with torch.no_grad():
        conversion.export(untrained, blocks)
    matrices = [name for name, p in shipped.named_parameters() if p.ndim == 2 and name.count(".") > 3]
    assert matrices
    for name in matrices:
        weight, before = shipped.get_parameter(name), untrained.model.get_parameter(name)
        assert most_kept(weight.T if family == "gpt2" else weight) == 2
        assert not weight[(before == 0) & (not quantize)].any() and not weight.equal(before)
    with pytest.raises(Refused, match="which an adapter cannot hold"):
        export(models.Tuning(models.tiny(family)), blocks, path, adapter=tmp_path / "adapter")


def test_settings_without_an_effect_are_refused_and_a_running_model_can_be_copied():
    with pytest.raises(Refused, match="would prune nothing"):
        Asp(n=4)
    with pytest.raises(Refused, match=r"no effect.*0\.weight and 1 more.*multiple of 5"):
        fit(Task(network()), regression_batches(1), [Asp(m=5)])

    class Copying(Task):
        def on_train_start(self):
            self.outputs = [model(PROBE) for model in (self.model, copy.deepcopy(self.model), network())]

    fit(task := Copying(network()), regression_batches(1), [Asp()])
    assert task.outputs[0].equal(task.outputs[1]) and not task.outputs[0].equal(task.outputs[2])
    assert "forward" not in vars(task.model[0])
