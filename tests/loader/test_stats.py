"""A loader's statistics and trace, `rebuild`, `records` and `repr`."""

import json

import pytest

import stoker
from stoker.loader.profiler import Profiler
from stoker.loader.stats import Counters, Stats

from support import comparable, numbers, write_shards


@pytest.mark.parametrize(
    ("stage", "advice"),
    [
        ("read", "select_columns"),
        ("decode", "build_index"),
        ("function", "processes"),
        ("transfer", "normalize_on_device"),
    ],
)
def test_a_bottleneck_is_reported_only_if_training_waits(stage, advice):
    profiler = Profiler()
    profiler.add(dict.fromkeys(profiler.seconds, 1.0) | {stage: 7.0})
    waiting = Stats(
        Counters(10, 100, wait_seconds=3, step_seconds=1, startup_seconds=1), profiler, {}, True
    )
    assert (waiting["bottleneck"], waiting["wait_share"], waiting["samples_per_second"]) == (
        stage,
        0.75,
        20,
    )
    assert advice in waiting["advice"] and f"{stage} 70%" in str(waiting)
    assert "picture" not in Stats(Counters(wait_seconds=3), profiler, {}, False)["advice"]
    not_waiting = Stats(
        Counters(10, 100, wait_seconds=0.1, step_seconds=9, startup_seconds=5), profiler, {}, True
    )
    assert not_waiting["bottleneck"] is None


def test_counts_and_trace(tmp_path):
    data = stoker.open(write_shards(tmp_path, bad=[2])).map(lambda _: {"y": sum(range(20_000))})
    loader = stoker.Loader(data, 8, on_error="skip")
    assert loader.stats()["bottleneck"] is None
    list(loader)
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["batches"], stats["samples"], stats["left_out"]) == (3, 23, 1)
    assert all(seconds > 0 for seconds in stats["stage_seconds"].values())
    loader.stats().save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"start", "decode", "function"} <= {event["name"] for event in events}


def test_any_step_can_be_rebuilt_and_named(tmp_path):
    data = stoker.open(write_shards(tmp_path)).decode(jpg=stoker.Image(size=8, crop="random"))
    loader = stoker.Loader(data, 5, shuffle=True, rank=1, world_size=2)
    epochs = [list(loader) for _ in range(2)]
    state = loader.state_dict()
    for step, batch in enumerate(epochs[1]):
        assert comparable(loader.rebuild(step, epoch=1)) == comparable(batch)
        assert loader.records(step, epoch=1) == [
            f"{tmp_path}/train-00{int(key) // 12}.tar, key '{key}'" for key in batch["__key__"]
        ]
    assert loader.state_dict() == state and loader.stats()["batches"] == 6
    with pytest.raises(ValueError, match="no step 3"):
        loader.rebuild(3)


def test_steps_of_a_resumed_epoch_count_from_its_position():
    assert stoker.Loader(numbers(20), 4).rebuild(1, start=3).ids.tolist() == [7, 8, 9, 10]


def test_a_loader_prints_its_order_and_position():
    loader = stoker.Loader(numbers(1000), 8, shuffle=True, seed=3, rank=1, world_size=2)
    next(iter(loader))
    assert repr(loader) == (
        "Loader of 1,000 rows shuffled with seed 3, in 63 steps of 8 on rank 1 of 2, "
        "at position 16 of epoch 0"
    )
