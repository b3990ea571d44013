"""The loader's stream, against fakes of torch's CUDA calls."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stoker


@pytest.fixture
def calls(monkeypatch):
    calls, pinned = [], []

    class Event:
        def __init__(self, blocking):
            assert blocking

        def record(self, stream):
            pass

        def synchronize(self):
            calls.append(("wait", sum(source() is not None for source in pinned)))

    def pin_memory(tensor):
        pinned.append(weakref.ref(copy := tensor.clone()))
        return copy

    def to(tensor, device, non_blocking=False):
        calls.append(("copy", non_blocking, any(source() is tensor for source in pinned)))
        return tensor.clone()

    fakes = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "set_device": lambda index: None,
        "stream": nullcontext,
        "Stream": lambda device, priority: SimpleNamespace(device=torch.device("cuda:0")),
        "Event": Event,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", to)
    yield calls
    assert all(source() is None for source in pinned)


def test_a_batch_waits_once_and_its_sources_live_until_then(calls):
    data = stoker.open({name: np.arange(4) for name in "abc"}).with_format("torch")
    with stoker.Loader(data, 4, device="cuda", threads=1) as loader:
        assert loader.rebuild(0)["b"].tolist() == [0, 1, 2, 3]
    assert calls == [("copy", True, True)] * 3 + [("wait", 3)]


def test_a_copy_outside_a_loader_is_synchronous(calls):
    stoker.open({"a": [1]}).with_format("torch", device="cuda")[0]
    assert calls == [("copy", False, False)]
