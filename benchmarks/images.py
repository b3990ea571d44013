"""Decodes JPEGs into batches of 50 with labels, on every core, with a warm page cache."""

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
    paths = sorted((DATA / "imagenet").glob("*.JPEG"))
    if not paths:
        sys.exit(f"Put ImageNet photos (*.JPEG) in {DATA / 'imagenet'}, or set STOKER_TEST_DATA.")
    return paths


def write(work, images):
    """Writes the images to WORK/tar/train-*.tar (`jpg`, `cls`) and WORK/folder/CLASS/*.jpg."""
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
    """Writes mosaics of real photos, which have a camera's level of detail and bytes per pixel."""
    from PIL import Image

    tiles = cycle(Image.open(path).convert("RGB").resize((500, 375)) for path in photos())
    images = []
    for _ in range(8):
        mosaic = np.vstack([np.hstack(list(islice(tiles, 8))) for _ in range(8)])
        Image.fromarray(mosaic).save(file := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
        images.append(file.getvalue())
    write(work, images * 25)


def stoker_loader(work, train=True, seek=False, format="numpy", **options):
    import stoker

    data = stoker.open(work / "tar").select_columns(["jpg", "cls"])
    if seek:
        data.build_index(jpeg=True)
        data = stoker.open(work / "tar").select_columns(["jpg", "cls"])
    if train:
        image = stoker.Image(size=peers.SIZE, crop="random", flip=0.5)
    else:
        normalization = {"dtype": "float32", "mean": peers.MEAN, "std": peers.STD}
        image = stoker.Image(size=peers.SIZE, resize=peers.RESIZE, crop="center", **normalization)
    data = data.decode(jpg=image).with_format(format)
    loader = stoker.Loader(data, peers.BATCH, shuffle=train, **options)
    return lambda: (len(batch["jpg"]) for batch in loader)


def stoker_contenders(**options):
    return {
        "stoker": Contender(partial(stoker_loader, **options), "stoker"),
        "stoker_seek": Contender(partial(stoker_loader, seek=True, **options), "stoker"),
    }


def peer_contenders(**options):
    builds = peers.torchvision, peers.dali, peers.pillow
    return {build.__name__: Contender(partial(build, **options)) for build in builds}


WORKLOADS = [
    Workload(
        "imagenet",
        "ImageNet photos, shuffled, random resized crop to 224 and flip, uint8",
        "Images",
        prepare,
        {
            **stoker_contenders(),
            "stoker_torch": Contender(partial(stoker_loader, format="torch"), "reference"),
            "stoker_one_thread": Contender(partial(stoker_loader, threads=1), "reference"),
            "opencv": Contender(peers.opencv, "reference"),
            **peer_contenders(),
            "webdataset": Contender(peers.webdataset),
            "datasets": Contender(peers.huggingface),
            "energon": Contender(peers.energon),
            "spdl": Contender(peers.spdl),
            "tfdata": Contender(peers.tfdata, tensorflow=True),
        },
    ),
    Workload(
        "large-photos",
        "12-megapixel 4:2:0 photos, shuffled, random resized crop to 224 and flip, uint8",
        "Images",
        prepare_large,
        stoker_contenders() | peer_contenders(),
    ),
    Workload(
        "validation",
        "ImageNet photos in order, resize to 256, centre crop to 224, normalised float32",
        "Images",
        prepare,
        stoker_contenders(train=False) | peer_contenders(train=False),
        folder="imagenet",
    ),
]
