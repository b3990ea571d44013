"""The JPEG seek index changes the time that decoding takes, and nothing else."""

import gzip
import json
import os
import pickle
import shutil
import struct
import zlib

import numpy as np
import pytest
import records
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pictures import (
    SAMPLINGS,
    batch,
    boxes,
    dataset,
    encode,
    jpeg,
    jpegs,
    on_both_paths,
    scene,
    upright,
)

import stoker
from stoker import _native
from stoker.errors import OptionError

from support import numbers, write_tar

FILES = [jpeg(400 + n, 150 - n, SAMPLINGS[n], n, noise=60, quality=95) for n in range(6)]
TRAINING = stoker.Image(size=48, crop="random", flip=0.5)


@pytest.fixture
def seek_count(monkeypatch):
    """Returns a function that counts the images decoded with the index since its last call."""
    counts, decode = [], _native.decode_images

    def counting(*arguments):
        counts.append(result := decode(*arguments))
        return result

    monkeypatch.setattr(_native, "decode_images", counting)
    return lambda: sum(counts.pop()[0] for _ in range(len(counts)))


def crops(data, field="image"):
    (result,) = stoker.Loader(data.decode({field: TRAINING}), len(data), prefetch=1, threads=1)
    return result[field]


def shard(folder, files=FILES):
    return write_tar(folder / "a.tar", {f"{n}.jpg": data for n, data in enumerate(files)})


def index_file(cache):
    (path,) = [path for path in cache.rglob("jpeg-seek-*") if not path.suffix]
    return path


@settings(max_examples=120)
@given(jpegs(st.integers(1, 40) | st.integers(100, 400)), st.integers(4, 40), st.data())
def test_indexed_crops_equal_unindexed_ones(seek_count, data, weight, draw):
    # The index may use a fixed share of a file's size, so padding the file gives more seek points.
    # The least padding is enough for one point in each row of blocks of the tallest image.
    data += bytes(20_000 * weight)
    plain, indexed = dataset([data]), dataset([data]).build_index(jpeg=True)
    for _ in range(3):
        box, size = draw.draw(boxes(*upright(data).size)), draw.draw(st.sampled_from([None, 9, 50]))
        image = stoker.Image(crop=box, size=size)
        expected = plain.decode(image=image)[0]["image"]
        assert seek_count() == 0
        actual = on_both_paths(lambda image=image: indexed.decode(image=image)[0]["image"])
        # These bytes start a DRI segment. A file with restart markers may not need the index.
        assert seek_count() == 2 or b"\xff\xdd\x00\x04" in data
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("restart", [13, 25, 60, 200])
def test_files_with_long_restart_intervals_are_indexed(seek_count, restart):
    files = [jpeg(400, 150, noise=60, quality=95, restart=restart)] * 20
    assert_array_equal(crops(dataset(files).build_index()), crops(dataset(files)))
    assert seek_count() >= 20


def test_later_opens_views_blends_and_pickles_find_the_index(tmp_path, cache, seek_count):
    path = shard(tmp_path)
    before, expected = path.read_bytes(), crops(stoker.open(path), "jpg")
    assert seek_count() == 0
    stoker.open(path).select([0]).build_index(jpeg=True)
    data = stoker.open(path)
    for view in data, pickle.loads(pickle.dumps(data)):
        assert_array_equal(crops(view, "jpg"), expected)
        assert seek_count() >= 6
    views = data.rename_columns({"jpg": "image"}).select_columns("image"), dataset(FILES[:2])
    stoker.blend(views)[:]
    assert seek_count() >= 6
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == ["a.tar"]


def test_the_index_is_small_and_built_once(tmp_path, cache):
    files = [jpeg(500, 300, SAMPLINGS[n % 6], n, quality=92) for n in range(60)]
    stoker.open(shard(tmp_path, files)).build_index(jpeg=True)
    built = index_file(cache).stat()
    assert 0.002 < built.st_size / sum(map(len, files)) < 0.01
    stoker.open(tmp_path / "a.tar").build_index(jpeg=True)
    assert index_file(cache).stat().st_mtime_ns == built.st_mtime_ns


def test_a_folder_with_non_jpeg_and_damaged_files_is_indexed(tmp_path, cache, seek_count):
    others = [encode(scene(30, 20), "PNG"), FILES[0][:5000] + b"\xff\xd9", b""]
    for number, data in enumerate(FILES + others):
        (tmp_path / f"{number}.jpg").write_bytes(data)
    data = stoker.open(tmp_path).build_index(jpeg=True)
    data[:7]
    assert seek_count() == 6
    with pytest.raises(stoker.DataError, match="truncated"):
        data.decode(image=stoker.Image(crop=(0, 0, 8, 8)))[7]


