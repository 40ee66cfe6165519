import re
from pathlib import Path

import pytest
import yaml

from docs import make_compatibility
from trainer.blocks import BLOCKS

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
