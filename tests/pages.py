"""The pages of the manual, and the folder that their examples run in. That folder starts with:

- `imagenet/train-{000..003}.tar`: 64 samples of `jpg` and `cls`;
- `photos/{cat,dog}/*.jpg`: 8 pictures.

A page writes any other files in its own examples, or has a script that does so. The script defines
a generator `set_up(folder, monkeypatch)`, which works like a fixture and may name other fixtures.
For `docs/FOLDER/PAGE.md`, it is `tests/docs/FOLDER/PAGE.py` or else `tests/docs/PAGE.py`.
"""

import inspect
import runpy
from contextlib import contextmanager, nullcontext
from pathlib import Path

from support import picture, write_shards

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def name_of(page):
    """Returns a name such as `guides/tables`, which no other page has."""
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def write_common_files(folder):
    write_shards(folder / "imagenet", count=64, shards=4)
    for number in range(8):
        path = folder / "photos" / ("cat", "dog")[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, (320, 240)))


def find_set_up(page):
    """Returns the generator function in the page's script, or None if it has no script."""
    for name in (name_of(page), page.stem):
        if (script := ROOT / "tests" / "docs" / f"{name}.py").exists():
            return runpy.run_path(str(script))["set_up"]
    return None


def page_environment(page, folder, monkeypatch, request=None):
    """Fills the folder, and returns the context manager in which the page's examples run."""
    write_common_files(folder)
    if not (set_up := find_set_up(page)):
        return nullcontext()
    names = list(inspect.signature(set_up).parameters)[2:]
    fixtures = [request.getfixturevalue(name) for name in names]
    return contextmanager(set_up)(folder, monkeypatch, *fixtures)
