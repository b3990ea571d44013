"""Runs every Python block of the manual.

The blocks of a page share a namespace and a scratch folder, which starts with:

- `imagenet/train-{000..003}.tar`: 64 samples of `jpg` and `cls`;
- `photos/{cat,dog}/*.jpg`: 8 pictures.

A page writes any other files in its own blocks, or `tests/docs/PAGE.py` does so in a fixture-like
generator `setting(folder, monkeypatch)`, which can also start a server.
"""

import re
import runpy
import sys
import types
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from support import picture, write_shards

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PEER_PAGES = {"distributed"}  # These need the large libraries of the peer suites.
PAGES = [
    page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if BLOCK.search(page.read_text())
]


def marked(page):
    return pytest.param(page, marks=[pytest.mark.peer] if page.stem in PEER_PAGES else [])


def setting_of(page, folder, monkeypatch):
    script = ROOT / "tests" / "docs" / f"{page.stem}.py"
    if not script.exists():
        return nullcontext()
    return contextmanager(runpy.run_path(str(script))["setting"])(folder, monkeypatch)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES], ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch, cache):
    write_shards(tmp_path / "imagenet", count=64, shards=4)
    for number in range(8):
        path = tmp_path / "photos" / ("cat", "dog")[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, (320, 240)))
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text()
    with setting_of(page, tmp_path, monkeypatch):
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks name the page's line.
            exec(compile(padding + block[1], str(page), "exec"), vars(module))
