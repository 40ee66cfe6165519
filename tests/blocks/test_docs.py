import re
from pathlib import Path
from types import ModuleType

import pytest
import torch
import yaml

from docs import make_compatibility
from tests.blocks.harness import Scripted, Task, assert_same, fit, mlp, regression_batches, sgd
from trainer import Refused
from trainer.blocks import BLOCKS, Amp, Dgc, Ema
from trainer.chain import Runtime

DOCS = make_compatibility.PAGE.parent


def page(name):
    return Path(DOCS, name).read_text(encoding="utf-8")


def test_the_compatibility_page_is_current():
    assert page("compatibility.md") == make_compatibility.render(), "Run python -m docs.make_compatibility"


@pytest.mark.parametrize("name", BLOCKS)
def test_each_key_is_documented_with_its_default(name):
    section = page("blocks.md").split(f"\n## {name}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \|", section, re.MULTILINE)
    assert {key: yaml.safe_load(value) for key, value in rows} == BLOCKS[name]().model_dump(mode="json")


def test_no_registered_block_is_listed_as_not_offered():
    absent = re.findall(r"`(\w+)`", page("from-fleet.md").split("## Not offered")[1])
    assert absent
    assert not BLOCKS.keys() & absent


def test_each_hook_is_documented():
    assert [
        hook for hook in vars(Runtime) if hook[0] != "_" and f"`{hook}`" not in page("own-block.md")
    ] == []


@pytest.fixture
def lookahead():
    module = ModuleType("my_blocks")
    exec(re.search(r"```python\n(.*?)```", page("own-block.md"), re.DOTALL)[1], vars(module))
    return module.Lookahead


def test_the_example_block_does_what_the_page_says(lookahead):
    task = Scripted({"w": torch.zeros(1)}, sgd(lr=1.0, momentum=0))
    trainer = fit(task, [{"w": -torch.ones(1)}] * 5, [Ema(decay=0), lookahead(k_steps=2)], [{}])
    assert [state["w"].item() for state in task.history] == [1, 1, 2, 2, 3]
    assert trainer.strategy.chain.plan.names == ["lookahead", "ema"]
    assert trainer.strategy.chain.metrics() == {"lookahead_pulls": 2}
    with pytest.raises(Refused, match="Did you mean k_steps"):
        lookahead(k_step=2)


def test_the_example_block_resumes_beside_others(lookahead, tmp_path):
    def run(**options):
        task = Task(mlp())
        blocks = [lookahead(k_steps=2), Amp(master_weights=True), Dgc(min_numel=64, sparsity=0.5)]
        return fit(task, regression_batches(3), blocks, **options), task.history[-1]

    run()[0].save_checkpoint(tmp_path / "half.ckpt")
    assert_same(run(max_epochs=2, ckpt_path=tmp_path / "half.ckpt")[1], run(max_epochs=2)[1])
