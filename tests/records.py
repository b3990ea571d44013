"""Writers of protobuf messages, TFRecord and RecordIO, independent of Stoker's own code."""

import json
import struct

import numpy as np

from support import optional

MAGIC = struct.pack("<I", 0xCED7230A)


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 0xFF]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def tfrecord_frame(record, length=None):
    header = struct.pack("<Q", len(record) if length is None else length)
    return header + masked_crc(header) + record + masked_crc(record)


def write_tfrecord(path, records):
    """Each record is bytes, or a dict that becomes an Example."""
    records = [example(record) if isinstance(record, dict) else record for record in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(tfrecord_frame, records)))
    return path


def write_array_record(path, records, options="group_size:1"):
    module = optional("array_record.python.array_record_module")
    writer = module.ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(example(record))
    writer.close()
    return path


def write_tfds(folder, fields, *shards):
    """`fields` are nodes of a features.json, and each shard is a list of records."""
    tree = {"pythonClassName": "FeaturesDict", "featuresDict": {"features": fields}}
    split = {"name": "train", "shardLengths": [str(len(shard)) for shard in shards]}
    (folder / "features.json").write_text(json.dumps(tree))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "x", "splits": [split]}))
    for number, shard in enumerate(shards):
        write_tfrecord(folder / f"x-train.tfrecord-{number:05}-of-{len(shards):05}", shard)
    return folder


def varint(number):
    number, out = int(number) % 2**64, bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def nested(number, *parts):
    """Encodes a length-delimited protobuf field."""
    body = b"".join(parts)
    return varint(number << 3 | 2) + varint(len(body)) + body


def numbers(number, values, code, packed=True):
    """A repeated field of "f" floats, "d" doubles or "v" varints."""
    items = [varint(value) if code == "v" else struct.pack(f"<{code}", value) for value in values]
    if packed:
        return nested(number, *items) if items else b""
    return b"".join(varint(number << 3 | {"v": 0, "d": 1, "f": 5}[code]) + item for item in items)


def feature(values, packed=True):
    """A tf.train.Feature of one value or a list. An empty list has no kind, unlike an array."""
    values = values if isinstance(values, list | np.ndarray) else [values]
    if isinstance(values, list) and not values:
        return b""
    if len(values) and isinstance(values[0], bytes):
        return nested(1, *(nested(1, value) for value in values))
    if np.asarray(values).dtype.kind == "f":
        return nested(2, numbers(1, values, "f", packed))
    return nested(3, numbers(1, values, "v", packed))


def entry(name, value, number=1):
    return nested(number, nested(1, name.encode()), nested(2, value))


def example(features, lists=None, packed=True):
    """An Example or, with `lists`, a SequenceExample."""
    context = nested(
        1, *(entry(name, feature(values, packed)) for name, values in features.items())
    )
    if lists is None:
        return context
    steps = {
        name: [nested(1, feature(step, packed)) for step in values]
        for name, values in lists.items()
    }
    return context + nested(2, *(entry(name, b"".join(values)) for name, values in steps.items()))


def recordio_frame(record):
    """Frames a record, split into parts at each aligned magic number as MXNet does."""
    cuts = [offset for offset in range(0, len(record), 4) if record[offset : offset + 4] == MAGIC]
    starts, stops = [0, *(cut + 4 for cut in cuts)], [*cuts, len(record)]
    flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
    return b"".join(
        map(recordio_part, flags, (record[a:b] for a, b in zip(starts, stops, strict=True)))
    )


def recordio_part(flag, data):
    return MAGIC + struct.pack("<I", flag << 29 | len(data)) + data + bytes(-len(data) % 4)


def write_recordio(path, records, keys=None):
    """Writes a RecordIO file. With `keys`, it also writes the .idx file."""
    frames = list(map(recordio_frame, records))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(frames))
    if keys is not None:
        offsets = np.cumsum([0, *map(len, frames)])
        path.with_suffix(".idx").write_text("".join(map("{}\t{}\n".format, keys, offsets)))
    return path


def image_record(image, label=0.0, id=0, id2=0):
    if np.ndim(label):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, id, id2, *label) + image
    return struct.pack("<IfQQ", 0, label, id, id2) + image


def tensor(values, dtype="float32", keys=(), shape=(), packed=True):
    """A SageMaker Value."""
    if dtype == "bytes":
        return nested(9, *(nested(1, value) for value in values), nested(2, b"text/plain"))
    number, code = {"float32": (2, "f"), "float64": (3, "d"), "int32": (7, "v")}[dtype]
    fields = (1, values, code), (2, keys, "v"), (3, shape, "v")
    return nested(number, *(numbers(*field, packed) for field in fields))


def sagemaker_record(features, labels=None, uid=None):
    parts = [entry(name, value) for name, value in features.items()]
    parts += [entry(name, value, 2) for name, value in (labels or {}).items()]
    return b"".join(parts) + (b"" if uid is None else nested(3, uid.encode()))
