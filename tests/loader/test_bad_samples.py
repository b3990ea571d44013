"""What `on_error` does with bad samples, and which errors are never treated as bad samples."""

from urllib.error import HTTPError, URLError

import numpy as np
import pytest
import requests
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker

from support import comparable, numbers, ranks, write_shards


@given(
    st.integers(2, 60),
    st.integers(1, 8),
    st.integers(1, 4),
    st.sampled_from(["skip", "replace"]),
    st.sampled_from(["short", "pad"]),
    st.sampled_from([None, 5]),
    st.data(),
)
def test_each_good_row_appears_once_and_ranks_take_equal_steps(
    count, size, world, on_error, last, block, draw
):
    bad = draw.draw(st.sets(st.integers(0, count - 1), max_size=count - 1))
    options = {"shuffle": True, "last": last, "lanes": 2}
    data = numbers(count, bad=bad, block=block)
    epochs = [list(loader) for loader in ranks(data, size, world, on_error=on_error, **options)]
    clean = [list(loader) for loader in ranks(numbers(count, block=block), size, world, **options)]
    for epoch, clean_epoch in zip(epochs, clean, strict=True):
        for batch, clean_batch in zip(epoch, clean_epoch, strict=True):
            good = [row for row in clean_batch.ids[clean_batch.valid] if row not in bad]
            assert batch["x"][batch.valid].tolist() == good
            assert batch["x"].tolist() == batch.ids.tolist() and not bad & set(batch.ids)
            assert (
                len(batch.ids) == len(clean_batch.ids) if on_error == "replace" else len(batch.ids)
            )
    again = ranks(data, size, world, on_error=on_error, threads=1, prefetch=0, **options)
    assert comparable(epochs) == comparable([list(loader) for loader in again])


def test_raise_names_the_sample_at_its_own_step_and_keeps_the_position(tmp_path):
    loader = stoker.Loader(stoker.open(write_shards(tmp_path, bad=[17])), 2)
    seen = []
    for _ in range(2):
        with pytest.raises(stoker.DataError, match=r"train-001.tar, key '00017', field 'jpg'"):
            for batch in loader:
                seen += batch["cls"].tolist()
    assert seen == list(range(16)) and loader.state_dict()["position"] == 16


@pytest.mark.parametrize(("on_error", "size"), [("skip", 7), ("replace", 8)])
def test_images_stay_stacked_and_the_log_names_what_was_left_out(tmp_path, caplog, on_error, size):
    data = stoker.open(write_shards(tmp_path, count=8, bad=[3])).decode(jpg=stoker.Image(size=8))
    (batch,) = stoker.Loader(data, 8, on_error=on_error)
    assert batch["jpg"].shape == (size, 8, 8, 3) and batch.valid.sum() == 7
    assert np.array_equal(batch["jpg"], data[batch.ids]["jpg"])
    assert ["key '00003'" in message for message in caplog.messages] == [True]


def test_max_errors_counts_each_bad_sample_once():
    data = numbers(20, bad=[1, 5, 9])
    loader = stoker.Loader(data, 4, on_error="skip", max_errors=3)
    assert [sum(len(batch.ids) for batch in loader) for _ in range(3)] == [17] * 3
    with pytest.raises(stoker.DataError, match=r"max_errors=2.*row 9"):
        list(stoker.Loader(data, 4, on_error="skip", max_errors=2))


def test_data_with_no_good_sample_is_an_error():
    with pytest.raises(stoker.DataError, match="No good sample"):
        list(stoker.Loader(numbers(5, bad=range(5)), 2, on_error="skip"))


def test_a_function_that_fails_on_one_sample():
    data = numbers(6).map(lambda row: {"y": 1 / (int(row["x"]) - 4)})
    with pytest.raises(ZeroDivisionError) as caught:
        list(stoker.Loader(data, 6))
    assert "row 4" in caught.value.__notes__[0]
    (batch,) = stoker.Loader(data, 6, on_error="skip")
    assert batch["y"].tolist() == [1 / -4, 1 / -3, 1 / -2, -1, 1]
    assert [b.valid.sum() for b in stoker.Loader(data, 1, on_error="skip")] == [1, 1, 1, 1, 0, 1]


def test_a_batched_function_sees_the_batch_after_skipping_or_replacing():
    data = numbers(6, bad=[2]).map(lambda b: {"n": [len(b["x"])] * len(b["x"])}, batched=True)
    assert next(iter(stoker.Loader(data, 6, on_error="replace")))["n"].tolist() == [6] * 6
    assert next(iter(stoker.Loader(data, 6, on_error="skip")))["n"].tolist() == [5] * 5


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_bug_in_a_decoder_is_never_skipped(executor):
    class BuggyFeature(stoker.Raw):
        def decode(self, column, context):
            raise TypeError("an unexpected keyword")

    data = stoker.open({"x": [b"a", b"b"]}).decode(x=BuggyFeature())
    with stoker.Loader(data, 1, on_error="skip", executor=executor, threads=1) as loader:
        with pytest.raises(TypeError, match="an unexpected keyword") as caught:
            list(loader)
        assert not isinstance(caught.value, stoker.StokerError) and not loader.stats()["left_out"]


def test_failures_of_storage_are_never_skipped(tmp_path):
    data = stoker.open(write_shards(tmp_path))
    (tmp_path / "train-001.tar").unlink()
    with pytest.raises(stoker.StorageError, match=r"train-001.tar cannot be read"):
        list(stoker.Loader(data, 4, on_error="skip"))
    data = numbers(4).map(lambda _: {"y": (tmp_path / "absent").read_text()})
    with pytest.raises(FileNotFoundError):
        list(stoker.Loader(data, 4, on_error="skip"))


@pytest.mark.parametrize(
    "error",
    [
        *(kind("not now") for kind in (ConnectionError, TimeoutError, ModuleNotFoundError)),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        URLError(ConnectionRefusedError(111, "refused")),
        requests.ConnectionError("refused"),
        requests.ReadTimeout("slow"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_network_import_and_memory_errors_in_a_function_are_never_skipped(error):
    def fetch(row):
        if row["x"] == 2:
            raise error
        return {}

    with pytest.raises(type(error)):
        list(stoker.Loader(numbers(4).map(fetch), 4, on_error="skip"))


def test_an_http_404_in_a_function_is_a_bad_sample():
    def fetch(row):
        if row["x"] == 2:
            raise HTTPError("link", 404, "Not Found", {}, None)
        return {}

    (batch,) = stoker.Loader(numbers(4).map(fetch), 4, on_error="skip")
    assert batch.ids.tolist() == [0, 1, 3]
