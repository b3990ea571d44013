"""Decodes the web's other formats, to a shorter edge of 224 and a centre crop, on every core."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import numpy as np

from benchmarks.harness import CORES, Contender, Workload
from benchmarks.images import photos

SIZE = 224
# The title, the file extension and Pillow's options for each format.
FORMATS = {
    "progressive": ("progressive JPEG", "jpg", {"progressive": True, "quality": 90}),
    "png": ("PNG", "png", {}),
    "webp": ("WebP", "webp", {}),
}


def mosaics():
    """Yields 40 pictures of 1,600 x 1,200, each made of 16 photos."""
    from PIL import Image

    tiles = (Image.open(path).convert("RGB").resize((400, 300)) for path in cycle(photos()))
    for _ in range(40):
        yield Image.fromarray(np.vstack([np.hstack(list(islice(tiles, 4))) for _ in range(4)]))


def thumbnails():
    """Yields 500 photos whose longer edges run from 64 to 500 pixels."""
    from PIL import Image

    for edge, path in zip(np.geomspace(64, 500, 500).round(), cycle(photos())):
        picture = Image.open(path).convert("RGB")
        picture.thumbnail((edge, edge))
        picture.info.clear()  # libpng would warn about some colour profiles.
        yield picture


def prepare(work, pictures, extension, options):
    (work / "files").mkdir(exist_ok=True)
    for number, picture in enumerate(pictures()):
        picture.save(work / "files" / f"{number}.{extension}", **options)


def stoker_loader(work, batch_size, decoder="auto"):
    import stoker

    image = stoker.Image(size=SIZE, resize=SIZE, crop="center", decoder=decoder)
    loader = stoker.Loader(stoker.open(work / "files").decode(image=image), batch_size)
    return lambda: (len(batch["image"]) for batch in loader)


def opencv(work, halve):
    """Hand-written threads. With `halve`, libjpeg decodes at half the size."""
    import cv2

    cv2.setNumThreads(0)
    paths, pool = sorted(map(str, (work / "files").iterdir())), ThreadPoolExecutor(CORES)

    def load(path):
        picture = cv2.imread(path, cv2.IMREAD_REDUCED_COLOR_2 if halve else cv2.IMREAD_COLOR)
        side = min(picture.shape[:2])
        top, left = ((length - side) // 2 for length in picture.shape[:2])
        centre = picture[top : top + side, left : left + side]
        return cv2.resize(centre, (SIZE, SIZE), interpolation=cv2.INTER_AREA)[..., ::-1]

    return lambda: [len(np.stack(list(pool.map(load, paths))))]


def workload(name, small):
    title, extension, options = FORMATS[name]
    sizes = "64 to 500 pixels" if small else "1,600 x 1,200"
    ours = partial(stoker_loader, batch_size=50 if small else 10)
    return Workload(
        f"small-{name}" if small else name,
        f"{title} pictures of {sizes}, resize and centre crop to 224, uint8",
        "Images",
        partial(
            prepare, pictures=thumbnails if small else mosaics, extension=extension, options=options
        ),
        {
            "stoker": Contender(ours, "stoker"),
            "stoker_pillow": Contender(partial(ours, decoder="pillow"), "reference"),
            "opencv": Contender(partial(opencv, halve=name == "progressive" and not small)),
        },
    )


WORKLOADS = [workload(name, small) for small in (False, True) for name in FORMATS]
