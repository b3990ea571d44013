"""Loads images as for ImageNet (shuffle, random resized crop, flip) and prints the throughput.

python examples/feed_images.py                           # on shards that it generates
python examples/feed_images.py 'train-{000..146}.tar'    # or on shards or a folder of yours
"""

import argparse
import io
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
from tqdm import tqdm

import stoker


def generate(folder: Path, samples: int = 1024, shards: int = 4, classes: int = 10) -> None:
    """Writes shards of noisy colour gradients of about ImageNet's size, with a tint per class."""
    random = np.random.default_rng(0)
    tints = random.integers(128, size=(classes, 3))
    noise = random.integers(24, size=(375, 500, 3), dtype=np.uint8)
    for shard in tqdm(range(shards), "Generating shards", leave=False):
        with tarfile.open(folder / f"train-{shard:03}.tar", "w") as tar:
            for key in range(shard, samples, shards):
                label = key % classes
                coarse = (random.integers(90, size=(6, 8, 3)) + tints[label]).astype(np.uint8)
                smooth = PIL.Image.fromarray(coarse).resize((500, 375), PIL.Image.BILINEAR)
                PIL.Image.fromarray(smooth + noise).save(jpeg := io.BytesIO(), "JPEG", quality=92)
                for extension, data in (("jpg", jpeg.getvalue()), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{key:06}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def measure(source: list[str], split: str | None, batch_size: int, epochs: int) -> None:
    data = stoker.open(source, split=split)
    fields = [name for name, feature in data.features.items() if isinstance(feature, stoker.Image)]
    if not fields:
        sys.exit(f"There is no image field among: {', '.join(data.features)}.")
    data = data.decode(dict.fromkeys(fields, stoker.Image(size=224, crop="random", flip=0.5)))
    print(data)
    loader = stoker.Loader(data, batch_size, shuffle=True, on_error="skip")
    for epoch in range(epochs):
        start, images = time.perf_counter(), 0
        for batch in tqdm(loader, f"Epoch {epoch}", unit=" batches", leave=False):
            images += int(batch.valid.sum())
        seconds = time.perf_counter() - start
        print(
            f"Epoch {epoch}: {images:,} images in {seconds:.2f} s, {images / seconds:,.0f} images/s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="*", help="tar shards, a pattern or an image folder")
    parser.add_argument("--split")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not options.source:
            generate(Path(scratch))
        try:
            measure(options.source or [scratch], options.split, options.batch_size, options.epochs)
        except stoker.StokerError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
