import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tasks.classification import Classification
from tasks.data.text import Text
from tasks.language_model import LanguageModel
from tasks.models.cnn import CNN
from tasks.models.gpt import GPT
from tests.processes import on_ranks


def test_the_loss_of_a_text_counts_each_token_once(tmp_path, trainer):
    (tmp_path / "a.txt").write_bytes(raw := b"The quick brown fox jumps over the lazy dog.")
    model, tokens = nn.Embedding(256, 256), torch.tensor(list(raw))
    data = Text(tmp_path / "gone", context=8, batch_size=4, test_path=tmp_path / "a.txt")
    (result,) = trainer().test(LanguageModel(model), datamodule=data, verbose=False)
    assert result == pytest.approx(
        {"test_loss": functional.cross_entropy(model(tokens[:-1]), tokens[1:]).item()}
    )


def test_metrics_count_each_sample_once_and_are_not_smoothed(trainer):
    model, inputs, targets = nn.Linear(4, 3), torch.randn(11, 4), torch.randint(3, (11,))
    task, loader = Classification(model, list("abc"), 0.3), DataLoader(TensorDataset(inputs, targets), 4)
    chances = model(inputs).detach().softmax(1)
    loss, accuracy = -chances[range(11), targets].log().mean(), (chances.argmax(1) == targets).float().mean()
    for part, run in (("val", trainer().validate), ("test", trainer().test)):
        expected = {f"{part}_loss": loss.item(), f"{part}_accuracy": accuracy.item()}
        assert run(task, loader, verbose=False) == [pytest.approx(expected)]
    assert task.predict_step(inputs) == [
        {"label": "abc"[row.argmax()], "probability": pytest.approx(row.max().item())} for row in chances
    ]


def _one_merged_step(model, inputs, targets):
    import pytorch_lightning as pl

    from trainer import ChainStrategy
    from trainer.blocks import GradientMerge

    task = LanguageModel(copy.deepcopy(model))
    task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), lr=1.0)
    pl.Trainer(
        strategy=ChainStrategy([GradientMerge(k_steps=2)]),
        accelerator="cpu",
        devices=2,
        max_steps=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(task, DataLoader(TensorDataset(inputs, targets), 1))
    return task.model.weight.detach()


def test_merged_batches_on_two_ranks_give_the_mean_over_tokens():
    model, inputs, targets = nn.Embedding(5, 5), torch.randint(5, (4, 6)), torch.randint(5, (4, 6))
    targets[torch.arange(6) >= torch.tensor([[6], [1], [0], [3]])] = -100
    weights = on_ranks(2, _one_merged_step, model, inputs, targets)
    functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
    torch.testing.assert_close(weights, [model.weight.detach() - model.weight.grad] * 2)


def test_generation_follows_the_model_and_the_temperature():
    model = nn.Embedding.from_pretrained(torch.eye(4).roll(1, 1))
    task = LanguageModel(nn.Sequential(model, nn.Dropout(0.9)))
    assert task.generate([0, 2], 5, 0.0, context=1) == [3, 0, 1, 2, 3] and task.model.training
    text = torch.tensor(task.generate([0], 1500, 0.5, context=3))
    expected = torch.tensor([2.0, 0, 0, 0]).softmax(0)[0].item()
    assert (text.diff() % 4 == 1).float().mean().item() == pytest.approx(expected, abs=0.04)


def test_a_model_that_does_not_fit_its_task_is_refused():
    with pytest.raises(ValueError, match="CNN is a model for task=classification"):
        LanguageModel(CNN(2, 1, 8))
    with pytest.raises(ValueError, match="GPT is a model for task=language_model"):
        Classification(GPT(8, 8, 1, 8, 1))
    for outputs, labels in ((1, None), (3, ["a", "b"])):
        with pytest.raises(ValueError, match="one logit for each"):
            Classification(nn.Linear(2, outputs), labels).predict_step(torch.ones(1, 2))
