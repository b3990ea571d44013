"""Copying batches to a device, and choosing the GPU. Tests without the `gpu` mark use fakes."""

import threading
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

import stoker

from support import comparable, numbers, picture, write_shards, write_tar

NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return stoker.open(write_shards(tmp_path_factory.mktemp("shards"))).with_format("torch")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"size": 16, "crop": "random", "flip": 0.5, **NORMALIZATION},
        {"size": 16, "dtype": "float16", "return_crop": True, **NORMALIZATION},
        {"mode": "L", "dtype": "float32"},
    ],
)
def test_normalising_on_the_device_gives_the_same_numbers(data, device, options):
    data = data.decode(jpg=stoker.Image(**options))
    batches = list(stoker.Loader(data, 5, device=device, normalize_on_device=True))
    assert batches[0]["cls"].device.type == device
    assert comparable(batches) == comparable(list(stoker.Loader(data, 5)))


def test_a_missing_image_stays_none(tmp_path):
    data = stoker.open(write_tar(tmp_path / "x.tar", {"a.jpg": picture(), "b.cls": b"1"}))
    data = data.decode(jpg=stoker.Image(**NORMALIZATION)).with_format("torch")
    (batch,) = stoker.Loader(data, 2, normalize_on_device=True)
    assert comparable(batch["jpg"]) == comparable([data[0]["jpg"], None])


def test_normalize_on_device_is_refused_where_it_would_change_values(data):
    floats = data.decode(jpg=stoker.Image(**NORMALIZATION))
    mixed = stoker.blend([floats, data.decode(jpg=stoker.Image(dtype="float32"))])
    for unsupported in (data, floats.map(lambda row: row), mixed, floats.with_format("numpy")):
        with pytest.raises(ValueError, match="normalize_on_device needs"):
            stoker.Loader(unsupported, 2, normalize_on_device=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_a_clear_error(data):
    with pytest.raises(ValueError, match="finds no GPU"):
        list(stoker.Loader(data, 2, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_memory_is_not_reused_while_a_slow_trainer_still_needs_it(data, executor, own_stream):
    """The trainer's stream runs far behind the loop, which drops each batch immediately."""
    data = data.select([row % 24 for row in range(960)])
    data = data.decode(jpg=stoker.Image(size=224, crop="random"))
    expected = [int(batch["jpg"].sum()) for batch in stoker.Loader(data, 16)]
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in stoker.Loader(data, 16, device="cuda", threads=4, executor=executor):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["jpg"].sum())
        assert [int(total) for total in sums] == expected


@pytest.mark.gpu
def test_images_are_decoded_into_pinned_memory_on_a_side_stream(data):
    def observe(batch):
        on_side_stream = torch.cuda.current_stream() != torch.cuda.default_stream()
        return {"seen": [[batch["jpg"].is_pinned(), on_side_stream]] * len(batch["cls"])}

    data = data.decode(jpg=stoker.Image(size=8)).map(observe, batched=True)
    assert all(batch["seen"].all() for batch in stoker.Loader(data, 8, device="cuda"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax_batches_go_to_the_device(device):
    (batch,) = stoker.Loader(numbers(4).with_format("jax"), 4, device=device)
    assert batch["x"].device.platform == device and batch["x"].tolist() == [0, 1, 2, 3]


def test_a_failed_device_raises_instead_of_hanging(data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", Mock(side_effect=RuntimeError("device lost")))
    with pytest.raises(RuntimeError, match="device lost"):
        list(stoker.Loader(data, 2))


@pytest.fixture
def fake_cuda(monkeypatch):
    """Fakes CUDA, where each thread has its own current device. The trainer's is GPU 3."""
    current = threading.local()
    fakes = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "current_device": lambda: getattr(current, "index", 0),
        "set_device": lambda index: setattr(current, "index", index),
        "Stream": lambda device, priority: Mock(device=device),
        "stream": lambda stream: nullcontext(),
        "Event": Mock(),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    torch.cuda.set_device(3)


@pytest.mark.parametrize("format", ["numpy", "torch", "jax"])
def test_a_function_finds_the_trainers_gpu_in_any_format(fake_cuda, format):
    data = numbers(4).map(lambda row: {"gpu": torch.cuda.current_device()}).with_format(format)
    assert next(iter(stoker.Loader(data, 4)))["gpu"].tolist() == [3] * 4


@pytest.mark.parametrize(("format", "gpu"), [("numpy", 3), ("torch", 3), ("jax", 5)])
def test_nvjpeg_runs_on_the_trainers_gpu_in_any_format(fake_cuda, data, monkeypatch, format, gpu):
    import jax

    def decode(*arguments):
        raise MemoryError(f"on GPU {torch.cuda.current_device()}")

    monkeypatch.setattr("stoker.features.image.gpu.decode", decode)
    monkeypatch.setattr(jax, "local_devices", lambda: [Mock(platform="gpu", local_hardware_id=5)])
    data = data.decode(jpg=stoker.Image(size=8, decoder="nvjpeg")).with_format(format)
    with pytest.raises(MemoryError, match=f"on GPU {gpu}"):
        next(iter(stoker.Loader(data, 2)))


def test_gpu_decoding_is_refused_in_workers_that_have_no_gpu(data):
    data = data.decode(jpg=stoker.Image(size=8, decoder="nvjpeg"))
    with pytest.raises(ValueError, match="needs this rank's GPU"):
        stoker.Loader(data, 2, executor="processes")
    assert len(stoker.Loader(data.select_columns("cls"), 2, executor="processes")) == 12
