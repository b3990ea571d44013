"""Ray Data and Ray Train, on a local cluster."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import stoker

from ray_cluster import ray_cluster
from support import comparable, numbers, write_shards

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def read():
    with ray_cluster(cpus=4) as ray:
        from stoker.compat.ray import read

        ray.data.DataContext.get_current().execution_options.preserve_order = True
        yield read


def test_gives_the_samples_of_a_loader(read, tmp_path):
    data = stoker.open(write_shards(tmp_path, 23, 3, bad=[4, 5]))
    data = data.decode(jpg=stoker.Image(size=16, crop="random"))
    options = {"batch_size": 4, "shuffle": True, "seed": 5, "on_error": "replace"}
    loader = stoker.Loader(data, **options)
    loader.set_epoch(2)
    expected = [
        (batch["__key__"][i], batch["cls"][i], comparable(batch["jpg"][i]))
        for batch in loader
        for i in np.flatnonzero(batch.valid)
    ]
    rows = read(data, epoch=2, override_num_blocks=4, **options).take_all()
    assert [(row["__key__"], row["cls"], comparable(row["jpg"])) for row in rows] == expected
    assert len(rows) == 21


def test_ragged_nested_and_null_fields(read):
    def extend(row):
        x = int(row["x"])
        return {"run": np.arange(x + 1), "pair": {"a": x, "b": "t"}, "odd": x if x % 2 else None}

    source = read(numbers(7).map(extend), batch_size=3, override_num_blocks=2)
    assert source.count() == 7
    actual = [(list(row["run"]), row["pair"], row["odd"]) for row in source.take_all()]
    assert actual == [([*range(x + 1)], {"a": x, "b": "t"}, x if x % 2 else None) for x in range(7)]


def test_the_ray_train_example_resumes_on_fewer_workers(read, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_train.py"))
    shards = write_shards(tmp_path, 24, 3)
    options = [shards, str(tmp_path / "runs"), "--batch-size=2", "--save-every=4"]
    first = example["main"]([*options, "--workers=2", "--epochs=1"])
    second = example["main"]([*options, "--workers=1", "--epochs=2", "--executor=ray"])
    assert (first.metrics["samples"], second.metrics["samples"]) == (24, 48)
