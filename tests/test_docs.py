"""Runs every Python block of the manual, and each `$ stoker` line of its console blocks.

The blocks of a page share a namespace, and the scratch folder that `pages.py` describes. What a
Python block prints must equal the `text title="Output"` block after it, if there is one. What a
command prints must equal the lines below it, if there are any. In an output block, "..." stands
for the scratch folder.
"""

import contextlib
import io
import os
import re
import sys
import textwrap
import types

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

from stoker.cli.main import main

from jobs import run_job
from pages import PAGES, ROOT, name_of, page_environment

FENCE = re.compile(r"^( *)```(?P<kind>[^\n]*)\n(?P<text>.*?)^\1```$", re.DOTALL | re.MULTILINE)
OUTPUT = 'text title="Output"'
# These need the large libraries of the peer suites.
PEER_PAGES = {"reference/distributed", "reference/transformers", "guides/language"}
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks_of(page):
    """Yields the kind, the text and the line number of each fenced block."""
    text = page.read_text()
    for block in FENCE.finditer(text):
        line = text.count("\n", 0, block.start("text"))
        yield block["kind"], textwrap.dedent(block["text"]), line


def run_examples(page, monkeypatch, stop_at=None):
    """Runs the page's blocks, up to the first one that contains `stop_at`."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    printed = None
    for kind, text, line in blocks_of(page):
        if stop_at and stop_at in text:
            break
        if kind == OUTPUT:
            assert printed.getvalue().replace(os.getcwd(), "...") == text, f"{page}:{line}"
        elif kind.startswith("python"):
            padding = "\n" * line  # Tracebacks then name the line of the page.
            with contextlib.redirect_stdout(printed := io.StringIO()):
                exec(compile(padding + text, str(page), "exec"), vars(module))
        elif kind.startswith("console"):
            for command, expected_output in re.findall(
                r"^\$ stoker (.*)\n((?:(?!\$ ).*\n)*)", text, re.M
            ):
                result = CliRunner().invoke(main, command, catch_exceptions=False)
                assert result.exit_code == 0, result.output
                assert not expected_output or result.stdout == expected_output, f"{page}:{line}"


def pages_with_examples():
    for page in PAGES:
        kinds = [kind for kind, _, _ in blocks_of(page)]
        if page != TUTORIAL and any(kind.startswith(("python", "console")) for kind in kinds):
            marks = [pytest.mark.peer] if name_of(page) in PEER_PAGES else []
            yield pytest.param(page, id=name_of(page), marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_examples_run(page, tmp_path, monkeypatch, cache, request):
    monkeypatch.chdir(tmp_path)
    with page_environment(page, tmp_path, monkeypatch, request):
        run_examples(page, monkeypatch)


def test_the_language_guide_runs_up_to_its_trainers(tmp_path, monkeypatch, cache, request):
    monkeypatch.chdir(tmp_path)
    with page_environment(page := ROOT / "docs/guides/language.md", tmp_path, monkeypatch, request):
        run_examples(page, monkeypatch, stop_at="from transformers import")


def test_the_tutorial_makes_its_output_and_pictures_in_an_empty_folder(
    tmp_path, monkeypatch, cache
):
    monkeypatch.chdir(tmp_path)
    run_examples(TUTORIAL, monkeypatch)
    pictures = re.findall(r"\]\(images/(.*?)\)", TUTORIAL.read_text())
    assert sorted(pictures) == sorted(path.name for path in tmp_path.glob("*.png"))
    for name in pictures:
        published, generated = (
            np.asarray(PIL.Image.open(folder / name).convert("RGB"), float)
            for folder in (TUTORIAL.parent / "images", tmp_path)
        )
        # Other versions of Pillow draw the captions slightly differently.
        assert published.shape == generated.shape and np.abs(published - generated).mean() < 2, name


@pytest.mark.peer
def test_the_guide_to_many_gpus_runs_on_several_ranks(tmp_path, monkeypatch, cache):
    page = ROOT / "docs" / "guides" / "many-gpus.md"
    code = "\n".join(text for kind, text, _ in blocks_of(page) if kind == "python")
    with page_environment(page, tmp_path, monkeypatch):
        reports = run_job(tmp_path, code + "report([len(loader), totals.tolist()])", ranks=2)
    assert len(reports) == 2 and reports[0] == reports[1] and reports[0][0] == 64 // (2 * 8)


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_link_has_a_target():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((name_of(page), path, anchor))
    assert not broken
