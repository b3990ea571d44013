"""Jobs of `benchmarks.threads` that read the same rows as one source, and as blends of many."""

import io
import struct
import tarfile
from functools import partial

import numpy as np

FILES, DOCUMENTS, LENGTH = 300, 400, 2048
_PATTERNS = {
    "parquet": "tokens-*.parquet",
    "arrow": "*.arrow",
    "megatron": "*.bin",
    "table": "table-*.parquet",
    "tar": "*.tar",
}


def write_files(work):
    """Writes 300 files of each kind. The three formats of tokens hold the same 80 million."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    for number in range(FILES):
        lengths = random.lognormal(np.log(400), 1.0, DOCUMENTS).astype(np.int32) + 1
        offsets = np.append(0, lengths.cumsum())
        tokens = (50_000 ** random.random(offsets[-1], np.float32)).astype(np.int32)
        table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets.astype(np.int32), tokens)})
        pq.write_table(table, work / f"tokens-{number:03}.parquet")
        with pa.ipc.new_stream(str(work / f"{number:03}.arrow"), table.schema) as writer:
            writer.write_table(table)
        tokens.tofile(work / f"{number:03}.bin")
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, DOCUMENTS, DOCUMENTS + 1)
        arrays = lengths, offsets[:-1] * 4, np.arange(DOCUMENTS + 1)
        (work / f"{number:03}.idx").write_bytes(header + b"".join(map(np.ndarray.tobytes, arrays)))
        ids = np.arange(DOCUMENTS * 5)
        columns = {"id": ids, "score": random.random(len(ids)), "url": [f"/{n}" for n in ids]}
        pq.write_table(pa.table(columns), work / f"table-{number:03}.parquet")
        with tarfile.open(work / f"{number:03}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for row in range(DOCUMENTS // 2):
                for extension, content in ("txt", b"word " * 200), ("cls", b"%d" % row):
                    member = tarfile.TarInfo(f"{row}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def dataset(kind, sources, method, work):
    """Divides the files of one kind among the sources, and packs each if there is a method."""
    import stoker

    paths = sorted(work.glob(_PATTERNS[kind]))
    parts = [stoker.open(paths[number::sources]) for number in range(sources)]
    if method:
        parts = [part.pack("input_ids", LENGTH, method=method, overlong="split") for part in parts]
    elif kind == "megatron":
        parts = [part.decode(input_ids=stoker.Sequence(layout="offsets")) for part in parts]
    return stoker.blend(parts) if sources > 1 else parts[0]


_PACKED = [("parquet", 300, "concat")] + [
    (kind, sources, method)
    for kind in ("arrow", "megatron")
    for sources, method in [(1, "concat"), (1, "best_fit"), (30, "concat")]
]
_PLAIN = [
    (kind, sources, None) for kind in ("table", "megatron", "tar") for sources in (1, 30, 300)
]
# Each name is the format, the method of packing, and the number of sources.
DATASETS = {
    f"{kind}-{method or 'rows'}-{sources}": partial(dataset, kind, sources, method)
    for kind, sources, method in _PACKED + _PLAIN
}
