"""The folder that the blocks of a page of the manual run in. It starts with:

- `imagenet/train-{000..003}.tar`: 64 samples of `jpg` and `cls`;
- `photos/{cat,dog}/*.jpg`: 8 pictures.

A page writes any other files in its own blocks, or `tests/docs/PAGE.py` does so in a fixture-like
generator `setting(folder, monkeypatch)`, which can also start a server.
"""

import runpy
from contextlib import contextmanager, nullcontext
from pathlib import Path

from support import picture, write_shards


def setting_of(page, folder, monkeypatch):
    write_shards(folder / "imagenet", count=64, shards=4)
    for number in range(8):
        path = folder / "photos" / ("cat", "dog")[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, (320, 240)))
    script = Path(__file__).parent / "docs" / f"{page.stem}.py"
    if not script.exists():
        return nullcontext()
    return contextmanager(runpy.run_path(str(script))["setting"])(folder, monkeypatch)
