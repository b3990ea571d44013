"""ImageNet crops from a CSV manifest and from a zip archive, beside the same photos in tar shards.

`python -m benchmarks.manifests [ROWS]` times a large manifest whose files do not exist.
"""

import sys
import tempfile
import time
import zipfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import Contender, Workload


def prepare(work):
    """Writes the tar shards and the folder of `images`, with a manifest and a zip of the folder."""
    images.write(work, list(islice(cycle(path.read_bytes() for path in images.photos()), 2000)))
    paths = sorted((work / "folder").glob("*/*.jpg"))
    rows = (f"{path.relative_to(work)},{path.parent.name},{int(path.stem)}\n" for path in paths)
    (work / "train.csv").write_text("path,folder,label\n" + "".join(rows))
    with zipfile.ZipFile(work / "folder.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.relative_to(work / "folder"))


def crops(work, source, field, label, seek=False, **options):
    import stoker

    data = stoker.open(work / source, **options).select_columns([field, label])
    data = data.decode({field: stoker.Image(size=peers.SIZE, crop="random", flip=0.5)})
    if seek:
        data.build_index(jpeg=True)
    loader = stoker.Loader(data, peers.BATCH, shuffle=True)
    return lambda: (len(batch[field]) for batch in loader)


tar = partial(crops, source="tar", field="jpg", label="cls")
manifest = partial(crops, source="train.csv", field="path", label="label")
template = partial(manifest, field="image", files={"image": "folder/{folder}/{label:06d}.jpg"})
stored_zip = partial(crops, source="folder.zip", field="image", label="label")

WORKLOADS = [
    Workload(
        "manifest",
        "ImageNet photos by CSV manifest, zip and tar, shuffled, random resized crop to 224, uint8",
        "Images",
        prepare,
        {
            "manifest": Contender(manifest, "stoker"),
            "template": Contender(template, "stoker"),
            "zip": Contender(stored_zip, "stoker"),
            "tar": Contender(tar, "reference"),
            "manifest_seek": Contender(partial(manifest, seek=True), "stoker"),
            "tar_seek": Contender(partial(tar, seek=True), "reference"),
        },
    )
]


def main(rows=10_000_000):
    import stoker

    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "train.csv")).open("w") as file:
            file.write("path,label\n")
            file.writelines(f"n{n % 1000:08}/{n:08}.JPEG,{n % 1000}\n" for n in range(rows))
        for name in ("First open", "Second open"):
            start = time.perf_counter()
            data = stoker.open(path).decode(path=stoker.Image(size=peers.SIZE))
            opened = time.perf_counter()
            stoker.Loader(data, peers.BATCH, shuffle=True).state_dict()
            saved = time.perf_counter() - opened
            print(f"{name} of {len(data):,} rows: {opened - start:.3f} s; state: {saved:.3f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
