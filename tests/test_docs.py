"""The manual's Python examples run as written, a page at a time, in an empty folder."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OPTIONAL = {"import torch": "torch", "import nnx": "flax.nnx"}
# The command line's own tests run that page, together with its shell commands.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/command-line.md"})]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def unless_readme(page):
    return pytest.param(page, marks=[] if page.name == "README.md" else pytest.mark.slow)


@pytest.mark.parametrize(
    "page", list(map(unless_readme, filter(examples, PAGES))), ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch, request):
    code = "\n".join(examples(page))
    assert "assert " in code, "An example should show what it gives."
    for line, module in OPTIONAL.items():
        if line in code:
            pytest.importorskip(module, exc_type=ImportError)
    if "experiments.datasets" in code:
        request.getfixturevalue("data_dir")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page.name, "exec"), {"__name__": "example"})


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]),
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize(
    "module", ["", ".augment", ".losses", ".methods", ".models", ".kernels", ".data"]
)
def test_the_reference_lists_every_public_name(module):
    words = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text(encoding="utf-8")))
    assert set(importlib.import_module(f"kdjax{module}").__all__) <= words
