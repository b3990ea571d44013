"""Which data a saved state accepts, and which states are refused."""

import os
import shutil

import pytest

import stoker

from support import numbers, write_shards, write_tar


def load(state, data):
    loader = stoker.Loader(data, 2)
    loader.load_state_dict(state)
    return loader


def state_of(data):
    loader = stoker.Loader(data, 2, shuffle=True)
    next(iter(loader))
    return loader.state_dict()


def test_a_state_survives_moved_files_and_changed_decoding(tmp_path):
    state = state_of(stoker.open(write_shards(tmp_path / "a")))
    shutil.move(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b" / "train-000.tar", (0, 0))
    data = stoker.open(tmp_path / "b").decode(jpg=stoker.Raw()).map(lambda _: {"y": 1})
    assert load(state, data.select_columns("y")).state_dict() == state


def test_other_data_is_refused(tmp_path):
    a, b = (write_tar(tmp_path / f"{name}.tar", {f"{name}.txt": b"x"}) for name in "ab")
    pairs = [
        (stoker.open([a, b]), stoker.open([b, a])),
        (numbers(10), numbers(11)),
        (numbers(10).select([1, 2, 5]), numbers(10).select([1, 2, 6])),
        (
            numbers(10).filter(lambda row: row["x"] < 5),
            numbers(10).filter(lambda row: row["x"] > 4),
        ),
    ]
    for saved, other in pairs:
        with pytest.raises(stoker.StateError, match="other data"):
            load(state_of(saved), other)


def test_equivalent_selections_have_the_same_identity():
    data = numbers(10)
    spellings = range(2, 8, 2), [2, 4, 6], slice(2, 7, 2), [-8, -6, -4]
    assert len({state_of(data.select(rows))["identity"] for rows in spellings}) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "Upgrade"),
        ({"algorithm": 3}, "Upgrade"),
        ({"position": -1}, "damaged"),
        ({"position": 11}, "damaged"),
        ({"epoch": "1"}, "damaged"),
        ({"seed": None}, "damaged"),
        ({"identity": None}, "damaged"),
        ({"identity": "{"}, "damaged"),
        ({"identity": "[]"}, "damaged"),
        ({"identity": "{}"}, "damaged"),
    ],
)
def test_bad_states_are_refused(change, message):
    with pytest.raises(stoker.StateError, match=message):
        load(state_of(numbers(10)) | change, numbers(10))
    with pytest.raises(stoker.StateError, match="not a loader's state"):
        load({}, numbers(10))


def test_every_state_has_the_keys_of_the_first_release():
    """torch.distributed.checkpoint loads a checkpoint into the keys of a fresh state."""
    types = dict.fromkeys(
        ["format", "algorithm", "seed", "lanes", "epoch", "position", "rows"], int
    )
    blend = stoker.blend({"a": numbers(5), "b": numbers(9)})
    for data, size in [(numbers(9), 2), (blend, 2), (blend, stoker.Budget("x", 20))]:
        state = stoker.Loader(data, size).state_dict()
        found = {key: type(value) for key, value in state.items()}
        assert found == types | {"shuffle": bool, "identity": str}


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: stoker.blend([data])])
def test_a_state_with_lanes_is_refused_on_the_same_rows_in_other_blocks(wrap):
    saved, other = wrap(numbers(40, block=5)), stoker.Loader(wrap(numbers(40, block=8)), 4)
    other.load_state_dict(stoker.Loader(saved, 4, shuffle=True, lanes=0).state_dict())
    with pytest.raises(stoker.StateError, match="same rows in other blocks"):
        other.load_state_dict(stoker.Loader(saved, 4, shuffle=True, lanes=2).state_dict())
