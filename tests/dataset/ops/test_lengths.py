"""Row lengths that are cached under a user's key."""

import numpy as np
import pytest

import stoker
from stoker.errors import OptionError

pytestmark = pytest.mark.usefixtures("cache")

ROWS = 1000


def tokenized(length_of, dtype="int32", token=1):
    rows = stoker.open({"n": list(range(ROWS))})
    return rows.map(lambda row: {"t": np.full(length_of(row["n"]), token, dtype)})


PLANS = {
    "pack": lambda data: data.pack("t", 8, overlong="drop", key="v1"),
    "bucket": lambda data: data.bucket("t", key="v1"),
    "blend": lambda data: stoker.blend([data, data]).pack("t", 8, overlong="drop", key="v1"),
}


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda n: 2, lambda n: 2 + (n > 900)),
        (lambda n: 0 if n == 777 else 2, lambda n: 2),
        (lambda n: 99 if n == 777 else 2, lambda n: 2),
    ],
    ids=["many", "empty", "dropped"],
)
def test_a_stale_key_is_noticed_before_any_batch(plan, before, after):
    assert len(plan(tokenized(before))) == len(plan(tokenized(before)))
    with pytest.raises(OptionError, match=r"under key='v1'.*a new key"):
        plan(tokenized(after))


def test_checking_a_key_measures_only_a_sample_of_rows():
    calls = []
    data = tokenized(lambda n: calls.append(n) or n % 3)
    data.pack("t", 8, key="v1")
    calls.clear()
    data.pack("t", 8, key="v1")
    assert len(calls) <= 97  # At most 48 spaced rows, 48 empty rows and the longest row.


def test_rows_outside_the_sample_are_checked_when_read():
    PLANS["pack"](tokenized(lambda n: 2, "uint8"))
    for data, message in [
        (tokenized(lambda n: 2 + (n == 777), "uint8"), "not as long"),
        (tokenized(lambda n: 2, "int32", 300), "does not fit uint8"),
    ]:
        packs = PLANS["pack"](data)
        with pytest.raises(OptionError, match=message):
            list(stoker.Loader(packs, 100, on_error="skip"))


def test_a_source_without_the_packed_field_is_an_error():
    sources = [stoker.open({name: [[1, 2], [3]]}) for name in ("tokens", "input_ids")]
    with pytest.raises(OptionError, match=r"Dataset 1 of the blend has no values.*rename_columns"):
        stoker.blend(sources).pack("tokens", 4)


def test_a_float_dtype_is_widened_if_the_pad_would_overflow_it():
    data = tokenized(lambda n: 1, "float16").select([0])
    assert data.pack("t", 2, pad=-1e9)[0]["t"].tolist() == [1, -1e9]
    assert data.pack("t", 2, pad=-np.inf)[0]["t"].dtype == np.float16
