import re
from pathlib import Path

from tests.lightning.package import NAME

PAGE = Path(__file__).parents[2] / "docs" / "python-api.md"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(examples) >= 5
    names = {"__name__": "examples"}
    for example in examples:
        exec(compile(example.replace("pytorch_lightning", NAME), PAGE, "exec"), names)
