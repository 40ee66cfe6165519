"""Config files and overrides as people save and type them."""

import math

import pytest
import yaml

from trainer.app.config.overrides import normalize, parse
from trainer.app.config.targets import build
from trainer.app.config.yaml_files import read_config
from trainer.chain import Refused


def read(tmp_path, contents):
    (tmp_path / "mine.yaml").write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return read_config(tmp_path / "mine.yaml")[1]


@pytest.mark.parametrize(
    ("typed", "meant"),
    {
        "off": False, "No": False, "on": True, "None": None, "~": None, "'off'": "off", "!!str 12": "12",
        "010": 10, "1:30": "1:30", "12:00:00": "12:00:00", "20240101_1200": "20240101_1200", "10_000": 10000,
        "-.5": -0.5, ".5e3": 500.0, "1e-3": 0.001, "inf": math.inf, "0.1\u00a0": 0.1, "0.1 # c": 0.1,
        "2024-01-01": "2024-01-01", "image:tag": "image:tag", "{on: 1, 2: x}": {"on": 1, 2: "x"},
    }.items(),
)  # fmt: skip
def test_values_mean_what_people_mean(tmp_path, typed, meant):
    value = read(tmp_path, f"key: {typed}\n")["key"]
    assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_make_no_difference(tmp_path, encoding, end):
    text = end.join(["a: &base {x: é}", "b:", "  <<: *base", "  y: 2", ""])
    assert read(tmp_path, text.encode(encoding)) == {"a": {"x": "é"}, "b": {"x": "é", "y": 2}}


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("a: 1\nlr: 0,001", "line 2.*point"),
        ("a: 1\nbetas: (0.9, 0.99)", "line 2.*square brackets"),
        ("a: 1\nlr: 0.1#c", "line 2.*space before"),
        ("lr:0.1", "line 1.*space"),
        ("a: 1\nlr:0.1\nb: 2", "line 2.*space"),
        ("ema:\n  decay:0.9", "line 2.*space"),
        ("a: {lr:0.1}", "line 1.*space"),
        ("a:\n\tb: 1", "line 2.*tabs"),
        ("a:\t1", "line 1.*tabs"),
        ("a: 1\nmatch: [*.bias]", "line 2.*quotes"),
        ('path: "C:\\users"', "line 1.*single quotes"),
        ("a: 1\nb: é".encode("latin-1"), "line 2.*UTF-8"),
        ("a: \x00", "line 1.*UTF-8"),
        ("a: 1\na: 2", "line 2.*twice"),
        ("10: 1\n10: 2", "line 2.*twice"),
        ("a: !!python/name:os.getcwd", "line 1.*tags"),
        ("a: " + "[" * 500 + "]" * 500, "deeper than 32"),
        ("a: &a [*a]", "32 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(20)),
            "20000 values",
        ),
        ("# " + "x" * (1 << 20), "1 MiB"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_what_is_unclear_is_refused_with_file_line_and_fix(tmp_path, contents, words):
    with pytest.raises(Refused, match=f"mine.yaml.*{words}"):
        read(tmp_path, contents)


@pytest.mark.parametrize(
    "path", ["epoch=1-step=5.ckpt", "a, b (c)/é 中", "it's", "20240101_1200", "a~b", "1.10", "end\\"]
)
@pytest.mark.parametrize("key", ["resume", "data.path", "data.test_path", "init_from"])
def test_paths_need_no_quotes(key, path):
    assert parse(*normalize([f"{key}={path}"], sweeping=False)).value() == path


def test_choices_of_blocks_combine_also_in_a_sweep():
    assert normalize(["+strategy=ema", "strategy=[amp,ema]"], False) == ["+strategy=[ema,amp]"]
    assert normalize(["+strategy=ema", "+strategy=[],amp"], True) == ["+strategy=[ema],[ema,amp]"]


def test_files_and_overrides_agree(project):
    project.write("conf/strategy/mine.yml", "\ufeff# @package _global_\r\nstrategy:\r\n  ema:\r\n")
    typed = [
        "+strategy=mine",
        "strategy.ema.zero_debias=off",
        "+data.a=no",
        "+data.b=None",
        "+data.c='no'",
        "trainer.max_steps=1e5",
    ]
    config = yaml.safe_load(project.run(*typed, "--cfg", "job").text)
    assert [config["data"][key] for key in "abc"] == [False, None, "no"]
    assert (
        config["strategy"]["ema"]["zero_debias"] is False and repr(config["trainer"]["max_steps"]) == "100000"
    )


def test_home_is_expanded_or_explained(project):
    project.write("home/book.txt", "To be, or not to be. " * 99)
    small = ["model.layers=1", "model.width=16", "trainer.max_steps=1"]
    for number, start in enumerate(("~", "$HOME")):
        project.write("conf/experiment/mine.yaml", f"# @package _global_\ndata:\n  path: {start}/book.txt\n")
        project.run(
            "experiment=mine", *small, f"hydra.run.dir=~/run{number}", HOME=str(project.path / "home")
        )
        assert project.summary(f"home/run{number}")["step"] == 1
    assert "${oc.env:HOME}" in project.run("data.path=${HOME}/book.txt", code=2).text


def target(count: int, name: str | None = None, rate: "float | None" = None, size=3):
    return count, name, rate, size


def test_values_are_read_by_the_targets_types():
    section = {"_target_": f"{__name__}.target", "count": 1e5}
    assert repr(build("data", {**section, "rate": "1e-3", "size": 2e3})) == "(100000, None, 0.001, 2000)"
    for key, value in (("name", 1.1), ("name", False), ("count", 1.5), ("rate", "fast"), ("size", "0,5")):
        with pytest.raises(Refused, match=f"data.{key}"):
            build("data", {**section, key: value})


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [("rand_augment", 30, "less than 30"), ("crop", 2, "or equal to 1"), ("image_size", 0, "greater than 0")],
)
def test_a_key_that_takes_several_types_has_one_message(key, value, wanted):
    section = {"_target_": "trainer.tasks.data.image_folder.ImageFolder", "path": "photos", key: value}
    with pytest.raises(Refused, match=rf"^data\.{key}={value}: (?=.*, or it should).*{wanted}"):
        build("data", section)
