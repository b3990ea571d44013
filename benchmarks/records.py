"""Parses `tf.train.Example` records, and compares JPEGs in TFRecord, RecordIO and tar files."""

import struct
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import image_peers, images
from benchmarks.harness import CORES, ROOT, Contender, Workload, tensorflow_python, without_autotune

BATCH = 4096
FLOATS = [f"f{i}" for i in range(13)]
INTEGERS = [f"i{i}" for i in range(27)]
MAGIC = struct.pack("<I", 0xCED7230A)


def in_tensorflow(writer, work):
    """Runs `writer(work)` in TensorFlow's own environment."""
    command = [tensorflow_python(), "-m", "benchmarks.records", writer.__name__, work]
    subprocess.run(command, cwd=ROOT, check=True)


def write_examples(work):
    import tensorflow as tf

    random = np.random.default_rng(0)
    for shard in range(4):
        floats = random.random((50_000, len(FLOATS))).tolist()
        integers = random.integers(10**6, size=(50_000, len(INTEGERS))).tolist()
        with tf.io.TFRecordWriter(str(work / f"clicks-{shard}.tfrecord")) as writer:
            for row in zip(floats, integers, strict=True):
                example = tf.train.Example()
                features = example.features.feature
                for name, value in zip(FLOATS, row[0], strict=True):
                    features[name].float_list.value.append(value)
                for name, value in zip(INTEGERS, row[1], strict=True):
                    features[name].int64_list.value.append(value)
                writer.write(example.SerializeToString())


def stoker_examples(work, shuffle=False, **options):
    import stoker

    loader = stoker.Loader(stoker.open(work / "*.tfrecord"), BATCH, shuffle=shuffle, **options)
    return lambda: (len(batch["f0"]) for batch in loader)


def tfdata_examples(work):
    import tensorflow as tf

    spec = dict.fromkeys(FLOATS, tf.io.FixedLenFeature([], tf.float32))
    spec |= dict.fromkeys(INTEGERS, tf.io.FixedLenFeature([], tf.int64))
    data = tf.data.TFRecordDataset(sorted(map(str, work.glob("*.tfrecord"))), buffer_size=1 << 22)
    data = data.batch(BATCH).map(lambda batch: tf.io.parse_example(batch, spec), CORES)
    data = without_autotune(data.prefetch(2))
    return lambda: (len(batch["f0"]) for batch in data)


def each_shard(work):
    """Yields each tar file's name with its pairs of label and JPEG."""
    for path in sorted((work / "tar").glob("*.tar")):
        with tarfile.open(path) as tar:
            members = [tar.extractfile(member).read() for member in tar]
        yield path.stem, zip(map(int, members[::2]), members[1::2], strict=True)


def write_photos(work):
    import tensorflow as tf

    for name, samples in each_shard(work):
        with tf.io.TFRecordWriter(str(work / f"{name}.tfrecord")) as writer:
            for label, image in samples:
                example = tf.train.Example()
                example.features.feature["label"].int64_list.value.append(label)
                example.features.feature["image"].bytes_list.value.append(image)
                writer.write(example.SerializeToString())


def recordio_frame(payload):
    """Frames a payload, splitting it wherever it has the magic number at a multiple of 4 bytes."""
    words = np.frombuffer(payload, "S4", len(payload) // 4)
    split_offsets = (4 * np.flatnonzero(words == MAGIC)).tolist()
    # The flags mean first (1), middle (2) and last (3) part, or the only part (0).
    flags = [1, *[2] * (len(split_offsets) - 1), 3] if split_offsets else [0]
    parts = [
        payload[a + 4 : b]
        for a, b in zip([-4, *split_offsets], [*split_offsets, len(payload)], strict=True)
    ]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def prepare_containers(work):
    images.write(work, [path.read_bytes() for path in images.photos()] * 4)
    in_tensorflow(write_photos, work)
    for name, samples in each_shard(work):
        payloads = (struct.pack("<IfQQ", 0, label, label, 0) + image for label, image in samples)
        (work / f"{name}.rec").write_bytes(b"".join(map(recordio_frame, payloads)))


def stoker_photos(pattern, image, label, work):
    import stoker

    crop = stoker.Image(size=image_peers.SIZE, crop="random", flip=0.5)
    data = stoker.open(work / pattern).select_columns([image, label]).decode({image: crop})
    loader = stoker.Loader(data, image_peers.BATCH, shuffle=True)
    return lambda: (len(batch[image]) for batch in loader)


WORKLOADS = [
    Workload(
        "tf-example",
        "200,000 Examples of 13 floats and 27 integers, CRCs checked, batches of 4,096",
        "Examples",
        partial(in_tensorflow, write_examples),
        {
            "stoker": Contender(stoker_examples, "stoker"),
            "stoker_shuffled": Contender(partial(stoker_examples, shuffle=True), "reference"),
            "stoker_one_thread": Contender(partial(stoker_examples, threads=1), "reference"),
            "tfdata": Contender(tfdata_examples, tensorflow=True),
        },
    ),
    Workload(
        "containers",
        "The imagenet workload, read by Stoker from three file formats",
        "Images",
        prepare_containers,
        {
            "tfrecord": Contender(partial(stoker_photos, "*.tfrecord", "image", "label"), "stoker"),
            "recordio": Contender(partial(stoker_photos, "*.rec", "image", "label"), "stoker"),
            "tar": Contender(partial(stoker_photos, "tar", "jpg", "cls"), "reference"),
        },
    ),
]

if __name__ == "__main__":
    {"write_examples": write_examples, "write_photos": write_photos}[sys.argv[1]](Path(sys.argv[2]))
