import gzip
import io
import os
import threading
import zlib
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from records import recordio_frame, sagemaker_record, tensor

from stoker.compat import mlio
from stoker.compat.mlio.integ.arrow import as_arrow_file

from mlio_support import ChunkedStore, lines, params, values
from servers.proxy import Handler, Loopback
from servers.s3 import KEY, SECRET

GZIP = mlio.Compression.GZIP


@pytest.mark.parametrize("mapped", [False, True])
def test_files_and_their_streams(tmp_path, mapped):
    (tmp_path / "a").write_text("one\ntwo\n")
    (tmp_path / "empty").touch()
    stores = mlio.list_files([tmp_path], memory_map=mapped)
    assert lines(stores) == ["one", "two"] and mlio.File(tmp_path / "a") in set(stores)
    with stores[0].open_read() as stream:
        assert (stream.size, stream.seekable, stream.supports_zero_copy) == (8, True, mapped)
        stream.seek(4)
        assert stream.read(buffer := bytearray(3)) == 3 and buffer == b"two"
    assert stream.closed
    with pytest.raises(FileNotFoundError):
        lines(mlio.File(tmp_path / "absent", mapped))


def test_capability_checks_and_memory_slices(tmp_path):
    assert mlio.supports_s3() and mlio.supports_image_reader()
    (tmp_path / "a").write_bytes(b"one two")
    for store in (mlio.InMemoryStore(b"one two"), mlio.File(str(tmp_path / "a"), False)):
        piece = store.open_read().read(3)
        assert isinstance(piece, mlio.MemorySlice) and bytes(piece) == b"one"


def test_compression(tmp_path):
    long_line = "x" * 3_000_000
    data = gzip.compress(b"a\n") + gzip.compress(long_line.encode())
    (path := tmp_path / "a.GZ").write_bytes(data)
    assert lines(mlio.File(path)) == ["a", long_line]
    assert lines(mlio.InMemoryStore(zlib.compress(b"a\n"), GZIP)) == ["a"]
    for damaged in (data[:-3], b"plain text"):
        with pytest.raises(mlio.InflateError):
            lines(mlio.InMemoryStore(damaged, GZIP))
    with pytest.raises(mlio.StreamError, match="compressed"):
        lines(mlio.File(path, compression=mlio.Compression.NONE))
    with pytest.raises(mlio.NotSupportedError):
        lines(mlio.File(path, compression=mlio.Compression.ZIP))


def test_listing_is_recursive_and_in_natural_order(tmp_path):
    names = ["a2.csv", "a10.csv", "b/1.txt", "b/2.csv", "c.csv"]
    (tmp_path / "b").mkdir()
    for name in names:
        (tmp_path / name).touch()

    def listed(*arguments, **options):
        return [os.path.relpath(f.id, tmp_path) for f in mlio.list_files(*arguments, **options)]

    assert listed(str(tmp_path)) == names
    assert listed(path=tmp_path, pattern="*/b/*.csv") == ["b/2.csv"]
    assert listed([tmp_path], predicate=lambda path: path.endswith("txt")) == ["b/1.txt"]
    assert listed([tmp_path / "c.csv", tmp_path / "b"]) == ["c.csv", "b/1.txt", "b/2.csv"]
    with pytest.raises(FileNotFoundError):
        listed(tmp_path / "absent")


def write_to_pipe(path, *pieces, between=lambda: None):
    def write():
        with open(path, "wb", buffering=0) as pipe:
            for piece in pieces:
                pipe.write(piece)
                between()

    os.mkfifo(path)
    threading.Thread(target=write, daemon=True).start()


@pytest.mark.parametrize("kind", ["csv", "gzip", "protobuf"])
def test_a_pipe_is_read_as_it_arrives(tmp_path, kind):
    pieces, reader_class, compression = (
        [b"a\n1\n", b"2\n", b"3\n"],
        mlio.CsvReader,
        mlio.Compression.NONE,
    )
    if kind == "gzip":
        compressor, compression = zlib.compressobj(), GZIP
        pieces = [
            compressor.compress(piece) + compressor.flush(zlib.Z_SYNC_FLUSH) for piece in pieces
        ]
        pieces[-1] += compressor.flush()
    elif kind == "protobuf":
        reader_class = mlio.RecordIOProtobufReader
        pieces = [recordio_frame(sagemaker_record({"a": tensor([n])})) for n in (1, 2, 3)]
    delivered = threading.Semaphore(0)
    write_to_pipe(tmp_path / "train_0", *pieces, between=delivered.acquire)
    reader = reader_class(
        params(mlio.SageMakerPipe(tmp_path / "train", compression=compression), 1)
    )
    assert reader.read_schema().get_index("a") == 0
    for number in (1, 2, 3):
        assert reader.read_example()["a"].item() == number
        delivered.release()
    assert reader.read_example() is None


