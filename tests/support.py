"""Helpers that write test data and compare a loader's output."""

import functools
import importlib
import io
import os
import subprocess
import sys
import sysconfig
import tarfile
import textwrap
import zlib
from itertools import accumulate, islice, pairwise
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import stoker
from stoker.extend import Source
from stoker.order.lanes import Blocks

TF_PYTHON = os.environ.get("STOKER_TF_PYTHON", Path(__file__).parents[1] / ".venv-tf/bin/python")
# Whether some libraries of the tests may have no build for this Python.
MAY_LACK_BUILDS = sys.version_info >= (3, 15) or bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def write_tar(path, members, format=tarfile.PAX_FORMAT, mode="w"):
    """Writes a tar file. `members` maps names to bytes, as a dict or as pairs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def picture(seed=0, size=(48, 32), format="JPEG", **options):
    """Returns a smooth random image as the bytes of a file. `size` is (width, height)."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(coarse).resize(size).save(file, format, **options)
    return file.getvalue()


def write_shards(folder, count=24, shards=2, bad=()):
    """Writes shards with the fields `jpg` and `cls`, and returns a pattern that matches them.

    A sample's class is its row number. The JPEGs of the rows in `bad` are truncated.
    """
    for shard, rows in enumerate(np.array_split(np.arange(count), shards)):
        members = {}
        for row in rows.tolist():
            image = picture(row, (48 + row % 7, 32 + row % 5))
            members[f"{row:05}.jpg"] = image[:-200] if row in bad else image
            members[f"{row:05}.cls"] = b"%d" % row
        write_tar(folder / f"train-{shard:03}.tar", members)
    return str(folder / "train-*.tar")


def write_noise(folder, shards, count, size=100_000):
    """Writes shards of `count` samples, whose field `bin` holds about `size` random bytes."""
    rng = np.random.default_rng(0)
    for shard in range(shards):
        members = {f"{shard}-{row}.bin": rng.bytes(size + row) for row in range(count)}
        write_tar(folder / f"noise-{shard:03}.tar", members)
    return folder


def checksums(batches):
    """Returns the row number and the CRC of each sample in batches of `write_noise` data."""
    return [
        (row, zlib.crc32(value))
        for batch in batches
        for row, value in zip(batch.ids.tolist(), batch["bin"], strict=True)
    ]


class Numbers(Source):
    """Row i is {"x": i}. Rows in `bad` are rejected; `block` sets the rows per block."""

    def __init__(self, count, bad=(), block=None):
        self.count, self.bad, self.block = count, list(bad), block
        self.features = {"x": stoker.Value("int64")}

    def __len__(self):
        return self.count

    def read(self, rows, fields, reading):
        for index in np.flatnonzero(np.isin(rows, self.bad)).tolist():
            reading.reject(index, "it is bad", "x")
        return {name: rows.copy() for name in fields}

    def blocks(self, fields):
        if self.block is None:
            return None
        starts = np.append(np.arange(0, self.count, self.block), self.count)
        return Blocks(starts, 1 << 26, len(starts) << 30)


def numbers(count, **options):
    return stoker.open(Numbers(count, **options))


def ranks(data, batch_size, world_size, **options):
    """Returns one loader for each rank."""
    return [
        stoker.Loader(data, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def steps_of(loaders, count=None):
    """Returns the sorted valid samples of all ranks in each step. Their steps must be equal."""
    epochs = [list(islice(loader, count)) for loader in loaders]
    return [
        sorted(
            (int(batch.ids[i]), *(np.asarray(column[i]).tolist() for column in batch.values()))
            for batch in batches
            for i in np.flatnonzero(batch.valid)
        )
        for batches in zip(*epochs, strict=True)
    ]


def sequence_of(data, epoch=0, **options):
    """Returns an epoch's samples in order, in the form that `steps_of` gives them."""
    loader = stoker.Loader(data, len(data), threads=1, **options)
    loader.set_epoch(epoch)
    (batch,) = loader
    columns = ([np.asarray(value).tolist() for value in column] for column in batch.values())
    return list(zip(batch.ids.tolist(), *columns, strict=True))


def cut_into(sequence, steps):
    """Cuts a whole sequence into sorted steps of the same sizes as `steps`."""
    bounds = [*accumulate(map(len, steps[:-1]), initial=0), len(sequence)]
    return [sorted(sequence[start:stop]) for start, stop in pairwise(bounds)]


def comparable(value):
    """Converts a batch or a row to nested Python values and dtypes that `==` can compare."""
    if isinstance(value, stoker.Batch):
        return comparable(dict(value)), value.ids.tolist(), value.valid.tolist()
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if hasattr(value, "dtype"):
        return str(value.dtype), tuple(value.shape), value.tolist()
    return value


def optional(name):
    """Imports a library. On a Python for which it may have no build, its absence skips the test."""
    if MAY_LACK_BUILDS:
        return pytest.importorskip(name, reason="it has no build for this Python")
    return importlib.import_module(name)


def run_python(code, *arguments, python=sys.executable, **options):
    """Runs a script, asserts that it succeeds, and returns its standard output."""
    command = [python, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def extend_shutdown_timeout():
    """Makes `close` wait longer for threads, which can be slow to end on a busy machine."""
    from stoker import runtime

    assert runtime.SHUTDOWN_TIMEOUT_SECONDS
    runtime.SHUTDOWN_TIMEOUT_SECONDS = 60


def in_own_process(test):
    """Runs a test in a new process, so that it can count threads, child processes or file
    descriptors without seeing those of earlier tests."""

    @functools.wraps(test)
    def run():
        code = """
            import runpy, sys, support
            support.extend_shutdown_timeout()
            # Free-threaded Python 3.14 collects a running function's globals unless it has a name.
            test = runpy.run_path(sys.argv[1])[sys.argv[2]].__wrapped__
            test()
        """
        run_python(code, test.__code__.co_filename, test.__name__, cwd=Path(__file__).parent)

    return run


def values_of(data):
    """Returns every column of a dataset as a list of plain Python values."""

    def convert(value):
        if isinstance(value, dict):
            return {name: convert(item) for name, item in value.items()}
        if isinstance(value, list):
            return [convert(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    rows = [convert(row) for row in data]
    return {name: [row[name] for row in rows] for name in data.features}
