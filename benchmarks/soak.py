"""python -m benchmarks.soak [MINUTES]: loads every format repeatedly, and checks for leaks.

Each round opens every source again, runs one epoch, then interrupts a second epoch and resumes it.
"""

import logging
import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks.harness import DATA

# Memory has leaked if it grows by more bytes than this from the run's second quarter to its last.
MAX_MEMORY_GROWTH = 16e6


def datasets(scratch):
    import stoker

    crop = stoker.Image(size=64, crop="random", flip=0.5)
    features_by_path = {
        "imagenet": {"image": crop},
        "images/pillow": {"image": crop},
        "images/libjpeg-turbo": {"image": crop},  # One of these images is corrupt.
        "webdataset/cc12m": {"jpg": crop},
        "webdataset/webdataset/sample.tgz": {},
        "audio": {"audio": stoker.Audio(16_000, clips=2)},
        "video/torchcodec": {"video": stoker.Video(2, 32)},
        "csv/seaborn/titanic.csv": {},
        "huggingface/kzgov/dataset": {},
        "huggingface/kzgov/data.parquet": {},
        "tfrecord/deepconsensus": {},
        "recordio/mxnet-classification": {"image": crop},
        "recordio/sagemaker-xgboost/train.pb": {},
    }
    for path, features in features_by_path.items():
        yield stoker.open(DATA / path).decode(features)
    yield stoker.open(DATA / "tfds/bridge_dataset/1.0.0", split="val[:4]")
    yield stoker.open(scratch / "rows.txt").map(lambda row, rng: {"n": rng.random()}, random=True)
    yield stoker.open(scratch / "energon", split="train")
    tokens = stoker.open(scratch / "rows.jsonl")
    yield stoker.blend([tokens.pack("ids", 64), tokens.pack("ids", 64, method="best_fit")])
    yield tokens.bucket("ids")


def write_inputs(scratch):
    (scratch / "rows.txt").write_text("a line\n" * 500)
    lines = (f'{{"ids": {list(range(row % 50 + 1))}}}\n' for row in range(500))
    (scratch / "rows.jsonl").write_text("".join(lines))
    (meta := scratch / "energon" / ".nv-meta").mkdir(parents=True)
    (meta.parent / "0.tar").symlink_to(DATA / "webdataset/clip-retrieval/image1.tar")
    (meta / ".info.json").write_text('{"shard_counts": {"0.tar": 4}}')
    (meta / "split.yaml").write_text("split_parts: {train: [0.tar]}\nexclude: []")
    (meta / "dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset")


def one_round(scratch, seed):
    import stoker

    samples = 0
    for data in datasets(scratch):
        loader = stoker.Loader(data, 16, shuffle=True, seed=seed, on_error="replace")
        samples += sum(len(batch.ids) for batch in loader)
        list(islice(loader, 2))
        resumed = stoker.Loader(data, 8, on_error="skip", rank=1, world_size=2)
        resumed.load_state_dict(loader.state_dict())
        list(islice(resumed, 2))
    return samples


def main(minutes=20):
    import psutil

    logging.disable(logging.WARNING)
    process, readings, samples = psutil.Process(), [], 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STOKER_CACHE"] = f"{folder}/cache"
        write_inputs(Path(folder))
        start = time.monotonic()
        while len(readings) < 4 or time.monotonic() - start < 60 * float(minutes):
            samples += one_round(Path(folder), len(readings))
            time.sleep(0.05)  # The system still lists a thread for a moment after it is joined.
            readings.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
    print(f"{len(readings):,} rounds, {samples:,} samples. Medians of each quarter:")
    quarters = []
    for quarter in range(4):
        part = readings[quarter * len(readings) // 4 : (quarter + 1) * len(readings) // 4]
        quarters.append([sorted(values)[len(part) // 2] for values in zip(*part, strict=True)])
        print(
            "{:8,.1f} MB, {} threads, {} descriptors".format(
                quarters[-1][0] / 1e6, *quarters[-1][1:]
            )
        )
    (memory, threads, files), last = quarters[1], quarters[3]
    if last[0] > memory + MAX_MEMORY_GROWTH or last[1] > threads or last[2] > files:
        sys.exit("Memory, threads or file descriptors are leaking.")


if __name__ == "__main__":
    main(*sys.argv[1:])
