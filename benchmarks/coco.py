"""COCO's layout, with made-up annotations on ImageNet photos: 7.3 polygons of 24 points for each.

The workloads load large-scale jitter at 640 pixels, with boxes or with boxes and masks.
`python -m benchmarks.coco FOLDER` times opening a file of the size of COCO's training set.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks import images
from benchmarks.harness import Contender, Workload, prepared
from benchmarks.image_peers import torch_loader

PICTURES, BATCH, SIZE = 640, 16, 640
TRAIN_PICTURES, OBJECTS_PER_PICTURE = 118_287, 7.27


def annotations(sizes):
    rng = np.random.default_rng(0)
    owners = rng.integers(len(sizes), size=round(len(sizes) * OBJECTS_PER_PICTURE))
    for number, owner in enumerate(owners.tolist()):
        angles = np.sort(rng.random(rng.integers(6, 43))) * 2 * np.pi
        radius = rng.uniform(0.02, 0.3) * rng.uniform(0.7, 1, (len(angles), 1))
        points = rng.uniform(0.3, 0.7, 2) + radius * np.c_[np.cos(angles), np.sin(angles)]
        points = (points * sizes[owner]).round(2)
        low, extent = points.min(axis=0), np.ptp(points, axis=0).round(2)
        yield {
            "segmentation": [points.ravel().tolist()],
            "area": float(extent.prod() * np.pi / 4),
            "iscrowd": 0,
            "image_id": owner,
            "bbox": [*low.tolist(), *extent.tolist()],
            "category_id": 1 + number % 80,
            "id": number,
        }


def write_document(path, sizes):
    listed = [
        {"id": number, "file_name": f"{number:012}.jpg", "width": width, "height": height}
        for number, (width, height) in enumerate(sizes)
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    with path.open("w") as file:
        file.write(json.dumps({"images": listed, "categories": categories})[:-1])
        for number, annotation in enumerate(annotations(sizes)):
            file.write(("," if number else ', "annotations": [') + json.dumps(annotation))
        file.write("]}")


def prepare(work):
    from PIL import Image

    paths = list(islice(cycle(images.photos()), PICTURES))
    for number, path in enumerate(paths):
        (work / f"{number:012}.jpg").write_bytes(path.read_bytes())
    write_document(work / "train.json", [Image.open(path).size for path in paths])


def with_stoker(work, masks):
    import stoker

    data = stoker.open(work / "train.json", masks=masks, frame="stored").decode(
        image=stoker.Image(size=SIZE, crop=stoker.ScaleJitter((0.1, 2)), flip=0.5),
        objects={"bbox": stoker.Boxes("image", "xyxy")},
    )
    loader = stoker.Loader(data.with_format("torch"), BATCH, shuffle=True)
    return lambda: (len(batch["image"]) for batch in loader)


def unzip(samples):
    return tuple(zip(*samples, strict=True))


def with_torchvision(work, masks):
    from torchvision import datasets
    from torchvision.transforms import v2

    steps = [
        v2.ToImage(),
        v2.ScaleJitter((SIZE, SIZE), (0.1, 2)),
        v2.RandomCrop(SIZE, pad_if_needed=True),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
    ]
    data = datasets.CocoDetection(work, work / "train.json", transforms=v2.Compose(steps))
    data.ids = [key for key in data.ids if data.coco.getAnnIds(key)]  # The transforms need a box.
    keys = ["boxes", "labels", *["masks"] * masks]
    data = datasets.wrap_dataset_for_transforms_v2(data, target_keys=keys)
    return torch_loader(data, batch_size=BATCH, shuffle=True, collate_fn=unzip)


WORKLOADS = [
    Workload(
        f"coco_{name}",
        f"COCO with large-scale jitter: {name}",
        "images",
        prepare,
        {
            "stoker": Contender(partial(with_stoker, masks=masks), "stoker"),
            "torchvision": Contender(partial(with_torchvision, masks=masks)),
        },
        folder="coco",
    )
    for name, masks in (("boxes", False), ("masks", True))
]

TIMED = """
import resource, sys, time
{}
start, cpu = time.perf_counter(), time.process_time()
opener(sys.argv[1])
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
print(f"{{seconds:.2f}} s, {{cpu:.2f}} s of CPU, {{peak:,.0f}} MB at the peak")
"""


def main():
    def write(folder):
        write_document(folder / "train.json", [(640, 480)] * TRAIN_PICTURES)

    path = prepared(Path(sys.argv[1]), write) / "train.json"
    print(f"{path.stat().st_size / 1e6:.0f} MB of JSON")
    ours, theirs = (
        "from stoker import open as opener",
        "from pycocotools.coco import COCO as opener",
    )
    with tempfile.TemporaryDirectory() as cache:
        for name, line in (("First open", ours), ("Cached", ours), ("pycocotools", theirs)):
            command = [sys.executable, "-c", TIMED.format(line), path]
            output = subprocess.check_output(command, env=os.environ | {"STOKER_CACHE": cache})
            print(f"{name}: {output.decode().splitlines()[-1]}")


if __name__ == "__main__":
    main()
