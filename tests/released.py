"""Records a release's saved states, which tests/loader/test_released_states.py then loads.

`python tests/released.py VERSION` writes small files of every format, saved states, and the
samples that follow each state to tests/fixtures/released/VERSION.tar.gz. Never rewrite an archive.
"""

import json
import os
import runpy
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import stoker
from stoker.cli.main import main as command

from support import write_shards

ARCHIVES = Path(__file__).parent / "fixtures" / "released"


def tokens(root):
    return stoker.open(root / "tokens.jsonl")


def crops(root):
    image = stoker.Image(size=8, crop="random", flip=0.5, return_crop=True)
    return stoker.open(root / "webdataset").decode(jpg=image)


# The archives refer to these views by name. Add new ones, but never change an existing one.
VIEWS = {
    "filter": lambda root: stoker.open(root / "parquet").filter(lambda row: row["x"] % 3 > 0),
    "exclude": lambda root: stoker.open(root / "damaged", exclude=root / "bad.json"),
    "replace": lambda root: stoker.open(root / "damaged"),
    "blend": lambda root: stoker.blend(
        [stoker.open(root / "parquet"), stoker.open(root / "csv")], [3, 1], length=70
    ),
    "pack": lambda root: tokens(root).pack("t", 8, separator=0),
    "best fit": lambda root: tokens(root).pack("t", 12, method="best_fit"),
    "blend of packs": lambda root: stoker.blend([tokens(root).pack("t", 8)] * 2, [1, 2]),
    "bucket": lambda root: tokens(root).bucket("t", window=16),
    "table": lambda root: stoker.open({"x": list(range(20)), "text": ["a", "b"] * 10}),
    "crops": crops,
}


def loader_of(root, name, **options):
    data = VIEWS[name](root) if name in VIEWS else stoker.open(root / name)
    return stoker.Loader(data, 3, on_error="replace", **options)


def rest_of(loader):
    """Returns values that identify each sample in the rest of an epoch."""
    steps = []
    for batch in loader:
        arrays = [batch.ids, getattr(batch, "sources", None), getattr(batch, "source_ids", None)]
        if "segment_ids" in batch:
            arrays.append(batch["t"])
        if isinstance(batch.get("jpg"), dict):
            arrays += [batch["jpg"]["crop"], batch["jpg"]["flip"]]
        steps.append([array.tolist() for array in arrays if array is not None])
    return steps


def write(root):
    writers = runpy.run_path(str(Path(__file__).parent / "storage/remote/test_formats.py"))
    # Audio and video folders are left out: they are large, and ordered just like image folders.
    names = [name for name in writers["WRITERS"] if name not in ("audio", "videos")]
    for name in names:
        (root / name).mkdir()
        writers["WRITERS"][name](root / name)
    rows = (json.dumps({"t": [row + 1] * (row * 7 % 11 + 1)}) for row in range(40))
    (root / "tokens.jsonl").write_text("\n".join(rows))
    write_shards(root / "damaged", bad=[3, 17])
    with suppress(SystemExit):
        command(["check", str(root / "damaged"), "-o", str(root / "bad.json")])
    (root / "bad.json").write_text((root / "bad.json").read_text().replace(f"{root}/", ""))
    cases = []
    for name in [*names, *VIEWS]:
        for lanes in (0, 2):
            loader = loader_of(root, name, shuffle=True, seed=7, lanes=lanes)
            loader.set_epoch(2)
            next(iter(loader))
            cases.append({"name": name, "state": loader.state_dict(), "rest": rest_of(loader)})
    (root / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STOKER_CACHE"] = f"{scratch}/cache"
        (root := Path(scratch, "files")).mkdir()
        write(root)
        with tarfile.open(ARCHIVES / f"{sys.argv[1]}.tar.gz", "x:gz") as archive:
            archive.add(root, ".")
