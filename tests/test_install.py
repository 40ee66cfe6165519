"""The installed package, in a folder that has its own conf/ and tasks/."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    for name in ("trainer", "chain_trainer", "tasks", "conf"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def test_the_wheel_holds_every_file_and_trains_in_a_users_folder(source, tmp_path):
    files = [str(path.relative_to(source)) for path in source.glob("*/**/*.*")]
    expected = {f"trainer/{name}" if name.startswith(("tasks/", "conf/")) else name for name in files}
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    trains_once_installed(wheel, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.long
def test_an_install_from_git_trains_in_a_users_folder(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *command, cwd=source)
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, f"git+file://{source}")
    trains_once_installed(next(tmp_path.glob("*.whl")), tmp_path)


def trains_once_installed(wheel, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*PIP, "--python", venv / "bin/python", "install", "--no-deps", wheel)
    # The dependencies are borrowed by path, which does not bring in this checkout's editable install.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    project = shutil.copytree(ROOT / "tests/app/project", tmp_path / "project")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    sweep = ["-m", "hydra.sweep.dir=sweep", "trainer.max_steps=2", "+strategy=ema"]
    (project / "conf/experiment").mkdir()
    groups = "".join(f"- override /{group}: toy\n" for group in ("model", "data", "task"))
    (project / "conf/experiment/toy.yaml").write_text(f"# @package _global_\ndefaults:\n{groups}")
    (project / "conf/experiment/text.yaml").write_text("# @package _global_\ndata: {val_fraction: 0.01}\n")
    run(venv / "bin/chain-trainer", *sweep, "+experiment=toy,text", cwd=project, env=environment)
    for job in ("0", "1"):
        assert json.loads((project / "sweep" / job / "summary.json").read_text())["step"] == 2
