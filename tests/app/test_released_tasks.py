"""Runs of the built-in tasks that a release stopped. released/tasks/record.py says how they are made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

RELEASED = Path(__file__).parent / "released" / "tasks"
NAMES = sorted(path.parent.name for path in RELEASED.glob("*/stopped"))
COLUMNS = ("step", "lr", "train_loss", "val_loss", "val_accuracy")


@pytest.mark.parametrize("name", NAMES)
def test_a_released_run_resumes_evaluates_and_exports_as_in_the_release(project, name):
    if name.startswith("hf-"):
        pytest.importorskip("transformers", reason="needs the huggingface extra")
    if "image" in name:
        pytest.importorskip("PIL", reason="needs the images extra")
    shutil.copytree(RELEASED / "inputs", project.path / "inputs")
    shutil.copytree(RELEASED / name, project.path, dirs_exist_ok=True)
    stopped, finished = project.path / "stopped", project.path / "finished"
    cache = {"XDG_CACHE_HOME": str(project.path / "cache")}
    # Another processor rounds differently, and most of all in bf16.
    tolerance = 1e-2 if "amp" in project.summary("stopped")["chain"] else 1e-4
    close = {"rel": tolerance, "abs": tolerance}
    assert project.summary("stopped")["step"] == 4

    project.run("resume=stopped", **cache)
    assert project.summary("stopped")["step"] == 8
    for row, expected in zip(project.history("stopped"), project.history("finished"), strict=True):
        for column in COLUMNS:
            assert float(row.get(column) or 0) == pytest.approx(float(expected.get(column) or 0), **close)

    project.run("command=eval", "run=stopped", **cache)
    evaluated, expected = (json.loads((folder / "eval.json").read_text()) for folder in (stopped, finished))
    assert (evaluated["step"], evaluated["weights"]) == (expected["step"], expected["weights"])
    assert evaluated["metrics"] == pytest.approx(expected["metrics"], **close)

    project.run("command=export", "run=stopped", **cache)
    exported = load_file(stopped / "export" / "model.safetensors")
    expected = load_file(finished / "model.safetensors")
    torch.testing.assert_close(exported, expected, rtol=tolerance, atol=tolerance)


def test_the_released_runs_cover_the_built_in_targets():
    saved = "".join((RELEASED / name / "stopped" / "config.yaml").read_text() for name in NAMES)
    targets = {line.split(".")[-1] for line in saved.splitlines() if "_target_: trainer." in line}
    assert targets >= {
        *("LanguageModel", "Classification", "Text", "Idx", "ImageFolder", "LabelledText"),
        *("GPT", "GPTClassifier", "CNN", "ResNet", "causal_lm", "classifier"),
        *("Constant", "Linear", "Cosine"),
    }
    assert "\n  dgc:" in saved and "\n  localsgd:" in saved
