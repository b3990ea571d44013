"""Whole vision recipes give the same bytes on every executor, and resume exactly."""

import zlib
from itertools import islice

import pytest

import stoker
from stoker import augment

from ray_cluster import ray_cluster
from support import write_shards

COMMON = {"crop": "random", "flip": 0.5, "interpolation": "bicubic", "mean": 0.45, "std": 0.25}


def deit(data):
    operations = [augment.RandAugment(count=2, magnitude=9, std=0.5), augment.Erase(p=0.25)]
    data = data.decode(jpg=stoker.Image(size=64, augment=operations, **COMMON))
    return data.mixup("jpg", "cls", alpha=0.8, cutmix=1.0, smoothing=0.1, num_classes=41)


def dino(data):
    operations = [
        augment.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
        augment.Grayscale(p=0.2),
        augment.GaussianBlur(sigma=(0.1, 2), p=0.5),
        augment.Solarize(p=0.2),
    ]
    large = stoker.Image(size=64, augment=operations, **COMMON)
    shuffle = augment.Function(lambda image, rng: image[:, :, rng.permutation(3)], random=True)
    small = stoker.Image(size=24, augment=[shuffle, *operations], **COMMON)
    return data.decode(jpg=stoker.Views([large, large, small, small]))


@pytest.fixture(scope="module", params=["processes", pytest.param("ray", marks=pytest.mark.peer)])
def executor(request):
    if request.param == "ray":
        with ray_cluster():
            yield "ray"
    else:
        yield request.param


def checksums(batches):
    """Returns each batch's rows, and the CRC of its labels and of each image or view."""
    return [
        (batch.ids.tolist(), [zlib.crc32(part) for part in (*batch["jpg"], batch["cls"])])
        for batch in batches
    ]


@pytest.mark.parametrize("recipe", [deit, dino])
def test_a_run_resumes_on_another_executor_with_the_same_bytes(tmp_path, recipe, executor):
    data = recipe(stoker.open(write_shards(tmp_path, 41, 3, bad=[7])))
    options = {"shuffle": True, "seed": 3, "last": "pad", "on_error": "replace"}
    with stoker.Loader(data, 6, threads=1, **options) as loader:
        first_epoch, second_epoch = checksums(loader), checksums(loader)
    with stoker.Loader(data, 6, threads=3, **options) as loader:
        start = checksums(islice(loader, 3))
        state = loader.state_dict()
    with stoker.Loader(data, 6, executor=executor, **options) as loader:
        loader.load_state_dict(state)
        assert start + checksums(loader) == first_epoch
        assert checksums(loader) == second_epoch != first_epoch
