"""Copies of a loader in child processes never repeat an epoch unnoticed."""

import copy
import multiprocessing
import pickle
import re
from itertools import islice

import pytest
import torch

import stoker

from support import numbers, picture, run_python, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, get_loader):
        self.get_loader = get_loader

    def __iter__(self):
        return (batch.ids[batch.valid].tolist() for batch in self.get_loader())


def dataloader(get_loader, count=2, **options):
    return torch.utils.data.DataLoader(
        Batches(get_loader), None, num_workers=count, multiprocessing_context="fork", **options
    )


def rows(batches):
    return [row for batch in batches for row in batch]


def state_error_of(torch_loader):
    """Returns the error's text. It stops the workers, which garbage collection does slowly."""
    batches = iter(torch_loader)
    with pytest.raises(stoker.StateError) as caught:
        list(batches)
    batches._shutdown_workers()
    return str(caught.value)


def split_epoch(epoch, count=2):
    """The rows in the order in which `count` workers deliver them."""
    parts = [
        stoker.Loader(numbers(24), 3, shuffle=True, rank=rank, world_size=count)
        for rank in range(count)
    ]
    for part in parts:
        part.set_epoch(epoch)
    return rows(batch.ids.tolist() for step in zip(*parts, strict=True) for batch in step)


@pytest.mark.parametrize("kind", ["shuffle", "map", "crop"])
def test_a_repeat_of_anything_random_is_refused(tmp_path, kind):
    data = numbers(4)
    if kind == "map":
        data = data.map(lambda row, rng: {"y": rng.random()}, random=True).select([0, 1, 2])
    if kind == "crop":
        data = stoker.open(write_tar(tmp_path / "a.tar", {"a.jpg": picture()}))
        data = data.decode(jpg=stoker.Image(size=4, crop="random"))
    loader = stoker.Loader(data, 2, shuffle=kind == "shuffle")
    loader.set_epoch(3)
    assert sorted(rows(dataloader(lambda: loader))) == list(range(len(data)))
    assert re.search(r"read epoch 3 .* set_epoch", state_error_of(dataloader(lambda: loader, 1)))


def test_an_epoch_without_randomness_may_be_read_again():
    loader = stoker.Loader(numbers(6), 3)
    torch_loader = dataloader(lambda: loader)
    assert rows(torch_loader) == rows(torch_loader) == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_follow_set_epoch(persistent):
    loader = stoker.Loader(numbers(24), 3, shuffle=True)
    torch_loader = dataloader(lambda: loader, persistent_workers=persistent)
    for epoch, steps in [(0, 8), (5, 1), (6, 8), (6, 8)]:
        loader.set_epoch(epoch)
        assert rows(islice(torch_loader, steps)) == split_epoch(epoch)[: 3 * steps]


def test_persistent_workers_move_on_by_themselves_and_follow_a_loaded_state():
    loader = stoker.Loader(numbers(24), 3, shuffle=True)
    state = loader.state_dict()
    torch_loader = dataloader(lambda: loader, persistent_workers=True)
    assert [rows(torch_loader), rows(torch_loader)] == [split_epoch(0), split_epoch(1)]
    loader.load_state_dict(state | {"position": 6})
    assert rows(torch_loader) == split_epoch(0)[6:]


def test_persistent_workers_take_the_lanes_of_a_state_from_within_an_epoch():
    data = numbers(240, block=4)
    first = stoker.Loader(data, 60, shuffle=True, lanes=3)
    delivered = next(iter(first)).ids.tolist()
    loader = stoker.Loader(data, 60, shuffle=True)
    torch_loader = dataloader(lambda: loader, persistent_workers=True)
    assert len(rows(torch_loader)) == 240
    loader.load_state_dict(first.state_dict())
    assert sorted(delivered + rows(torch_loader)) == list(range(240))


@pytest.mark.parametrize("set_in_worker", [False, True])
def test_state_dict_raises_after_workers_have_read_from_copies(set_in_worker):
    loader = stoker.Loader(numbers(24), 3)

    def get_loader():
        if set_in_worker:
            loader.set_epoch(0)
        return loader

    next(iter(dataloader(get_loader, 1)))
    with pytest.raises(stoker.StateError, match="does not know what was delivered"):
        loader.state_dict()
    loader.set_epoch(1)
    assert loader.state_dict()["epoch"] == 1


def test_a_shuffled_loader_made_in_a_worker_must_be_told_its_epoch():
    def make(epoch=None):
        loader = stoker.Loader(numbers(24), 3, shuffle=True)
        if epoch is not None:
            loader.set_epoch(epoch)
        return loader

    assert re.search(r"made in a DataLoader worker .* set_epoch", state_error_of(dataloader(make)))
    assert rows(dataloader(lambda: make(0))) == split_epoch(0)


def test_other_child_processes(monkeypatch):
    context = multiprocessing.get_context("fork")
    loader = stoker.Loader(numbers(24), 3, shuffle=True, world_size=1)

    def refused(prepare=lambda: None):
        def read():
            prepare()
            try:
                list(loader)
            except stoker.StateError:
                raise SystemExit(3) from None

        child = context.Process(target=read)
        child.start()
        child.join()
        return {0: False, 3: True}[child.exitcode]

    assert [refused(), refused(), refused(lambda: loader.set_epoch(0))] == [False, True, False]
    # The ranks of a job may all read everything.
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert not refused(lambda: monkeypatch.setenv("RANK", "1"))
    next(iter(loader))
    assert not refused()
    assert loader.state_dict()["position"] == 3


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))]
)
def test_a_copy_within_a_process_is_independent(clone):
    loader = stoker.Loader(numbers(24), 3, shuffle=True)
    cloned = clone(loader)
    assert rows(dataloader(lambda: loader, 1)) == rows(dataloader(lambda: cloned, 1))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_children(tmp_path, method):
    (tmp_path / "child.py").write_text(
        "import stoker\n"
        "def read(loader, pipe):\n"
        "    try:\n"
        "        pipe.send(len(list(loader)))\n"
        "    except stoker.StateError:\n"
        "        pipe.send('refused')\n"
    )
    code = """
        import multiprocessing, sys, child, stoker

        context = multiprocessing.get_context(sys.argv[1])
        loader = stoker.Loader(stoker.open({"x": list(range(8))}), 2, shuffle=True)
        here, there = context.Pipe()
        for epoch in (None, None, 1):
            if epoch:
                loader.set_epoch(epoch)
            process = context.Process(target=child.read, args=(loader, there))
            process.start()
            process.join()
            assert process.exitcode == 0
            print(here.recv())
    """
    assert run_python(code, method, cwd=tmp_path).split() == ["4", "refused", "4"]
