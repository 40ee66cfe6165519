"""task=model_loss: the forms of a model's output, and the weight of each batch."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tasks.model_loss import ModelLoss
from tasks.models.gpt import GPT


class Squares(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.scale, self.wrap = nn.Parameter(torch.ones(())), wrap

    def forward(self, x):
        return self.wrap((self.scale * x).square().mean(), x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss, x: loss,
        lambda loss, x: (loss, x),
        lambda loss, x: {"loss": loss[None]},
        lambda loss, x: SimpleNamespace(loss=loss),
    ],
)
def test_every_form_of_output_gives_the_mean_over_all_samples(trainer, wrap):
    x = torch.randn(5, 2)
    [found] = trainer().validate(ModelLoss(Squares(wrap)), iter([{"x": x[:4]}, {"x": x[4:]}]), verbose=False)
    assert found == pytest.approx({"val_loss": x.square().mean().item()})


def test_a_models_own_weight_scalars_and_predictions(trainer):
    task = ModelLoss(Squares(lambda loss, x: {"loss": loss, "weight": x.sum(), "kl": 2 * loss, "y": -x}))
    batches = [{"x": torch.tensor([1.0])}, {"x": torch.tensor([3.0])}]
    assert trainer().validate(task, iter(batches), verbose=False) == [{"val_loss": 7.0, "val_kl": 14.0}]
    assert task.predict_step({"x": torch.tensor([1.0, 2.0]), "labels": None}) == [{"y": -1}, {"y": -2}]


@pytest.mark.parametrize(("weight", "shown"), [(0.7, "0.7"), (torch.ones(2), "a tensor of shape")])
def test_a_weight_that_is_no_count_is_refused(weight, shown):
    task = ModelLoss(Squares(lambda loss, x: {"loss": loss, "weight": weight}))
    with pytest.raises(ValueError, match=f"returned {shown}.* as its weight"):
        task.training_step({"x": torch.ones(2)}, 0)


def test_what_gives_no_loss_is_refused():
    with pytest.raises(ValueError, match="Set task=language_model"):
        ModelLoss(GPT(8, 4, 1, 8, 1))
    task = ModelLoss(Squares(lambda loss, x: x))
    with pytest.raises(ValueError, match=r"shape \(2,\) for a batch with x"):
        task.validation_step({"x": torch.ones(2)}, 0)
    with pytest.raises(ValueError, match="got a list"):
        task.validation_step([torch.ones(2), torch.ones(2)], 0)


@pytest.mark.parametrize(
    ("name", "kind"), [("gpt2", "AutoModelForCausalLM"), ("bert", "AutoModelForMaskedLM")]
)
def test_batches_of_a_hugging_face_model_add_up_to_one_large_batch(trainer, pretrained, name, kind):
    import transformers

    model = getattr(transformers, kind).from_pretrained(pretrained[name], dtype=torch.float32)
    tokens = torch.randint(4, 200, (4, 9))
    labels = tokens.masked_fill(torch.arange(9) >= torch.tensor([[9], [2], [0], [5]]), -100)
    rows = [{"input_ids": tokens[at : at + 1], "labels": labels[at : at + 1]} for at in range(4)]
    task = ModelLoss(model)
    [found] = trainer().validate(task, iter(rows), verbose=False)
    assert found["val_loss"] == pytest.approx(model.eval()(tokens, labels=labels).loss.item(), rel=1e-6)
    assert hasattr(task, "generate") == (name == "gpt2")
