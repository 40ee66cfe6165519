"""command=schema, checked with the jsonschema package, and the reference that has the same source."""

import json

import pytest
import yaml

from docs import make_reference
from tests.app.running import Project
from trainer.app.cli import BUILT_IN
from trainer.app.config.yaml_files import read_config

jsonschema = pytest.importorskip("jsonschema", reason="needs the dev extra")


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    """Returns a function from a config, and the group that it is a file of, to what the schema objects to."""
    project = Project(tmp_path_factory.mktemp("schema"))
    project.write(
        "mine.py", "def build(width: int = 1, depth: 'Unknown' = 2): ...\ndef typed(width: int): ..."
    )
    project.write("conf/model/mine.yaml", "_target_: mine.build")
    project.write("conf/model/typed.yaml", "# yaml-language-server: $schema=x\n_target_: mine.typed")
    project.write("conf/model/unfinished.yaml", "_target_: mine.missing")
    assert "yaml-language-server" in project.run("command=schema").text
    schema = json.loads((project.path / "chain-trainer.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)

    def check(config, group=None):
        part = {"definitions": schema["definitions"], "$ref": f"#/definitions/{group}"} if group else schema
        return [error.message for error in jsonschema.Draft7Validator(part).iter_errors(config)]

    return check


def test_every_built_in_file_and_saved_config_passes(problems):
    saved = (BUILT_IN.parent / "tests/app/released").rglob("config.yaml")
    for path in [*BUILT_IN.rglob("*.yaml"), *saved]:
        is_whole = path.name == "config.yaml" or "@package _global_" in path.read_text()
        if is_whole or path.parent.name != "logger":
            assert problems(read_config(path)[1], None if is_whole else path.parent.name) == [], path


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ("X: 1", "seed", "sead"),
        ("trainer: {max_steps: X}", "auto", "many"),
        ("trainer: {num_nodes: X}", "'${oc.env:N}'", "0"),
        ("checkpoint: {mode: X}", "max", "maximum"),
        ("layer_decay: X", "0.5", "2"),
        ("param_groups: [{match: bias, X: 0}]", "weight_decay", "decay"),
        ("strategy: {X: }", "amp", "ampp"),
        ("strategy: {ema: {decay: X}}", "0.9", "1"),
        ("strategy: {own: {X: a.B}}", "_target_", "target"),
        ("{defaults: [override /data: X], data: {image_size: 8}}", "image_folder", "chat"),
        ("{defaults: [override /data: pairs], data: {too_long: X}}", "cut", "trim"),
        ("{defaults: [override /optimizer: adamw], optimizer: {X: true}}", "maximize", "maximise"),
        ("{defaults: [override /model: mine], model: {X: 3}}", "depth", "layers"),
        ("model: {_target_: mine.typed, width: X}", "from_data.features", "wide"),
    ],
)
def test_a_mistake_is_found(problems, text, good, bad):
    assert problems(yaml.safe_load(text.replace("X", good))) == []
    assert problems(yaml.safe_load(text.replace("X", bad)))


def test_the_reference_is_current_and_describes_every_key():
    page = make_reference.render()
    assert [line for line in page.splitlines() if line.endswith("|  |")] == []
    assert make_reference.PAGE.read_text(encoding="utf-8") == page, "Run python -m docs.make_reference"
