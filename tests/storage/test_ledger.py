"""Downloads, expanded copies and decoded blocks share one budget."""

import os

import pytest

from stoker.storage.cache import cache_limit
from stoker.storage.copies import cached_copy_path
from stoker.storage.entries import remove_entry, write_entry
from stoker.storage.ledger import cache_config, locked_ledger, mark_used
from stoker.storage.remote.chunk_cache import ChunkCache

SIZE = 200_000


def write_zeros(file):
    file.writelines([bytes(SIZE // 10)] * 10)


def create(cache, kind, name):
    if kind == "copy":
        return str(cached_copy_path(name, "1", write_zeros, 0))
    if kind == "block":
        write_entry(path := f"{cache}/decoded/{name}", write_zeros, 0)
        return path
    writer = ChunkCache(cache_config()).start_writing(name, SIZE)
    writer.write(memoryview(bytes(SIZE)))
    writer.finish()
    return writer.path


@pytest.mark.parametrize("old", ["copy", "block", "chunk"])
@pytest.mark.parametrize("new", ["copy", "block", "chunk"])
def test_each_kind_of_entry_evicts_the_others(cache, monkeypatch, old, new):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "1MB")
    paths = [create(cache, old, f"old{number}") for number in range(3)]
    for number in range(8):
        paths.append(create(cache, new, f"new{number}"))
        assert sum(path.stat().st_size for path in cache.glob("*/*")) <= 10**6
    assert os.path.exists(paths[-1]) and not all(map(os.path.exists, paths[:3]))


def test_a_failed_or_removed_block_leaves_nothing(cache):
    with pytest.raises(ZeroDivisionError):
        write_entry(f"{cache}/decoded/a", lambda file: (write_zeros(file), 1 / 0), SIZE)
    path = create(cache, "block", "b")
    with locked_ledger(cache_config().folder) as ledger:
        used = ledger.used
    for _ in range(2):
        remove_entry(path)
        mark_used(path)
    with locked_ledger(cache_config().folder) as ledger:
        assert ledger.used == used - SIZE and not os.listdir(cache / "decoded")


@pytest.mark.parametrize(
    ("name", "value"), [("LOCAL_WORLD_SIZE", "8"), ("SLURM_STEP_TASKS_PER_NODE", "8(x2),3")]
)
def test_the_default_limit_grows_with_the_ranks_on_the_machine(cache, monkeypatch, name, value):
    monkeypatch.delenv("STOKER_CACHE_SIZE", raising=False)
    assert 32 << 30 <= cache_limit() <= 200e9
    monkeypatch.setenv(name, value)
    assert cache_limit() == 256 << 30
