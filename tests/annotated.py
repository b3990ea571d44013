"""Pictures in which objects are painted, with their boxes, keypoints and masks."""

import json

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pyarrow as pa
import pyarrow.parquet as pq
from pictures import encode

from support import write_tar

SHAPES = ["square", "disc", "triangle"]


def painted(seed, size=None, count=None, orientation=None):
    """Returns a row with up to three rectangles, whose picture says where each pixel came from.

    Green and blue are a pixel's x and y. Red is 1, plus 2 << n inside rectangle n, and so is the
    mask. An object's keypoints are two of its corners. All refer to the pixels as they are stored.
    """
    rng = np.random.default_rng(seed)
    width, height = size or rng.integers(12, 60, 2).tolist()
    count = int(rng.integers(4)) if count is None else count
    low = rng.integers(0, (width - 4, height - 4), (count, 2))
    high = rng.integers(low + 4, (width + 1, height + 1))
    instances = np.zeros((count, height, width), np.uint8)
    for instance, (left, top), (right, bottom) in zip(instances, low, high, strict=True):
        instance[top:bottom, left:right] = 1
    mask = (1 + np.tensordot(2 << np.arange(count), instances, 1)).astype(np.uint8)
    y, x = np.indices(mask.shape, np.uint8)
    return {
        "image": encode(np.dstack([mask, x, y]), "PNG", orientation, compress_level=1),
        "mask": encode(mask, "PNG"),
        "instances": [encode(instance, "PNG") for instance in instances],
        "boxes": np.hstack([low, high]).astype(float).tolist(),
        "points": np.stack([low + 0.5, high - 0.5], axis=1).tolist(),
        "classes": list(range(count)),
    }


def scene(seed, size=(320, 240)):
    """Returns a JPEG of a few shapes, a PNG mask of their classes, and COCO's lists for them."""
    rng = np.random.default_rng(seed)
    background = rng.integers(40, 110, (3, 4, 3), np.uint8)
    picture, mask = PIL.Image.fromarray(background).resize(size), PIL.Image.new("P", size)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    objects = {"bbox": [], "category": [], "area": [], "keypoints": []}
    for category in rng.integers(3, size=rng.integers(1, 4)).tolist():
        side = int(rng.integers(min(size) // 5, min(size) // 2))
        left, top = rng.integers(0, np.subtract(size, side)).tolist()
        right, bottom, middle = left + side - 1, top + side - 1, left + side // 2
        colour = tuple(rng.integers(150, 256, 3).tolist())
        for canvas, fill in ((picture, colour), (mask, category + 1)):
            pen = PIL.ImageDraw.Draw(canvas)
            if category == 2:
                pen.polygon([(middle, top), (left, bottom), (right, bottom)], fill)
            else:
                (pen.ellipse if category else pen.rectangle)([left, top, right, bottom], fill)
        objects["bbox"].append([float(left), float(top), float(side), float(side)])
        objects["category"].append(category)
        objects["area"].append(side * side)
        objects["keypoints"].append([middle, top, 2, left, bottom, 2, right, bottom, 2])
    return encode(picture), encode(mask, "PNG"), objects


def write_scenes(folder, count=16, size=(320, 240)):
    """Writes the scenes to `shapes.parquet`, as Hugging Face would, and to `shapes.tar`."""
    scenes = [scene(seed, size) for seed in range(count)]
    rows = [
        {
            "image": {"bytes": picture, "path": "a.jpg"},
            "mask": {"bytes": mask, "path": "a.png"},
            "objects": objects,
        }
        for picture, mask, objects in scenes
    ]
    category = {"_type": "List", "feature": {"_type": "ClassLabel", "names": SHAPES}}
    features = {"image": {"_type": "Image"}, "mask": {"_type": "Image"}}
    info = {"info": {"features": features | {"objects": {"category": category}}}}
    table = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(info)})
    pq.write_table(table, folder / "shapes.parquet")
    members = {}
    for number, (picture, mask, objects) in enumerate(scenes):
        members |= {f"{number}.jpg": picture, f"{number}.mask.png": mask}
        members[f"{number}.json"] = json.dumps({"id": number, **objects}).encode()
    write_tar(folder / "shapes.tar", members)
