"""The torch format: dtypes, memory layouts, nested values and options."""

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
import torch

import stoker
from stoker import tensors

from support import comparable


def formatted(value, **options):
    return tensors.formatter("torch", options)(value, stoker.Raw(), "x")


@pytest.mark.parametrize(
    ("stored", "default"),
    [
        *((f"{sign}int{bits}", "int64") for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *((f"float{bits}", "float32") for bits in (16, 32, 64)),
        ("bool", "bool"),
    ],
)
def test_dtypes(stored, default):
    data = stoker.open({"x": np.ones((40, 2), stored)})
    for options, expected in [
        ({}, default),
        ({"keep_dtypes": True}, stored),
        ({"dtype": torch.bfloat16}, "bfloat16"),
        ({"dtype": "int16"}, "int16"),
    ]:
        view = data.with_format("torch", **options)
        values = [view[0]["x"], view["x"], *(batch["x"] for batch in stoker.Loader(view, 4))]
        assert {value.dtype for value in values} == {getattr(torch, expected)}
        assert all(value.flatten().tolist() == [1] * value.numel() for value in values)


def test_integer_overflow_is_an_error():
    data = stoker.open({"x": np.array([1, 2**63], np.uint64)})
    with pytest.raises(
        stoker.DataError, match=r"'x': 9223372036854775808 does not fit int64.*keep"
    ):
        data.with_format("torch")[:]
    assert data.with_format("torch", keep_dtypes=True)["x"].tolist() == [1, 2**63]
    with pytest.raises(stoker.DataError, match="300 does not fit uint8"):
        formatted(np.array([300]), dtype=torch.uint8)


def test_no_copy_where_none_is_needed():
    array = np.arange(6).reshape(2, 3)
    assert formatted(array).data_ptr() == array.ctypes.data
    array.flags.writeable = False
    assert formatted(array).data_ptr() != array.ctypes.data


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4)[::-1],
        np.arange(1)[::-1],
        np.arange(3).reshape(1, 3)[::-1],
        np.arange(4, dtype=">i8"),
        np.arange(6).reshape(2, 3).T,
        np.zeros(17, np.uint8)[1:].view(np.int64),
        np.empty((0, 3), np.int64)[::-1],
    ],
)
def test_reversed_unaligned_and_byte_swapped_arrays(array):
    assert comparable(formatted(array, keep_dtypes=True)) == (
        "torch.int64",
        array.shape,
        array.tolist(),
    )


def test_bfloat16_arrays():
    array = np.array([1.5], ml_dtypes.bfloat16)
    assert comparable(formatted(array)) == ("torch.float32", (1,), [1.5])
    assert comparable(formatted(array, keep_dtypes=True)) == ("torch.bfloat16", (1,), [1.5])


def test_lists_are_stacked_only_if_shapes_and_dtypes_match():
    one, two = np.ones(1, np.int8), np.ones(2, np.int8)
    result = formatted({"a": [two, two], "b": [one, two], "c": [one, one * 1.0], "d": [1, None]})
    assert result["a"].shape == (2, 2)
    assert [type(result[name]) for name in "bcd"] == [list] * 3
    assert formatted(np.array(["a", "b"])) == ["a", "b"]
    assert formatted([b"a", "b", None]) == [b"a", "b", None]
    assert formatted([]) == []
    assert formatted(np.complex64(1j)).dtype == torch.complex64


def test_images_are_channels_first_and_unscaled():
    assert comparable(formatted(PIL.Image.new("L", (2, 1), 7))) == (
        "torch.uint8",
        (1, 1, 2),
        [[[7, 7]]],
    )
    assert formatted(PIL.Image.new("RGB", (5, 4))).shape == (3, 4, 5)


def test_options_apply_to_every_tensor():
    result = formatted([np.ones(2), np.ones(1, bool), np.datetime64(0, "s")], device="meta")
    assert {tensor.device.type for tensor in result} == {"meta"}
    assert formatted(np.ones(1), requires_grad=True).requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_dtype": True}, "Did you mean 'keep_dtypes'"),
        ({"dtype": "real"}, "not a torch dtype"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"dtype": torch.int8, "keep_dtypes": True}, "not both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(stoker.StokerError, match=message):
        stoker.open({"x": [1]}).with_format("torch", **options)