def test_parquet_with_images_in_lists(tmp_path, cache, seek_count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    frames = [{"frames": FILES[:4]}, None, {"frames": FILES[4:]}]
    pq.write_table(pa.table({"clip": frames}), tmp_path / "a.parquet")
    data = stoker.open(tmp_path / "a.parquet").decode(clip={"frames": stoker.Image()})
    data.build_index(jpeg=True)[:]
    assert seek_count() == 6


@pytest.mark.parametrize("container", ["tfrecord", "recordio", "huggingface"])
def test_other_containers(tmp_path, cache, seek_count, container):
    if container == "tfrecord":
        records.write_tfrecord(tmp_path / "a.tfrecord", [{"image": data} for data in FILES])
    elif container == "recordio":
        records.write_recordio(tmp_path / "a.rec", map(records.image_record, FILES))
    else:
        import datasets

        rows = datasets.Dataset.from_dict({"image": [{"bytes": data} for data in FILES]})
        rows.cast_column("image", datasets.Image()).save_to_disk(tmp_path)
    expected = crops(dataset(FILES))
    stoker.open(tmp_path).decode(image=stoker.Image()).build_index(jpeg=True)
    assert seek_count() == 0
    assert_array_equal(crops(stoker.open(tmp_path)), expected)
    assert seek_count() == 6


def test_a_shared_index_that_lacks_a_field_is_replaced(tmp_path, cache, seek_count):
    members = {
        f"{n}.{name}": FILES[n + 3 * (name == "bin")] for n in range(3) for name in ("jpg", "bin")
    }
    path = write_tar(tmp_path / "a.tar", members)

    def opened():
        return stoker.open(path, index_dir=tmp_path / "indexes")

    opened().build_index(jpeg=True)
    opened().decode(bin=stoker.Image()).build_index(jpeg=True)
    shutil.rmtree(cache)
    opened().decode(bin=stoker.Image())[:]
    assert seek_count() == 6


def test_a_damaged_index_is_noticed_and_can_be_repaired(tmp_path, cache, seek_count, caplog):
    path = shard(tmp_path)
    expected = crops(stoker.open(path).build_index(jpeg=True), "jpg")
    intact, rng = index_file(cache).read_bytes(), np.random.default_rng(0)
    for offset in [*rng.integers(len(intact), size=60), 16]:
        target = index_file(cache)
        target.unlink()
        target.write_bytes(
            intact[:offset] + bytes([intact[offset] ^ 1 << offset % 8]) + intact[offset + 1 :]
        )
        assert_array_equal(crops(stoker.open(path), "jpg"), expected)
    assert "seek index is damaged" in caplog.text
    seek_count()
    stoker.open(path)[:]
    assert seek_count() == 5
    stoker.open(path).build_index(jpeg=True)[:]
    assert seek_count() == 6


def in_released_layout(path):
    """Returns an index file's bytes in the 0.1.0 layout, without block checksums or signatures."""
    content = path.read_bytes()
    # The last 20 bytes are the trailer, whose first 8 hold the length of the JSON footer.
    footer = json.loads(content[-20 - int.from_bytes(content[-20:-12], "little") : -20])
    arrays = {name: footer["arrays"][name] for name in ("words", "keys", "places")}
    kept = {key: footer[key] for key in ("kind", "source", "files", "stamp", "meta")}
    text = json.dumps({**kept, "arrays": arrays}).encode()
    trailer = struct.pack("<QI8s", len(text), zlib.crc32(text), b"STOKERI\x01")
    return content[: footer["end"]] + text + trailer


@pytest.mark.parametrize("place", ["cache", "index_dir", "cache of a compressed file"])
def test_an_index_that_the_first_release_stored_is_used(tmp_path, cache, seek_count, place):
    path, index_dir = shard(tmp_path), tmp_path / "indexes" if place == "index_dir" else None
    if "compressed" in place:
        path.write_bytes(gzip.compress(path.read_bytes()))
        path = path.rename(tmp_path / "a.tgz")
    expected = crops(data := stoker.open(path, index_dir=index_dir), "jpg")
    data.build_index(jpeg=True)
    (entry,) = index_dir.glob("jpeg-seek-*") if index_dir else [index_file(cache)]
    content = in_released_layout(entry)
    entry.unlink()
    shutil.rmtree(cache)
    (cache / "indexes").mkdir(parents=True)
    entry.with_name(entry.name.removesuffix("-2")).write_bytes(content)
    path.chmod(0o444)
    assert_array_equal(crops(stoker.open(path, index_dir=index_dir), "jpg"), expected)
    assert seek_count() == 6


def test_an_index_is_never_used_for_other_bytes(tmp_path, cache, seek_count):
    """This holds even for a file that changed but kept its size and modification time."""
    path = tmp_path / "a.jpg"
    path.write_bytes(FILES[1] + bytes(len(FILES[2])))
    stoker.open(path).build_index(jpeg=True)
    stat = path.stat()
    path.write_bytes(FILES[2] + bytes(len(FILES[1])))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_array_equal(batch(stoker.open(path))[0], upright(FILES[2]))
    assert seek_count() == 0


def test_data_without_images_is_refused():
    with pytest.raises(OptionError, match="no image field"):
        numbers(3).build_index(jpeg=True)
