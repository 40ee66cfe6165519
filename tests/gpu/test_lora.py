"""lora on a GPU: a bf16 base under every saving of memory, an exact resume, the exports, and QLoRA."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.blocks.harness import adamw, assert_same, snapshot
from tests.device.training import SAVED_STEP, trainer_on
from tests.gpu.device import DEVICE, ON_GPU, needs_a_gpu
from trainer import export
from trainer.blocks import Amp, Ema, Lora, Recompute

peft = pytest.importorskip("peft")
models = pytest.importorskip("tests.blocks.lora_models")

WIDTH, LAYERS = (1024, 8) if ON_GPU else (64, 2)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    models.tiny(**sizes, num_attention_heads=WIDTH // 32).bfloat16().save_pretrained(folder)
    return folder


def task_on(base, dtype=torch.bfloat16):
    # CUDA's fused attention kernels do not repeat their backward pass bit for bit.
    model = models.pretrained(base, dtype=dtype, attn_implementation="eager")
    return models.Tuning(model, adamw(lr=1e-3))


def tune(task, blocks, ckpt_path=None, **options):
    torch.manual_seed(0)
    loader = DataLoader(torch.cat(models.token_batches(8)), 2)
    trainer = trainer_on([DEVICE], blocks, validate_every_n_steps=SAVED_STEP, **options)
    trainer.fit(task, loader, DataLoader(models.PROBE, 2), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_run_on_a_bf16_base_resumes_exactly_and_exports(base, tmp_path, quantize, record_property):
    if quantize:
        pytest.importorskip("bitsandbytes")
    blocks = [Lora(dropout=0.1, quantize=quantize), Amp(master_weights=True), Recompute(), Ema()]
    whole, resumed = task_on(base), task_on(base)
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=SAVED_STEP, save_top_k=-1)
    tune(whole, blocks, callbacks=[saving]).save_checkpoint(tmp_path / "end.ckpt")
    tune(resumed, blocks, tmp_path / f"step={SAVED_STEP}.ckpt")
    assert whole.validated.device == DEVICE
    assert_same(snapshot(resumed), snapshot(whole))

    merged = export(task_on(base, torch.float32), blocks, tmp_path / "end.ckpt", adapter=tmp_path / "adapter")
    want, before = whole.validated.float().cpu(), models.logits(task_on(base, torch.float32).model)
    assert (models.logits(merged.model) - want).norm() < 0.2 * (before - want).norm()
    if not quantize:
        plain = peft.PeftModel.from_pretrained(task_on(base, torch.float32).model, tmp_path / "adapter")
        torch.testing.assert_close(models.logits(plain), models.logits(merged.model), atol=1e-3, rtol=0)
    ratio = (tmp_path / "end.ckpt").stat().st_size / (
        tmp_path / "adapter/adapter_model.safetensors"
    ).stat().st_size
    record_property("checkpoint over adapter", f"{ratio:.2f}")
    assert ratio < 5


@needs_a_gpu
def test_frozen_weights_are_on_the_device_once(base, record_property):
    task = task_on(base, torch.float32)
    size = sum(param.nbytes for param in task.parameters())
    torch.cuda.reset_peak_memory_stats(DEVICE)
    before = torch.cuda.memory_allocated(DEVICE)
    tune(task, [Lora(rank=4), Amp(master_weights=True), Recompute(), Ema()])
    ratio = (torch.cuda.max_memory_allocated(DEVICE) - before) / size
    record_property("peak memory over the fp32 weights", f"{ratio:.2f}")
    assert ratio < 1.45
