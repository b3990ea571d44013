"""States as released versions saved them. Add cases here; never change one."""

import json
import tarfile
from importlib.util import find_spec

import numpy as np
import pytest
import released

import stoker
from stoker.loader.released import in_released_order
from stoker.order.keys import key_of, permute

from support import MAY_LACK_BUILDS, numbers, write_tar

CASES = [
    (
        "tar",
        {
            "format": 1,
            "algorithm": 1,
            "seed": 7,
            "shuffle": True,
            "lanes": 0,
            "epoch": 2,
            "position": 4,
            "rows": 20,
            "identity": "d0e134f5dcb7a195ea4967fdcd323ab5",
        },
        [16, 3, 17, 2, 10, 13, 0, 1, 6, 19, 7, 11, 8, 4, 5, 14],
    ),
    (
        "selection",
        {
            "format": 1,
            "algorithm": 1,
            "seed": 7,
            "shuffle": True,
            "lanes": 0,
            "epoch": 2,
            "position": 4,
            "rows": 9,
            "identity": "de9e283c6125983cbae32628bb1d235d",
        },
        [8, 3, 4, 2, 0],
    ),
    (
        "blocks",
        {
            "format": 1,
            "algorithm": 1,
            "seed": 7,
            "shuffle": True,
            "lanes": 2,
            "epoch": 2,
            "position": 4,
            "rows": 20,
            "identity": "8f344bc33d3d690adebde6192836d882",
        },
        [6, 12, 5, 13, 11, 14, 9, 15, 10, 0, 8, 2, 16, 3, 17, 1],
    ),
]


@pytest.mark.parametrize(("kind", "state", "rest"), CASES)
def test_a_saved_state_goes_on_in_the_same_order(tmp_path, kind, state, rest):
    members = {f"{key:02}.cls": b"%d" % key for key in range(20)}
    tar = stoker.open(write_tar(tmp_path / "x.tar", members, tarfile.USTAR_FORMAT))
    data = {
        "tar": tar,
        "selection": tar.select([9, 1, 2, 3, 15, 4, 7, 19, 0]),
        "blocks": numbers(20, block=4),
    }
    loader = stoker.Loader(data[kind], 3)
    loader.load_state_dict(state)
    assert [row for batch in loader for row in batch.ids] == rest


@pytest.mark.parametrize("path", sorted(released.ARCHIVES.iterdir()), ids=lambda path: path.name)
def test_states_of_every_format_and_view_go_on_in_the_same_order(tmp_path, path):
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path, filter="data")
    cases = json.loads((tmp_path / "cases.json").read_text())
    assert cases
    if MAY_LACK_BUILDS and not find_spec("array_record"):
        cases = [case for case in cases if case["name"] != "array_record"]
    for case in cases:
        loader = released.loader_of(tmp_path, case["name"])
        loader.load_state_dict(case["state"])
        assert released.rest_of(loader) == case["rest"], case["name"]


def test_a_long_permutation():
    assert permute(np.arange(3), 10**12, key_of("order", 0, 0)).tolist() == [
        48280324925,
        984442426817,
        209678691878,
    ]


def test_the_numbers_that_a_function_draws():
    data = numbers(3).map(lambda _, rng: {"n": rng.bit_generator.random_raw() % 1000}, random=True)
    assert next(iter(stoker.Loader(data, 3, seed=7)))["n"].tolist() == [335, 560, 540]


def test_a_released_state_goes_on_in_a_blend_whose_sources_have_names():
    data = stoker.blend({"a": numbers(6), "b": numbers(2)})
    identity = in_released_order(data._node).digest()
    loader = stoker.Loader(data, 4)
    loader.load_state_dict(CASES[0][1] | {"rows": 8, "identity": identity})
    assert [loader.stats()["sources"][name]["rows"] for name in "ab"] == [15, 5]


def packs_that_end_in_the_separator():
    lists = [[n, n, 0] for n in range(1, 9)], [[n, 0] for n in range(11, 15)]
    return [stoker.open({"t": rows}).pack("t", 4, separator=0) for rows in lists]


@pytest.mark.parametrize(
    ("options", "rows", "identity", "rest"),
    [
        ({}, 11, "3a44e72858d4a112f173af84d40243d2", [14, 10, 4, 8, 12, 2, 6]),
        ({"weights": [1, 2]}, 11, "224b710844b2c6de2e41b2b4216bf0a9", [23, 13, 16, 6, 12, 14, 14]),
        (
            {"repetitions": [0.5, 2]},
            10,
            "8e5266443f41009cd04012f115bcf0a4",
            [23, 13, 16, 6, 12, 14],
        ),
    ],
)
def test_a_blend_of_packs_goes_on_with_the_released_shares(options, rows, identity, rest):
    loader = stoker.Loader(stoker.blend(packs_that_end_in_the_separator(), **options), 4)
    loader.load_state_dict(CASES[0][1] | {"rows": rows, "identity": identity})
    assert [total for batch in loader for total in batch["t"].sum(axis=1)] == rest


def test_a_selection_of_other_packs_is_refused_with_the_reason():
    loader = stoker.Loader(packs_that_end_in_the_separator()[0].select(slice(1, None)), 4)
    state = CASES[0][1] | {"rows": 7, "identity": "7172eec1a73cb775601b69dc57cfffd3"}
    with pytest.raises(stoker.StateError, match="added a separator to rows that already end"):
        loader.load_state_dict(state)


def test_a_state_for_part_of_a_blend_warns_that_fresh_loaders_get_other_rows(caplog):
    data = stoker.blend([numbers(10), numbers(20)]).select(range(15))
    order = {"format": 1, "algorithm": 1, "seed": 0, "shuffle": False, "lanes": 0, "epoch": 0}
    identity = in_released_order(data._node).digest()
    stoker.Loader(data, 3).load_state_dict(
        order | {"position": 0, "rows": 15, "identity": identity}
    )
    assert "the parts will overlap" in caplog.text
