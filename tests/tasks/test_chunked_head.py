"""The chunked output head gives the plain loss and gradients, without the full logits."""

import pytest
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tasks.language.chunked_loss import LogitTransform, LossOptions, linear_cross_entropy
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.tasks.language_models import assert_same, gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*self.log")

VOCABULARY = 5000


def gpt_and_batch(share_counted=1.0):
    torch.manual_seed(0)
    inputs, targets = torch.randint(VOCABULARY, (2, 8, 64))
    return GPT(VOCABULARY, 64, 1, 16, 2), (inputs, targets.where(torch.rand(8, 64) < share_counted, -100))


def plain_loss(model, batch):
    return functional.cross_entropy(model(batch[0]).flatten(0, 1).float(), batch[1].flatten())


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.numel = max(self.numel, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("seed", range(8))
def test_the_loss_follows_the_formula(seed):
    torch.manual_seed(seed)
    rows, vocabulary, chunk = torch.randint(2, 40, (3,)).tolist()
    scale, cap = (1.0, 0.3)[seed % 2], (None, 1.5)[seed // 2 % 2]
    tensors = [
        torch.randn(shape).double().requires_grad_() for shape in ((rows, 5), (vocabulary, 5), vocabulary)
    ]
    tensors = tensors if seed < 4 else tensors[:2]
    targets = torch.randint(vocabulary, (rows,)).where(torch.rand(rows) < 0.7, -100)
    logits = functional.linear(*tensors) * scale
    expected = functional.cross_entropy(
        cap * (logits / cap).tanh() if cap else logits, targets, reduction="sum"
    )
    options = LossOptions(chunk, torch.float64, LogitTransform(scale, cap))
    actual = linear_cross_entropy(*[*tensors, None][:3], targets, options)
    torch.testing.assert_close(actual, expected)
    for factor in (0.5, 3.0):
        found = [
            torch.autograd.grad(factor * loss, tensors, retain_graph=True) for loss in (actual, expected)
        ]
        torch.testing.assert_close(*found)


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + super().forward(x.tanh())


@pytest.mark.parametrize("head", ["linear", "other", "parametrized", "own forward"])
def test_gradients_are_the_plain_ones_and_the_full_logits_never_exist(head):
    model, batch = gpt_and_batch(0.8)
    if head == "other":
        model.head = Adapted(16, VOCABULARY)
    elif head == "parametrized":
        model.head = nn.utils.parametrizations.weight_norm(nn.Linear(16, VOCABULARY))
    elif head == "own forward":
        model.head.forward = lambda x: functional.linear(x.tanh(), model.head.weight)
    with LargestTensor() as largest:
        actual = gradients(model, LanguageModel(model).training_step(batch, 0)["loss"])
    assert_same(actual, gradients(model, plain_loss(model, batch)), 1e-5)
    assert largest.numel <= batch[1].numel() * VOCABULARY / 8


def test_only_tokens_that_count_pass_through_the_head():
    model, batch = gpt_and_batch(0.1)
    task = LanguageModel(model)
    task.setup("fit")
    with FlopCounterMode(display=False) as body, torch.no_grad():
        model.features(batch[0])
    with FlopCounterMode(display=False) as whole, torch.no_grad():
        task.training_step(batch, 0)
    rows = (whole.get_total_flops() - body.get_total_flops()) / (2 * 16 * VOCABULARY)
    # One more row shows the head's precision.
    assert rows == (batch[1] != -100).sum() + 1


def test_a_batch_without_targets_gives_every_weight_a_zero_gradient():
    model, batch = gpt_and_batch(0.0)
    result = LanguageModel(model).training_step(batch, 0)
    result["loss"].backward()
    assert result["loss"] == result["weight"] == 0
    assert not any(weight.grad.any() for weight in model.parameters())


def test_under_autocast_the_loss_is_fp32_and_close_to_the_plain_one():
    model, batch = gpt_and_batch(0.2)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = LanguageModel(model).training_step(batch, 0)["loss"], plain_loss(model, batch)
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    assert_same(gradients(model, actual), gradients(model, expected), 3e-2)


@pytest.mark.parametrize("change", [lambda x: x + torch.arange(VOCABULARY) / 1e3, lambda x: x.clamp(max=1)])
def test_other_changes_to_the_logits_get_the_plain_head(change):
    model, batch = gpt_and_batch()
    model.register_forward_hook(lambda _, __, logits: change(logits))
    torch.testing.assert_close(LanguageModel(model).training_step(batch, 0)["loss"], plain_loss(model, batch))
    with pytest.raises(MisconfigurationException, match="changes its logits in another way"):
        LanguageModel(model, chunked_head=True).setup("fit")


def test_a_task_with_its_own_forward_sees_real_logits():
    class Sharpened(LanguageModel):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model, batch = gpt_and_batch()
    expected = plain_loss(lambda inputs: 2 * model(inputs), batch)
    torch.testing.assert_close(Sharpened(model).training_step(batch, 0)["loss"], expected)


@pytest.mark.parametrize("saved_with", ["auto", False])
def test_a_resumed_run_keeps_the_head_that_its_checkpoint_was_trained_with(saved_with):
    model, batch = gpt_and_batch()
    first, resumed, checkpoint = LanguageModel(model, chunked_head=saved_with), LanguageModel(model), {}
    first.setup("fit")
    first.on_save_checkpoint(checkpoint)
    resumed.setup("fit")
    resumed.on_load_checkpoint(checkpoint)
    results = [gradients(model, task.training_step(batch, 0)["loss"]) for task in (first, resumed)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
