"""COCO and YOLO datasets of pictures in which rectangles are painted."""

import io
import json

import numpy as np
import PIL.Image
import yaml
from annotated import painted

CATEGORIES = [{"id": 7, "name": "bird"}, {"id": 1, "name": "cat"}, {"id": 90, "name": "dog"}]
CLASSES = ["cat", "bird", "dog"]
POINT_NAMES = ["left_corner", "right_corner"]


def run_lengths(mask):
    """Returns COCO's counts for a mask."""
    flat = np.concatenate([[0], mask.T.ravel()])
    return np.diff([0, *np.flatnonzero(np.diff(flat.astype(int))), mask.size]).tolist()


def size_of(row):
    return PIL.Image.open(io.BytesIO(row["image"])).size


def corners(box):
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def coco_document(rows, first_id=100):
    """Describes painted rows. Object n has the category n, and object 1 is a crowd with counts."""
    images, annotations = [], []
    for number, row in enumerate(rows):
        width, height = size_of(row)
        image_id = first_id + 3 * (len(rows) - number)
        images.append(
            {"id": image_id, "file_name": f"{number}.png", "width": width, "height": height}
        )
        for n, (left, top, right, bottom) in enumerate(row["boxes"]):
            mask = np.asarray(PIL.Image.open(io.BytesIO(row["instances"][n])))
            crowd = {"size": [height, width], "counts": run_lengths(mask)}
            annotations.append(
                {
                    "id": 10 * number + n,
                    "image_id": image_id,
                    "category_id": CATEGORIES[n]["id"],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": int(mask.sum()),
                    "iscrowd": int(n == 1),
                    "segmentation": crowd if n == 1 else [corners(row["boxes"][n])],
                    "keypoints": [value for point in row["points"][n] for value in (*point, 2)],
                }
            )
    annotations.sort(key=lambda annotation: annotation["id"] % 10)
    categories = [category | {"keypoints": POINT_NAMES} for category in CATEGORIES]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_files(folder, files):
    """Writes bytes, text, or other values as JSON."""
    for name, content in files.items():
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def pictures(rows, folder=""):
    return {f"{folder}{number}.png": row["image"] for number, row in enumerate(rows)}


def coco_files(count=12):
    """Returns the files of COCO's own layout, with the splits train2017 and val2017."""
    files = {}
    for split, seeds in (("train2017", range(count)), ("val2017", range(100, 104))):
        rows = [*map(painted, seeds)]
        files |= pictures(rows, f"{split}/")
        files[f"annotations/instances_{split}.json"] = json.dumps(coco_document(rows)).encode()
    return files


def yolo_text(row, task="boxes"):
    size, lines = np.array(size_of(row)), []
    for n, box in enumerate(row["boxes"]):
        low, high = np.reshape(box, (2, 2)) / size
        numbers = [*(low + high) / 2, *(high - low)]
        if task == "polygons":
            numbers = (np.reshape(corners(box), (4, 2)) / size).ravel()
        if task == "poses":
            numbers += [value for point in row["points"][n] for value in (*(point / size), 2)]
        lines.append(" ".join([str(n), *(f"{value:.9f}" for value in numbers)]) + "\n")
    return "".join(lines)


def yolo_files(count=12, task="boxes", place="{kind}/{split}/", **settings):
    """Returns a dataset with the splits train and val. Backgrounds have no label file."""
    files, entries = {}, {}
    for split, seeds in (("train", range(count)), ("val", range(100, 104))):
        rows, entries[split] = [*map(painted, seeds)], place.format(kind="images", split=split)
        for number, row in enumerate(rows):
            files[f"{entries[split]}{number:02}.png"] = row["image"]
            if text := yolo_text(row, task):
                files[f"{place.format(kind='labels', split=split)}{number:02}.txt"] = text.encode()
    poses = {"kpt_shape": [2, 3], "flip_idx": [1, 0]} if task == "poses" else {}
    content = entries | {"names": dict(enumerate(CLASSES))} | poses | settings
    return files | {"data.yaml": yaml.safe_dump(content).encode()}
