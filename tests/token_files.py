"""Writes Megatron pairs, llm.c's files and MDS shards, and names the files of their own writers."""

import gzip
import json
import runpy
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FIXTURES = Path(__file__).parent / "fixtures" / "tokens"
WRITTEN = SimpleNamespace(**runpy.run_path(str(FIXTURES / "write.py")))


def write_megatron(path, documents, dtype="uint16"):
    """Writes the pair with this stem. Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    path.with_suffix(".bin").write_bytes(b"".join(sequences))
    lengths = np.array([*map(len, sequences)], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)], dtype="<i8")
    code = WRITTEN.DTYPES.index(dtype) + 1
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    path.with_suffix(".idx").write_bytes(b"".join([header, lengths, offsets, bounds]))
    return path.with_suffix("")


def write_llmc(path, tokens, dtype="uint16"):
    magic, version = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype]
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    path.write_bytes(header + np.array(tokens, dtype).tobytes())
    return path


def write_mds(folder, columns, *shards, compressed=False):
    """Writes shards whose samples are lists of encoded values. All columns must vary in size."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, samples in enumerate(shards):
        stored = [b"".join([np.array([*map(len, sample)], "<u4"), *sample]) for sample in samples]
        offsets = np.cumsum([4 * len(stored) + 8, *map(len, stored)])
        data = b"".join([np.array([len(stored), *offsets], "<u4"), *stored])
        name, zipped = f"shard.{number:05}.mds", gzip.compress(data)
        (folder / (name + ".gz" * compressed)).write_bytes(zipped if compressed else data)
        entries.append(
            {
                "column_encodings": [*columns.values()],
                "column_names": [*columns],
                "compression": "gz" if compressed else None,
                "format": "mds",
                "raw_data": {"basename": name, "bytes": len(data)},
                "samples": len(stored),
                "zip_data": {"basename": f"{name}.gz", "bytes": len(zipped)}
                if compressed
                else None,
            }
        )
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))
    return folder


def lists(data, field="input_ids"):
    return [row.tolist() for row in data[field]]


def patch(path, offset, data):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data)] = data
    path.write_bytes(content)
