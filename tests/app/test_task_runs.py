"""Regression, multi-label, model_loss and seq2seq, from the command line to plain transformers."""

import csv

import pytest
import torch

from tests.tasks.conftest import pretrained, prose  # noqa: F401

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")
pytestmark = pytest.mark.long

TEXTS = ["the name", "a list", "an object of a class", "the target"]


def train_and_use(project, header, cells, *options):
    """Trains, resumes, evaluates, predicts and exports. Returns the predictions and the last metrics."""
    rows = [f"{text};{cell}" for text, cell in zip(TEXTS, cells, strict=True)]
    project.write("a.csv", "\n".join([header, *rows]))
    project.write("b.csv", "\n".join([header, *rows]))
    data = ["data.path=a.csv", "data.val_path=b.csv", "data.context=32", "data.batch_size=3"]
    steps = ["trainer.max_steps=160", "trainer.val_check_interval=80", "optimizer.lr=1e-2"]
    project.run(*data, *steps, *options, "checkpoint.every_n_steps=150", "hydra.run.dir=run")
    project.run("resume=run/checkpoints/step-150.ckpt", "hydra.run.dir=again")
    project.assert_same_run("run", "again")
    assert "val_loss" in project.run("command=eval", "run=run").text
    project.run("command=predict", "run=run", "predict.input=b.csv", "predict.temperature=0")
    project.run("command=export", "run=run")
    with (project.path / "run/predictions.csv").open() as file:
        return list(csv.DictReader(file)), project.summary("run")["metrics"]


def classifier(folders):
    sharp = "+model.config.initializer_range=0.2"
    model = ["model=hf_classifier", f"model.name_or_path={folders['bert']}", "model.pretrained=false", sharp]
    return [*model, "data=labelled_text"]


def piped(project):
    pipeline = transformers.pipeline("text-classification", str(project.path / "run/export"), top_k=None)
    return [{each["label"]: each["score"] for each in row} for row in pipeline(TEXTS)]


def test_regression(project, pretrained):  # noqa: F811
    cells = ["0,5", "4,2", "-1", "2,75"]
    rows, metrics = train_and_use(project, "text;label", cells, "task=regression", *classifier(pretrained))
    scores = [float(row["score"]) for row in rows]
    assert scores == pytest.approx([0.5, 4.2, -1, 2.75], abs=0.7) and metrics["val_mae"] < 0.5
    assert [row["score"] for row in piped(project)] == pytest.approx(scores, abs=1e-4)


def test_multi_label(project, pretrained):  # noqa: F811
    cells, task = ["a|b", "c", "", "a|c"], ["task=classification", "task.multi_label=true"]
    rows, metrics = train_and_use(project, "text;label", cells, *task, *classifier(pretrained))
    assert [row["labels"] for row in rows] == cells and metrics["val_f1"] == 1
    for row, plain in zip(rows, piped(project), strict=True):
        assert plain == pytest.approx({name: float(row[f"probability_{name}"]) for name in "abc"}, abs=1e-4)


def test_model_loss(project, pretrained):  # noqa: F811
    rows, metrics = train_and_use(project, "text;label", "abba", "task=model_loss", *classifier(pretrained))
    logits = torch.tensor([[float(value) for value in row["logits"][1:-1].split(",")] for row in rows])
    assert logits.argmax(-1).tolist() == [0, 1, 1, 0] and metrics["val_loss"] < 0.1
    assert [row["a"] for row in piped(project)] == pytest.approx(logits.softmax(-1)[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("blocks", [[], ["+strategy=recompute", "trainer.devices=2"]], ids=len)
def test_seq2seq(project, pretrained, blocks):  # noqa: F811
    from tests.tasks.test_seq2seq import T5, TOKENS

    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained["bert"])
    tokenizer.add_special_tokens({"eos_token": "[SEP]", "bos_token": "[CLS]"})
    tokenizer.save_pretrained(project.path / "t5")
    config = transformers.T5Config(**TOKENS, **T5 | {"d_model": 32, "dropout_rate": 0.05})
    config.save_pretrained(project.path / "t5")
    model = [
        "task=seq2seq",
        "data=pairs",
        "model=hf_seq2seq",
        "model.name_or_path=t5",
        "model.pretrained=false",
    ]
    rows, metrics = train_and_use(project, "source;target", TEXTS[::-1], *model, *blocks)
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(project.path / "run/export")
    output = exported.generate(**tokenizer(TEXTS, padding=True, return_tensors="pt"), max_new_tokens=30)
    assert [row["prediction"] for row in rows] == tokenizer.batch_decode(output, skip_special_tokens=True)
    assert metrics["val_exact_match"] == 1


def test_a_new_head_is_reported_once_and_unused_kernels_never(project, pretrained):  # noqa: F811
    pytest.importorskip("peft", reason="needs the lora extra")
    project.write("a.csv", "\n".join(["text,label", *(f"{text},{text[0]}" for text in TEXTS)]))
    model = ["task=classification", "model=hf_classifier", f"model.name_or_path={pretrained['bert']}"]
    data = ["data=labelled_text", "data.path=a.csv", "data.context=32", "data.val_fraction=0.3"]
    options = ["+strategy=lora", "trainer.max_steps=1", "hydra.run.dir=run"]
    first = project.run_fresh("-m", "trainer", *model, *data, *options).text
    assert first.count("LOAD REPORT") == 1 and "kernel" not in first
    for arguments in (["resume=run", "trainer.max_steps=2"], ["command=eval", "run=run"]):
        assert "LOAD REPORT" not in project.run(*arguments).text
    log = (project.path / "run/train.log").read_text()
    assert log.count("LOAD REPORT") == 1 and "\x1b" not in log


def test_the_export_has_a_trained_tensor_that_transformers_would_leave_out(project, pretrained):  # noqa: F811
    from tests.tasks.test_seq2seq import BART, TOKENS

    base = project.path / "marian"
    transformers.AutoTokenizer.from_pretrained(pretrained["bert"]).save_pretrained(base)
    transformers.MarianMTModel(transformers.MarianConfig(**TOKENS, **BART)).save_pretrained(base)
    project.write("a.csv", "\n".join(["source,target", *(f"{text},{text}" for text in TEXTS)]))
    model = ["task=seq2seq", "model=hf_seq2seq", "model.name_or_path=marian", "trainer.max_steps=2"]
    project.run(*model, "data=pairs", "data.path=a.csv", "data.val_fraction=0", "hydra.run.dir=run")
    project.run("command=export", "run=run")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(project.path / "run/export")
    found = {f"model.{name}": value for name, value in exported.state_dict().items()}
    torch.testing.assert_close(found, dict(project.checkpoint("run")["state_dict"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["task=classification", "data.multi_label=true"], 2, "Set task.multi_label=true"),
        (["task=model_loss", "data.multi_label=true"], 1, "Failed: task: Bert"),
        (["task=classification", "+data.regression=true"], 1, "Failed: task: the targets"),
    ],
)
def test_a_task_that_does_not_fit_its_data_says_so(project, pretrained, options, code, message):  # noqa: F811
    project.write("a.csv", "\n".join(["text,label", *(f"{text},{len(text)}" for text in TEXTS)]))
    data = ["data.path=a.csv", "data.context=32", "data.val_fraction=0", "trainer.max_steps=1"]
    text = project.run(*classifier(pretrained), *data, *options, code=code).text
    assert message in text and "Traceback" not in text
