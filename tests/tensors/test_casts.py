"""A cast to a tensor format's dtype keeps each value or raises, apart from rounding floats."""

import ml_dtypes
import numpy as np
import pytest
import torch

import stoker
from stoker import tensors

from support import comparable, picture, write_tar

FORMATS = pytest.mark.parametrize("format", ["torch", "jax"])


def cast(format, value, dtype=None):
    return tensors.formatter(format, {"dtype": dtype})(value, stoker.Raw(), "x")


@FORMATS
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_an_integer_is_exact_or_an_error(format, dtype):
    boundary_values = [
        2**bits + step for bits in (4, 8, 11, 16, 24, 53, 62) for step in (-32, -1, 0, 1, 2)
    ]
    for number in [*boundary_values, *(-number for number in boundary_values), -(2**63), 50257]:
        with np.errstate(over="ignore"):
            fits = float(np.array(float(number)).astype(dtype)) == number
        if fits:
            assert cast(format, np.array([0, number]), dtype).tolist() == [0, number]
        else:
            with pytest.raises(stoker.DataError, match=f"'x': {number} does not fit {dtype}"):
                cast(format, np.array([0, number]), dtype)


@FORMATS
@pytest.mark.parametrize(
    ("dtype", "rounded", "too_large"),
    [(None, 3.4028235e38, 3.5e38), ("float16", 65519.0, 65520.0), ("bfloat16", 3.39e38, 3.4e38)],
)
def test_a_float_may_round_but_not_overflow(format, dtype, rounded, too_large):
    kept = cast(format, np.array([-rounded, np.inf, np.nan, 1e-300]), dtype).tolist()
    assert kept == pytest.approx([-rounded, np.inf, np.nan, 0], rel=0.01, nan_ok=True)
    for value in (np.array([np.nan, -too_large]), too_large, [1.0, too_large]):
        with pytest.raises(stoker.DataError, match="does not fit"):
            cast(format, value, dtype)


@FORMATS
@pytest.mark.parametrize("value", [0.5, np.nan, np.inf, 1e10])
def test_a_float_is_not_truncated_to_an_integer(format, value):
    assert cast(format, np.array([-2.0]), "int32").tolist() == [-2]
    with pytest.raises(stoker.DataError, match="does not fit int32"):
        cast(format, np.array([1.0, value]), "int32")


@FORMATS
def test_tensors_from_a_function_are_checked_too(format):
    for tensor in (torch.tensor([2049]), torch.tensor([1e6], dtype=torch.bfloat16)):
        data = stoker.open({"n": [0]}).map(lambda row, tensor=tensor: {"x": tensor})
        with pytest.raises(stoker.DataError, match="does not fit float16"):
            list(stoker.Loader(data.with_format(format, dtype="float16"), 1))


def bfloat16_pair(row):
    return {"x": torch.tensor([row["n"] + 0.5, 2.0**100], dtype=torch.bfloat16)}


@FORMATS
def test_bfloat16_from_a_function(format):
    data = stoker.open({"n": [0, 1]}).map(bfloat16_pair).with_format(format)
    (batch,) = stoker.Loader(data, 2)
    assert str(batch["x"].dtype).endswith("bfloat16") and type(batch["x"]) is type(batch["n"])
    assert batch["x"].tolist() == [[0.5, 2.0**100], [1.5, 2.0**100]]


def test_bfloat16_through_the_views():
    data = stoker.open({"n": [0, 1]}).map(bfloat16_pair)
    values = [0.5, 2.0**100, 1.5, 2.0**100]
    assert comparable(data.pack("x", 4)[0]["x"]) == ("float32", (4,), values)
    assert data.stack("m", ["n", "x"])[1]["m"].tolist() == [1, *values[2:]]
    firsts = data.map(lambda row: {"x": row["x"][0]})
    assert next(iter(stoker.Loader(firsts.bucket("x"), 2))).ids.tolist() == [1, 0]
    floats = stoker.open({"x": [0.5]})
    bfloat16s, float16s = (floats.decode(x=stoker.Value(name)) for name in ("bfloat16", "float16"))
    assert comparable(stoker.blend([bfloat16s, float16s])["x"]) == ("float32", (2,), [0.5, 0.5])
    kept = bfloat16s.with_format("torch", keep_dtypes=True)
    assert kept["x"].dtype == kept[0]["x"].dtype == torch.bfloat16
    assert bfloat16s.with_format("jax")["x"].dtype == ml_dtypes.bfloat16


def test_a_bfloat16_image_from_a_function_gets_the_channel_order_of_the_format(tmp_path):
    data = stoker.open(write_tar(tmp_path / "x.tar", {"a.jpg": picture()}))
    as_bfloat16 = data.with_format("torch").map(lambda row: {"jpg": row["jpg"].bfloat16()})
    for format in ("numpy", "jax"):
        pixels = as_bfloat16.with_format(format)[0]["jpg"]
        assert pixels.dtype == ml_dtypes.bfloat16 and pixels.tolist() == data[0]["jpg"].tolist()


def test_a_bug_in_a_formatter_is_not_a_bad_sample(monkeypatch):
    data = stoker.open({"n": [0, 1]}).with_format("torch").map(dict).with_format("numpy")
    monkeypatch.setattr(torch, "from_numpy", lambda: None)
    with pytest.raises(TypeError, match="positional argument"):
        list(stoker.Loader(data, 2, on_error="skip"))
