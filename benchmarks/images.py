"""JPEGs into batches of 50 with labels, on every core, with a warm page cache."""

import io
import os
import subprocess
import sys
import tarfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks import image_peers as peers
from benchmarks.harness import DATA, Contender, Workload

SHARDS = 4


def photos():
    found = sorted((DATA / "imagenet").glob("*.JPEG"))
    if not found:
        sys.exit(f"Put ImageNet photos (*.JPEG) in {DATA / 'imagenet'}, or set STOKER_TEST_DATA.")
    return found


def write(work, images):
    """The same images as WORK/tar/train-*.tar (`jpg`, `cls`) and WORK/folder/CLASS/*.jpg."""
    (work / "tar").mkdir(exist_ok=True)
    for shard in range(SHARDS):
        with tarfile.open(work / "tar" / f"train-{shard:03}.tar", "w") as tar:
            for label in range(shard, len(images), SHARDS):
                for extension, data in (("cls", b"%d" % label), ("jpg", images[label])):
                    info = tarfile.TarInfo(f"{label:06}.{extension}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    for label, data in enumerate(images):
        folder = work / "folder" / f"c{label % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{label:06}.jpg").write_bytes(data)


def prepare(work):
    write(work, list(islice(cycle(path.read_bytes() for path in photos()), 2000)))
    (work / "energon").mkdir(exist_ok=True)
    for shard in (work / "tar").glob("*.tar"):
        if not (link := work / "energon" / shard.name).exists():
            os.link(shard, link)
    if (program := Path(sys.executable).with_name("energon")).exists():
        options = ["--non-interactive", "--split-ratio", "1,0,0"]
        options += ["--sample-type", "ImageClassificationSample"]
        options += ["--field-map", '{"image":"jpg","label":"cls"}']
        subprocess.run([program, "prepare", work / "energon", *options], capture_output=True)


def prepare_large(work):
    """Mosaics of real photos, so that the detail, and the bytes a pixel, are a camera's."""
    from PIL import Image

    tiles = cycle(Image.open(path).convert("RGB").resize((500, 375)) for path in photos())
    images = []
    for _ in range(8):
        mosaic = np.vstack([np.hstack(list(islice(tiles, 8))) for _ in range(8)])
        Image.fromarray(mosaic).save(file := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
        images.append(file.getvalue())
    write(work, images * 25)


def ours(work, train=True, seek=False, format="numpy", **options):
    import stoker

    data = stoker.open(work / "tar").select_columns(["jpg", "cls"])
    if seek:
        data.build_index(jpeg=True)
        data = stoker.open(work / "tar").select_columns(["jpg", "cls"])
    if train:
        image = stoker.Image(size=peers.SIZE, crop="random", flip=0.5)
    else:
        normal = {"dtype": "float32", "mean": peers.MEAN, "std": peers.STD}
        image = stoker.Image(size=peers.SIZE, resize=peers.RESIZE, crop="center", **normal)
    data = data.decode(jpg=image).with_format(format)
    loader = stoker.Loader(data, peers.BATCH, shuffle=train, **options)
    return lambda: (len(batch["jpg"]) for batch in loader)


def stokers(**options):
    return {
        "stoker": Contender(partial(ours, **options), "stoker"),
        "stoker_seek": Contender(partial(ours, seek=True, **options), "stoker"),
    }


def main_peers(**options):
    builds = peers.torchvision, peers.dali, peers.pillow
    return {build.__name__: Contender(partial(build, **options)) for build in builds}


WORKLOADS = [
    Workload(
        "w1",
        "ImageNet photos, shuffled, random resized crop to 224 and flip, uint8",
        "Images",
        prepare,
        {
            **stokers(),
            "stoker_torch": Contender(partial(ours, format="torch"), "reference"),
            "stoker_one_thread": Contender(partial(ours, threads=1), "reference"),
            "opencv": Contender(peers.opencv, "reference"),
            **main_peers(),
            "webdataset": Contender(peers.webdataset),
            "datasets": Contender(peers.huggingface),
            "energon": Contender(peers.energon),
            "spdl": Contender(peers.spdl),
            "tfdata": Contender(peers.tfdata, tensorflow=True),
        },
    ),
    Workload(
        "large",
        "12-megapixel 4:2:0 photos, shuffled, random resized crop to 224 and flip, uint8",
        "Images",
        prepare_large,
        stokers() | main_peers(),
    ),
    Workload(
        "validation",
        "ImageNet photos in order, resize to 256, centre crop to 224, normalised float32",
        "Images",
        prepare,
        stokers(train=False) | main_peers(train=False),
        folder="w1",
    ),
]
