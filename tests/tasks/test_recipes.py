"""The config files, through the command line."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch

from tests.app.running import Project


@pytest.mark.parametrize("name", ["shakespeare", "shakespeare_quick", "large_batch"])
@pytest.mark.long
def test_a_text_recipe_learns(tmp_path, name):
    (tmp_path / "a.txt").write_text("to be or not to be\n" * 200)
    project = Project(tmp_path)
    small = ["data.path=a.txt", "data.batch_size=2", "data.context=16", "trainer.max_steps=20"]
    project.run(f"+experiment={name}", *small, "hydra.run.dir=run")
    # Guessing among the text's 8 characters would give ln 8.
    assert project.summary("run")["metrics"]["val_loss"] < np.log(8)


@pytest.mark.parametrize("name", ["chat_lora", "chat_full"])
@pytest.mark.long
def test_a_chat_recipe_learns_on_packed_examples(tmp_path, pretrained, name):
    rows = [json.dumps({"prompt": str(number), "completion": "yes"}) for number in range(40)]
    project = Project(tmp_path)
    project.write("a.jsonl", "\n".join(rows))
    model = [f"model.name_or_path={pretrained['gpt2']}", "data.template=chatml", "data.context=32"]
    steps = ["trainer.max_steps=30", "optimizer.lr=1e-2"]
    text = project.run(f"+experiment={name}", *model, "data.path=a.jsonl", *steps, "hydra.run.dir=run").text
    assert "packed into one row" in text and "recomputes 2 modules" in text
    assert ("adapters of rank 16" in text) == (name == "chat_lora")
    # The random model starts from a guess among 400 tokens.
    assert project.summary("run")["metrics"]["val_loss"] < np.log(400) - 0.1


@pytest.mark.long
def test_pretraining_goes_from_documents_to_a_model_that_transformers_loads(tmp_path, pretrained):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    project = Project(tmp_path)
    project.write("web/0.jsonl", '{"text": "one two three"}\n' * 400)
    project.write("code.csv", "text\n" + "four five six\n" * 400)
    data = ["data.sources=[{path:web/,weight:3},{path:code.csv,weight:1}]", "data.context=16"]
    data += [f"data.tokenizer={pretrained['gpt2']}", "data.cache_dir=cache"]
    model = [
        f"model.config.{size}" for size in ("num_hidden_layers=1", "hidden_size=64", "intermediate_size=64")
    ]
    steps = ["trainer.max_tokens=1e4", "optimizer.lr=1e-2"]
    project.run("+experiment=pretrain", *data, *model, *steps, "hydra.run.dir=run")
    summary = project.summary("run")
    assert summary["stop_reason"] == "max_tokens" and 1e4 <= summary["tokens"] < 1e4 + 8 * 16
    assert {"val_loss/web", "val_loss/code"} <= summary["metrics"].keys()
    project.run("command=export", "run=run")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/export")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/export")
    tokens = exported.generate(**tokenizer("one two", return_tensors="pt"), max_new_tokens=12)
    assert tokenizer.decode(tokens[0]) == "one two three<end>"


def test_augmented_images_resume_exactly_and_predict_without_the_training_files(tmp_path, write_idx):
    (tmp_path / "data").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (40, 8, 8))
    write_idx(tmp_path / "data" / "train-images-idx3-ubyte.gz", pixels)
    write_idx(tmp_path / "data" / "train-labels-idx1-ubyte.gz", [9] * 38 + [0] * 2)
    write_idx(tmp_path / "new.idx", pixels[:2])
    project = Project(tmp_path)
    recipe = [
        "+experiment=fashion_mnist",
        "data.path=data",
        "data.batch_size=8",
        "data.flip=true",
        "data.shift=1",
    ]
    recipe += ["scheduler.warmup=0", "scheduler.final=1"]
    project.run(*recipe, "trainer.max_steps=7", "hydra.run.dir=whole")
    project.run(*recipe, "trainer.max_steps=3", "hydra.run.dir=run")
    project.run("resume=run", "trainer.max_steps=7")
    weights = [project.checkpoint(folder)["state_dict"] for folder in ("whole", "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    shutil.rmtree(tmp_path / "data")
    project.run("command=predict", "run=run", "predict.input=new.idx")
    with (tmp_path / "run" / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["Ankle boot"] * 2


def test_labelled_text_is_learnt_and_other_labels_are_refused_on_resume(tmp_path):
    rows = "".join(f"{word} {n};{word}?\n" for n in range(20) for word in ("yes", "no"))
    (tmp_path / "a.csv").write_text(f"Text;Label\n{rows}")
    project = Project(tmp_path)
    groups = ["task=classification", "model=gpt_classifier", "model.width=16", "data=labelled_text"]
    project.run(*groups, "data.path=a.csv", "trainer.max_steps=30", "hydra.run.dir=run")
    assert project.summary("run")["metrics"]["val_accuracy"] == 1
    (tmp_path / "a.csv").write_text(f"Text;Label\n{rows.replace('no?', 'never')}")
    assert "never is new, no? is gone" in project.run("resume=run", "trainer.max_steps=40", code=2).text
