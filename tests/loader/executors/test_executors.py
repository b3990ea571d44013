"""Every executor gives the same batches as the threads executor, even if its workers crash."""

import os
import signal
import threading
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest

import stoker

from ray_cluster import ray_cluster
from support import comparable, numbers, write_shards


@pytest.fixture(scope="module", params=["processes", pytest.param("ray", marks=pytest.mark.peer)])
def executor(request):
    if request.param == "ray":
        with ray_cluster():
            yield "ray"
    else:
        yield request.param


def images(folder, bad=()):
    image = stoker.Image(size=160, crop="random", flip=0.5)
    return stoker.open(write_shards(folder, 41, 3, bad)).decode(jpg=image)


def comparable_images(batches):
    """Like `comparable`, but fast for images."""
    return [
        (
            comparable({**b, "jpg": np.asarray(b["jpg"]).tobytes()}),
            comparable(b.ids),
            comparable(b.valid),
        )
        for b in batches
    ]


def load_epochs(data, count=1, **options):
    with stoker.Loader(data, 4, shuffle=True, seed=3, threads=2, **options) as loader:
        return [batch for _ in range(count) for batch in loader]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_same_bytes_as_threads_and_batches_share_no_memory(executor, tmp_path, on_error):
    scale = 3
    data = images(tmp_path, bad=[5, 17]).map(
        lambda row, rng: {"noise": rng.random(2) * scale, "words": ["a"] * row["cls"]}, random=True
    )
    options = {"on_error": on_error, "rank": 1, "world_size": 2}
    batches = load_epochs(data, 3, executor=executor, **options)
    assert comparable_images(batches) == comparable_images(load_epochs(data, 3, **options))
    kept = comparable_images(batches[1:])
    batches[0]["jpg"][:] = 0
    assert comparable_images(batches[1:]) == kept


def test_torch_tensors_from_a_function(executor, tmp_path):
    def convert(batch):
        jpg = batch["jpg"]
        return {"jpg": jpg.float().flip(-1).mT, "half": batch["cls"].bfloat16()}

    data = images(tmp_path).with_format("torch").map(convert, batched=True)
    with stoker.Loader(data, 8, executor=executor, threads=1) as loader:
        assert comparable_images(loader) == comparable_images(stoker.Loader(data, 8))


def test_resume_break_and_stage_times(executor):
    data = numbers(3000).decode(x=lambda x: int(x) + 1)
    expected = comparable(list(stoker.Loader(data, 7, shuffle=True)))
    with stoker.Loader(data, 7, shuffle=True, executor=executor, threads=2) as loader:
        first = list(islice(loader, 5))
        state = loader.state_dict()
        assert comparable(first + list(loader)) == expected
        loader.load_state_dict(state)
        assert comparable(list(loader)) == expected[5:]
        assert min(loader.stats()["stage_seconds"][stage] for stage in ("read", "decode")) > 0


def test_worker_crashes_do_not_change_the_batches(executor, tmp_path):
    def die_once(row):
        marker = tmp_path / f"died-{row['cls']}"
        if row["cls"] in (7, 20, 33) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    data = images(tmp_path)
    assert comparable_images(
        load_epochs(data.map(die_once), executor=executor)
    ) == comparable_images(load_epochs(data.map(dict)))
    assert len(list(tmp_path.glob("died-*"))) == 3


def test_killing_workers_does_not_change_the_batches(executor, tmp_path):
    data = images(tmp_path).map(lambda row: {"pid": os.getpid()})
    batches, killed = [], set()
    with stoker.Loader(data, 4, shuffle=True, seed=3, executor=executor, threads=2) as loader:
        for step, batch in enumerate(loader):
            pid = int(batch.pop("pid")[0])
            if step in (1, 7, 10) and pid not in killed:
                with suppress(ProcessLookupError):  # Ray retires idle workers.
                    os.kill(pid, signal.SIGKILL)
                    killed.add(pid)
            batches.append(batch)
        for batch in loader:
            del batch["pid"]
            batches.append(batch)
    assert killed
    assert comparable_images(batches) == comparable_images(
        load_epochs(images(tmp_path).map(dict), 2)
    )


def test_a_batch_that_kills_every_worker_ends_the_loop_at_its_step(executor, tmp_path):
    def crash(row):
        if row["x"] == 5:
            with open(tmp_path / "attempts", "a") as file:
                file.write("x")
            os._exit(9)
        return {}

    seen = []
    with stoker.Loader(numbers(6).map(crash), 2, executor=executor, threads=1) as loader:
        with pytest.raises(stoker.StokerError, match=r"4 .* died on the step at position 4"):
            seen.extend(row for batch in loader for row in batch.ids.tolist())
        assert (seen, loader.state_dict()["position"]) == ([0, 1, 2, 3], 4)
    assert (tmp_path / "attempts").read_text() == "xxxx"


def test_errors_keep_their_class_record_and_traceback(executor):
    class CustomError(Exception):
        pass

    class UnpicklableError(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def raise_error(row):
        raise CustomError("mine") if row["x"] == 0 else UnpicklableError("this", "that")

    with pytest.raises(CustomError, match=r"(?s)mine.*given to map.*in raise_error"):
        list(stoker.Loader(numbers(1).map(raise_error), 1, executor=executor))
    with pytest.raises(stoker.StokerError, match="UnpicklableError: this and that"):
        list(stoker.Loader(numbers(2).select([1]).map(raise_error), 1, executor=executor))


def test_unpicklable_functions_and_results_raise_clear_errors(executor):
    lock = threading.Lock()
    with pytest.raises(stoker.StokerError, match=r"cannot be sent to a worker.*lock"):
        list(stoker.Loader(numbers(2).map(lambda row: {"y": lock.locked()}), 1, executor=executor))
    data = numbers(2).map(lambda row: {"y": threading.Lock()})
    with pytest.raises(TypeError, match="lock"):
        list(stoker.Loader(data, 1, executor=executor))
