"""The built-in tasks never make the host wait for the device, and their data loads in the background."""

import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from tasks.base import mean_over_targets
from tasks.classification import Classification
from tasks.data.idx import Idx
from tasks.language_model import LanguageModel
from tasks.models.cnn import CNN
from tasks.models.gpt import GPT, GPTClassifier
from tasks.models.resnet import ResNet
from tasks.models.timm import _Normalize
from trainer import ChainStrategy

pytestmark = pytest.mark.filterwarnings("ignore:.*self.log")

META = torch.device("meta")
TOKENS = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])
TEXTS = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
IMAGES = torch.ones(3, 1, 8, 8), torch.tensor([1, -100, 0])


class ByKeyword(GPT):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


CASES = {
    "gpt": (lambda: LanguageModel(GPT(8, 4, 1, 8, 2)), (TOKENS, TOKENS.masked_fill(TOKENS == 0, -100)), 6),
    "mapping": (lambda: LanguageModel(ByKeyword(8, 4, 1, 8, 2)), TEXTS, 4),
    "gpt_classifier": (
        lambda: Classification(GPTClassifier(8, 4, 2, 1, 8, 2)),
        {**TEXTS, "labels": torch.tensor([0, 1])},
        2,
    ),
    "cnn": (lambda: Classification(CNN(2, 1, 8, (2,), 2)), IMAGES, 2),
    "resnet": (lambda: Classification(ResNet(2, 1, 8, (1,), 2)), IMAGES, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_a_training_step_runs_on_a_device_whose_values_cannot_be_read(name):
    build, batch, count = CASES[name]
    task = build().to(META)
    moved = task.transfer_batch_to_device(batch, META, 0)
    result = task.training_step(moved, 0)
    result["loss"].backward()
    assert result["weight"] == count
    # Once the targets have changed, the device has to be asked.
    targets = moved.get("labels", moved["attention_mask"]) if isinstance(moved, dict) else moved[1]
    targets.add_(1)
    with pytest.raises(RuntimeError, match="meta"):
        task.training_step(moved, 0)


def test_the_loss_is_right_even_if_the_count_is_out_of_date():
    targets = torch.tensor([1, -100, 0, 2])
    assert [mean_over_targets(torch.tensor(6.0), targets, count).item() for count in (3, 4, 0)] == [2, 2, 2]
    assert mean_over_targets(torch.tensor(0.0), targets[1:2], 0) == 0


def test_normalization_copies_nothing_from_the_host():
    images, mean, std = torch.rand(2, 3, 4, 4), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    expected = (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    with torch.profiler.profile() as profile:
        (result,) = _Normalize(mean, std)(nn.Identity(), (images,))
    assert torch.equal(result, expected)
    assert "aten::lift_fresh" not in {event.name for event in profile.events()}


def replace(batch):
    batch[1] = batch[1].masked_fill(torch.arange(4) == 0, -100)


def in_place(batch):
    batch[1][0] = -100


def through_data(batch):
    batch[1].data[0] = -100


def through_numpy(batch):
    batch[1].numpy()[0] = -100


@pytest.mark.parametrize("change", [replace, in_place, through_data, through_numpy])
@pytest.mark.parametrize(
    "hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
)
def test_a_hook_that_changes_the_targets_changes_the_count(trainer, hook, change):
    model, inputs, targets = nn.Linear(2, 3), torch.randn(4, 2), torch.tensor([0, 1, 2, 1])
    expected, results = functional.cross_entropy(model(inputs[1:]), targets[1:]).item(), []

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader([[inputs, targets]], batch_size=None)

    class Recording(Classification):
        def training_step(self, batch, index):
            results.append(super().training_step(batch, index))
            return results[-1]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def changing(self, batch, *args):
        change(batch)
        return batch

    setattr(Data, hook, changing)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "You have overridden")
        trainer(max_steps=1).fit(Recording(model), datamodule=Data())
    assert (results[0]["loss"].item(), results[0]["weight"]) == (pytest.approx(expected), 3)


def test_a_step_that_is_called_directly_counts_its_own_batch():
    task = Classification(CNN(2, 1, 8, (2,), 2))
    task.transfer_batch_to_device(IMAGES, torch.device("cpu"), 0)
    assert task.training_step((IMAGES[0], torch.tensor([1, 1, 0])), 0)["weight"] == 3


@pytest.fixture
def images(tmp_path, write_idx, monkeypatch):
    write_idx(tmp_path / "train-images", np.random.default_rng(0).integers(0, 256, (20, 8, 8)))
    write_idx(tmp_path / "train-labels", [0, 1] * 10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=8 << 30))
    return tmp_path


def as_if_on(device, exact_resume):
    return SimpleNamespace(
        strategy=SimpleNamespace(root_device=torch.device(device), exact_resume=exact_resume)
    )


@pytest.mark.parametrize(
    ("device", "exact_resume", "options", "workers"),
    [
        ("cuda", True, {"flip": True}, (1, 2)),
        ("cuda", False, {}, (1, 2)),
        ("cuda", False, {"flip": True}, (0,)),
        ("cuda", True, {"num_workers": 0}, (0,)),
        ("cuda", True, {"num_workers": 3}, (3,)),
        ("cpu", True, {}, (0,)),
    ],
)
def test_workers_are_the_default_on_a_gpu_where_they_change_nothing(
    images, device, exact_resume, options, workers
):
    data = Idx(images, **options)
    data.setup("fit")
    data.trainer = as_if_on(device, exact_resume)
    loader = data.train_dataloader()
    assert loader.num_workers in workers and loader.pin_memory == (device == "cuda")


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("exact_resume", [True, False])
def test_the_default_workers_change_no_bit(images, trainer, exact_resume):
    class AsOnGpu(Idx):
        def loader(self, dataset, **options):
            real, self.trainer = self.trainer, as_if_on("cuda", exact_resume)
            loader = super().loader(dataset, **options)
            self.trainer = real
            assert loader.num_workers
            return loader

    def trained(kind):
        pl.seed_everything(0, verbose=False)
        task = Classification(CNN(2, 1, 8, (2,), 4))
        task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), lr=0.1)
        data = kind(images, batch_size=6, flip=exact_resume, shift=int(exact_resume))
        trainer(strategy=ChainStrategy(exact_resume=exact_resume), max_epochs=2).fit(task, datamodule=data)
        return task.state_dict()

    torch.testing.assert_close(trained(AsOnGpu), trained(Idx), rtol=0, atol=0)
