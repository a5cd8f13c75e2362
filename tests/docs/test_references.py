"""The files and the names that the docs mention exist. MkDocs checks the links within docs/."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "vllm_qaic"
TOP_PAGES = ("README.md", "CONTRIBUTING.md", "SECURITY.md")
# These name files of other projects, as the sources of its evidence.
CITING = ("card.md", "assumptions.md")
PAGES = [*TOP_PAGES, *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md") if p.name not in CITING)]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", sorted(PAGES))
def test_each_source_file_exists(page):
    paths = re.findall(r"(?<=[` \n])((?:\w+/)+\w+\.(?:py|sh))\b", read(page))
    assert [p for p in paths if not (ROOT / p).exists() and not (SOURCE / p).exists()] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/request.md"])
def test_each_name_is_in_the_source(page):
    files = list(SOURCE.rglob("*.py"))
    words = set(re.findall(r"\w+", " ".join(f"{f} {f.read_text(encoding='utf-8')}" for f in files)))
    names = re.findall(r"`([\w.]+)`", read(page))
    code = (name for name in names if not name.endswith(".toml"))
    assert [name for name in code if not words.issuperset(name.split("."))] == []


def test_the_architecture_names_every_package():
    packages = [path.parent.name for path in SOURCE.glob("*/__init__.py")]
    assert [name for name in packages if f"`{name}/`" not in read("docs/architecture.md")] == []


@pytest.mark.parametrize("page", TOP_PAGES)
def test_each_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        headings = re.findall(r"^#+ (.+)", read(path or page), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ("", *anchors), f"{path}#{anchor}"
