import re
import shlex
from pathlib import Path

import pytest

from tests.app.running import Project

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.mark.long
def test_the_tutorial_runs_as_written(tmp_path):
    project = Project(tmp_path)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language != "sh":
            project.write(block.splitlines()[0].removeprefix("# "), block)
            continue
        for words in map(shlex.split, block.splitlines()):
            last = (
                project.run(*words[3:]) if words[1:3] == ["-m", "trainer"] else project.run_fresh(*words[1:])
            )
    assert last.text.strip() == "arm 0"
    assert (
        project.summary("first")["step"] == 300 and project.summary("first")["metrics"]["val_accuracy"] > 0.9
    )
    assert (tmp_path / "sweep/report.html").exists()
