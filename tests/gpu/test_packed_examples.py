"""Packing and the chunked head in bf16, where a GPU uses its variable-length attention kernel."""

import pytest
import torch

from tasks.language.kernel_check import kernel_fault
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.gpu.device import DEVICE, ON_GPU, needs_a_gpu
from tests.tasks.language_models import VOCABULARY, build, gradients, padded_batch

pytestmark = pytest.mark.filterwarnings("ignore:.*self.log")


@needs_a_gpu
def test_the_variable_length_kernel_passes_its_check():
    assert kernel_fault(DEVICE) is None


@pytest.mark.parametrize("family", ["built-in", "llama", "mistral", "gemma2"])
def test_packed_examples_in_bf16_give_the_padded_gradients(family, monkeypatch, record_property):
    from torch.nn.attention import varlen

    if family == "built-in":
        torch.manual_seed(0)
        model = GPT(VOCABULARY, 32, layers=2, width=32, heads=2)
    else:
        pytest.importorskip("transformers")
        model = build(family, initializer_range=0.05)
    batch = {name: tensor.to(DEVICE) for name, tensor in padded_batch().items()}

    def step(shortcuts):
        task = LanguageModel(model, chunked_head=shortcuts, packing=shortcuts).to(DEVICE)
        task.setup("fit")
        calls.clear()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=shortcuts):
            loss = task.training_step(batch, 0)["loss"]
        found = gradients(model, loss)
        task.teardown("fit")
        return found.pop("loss"), torch.cat([gradient.flatten() for gradient in found.values()])

    calls, kernel = [], varlen.varlen_attn
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: calls.append(1) or kernel(*a, **k))
    (expected_loss, expected), (loss, found) = step(False), step(True)
    # The kernel cannot cap scores as Gemma 2 does.
    assert len(calls) == (2 if ON_GPU and family != "gemma2" else 0)
    error = float((found - expected).norm() / expected.norm())
    record_property("gradient error against fp32", f"{error:.4f}")
    assert error < 0.03 and abs(loss - expected_loss) < 0.01
