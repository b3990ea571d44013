"""A blend renumbers its sources' class labels to follow one list of names."""

import pickle
import random

import numpy as np
import pytest

import stoker
from stoker.errors import OptionError
from stoker.loader.released import in_released_order

from support import picture


def labelled(names, labels=None):
    """Returns a dataset in which each row holds a class number and the name of that class."""
    labels = range(len(names)) if labels is None else labels
    data = stoker.open({"label": list(labels), "name": [names[n] for n in labels]})
    return data.decode(label=stoker.ClassLabel([*names]))


def assert_labels_match_names(data, names=None):
    names = names or data.features["label"].names
    for batch in stoker.Loader(pickle.loads(pickle.dumps(data)), 5, shuffle=True):
        assert [names[number] for number in batch["label"]] == batch["name"]


@pytest.mark.parametrize("seed", range(8))
def test_labels_match_their_class_names_in_nested_blends(seed):
    rng = random.Random(seed)
    parts = [labelled(rng.sample("abcdefg", rng.randint(1, 7))) for _ in range(4)]
    inner = stoker.blend(parts[:2], source_field="from")
    data = stoker.blend([inner, parts[2].select([0]), parts[3].bucket("name")])
    assert_labels_match_names(data)
    as_int8 = data.decode(label=stoker.Value("int8"))
    assert as_int8["label"].dtype == np.int8
    assert_labels_match_names(as_int8, data.features["label"].names)


def test_folders_are_numbered_as_one_folder_would_be(tmp_path):
    for name in ("a/dog", "a/fox", "b/cat", "b/fox"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.jpg").write_bytes(picture())
    data = stoker.blend([stoker.open(tmp_path / name) for name in "ab"])
    assert data.features["label"].names == ("cat", "dog", "fox")
    assert sorted(data["label"]) == [0, 1, 2, 2]
    assert data.config()["features"]["label"]["names"] == ["cat", "dog", "fox"]


def test_a_source_with_all_the_classes_decides_their_order():
    data = stoker.blend([labelled("ab"), labelled("cba")])
    assert data.features["label"].names == tuple("cba")
    assert_labels_match_names(data)


def test_sources_that_were_renumbered_before_keep_their_classes():
    label = stoker.ClassLabel(["b", "c", "d"])
    inner = stoker.blend([labelled(names).decode(label=label) for names in ("dc", "cb")])
    assert_labels_match_names(stoker.blend([labelled("ab"), inner]))


def test_a_longer_list_with_the_same_prefix_changes_no_number():
    data = stoker.blend([labelled("aa"), labelled("aab")])
    assert data.features["label"].names == tuple("aab")
    assert sorted(data["label"]) == [0, 0, 1, 1, 2]


def test_labels_stored_as_text_or_returned_as_tensors():
    label = stoker.ClassLabel(["c", "b"])
    text = stoker.open({"label": ["b", "c"], "name": ["b", "c"]})
    tensors = labelled("cb").with_format("torch").map(dict).with_format("numpy")
    others = [data.decode(label=label) for data in (text, text.map(dict), tensors)]
    numerals = stoker.open({"label": ["1", "0"], "name": ["b", "c"]}).decode(label=label)
    assert_labels_match_names(stoker.blend([labelled("a1"), numerals, *others]))


def test_packs_of_different_classes_are_refused():
    rows = stoker.open({"tags": [[0, 1]]})
    parts = [rows.decode(tags=stoker.ClassLabel([*names])) for names in ("ab", "bc")]
    with pytest.raises(OptionError, match="Before pack, decode"):
        stoker.blend([part.pack("tags", 2) for part in parts])
    label = stoker.ClassLabel([*"abc"])
    with_common_names = stoker.blend([part.decode(tags=label).pack("tags", 2) for part in parts])
    assert sorted(with_common_names["tags"].tolist()) == [[0, 1], [1, 2]]
    assert sorted(stoker.blend(parts).pack("tags", 2)["tags"].tolist()) == [[0, 1], [1, 2]]


def test_other_data_can_be_decoded_with_the_class_numbers_of_a_blend():
    label = stoker.blend([labelled("ab"), labelled("bc")]).features["label"]
    assert_labels_match_names(labelled("cb").decode(label=label))
    label = stoker.blend([labelled("cb"), labelled("ab")]).features["label"]
    assert stoker.open({"label": [0, 1, 2]}).decode(label=label)["label"].tolist() == [0, 1, 2]


def test_nested_null_and_unlabelled_values():
    def objects(names):
        data = stoker.open({"objects": [{"tags": [0, 1, -1], "n": 1}, None]})
        return data.decode(objects={"tags": stoker.Sequence(stoker.ClassLabel([*names]))})

    data = stoker.blend([objects("bc"), objects("ab")])
    assert data.features["objects"]["tags"].feature.names == tuple("abc")
    tags = [row["tags"].tolist() for row in data["objects"] if row]
    assert sorted(tags) == [[0, 1, -1], [1, 2, -1]]


def test_a_number_without_a_name_is_a_bad_sample():
    out_of_range = stoker.open({"label": [2]}).decode(label=stoker.ClassLabel(["b", "c"]))
    with pytest.raises(stoker.DataError, match="field 'label'"):
        stoker.blend([out_of_range, labelled("ab")])[:]


def test_classes_that_cannot_be_matched_are_refused():
    mapped = labelled("bc").map(dict)
    for others, cause in [
        ([mapped], "map may have changed"),
        ([labelled("bc"), stoker.open({"label": [0]})], "have no names"),
        ([labelled("bb")], "two are named 'b'"),
    ]:
        with pytest.raises(OptionError, match=cause):
            stoker.blend([labelled("ab"), *others])
    named = stoker.blend([labelled("ab"), mapped.decode(label=stoker.ClassLabel(["b", "c"]))])
    assert_labels_match_names(named.decode(label=stoker.Value("int32")), "abc")
    plain_numbers = [data.decode(label=stoker.Value()) for data in (labelled("ab"), mapped)]
    assert sorted(stoker.blend(plain_numbers)["label"]) == [0, 0, 1, 1]
    assert len(stoker.blend([labelled("ab").map(dict), labelled("abc").map(dict)])) == 5


def test_a_version_1_state_is_refused_only_if_numbers_change():
    def resume(data):
        released = {"format": 1, "algorithm": 1, "identity": in_released_order(data._node).digest()}
        state = stoker.Loader(data, 2).state_dict() | released
        stoker.Loader(data, 2).load_state_dict(state)

    renumbered = stoker.blend([labelled("ab"), labelled("bc")])
    with pytest.raises(stoker.StateError, match="one list of names"):
        resume(renumbered)
    resume(renumbered.select_columns("name"))
    resume(stoker.blend([labelled("ab"), labelled("abc")]))


@pytest.mark.parametrize("source_field", [None, "source"])
def test_classes_named_after_pack_are_renumbered_for_each_source(source_field):
    packs = stoker.open({"tags": [[0, 1]]}).pack("tags", 2)
    parts = [packs.decode(tags=stoker.ClassLabel([*names])) for names in ("ba", "cb")]
    data = stoker.blend(parts, source_field=source_field)
    assert data.features["tags"].names == tuple("abc")
    assert sorted(data["tags"].tolist()) == [[1, 0], [2, 1]]
