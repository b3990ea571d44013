"""Every format reads the same data from S3 as from a disk, and reports its extents in advance."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import records
import token_files
from detection_files import coco_files, write_files, yolo_files
from prepared import CAPTIONS, captioned, prepare
from recordings import sound_file, video_file

import stoker
from stoker.formats.registry import FORMATS
from stoker.storage.remote import store as remote

from support import comparable, picture, write_shards

ROWS = range(24)
HALVES = {0: ROWS[:12], 1: ROWS[12:]}


def table(rows):
    return pa.table({"x": list(rows), "text": [f"row {row}" for row in rows]})


def write_ipc(path, rows, new_writer):
    with new_writer(path, table(rows).schema) as writer:
        writer.write_table(table(rows), 5)


def write_huggingface(folder):
    for part, rows in HALVES.items():
        write_ipc(folder / f"data-{part}.arrow", rows, pa.ipc.new_stream)
    state = {"_data_files": [{"filename": f"data-{part}.arrow"} for part in HALVES]}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")


def two_file_writer(suffix, write):
    return lambda folder: [write(folder / f"{n}.{suffix}", rows) for n, rows in HALVES.items()]


def line_writer(suffix, line, header="", compress=bytes):
    def write(path, rows):
        path.write_bytes(compress((header + "".join(f"{line(row)}\n" for row in rows)).encode()))

    return two_file_writer(suffix, write)


WRITERS = {
    "webdataset": write_shards,
    "energon": lambda folder: prepare(
        folder, {f"{n}.tar": captioned(rows[:4]) for n, rows in HALVES.items()}, CAPTIONS
    ),
    "images": two_file_writer("jpg", lambda path, rows: path.write_bytes(picture(rows[0]))),
    "audio": two_file_writer("wav", lambda path, rows: path.write_bytes(sound_file())),
    "videos": two_file_writer("mp4", lambda path, rows: path.write_bytes(video_file())),
    "csv": line_writer("csv", lambda row: f"{row},a{row}", "x,y\n"),
    "csv, compressed": line_writer("csv.gz", lambda row: f"{row},a{row}", "x,y\n", gzip.compress),
    "jsonl": line_writer("jsonl", lambda row: json.dumps({"x": [row] * 2})),
    "json": line_writer("json", lambda row: json.dumps({"x": row})),
    "text": line_writer("txt", str),
    "parquet": two_file_writer("parquet", lambda path, rows: pq.write_table(table(rows), path, 5)),
    "arrow": two_file_writer("arrow", lambda path, rows: write_ipc(path, rows, pa.ipc.new_file)),
    "arrow, streamed": two_file_writer(
        "arrows", lambda p, rows: write_ipc(p, rows, pa.ipc.new_stream)
    ),
    "huggingface": write_huggingface,
    "tfrecord": two_file_writer(
        "tfrecord",
        lambda path, rows: records.write_tfrecord(
            path, [records.example({"x": [r]}) for r in rows]
        ),
    ),
    "tfds": lambda folder: records.write_tfds(
        folder,
        {"x": {"pythonClassName": "Tensor", "tensor": {"dtype": "int64"}}},
        *([{"x": row} for row in rows] for rows in HALVES.values()),
    ),
    "megatron": two_file_writer(
        "bin", lambda path, rows: token_files.write_megatron(path, [[[row] * 3] for row in rows])
    ),
    "tokens": two_file_writer("bin", token_files.write_llmc),
    "npy": two_file_writer("npy", lambda path, rows: np.save(path, np.outer(rows, [1.0, 2.0]))),
    "mds": lambda folder: token_files.write_mds(
        folder, {"x": "bytes"}, *([[b"%d" % row] for row in rows] for rows in HALVES.values())
    ),
    "array_record": two_file_writer(
        "array_record",
        lambda path, rows: records.write_array_record(path, [{"x": r} for r in rows]),
    ),
    "recordio": two_file_writer(
        "rec",
        lambda path, rows: records.write_recordio(
            path, [records.image_record(picture(row, (8, 8)), row) for row in rows], list(rows)
        ),
    ),
}
# The rows of these name other files. Lhotse's cuts are tested on S3 in test_lhotse.py.
NAMING = {
    "coco": (coco_files, "", {"split": "train"}),
    "yolo": (yolo_files, "", {"split": "train"}),
    "list": (lambda: {"a.txt": "b.jpg 1\nc.jpg 2\n"}, "/a.txt", {"format": "list"}),
}
READ_WHOLE = ("csv, compressed", "array_record")


def epoch(data, **options):
    undecoded = {name: stoker.Raw() for name in ("audio", "video") if name in data.features}
    loader = stoker.Loader(data.decode(**undecoded), 5, shuffle=True, **options)
    return [comparable(batch) for batch in loader], loader.state_dict()


def test_no_format_is_left_out():
    built_in = {name for name, format in FORMATS.items() if isinstance(format.opener, str)}
    assert built_in <= {*WRITERS, *NAMING, "lhotse"}


@pytest.mark.parametrize("name", NAMING)
def test_a_format_that_names_files_gives_the_same_from_s3(s3, tmp_path, name):
    files, path, options = NAMING[name]
    data = s3.open(s3.upload(write_files(tmp_path, files())) + path, **options)
    assert epoch(data, lanes=0) == epoch(stoker.open(f"{tmp_path}{path}", **options), lanes=0)


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_the_same_batches_and_state_from_s3(s3, tmp_path, name):
    WRITERS[name](tmp_path)
    data, local = s3.open(s3.upload(tmp_path)), stoker.open(tmp_path)
    assert data.features == local.features
    for lanes in (0, 2):
        assert epoch(data, lanes=lanes) == epoch(local, lanes=lanes)


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in READ_WHOLE])
def test_a_format_reports_the_extents_of_its_rows(s3, tmp_path, name):
    WRITERS[name](tmp_path)
    source = s3.open(s3.upload(tmp_path))._node.source
    fields = list(source.features)
    first, last = (source.extents(np.array([row]), fields) for row in (0, len(source) - 1))
    assert set(first.numbers) == {0} and set(last.numbers) == {1}
    for numbers, starts, lengths in (first, last):
        assert lengths.sum() > 0 and (starts + lengths <= source.files.sizes[numbers]).all()


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows"])
def test_a_table_downloads_only_its_reported_extents(s3, tmp_path, empty_chunks, kind):
    rng = np.random.default_rng(0)
    wide = pa.table({name: [rng.bytes(1 << 20) for _ in range(6)] for name in "ab"})
    path = tmp_path / f"a.{kind}"
    if kind == "parquet":
        pq.write_table(wide, path, 2)
    else:
        with (pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream)(path, wide.schema) as out:
            out.write_table(wide, 2)
    data = s3.open(s3.upload(path)).select_columns(["b"])
    source = data._node.child.source
    empty_chunks()
    s3.log.clear()
    source.files.read(*source.extents(np.array([3]), ["b"]))
    planned = s3.downloaded
    assert data[3]["b"] == wide["b"][3].as_py()
    assert planned <= (4.1 if kind == "parquet" else 5) * remote.CHUNK
    assert s3.downloaded - planned <= (0 if kind == "parquet" else 1.1) * remote.CHUNK


def test_files_beside_the_named_one_are_found_with_the_same_credentials(s3, tmp_path):
    WRITERS["recordio"](tmp_path)
    assert s3.open(s3.upload(tmp_path) + "/1.rec")["key"].tolist() == list(HALVES[1])


def test_a_blend_of_packed_remote_rows_equals_the_local_one(s3, tmp_path):
    WRITERS["jsonl"](tmp_path)
    url = s3.upload(tmp_path)

    def blended(open, root):
        return stoker.blend([open(f"{root}/{n}.jsonl").pack("x", 3) for n in HALVES], [1, 2])

    assert epoch(blended(s3.open, url)) == epoch(blended(stoker.open, tmp_path))
