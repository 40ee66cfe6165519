"""Relative paths mean in a saved run what they meant then, and on the command line what they mean now."""

import json
import os
import shutil

import pytest
from omegaconf import OmegaConf

from tests.app.running import Project
from trainer.app.config.saved_paths import make_new_paths_absolute

READER = """
import glob, json, os
from pathlib import Path
from tasks.toy import Data

class Reader(Data):
    def __init__(self, corpus, parts, shards, split, **options):
        super().__init__(**options)
        names = [corpus, *parts, *sorted(glob.glob(shards)), "unnamed.txt"]
        seen = [Path(name).read_text() for name in names]
        Path(os.environ["SEEN"]).write_text(json.dumps([split, *seen]))
"""
KEYS = ["+data.corpus=corpus", "+data.parts=[part.txt]", "+data.shards='shards/*.txt'", "+data.split=shards"]


def fill(project, word):
    for name in ("corpus", "part.txt", "shards/0.txt", "unnamed.txt"):
        project.write(name, word)


def test_paths_keep_their_meaning_from_another_folder_and_after_a_move(project, tmp_path):
    def seen(where, *arguments):
        text = where.run(*arguments, SEEN=str(tmp_path / "seen")).text
        split, *words = json.loads((tmp_path / "seen").read_text())
        assert split == "shards"
        return " ".join(words), text

    other = Project(tmp_path / "other")
    fill(project, "old")
    fill(other, "new")
    project.write("reader.py", READER)
    start = ["trainer.max_steps=1", "data._target_=reader.Reader", *KEYS]
    project.toy("run", *start, SEEN=str(tmp_path / "seen"))

    words, text = seen(other, "resume=../project/run", "trainer.max_steps=2", "hydra.run.dir=branch")
    assert words == "old old old old" and "data." not in text and "resume=branch" in text
    assert "which comes first" not in text
    other.write("reader.py", READER + "# Another version.\n")
    words, text = seen(other, "command=eval", "run=branch", "data.corpus=corpus")
    assert words == "new old old old"
    assert f"a different {other.path / 'reader.py'}, which comes first" in text
    (other.path / "reader.py").unlink()

    moved = Project(project.path.rename(tmp_path / "moved"))
    fill(moved, "moved")
    project.path.mkdir()
    assert seen(moved, "command=eval", "run=run")[0] == "moved moved moved moved"
    assert (
        seen(other, "command=eval", "run=../moved/run", "checkpoint.trust=true")[0].split() == ["moved"] * 4
    )

    # A run that was moved alone still reads the files of its project.
    shutil.copytree(moved.path / "tasks", project.path / "tasks")
    shutil.copy(moved.path / "reader.py", project.path)
    fill(project, "old")
    (moved.path / "run").rename(moved.path / "archived")
    assert seen(moved, "command=eval", "run=archived")[0] == "old old old old"


@pytest.mark.parametrize(
    ("key", "before", "value", "is_path"),
    [
        ("data.val_path", "val.csv", "val.csv", True),
        ("data.cache_dir", None, "not_made_yet", True),
        ("data.table", None, "val.csv", True),
        ("data.table", "only_there.csv", "only_there.csv", True),
        ("data.shards", None, "test/*.csv", True),
        ("data.tokenizer", None, "test", True),
        ("predict.output", None, "out.csv", True),
        ("model.name_or_path", None, "org/model", False),
        ("data.path", None, "org/data_set", False),
        ("strategy.exclude", None, "test", False),
        ("data.split", "train", "test", False),
        ("data.pattern", "*", "*.csv", False),
        ("data.path", None, "s3://bucket/data", False),
        ("predict.prompt", None, "test", False),
    ],
)
def test_only_typed_paths_are_made_absolute(tmp_path, monkeypatch, key, before, value, is_path):
    here, there = Project(tmp_path / "here"), Project(tmp_path / "there")
    here.write("val.csv", "")
    here.write("test/0.csv", "")
    there.write("only_there.csv", "")
    monkeypatch.chdir(here.path)
    section, name = key.split(".")
    composed = OmegaConf.create({section: {name: value, "kept": "val.csv", "follows": f"${{{key}}}"}})
    saved = {section: {name: before, "kept": "val.csv", "follows": f"${{{key}}}"}}
    make_new_paths_absolute(composed, saved, [f"{key}={value}"], str(there.path))
    meant = os.path.join(here.path, value) if is_path else value
    assert dict(composed[section]) == {name: meant, "kept": "val.csv", "follows": meant}