def test_each_epoch_opens_the_next_fifo_even_if_the_last_is_stalled(tmp_path):
    stalled = threading.Event()
    write_to_pipe(tmp_path / "train_4", b"first\n", between=stalled.wait)
    write_to_pipe(tmp_path / "train_5", b"second\n")
    reader = mlio.TextLineReader(params(mlio.SageMakerPipe(tmp_path / "train", fifo_id=4), 1))
    assert reader.read_example()[0].item() == "first"
    reader.reset()
    assert values(reader) == ["second"]
    stalled.set()


def test_a_pipe_times_out(tmp_path):
    pipe = mlio.SageMakerPipe(tmp_path / "train", timedelta(milliseconds=10))
    with pytest.raises(TimeoutError, match="train_0 does not exist"):
        lines(pipe)
    os.mkfifo(tmp_path / "train_0")
    with pytest.raises(TimeoutError, match="sent nothing"):
        lines(pipe)


@pytest.mark.parametrize("step", [3, 100_000])
def test_parquet_files_in_one_stream(step):
    tables, data = [pa.table({"a": ["PAR1PAR1", str(n)]}) for n in range(3)], b""
    for table in tables:
        pq.write_table(table, file := io.BytesIO(), compression="none")
        data += file.getvalue()
    reader = mlio.ParquetRecordReader(ChunkedStore(data, step).open_read())
    assert reader.peek_record().kind is mlio.RecordKind.COMPLETE
    assert [pq.read_table(as_arrow_file(record)) for record in reader] == tables
    assert pq.read_table(as_arrow_file(mlio.InMemoryStore(file.getvalue()))) == tables[-1]
    for damaged, error in (
        (data[1:], mlio.CorruptHeaderError),
        (data[:-1], mlio.CorruptFooterError),
    ):
        with pytest.raises(error):
            list(mlio.ParquetRecordReader(mlio.InMemoryStore(damaged).open_read()))


def test_s3_objects(s3):
    folder = s3.folder()
    for name, data in {"p10": b"c", "p2[x]": b"a", "p3.gz": gzip.compress(b"b"), "q": b"d"}.items():
        s3.put(f"{folder}/{name}", data)
    host = s3.url.removeprefix("http://")
    client = mlio.S3Client(KEY, SECRET, region="us-east-1", use_https=False, endpoint_url=host)
    assert lines(mlio.list_s3_objects(client, folder)) == ["a", "b", "c", "d"]
    assert lines(mlio.list_s3_objects(client, [f"{folder}/p"])) == ["a", "b", "c"]
    assert lines(mlio.list_s3_objects(client, uri=folder, pattern="*.gz")) == ["b"]
    everything = mlio.list_s3_objects(client, "s3://bucket", predicate=f"{folder}/q".__eq__)
    assert everything == [mlio.S3Object(client, f"{folder}/q")]
    with pytest.raises(FileNotFoundError):
        lines(mlio.S3Object(client, f"{folder}/absent"))


def test_s3_versions(s3, s3_server):
    admin, bucket = s3_server.client, {"Bucket": "versioned"}
    admin.create_bucket(**bucket)
    admin.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Enabled"})
    old, _ = (admin.put_object(**bucket, Key="a", Body=body) for body in (b"old", b"newer"))
    client = mlio.S3Client(KEY, SECRET, endpoint_url=s3.url)
    stores = [
        mlio.S3Object(client, "s3://versioned/a", version) for version in (old["VersionId"], "")
    ]
    assert lines(stores) == ["old", "newer"]


def test_s3_credentials_and_region_go_with_the_request(monkeypatch, cache):
    seen = []

    class Absent(Handler):
        def do_HEAD(self):
            seen.append((self.headers["Authorization"], self.headers["x-amz-security-token"]))
            self.start(404, {}, 0)

    (cache / "credentials").write_text("[p]\naws_access_key_id=filed\naws_secret_access_key=s\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(cache / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(cache / "config"))
    with Loopback(Absent) as server:
        for client in (
            mlio.S3Client(KEY, SECRET, "token", region="eu-west-3", endpoint_url=server.url),
            mlio.S3Client(profile="p", endpoint_url=server.url),
        ):
            with pytest.raises(FileNotFoundError):
                mlio.S3Object(client, "s3://bucket/a").open_read()
    (given, token), (from_file, _) = seen
    assert f"={KEY}/" in given and "/eu-west-3/" in given and token == "token"
    assert "=filed/" in from_file
