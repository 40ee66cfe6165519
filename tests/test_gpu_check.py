"""The parts of ``make wheels`` and ``make gpu`` that need neither a network nor a GPU."""

import subprocess
import sys
from importlib import metadata

from tests.gpu import report, wheels

SAMPLE_TESTS = """
import pytest

@pytest.mark.parametrize("case", ["a_sync"])
def test_it_trains(case, record_property):
    record_property("backend", "nccl")

def test_a_rank_fails():
    raise AssertionError("rank 1 failed:\\nTraceback (most recent call last):\\nTypeError: int | None")

def test_two_ranks():
    pytest.skip("needs two GPUs")
"""


def test_the_wheels_are_the_installed_versions_of_all_but_torch():
    packages = wheels.needed_packages(wheels.requirements(), "3.12", "x86_64")
    assert packages["pydantic-core"] == f"pydantic-core=={metadata.version('pydantic-core')}"
    # Lightning needs aiohttp only through an extra of fsspec.
    assert {"antlr4-python3-runtime", "pytest", "aiohttp"} <= packages.keys()
    assert not {"torch", "numpy", "sympy", "colorama", "transformers"} & packages.keys()


def test_markers_are_read_for_the_other_python():
    wanted = ["absent-here>=2; python_version >= '3.99'"]
    assert wheels.needed_packages(wanted, "3.99", "x86_64") == {"absent-here": "absent-here>=2"}
    assert wheels.needed_packages(wanted, "3.12", "x86_64") == {}


def test_wheels_for_another_python_are_left_alone_with_the_command_that_fits(tmp_path, capsys):
    (tmp_path / wheels.LABEL).write_text("Python 3.99 on x86_64")
    wheels.install(tmp_path / "packages", tmp_path)
    assert f"make wheels WHEELS_PYTHON={wheels.this_python()}" in capsys.readouterr().out
    assert not (tmp_path / "packages").exists()


def test_the_table_shows_each_outcome_and_a_crash(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    code = subprocess.run([sys.executable, "-m", "pytest", "--junitxml=out.xml"], cwd=tmp_path).returncode
    rows = report.with_exit_code(report.check_rows(tmp_path / "out.xml"), "pytest", code)
    assert rows == [
        ("it trains [a_sync]", "passed", "backend: nccl"),
        ("a rank fails", "FAILED", "TypeError: int | None"),
        ("two ranks", "skipped", "needs two GPUs"),
    ]
    text = report.render(rows + report.with_exit_code([], "peers", -11), "")
    assert r"int \| None" in text and "exit code -11" in text and "1 passed, 2 FAILED, 1 skipped." in text
