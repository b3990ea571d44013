"""Read buffers are freed by reference counting, without waiting for the garbage collector."""

import gc
import weakref

import numpy as np
import pytest
from cached import WORDS, write

import stoker
from stoker.storage.locate import locate


@pytest.fixture
def collector_off():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_the_buffer_of_a_read_is_freed_immediately(tmp_path, collector_off):
    files = locate([str(write(tmp_path, "txt"))])
    buffer = weakref.ref(files.read_whole(np.array([0, 0])).data)
    assert buffer() is None


@pytest.mark.parametrize("suffix", ["tar", "csv"])
def test_an_epoch_leaves_no_arrays_in_reference_cycles(tmp_path, cache, collector_off, suffix):
    with stoker.Loader(stoker.open(write(tmp_path, suffix)), 20, shuffle=True) as loader:
        list(loader)  # The first epoch imports modules, which leaves cycles of its own.
        gc.collect()
        assert sum(len(batch.ids) for batch in loader) == len(WORDS)
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            gc.collect()
            held = gc.get_referents(*gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert not [value for value in held if isinstance(value, np.ndarray)]
