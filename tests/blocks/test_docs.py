import re
import tomllib
from pathlib import Path

import pytest
import yaml

from docs import make_compatibility
from trainer.blocks import BLOCKS, CHOICES

DOCS = make_compatibility.PAGE.parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def page(name):
    return Path(DOCS, name).read_text(encoding="utf-8")


def test_the_compatibility_page_is_current():
    assert page("compatibility.md") == make_compatibility.render(), "Run python -m docs.make_compatibility"


@pytest.mark.parametrize("name", BLOCKS)
def test_each_key_is_in_the_reference_with_its_default(name):
    section = page("reference.md").split(f"\n### `{name}`\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \|", section, re.MULTILINE)
    assert {key: yaml.safe_load(value) for key, value in rows} == BLOCKS[name]().model_dump(mode="json")


def test_the_readme_links_each_block_to_its_page():
    assert set(re.findall(r"\[`(\w+)`\]\(docs/", page("../README.md"))) == CHOICES.keys()


def test_each_page_is_in_the_readme_and_in_the_sites_navigation():
    pages = {path.name for path in DOCS.glob("*.md")}
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", page("../README.md").split("## Docs")[1])) == pages
    assert set(re.findall(r"^ +- ([\w-]+\.md)$", page("../mkdocs.yml"), re.MULTILINE)) == pages


def test_the_install_page_lists_each_extra_and_pages_name_no_other():
    extras = tomllib.loads(page("../pyproject.toml"))["project"]["optional-dependencies"].keys()
    first_cells = re.findall(r"^\| (`.+?`) \|", page("install.md").split("## Extras")[1], re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(first_cells))) == extras
    text = "".join(path.read_text(encoding="utf-8") for path in PAGES)
    named = re.findall(r"pip install [^\[\n`]*\[([\w,]+)\]", text)
    assert named
    assert set(",".join(named).split(",")) <= extras


def test_no_registered_block_is_listed_as_not_offered():
    absent = re.findall(r"`(\w+)`", page("from-fleet.md").split("## Not offered")[1])
    assert absent
    assert not CHOICES.keys() & absent


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_and_source_paths_exist(path):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    for name in re.findall(r"`((?:trainer|tasks|tests|benchmarks)/[\w/.-]*)`", prose(path)):
        if "NAME" not in name and not (DOCS.parent / name).exists():
            broken.append(name)
    assert broken == []
