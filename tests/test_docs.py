"""Runs every Python block of the manual, and each `$ stoker` line of its console blocks.

The blocks of a page share a namespace, and the scratch folder that `pages.py` describes.
"""

import re
import sys
import types
from pathlib import Path

import pytest
from click.testing import CliRunner

from stoker.cli.main import main

from pages import setting_of

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(?P<language>python|console)\n(?P<code>.*?)^```", re.DOTALL | re.MULTILINE)
PEER_PAGES = {"distributed"}  # These need the large libraries of the peer suites.
PAGES = [
    page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if BLOCK.search(page.read_text())
]


def marked(page):
    return pytest.param(page, marks=[pytest.mark.peer] if page.stem in PEER_PAGES else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES], ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text()
    with setting_of(page, tmp_path, monkeypatch):
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count(
                "\n", 0, block.start("code")
            )  # Tracebacks name the page's line.
            if block["language"] == "python":
                exec(compile(padding + block["code"], str(page), "exec"), vars(module))
                continue
            for line in re.findall(r"^\$ stoker (.*)", block["code"], re.MULTILINE):
                result = CliRunner().invoke(main, line, catch_exceptions=False)
                assert result.exit_code == 0, result.output


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page.name, path, anchor)
