import jax
import numpy as np
import pytest

import stoker

from support import plain


def test_stored_dtypes_are_kept_as_far_as_jax_does():
    data = stoker.open({"a": np.ones(1, np.uint8), "b": [2], "c": [0.5], "s": ["x"]})
    batch = data.with_format("jax", device="cpu")[:]
    assert isinstance(batch["a"], jax.Array)
    assert plain(batch) == {
        "a": ("uint8", (1,), [1]),
        "b": ("int32", (1,), [2]),
        "c": ("float32", (1,), [0.5]),
        "s": ["x"],
    }
    assert data.with_format("jax", dtype=jax.numpy.bfloat16)["c"].dtype == jax.numpy.bfloat16


@pytest.mark.parametrize("options", [{}, {"dtype": "int64"}])
def test_integers_never_wrap_round(options):
    with pytest.raises(stoker.DataError, match=r"does not fit int32.*jax_enable_x64"):
        stoker.open({"x": [2**40]}).with_format("jax", **options)[0]


@pytest.mark.parametrize("options", [{"dtype": "half float"}, {"device": "cpu:99"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(stoker.errors.OptionError, match=f"{next(iter(options))}="):
        stoker.open({"x": [1]}).with_format("jax", **options)[0]
