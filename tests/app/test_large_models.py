"""Runs on the command line in which no process holds the whole model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.app.running import Project
from tests.tasks.language_models import build
from trainer.engine.checkpoint.io import SafeCheckpointIO

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

WHOLE = "builds the whole model"
RUN = ["data.path=text.txt", "data.context=16", "data.tokenizer=null", "trainer.max_steps=2"]
RUN += ["optimizer=sgd", "scheduler=constant", "trainer.limit_val_batches=1", "checkpoint.every_n_steps=1"]
RUN += ["+callbacks.holding._target_=holding.Holding", "data.cache_dir=cache"]
GPT = ["model.layers=4", "model.width=32"]
LLAMA = ["model=hf_causal_lm", "model.name_or_path=llama"]
MODELS = {"gpt": GPT, "pretrained": LLAMA, "new": [*LLAMA, "model.pretrained=false"]}

HOLDING = '''
import json
from pathlib import Path

import pytorch_lightning as pl

from trainer.chain import deferred
from trainer.chain.distributed import dtensor


class Holding(pl.Callback):
    """Writes down the share of the weights that this rank holds, before, in and after the fit."""

    shares = []

    def note(self, trainer, module, stage=None):
        params = list(module.parameters())
        held = [dtensor.local(p) for p in params if not deferred.is_deferred(p) and not p.is_meta]
        self.shares.append(sum(p.numel() for p in held) / sum(p.numel() for p in params))
        path = Path(trainer.default_root_dir, f"held-{trainer.global_rank}.json")
        if path.parent.exists():
            path.write_text(json.dumps(self.shares))

    setup = on_train_start = teardown = note
'''


class Large(Project):
    def train(self, folder, *arguments, **options):
        return self.run(*RUN, f"hydra.run.dir={folder}", *arguments, **options)

    def weights(self, folder):
        path = self.path / folder / "checkpoints/last.ckpt"
        return SafeCheckpointIO().load_checkpoint(path)["state_dict"]

    def most_held(self, folder):
        shares = [json.loads(path.read_text()) for path in (self.path / folder).glob("held-*.json")]
        assert all(training > 0.1 for _, training, *_ in shares)
        return max(map(max, shares))

    def exported(self, folder):
        files = (self.path / folder / "export").glob("model*.safetensors")
        return {name: value for path in files for name, value in load_file(path).items()}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "project"
    shutil.copytree(Path(__file__).parent / "project", path)
    project = Large(path)
    project.write("holding.py", HOLDING)
    project.write("text.txt", Path(json.__file__).read_text())
    llama = build("llama", vocab_size=256, num_hidden_layers=4, intermediate_size=256, initializer_range=0.02)
    llama.bfloat16().save_pretrained(path / "llama", max_shard_size="50KB")
    return project


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def layout(blocks):
    """The overrides for two ranks along each axis, with four samples in a step."""
    splitting = [block for block in blocks if block != "lora"]
    size = 2 if "sharding" in blocks else 4
    devices = 2 ** len(splitting)
    return [f"+strategy=[{','.join(blocks)}]", f"trainer.devices={devices}", f"data.batch_size={size}"]


@pytest.mark.parametrize(
    ("model", "blocks"),
    [
        ("gpt", "sharding"),
        long("pretrained", "sharding"),
        long("new", "sharding"),
        long("gpt", "tensor_parallel"),
        long("pretrained", "tensor_parallel"),
        long("gpt", "pipeline"),
        long("pretrained", "pipeline"),
        long("new", "tensor_parallel pipeline"),
        long("pretrained", "tensor_parallel sharding"),
        long("gpt", "pipeline sharding"),
        long("pretrained", "lora sharding"),
        long("pretrained", "lora tensor_parallel pipeline"),
        long("pretrained", "lora tensor_parallel pipeline sharding"),
    ],
)
def test_a_split_run_is_never_whole_and_trains_resumes_and_exports_as_a_plain_one(large, model, blocks):
    blocks = blocks.split()
    adapters = [block for block in blocks if block == "lora"]
    common = [*MODELS[model], *(["model.dtype=float32"] if adapters else [])]
    plain, split = "-".join([model, *adapters]), "-".join([model, *blocks])
    if not (large.path / plain).exists():
        large.train(plain, *common, *layout(adapters))
        large.run("command=export", f"run={plain}")
        assert large.most_held(plain) == 1
    assert WHOLE not in large.train(split, *common, *layout(blocks)).text
    assert large.most_held(split) < 0.65
    torch.testing.assert_close(large.weights(split), large.weights(plain), rtol=0, atol=1e-6)

    again = f"{split}-again"
    assert WHOLE not in large.run(f"resume={split}/checkpoints/step-1.ckpt", f"hydra.run.dir={again}").text
    assert large.most_held(again) < 0.65
    torch.testing.assert_close(large.weights(again), large.weights(split), rtol=0, atol=0)

    large.run("command=export", f"run={split}", "export.max_file_size=100KB")
    files = list((large.path / split / "export").glob("*.safetensors"))
    assert len(files) > 1 and max(path.stat().st_size for path in files) < 105_000
    torch.testing.assert_close(large.exported(split), large.exported(plain), rtol=0, atol=1e-6)


@pytest.mark.long
def test_a_checkpoint_file_and_a_folder_of_several_files_load_into_shards(large):
    large.train("one", *LLAMA, "data.batch_size=4")
    split = layout(["sharding"])
    large.run("resume=one/checkpoints/step-1.ckpt", *split, "hydra.run.dir=resumed")
    large.train("started", *MODELS["new"], *split, "init_from=llama")
    for folder in ("resumed", "started"):
        assert large.most_held(folder) < 0.65
        torch.testing.assert_close(large.weights(folder), large.weights("one"), rtol=0, atol=1e-6)
    large.run("command=eval", "run=started", "trainer.devices=2", "trainer.limit_val_batches=1")
    evaluated = json.loads((large.path / "started/eval.json").read_text())["metrics"]
    assert evaluated["val_loss"] == pytest.approx(large.summary("started")["metrics"]["val_loss"])


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_streamed_export_has_the_files_of_transformers_and_the_averaged_weights(large, family):
    saved = build(family, vocab_size=256)
    saved.save_pretrained(large.path / f"saved-{family}")
    model, run = ["model=hf_causal_lm", f"model.name_or_path=saved-{family}"], f"averaged-{family}"
    large.train(run, *model, "+strategy=[sharding,ema]", "trainer.devices=2")
    large.run("command=export", f"run={run}", "export.max_file_size=20KB")
    assert large.exported(run).keys() == load_file(large.path / f"saved-{family}/model.safetensors").keys()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(large.path / run / "export")
    chain = SafeCheckpointIO().load_checkpoint(large.path / run / "checkpoints/last.ckpt")["chain"]
    weights = {f"model.{name}": value for name, value in loaded.named_parameters()}
    torch.testing.assert_close(weights, chain["blocks"]["ema"]["averages"], rtol=0, atol=0)
    # A second export leaves none of the first one's files.
    large.run("command=export", f"run={run}")
    assert [path.name for path in (large.path / run / "export").glob("model*")] == ["model.safetensors"]
    assert "such as 2GB" in large.run("command=export", f"run={run}", "export.max_file_size=big", code=2).text


def test_any_other_model_is_built_whole_and_the_run_says_so(large):
    text = large.toy("toy", "+strategy=sharding", "trainer.devices=2", "trainer.max_steps=1").text
    assert text.count(WHOLE) == 1
