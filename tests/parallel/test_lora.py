"""lora and QLoRA on a pretrained base, under each way of splitting a model."""

import pytest
import pytorch_lightning as pl
import torch

from tasks.language_model import LanguageModel
from tests.blocks.harness import assert_same
from tests.parallel.harness import assert_matches, share_of_layers, train
from tests.parallel.models import VOCABULARY, build
from tests.processes import on_ranks
from trainer import export
from trainer.blocks import Ema, Lora, Pipeline, Recompute, Sharding, TensorParallel
from trainer.chain import conversion
from trainer.engine.checkpoint.io import peek

pytest.importorskip("peft")
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

KINDS = {"lora": Lora(rank=2, train=["norm"]), "qlora": Lora(rank=2, quantize="nf4")}
LAYOUTS = {
    "tensor": (2, [TensorParallel()]),
    "sequence": (2, [TensorParallel(sequence=True), Recompute()]),
    "pipeline": (2, [Pipeline(), Ema()]),
    "shards": (2, [Sharding(stage=3), Ema()]),
    "replicas_by_shards": (4, [Sharding(stage=3, degree=2)]),
    "tensor_by_pipeline": (4, [TensorParallel(), Pipeline()]),
    "tensor_by_shards": (4, [TensorParallel(), Sharding(stage=3)]),
    "pipeline_by_shards": (4, [Pipeline(), Sharding(stage=3)]),
}


def on_base(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder).train()
    model.trained_token_ids = [3, VOCABULARY - 1]
    return LanguageModel(model)


class SaveAt(pl.Callback):
    def __init__(self, step, path):
        self.step, self.path = step, path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)


def run_and_resume(folder, kind, layout):
    blocks, path = [KINDS[kind], *LAYOUTS[layout][1]], folder / f"{kind}-{layout}"
    saves = [SaveAt(2, path / "half.ckpt"), SaveAt(5, path / "end.ckpt")]
    whole = train(on_base, blocks, callbacks=saves, folder=folder / "base")
    return whole, train(on_base, blocks, ckpt_path=path / "half.ckpt", folder=folder / "base")


def run_all(folder, ranks):
    results = {}
    for layout in (name for name, (size, _) in LAYOUTS.items() if size == ranks):
        for kind in KINDS:
            results[kind, layout] = run_and_resume(folder, kind, layout)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    # Two ranks can divide the attention between blocks of nf4, and cannot so divide the MLP.
    build("llama", hidden_size=128, intermediate_size=96).model.save_pretrained(folder / "base")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    found = {}

    def of(kind, layout):
        if (kind, layout) not in found:
            found.update(on_ranks(LAYOUTS[layout][0], run_all, folder, LAYOUTS[layout][0])[0])
        return found[kind, layout]

    return of


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_run_equals_the_whole_one_and_resumes_without_its_base(folder, results, kind, layout):
    split, resumed = results(kind, layout)
    others = [block for block in LAYOUTS[layout][1] if isinstance(block, Ema)]
    whole = train(on_base, [KINDS[kind], *others], folder=folder / "base")
    assert_matches(split, whole, atol=3e-5)
    assert share_of_layers(split, whole) < 0.7
    assert_same(resumed["weights"], split["weights"])

    path = folder / f"{kind}-{layout}"
    for name in ("half.ckpt", "end.ckpt"):
        assert all(
            ".lora_" in k or k.endswith(("rows", "norm.weight")) for k in peek(path / name)["state_dict"]
        )
    unsplit = train(on_base, [KINDS[kind], *others], ckpt_path=path / "half.ckpt", folder=folder / "base")
    torch.testing.assert_close(unsplit["weights"], whole["weights"], rtol=0, atol=3e-5)

    expected = on_base(folder / "base")
    conversion.convert(expected, [KINDS[kind]])
    expected.load_state_dict(split["weights"], strict=False)
    conversion.export(expected, [KINDS[kind]])
    blocks = [KINDS[kind], *LAYOUTS[layout][1]]
    exported = export(on_base(folder / "base"), blocks, path / "end.ckpt", live=True)
    assert_same(exported.state_dict(), expected.state_dict())
