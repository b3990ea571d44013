"""`Features.decode_example` and its overrides, which `Dataset.decode` shares."""

import pickle
import zlib

import numpy as np
import pytest
from records import example, write_tfrecord

import stoker
from stoker import Features, Raw, Sequence, Struct, Tensor, Text, Value

from support import comparable

STEP = Struct({"word": Text(), "words": Sequence(Text())}, records=True)
SCHEMA = {
    "word": Text(),
    "group": Sequence({"words": Text(), "count": Value("int32")}),
    "ragged": Sequence(Sequence(Text())),
    "deep": Sequence(Sequence(Sequence(Text()))),
    "steps": Sequence(STEP),
}
RECORD = example(
    {
        "word": b"a",
        "group/words": [b"b", b"c"],
        "group/count": [1, 2],
        "ragged/ragged_flat_values": [b"d", b"e", b"f"],
        "ragged/ragged_row_lengths_0": [2, 0, 1],
        "deep/ragged_flat_values": [b"g"],
        "deep/ragged_row_lengths_0": [0, 2],
        "deep/ragged_row_lengths_1": [1, 0],
        "steps/word": [b"h", b"i"],
        "steps/words/ragged_flat_values": [b"j"],
        "steps/words/ragged_row_lengths_0": [0, 1],
    }
)


def expected_record(change, as_list=lambda items: items):
    """The record with `change` applied to each word and `as_list` to each innermost list."""

    def each(letters):
        return as_list([change(letter) for letter in letters])

    return {
        "word": change("a"),
        "group": {"words": each("bc"), "count": ("int32", (2,), [1, 2])},
        "ragged": [each("de"), each(""), each("f")],
        "deep": [[], [each("g"), each("")]],
        "steps": [
            {"word": change("h"), "words": each("")},
            {"word": change("i"), "words": each("j")},
        ],
    }


def for_every_text_field(override):
    return {
        **dict.fromkeys(["word", "ragged", "deep"], override),
        "group": {"words": override, "count": None},
        "steps": {"word": override, "words": override},
    }


@pytest.fixture(params=["bytes", "parsed", "dataset", "its features", "struct"])
def decode(request, tmp_path):
    data = stoker.open(write_tfrecord(tmp_path / "x.tfrecord", [RECORD]), schema=SCHEMA)
    features = pickle.loads(pickle.dumps(Features(SCHEMA)))
    parsed = features.decode_example(RECORD, dict.fromkeys(SCHEMA, Raw()))
    method = {
        "bytes": lambda decoders: features.decode_example(RECORD, decoders),
        "parsed": lambda decoders: features.decode_example(parsed, decoders=decoders),
        "dataset": lambda decoders: data.decode(decoders)[0],
        "its features": lambda decoders: data.decode(decoders).features.decode_example(RECORD),
        "struct": lambda decoders: Struct(SCHEMA).decode_example(RECORD, decoders),
    }[request.param]
    return lambda decoders=None: comparable(method(decoders))


class Upper(stoker.Decoder):
    def decode_example(self, value):
        return self.feature.decode_example(value).upper()


class Join:
    def decode_example(self, value):
        return value.decode()

    def decode_batch_example(self, values):
        return b"".join(values).decode()


def test_default_raw_and_function_overrides(decode):
    assert decode() == expected_record(str)
    assert decode(for_every_text_field(Raw())) == expected_record(str.encode)
    assert decode(for_every_text_field(lambda value: value * 2)) == expected_record(
        lambda word: word.encode() * 2
    )


def test_a_decoder_is_set_up_with_its_feature(decode):
    upper = Upper()
    assert decode(for_every_text_field(upper)) == expected_record(str.upper)
    assert upper.feature == Text()


def test_a_decoders_own_batch_and_ragged_methods_are_used(decode):
    class WithRagged(Join):
        def decode_ragged_example(self, lists):
            return repr(lists)

    joined = expected_record(str, "".join)
    assert decode(for_every_text_field(Join())) == joined
    ragged_results = {"ragged": "[[b'd', b'e'], [], [b'f']]", "deep": "[[], [[b'g'], []]]"}
    assert decode(for_every_text_field(WithRagged())) == joined | ragged_results


def test_one_decoder_works_for_fields_with_different_features(decode):
    class Name(stoker.Decoder):
        def decode_example(self, value):
            return type(self.feature).__name__

    result = decode({"group": dict.fromkeys(["words", "count"], Name())})
    assert result["group"] == {"words": ["Text"] * 2, "count": ["Value"] * 2}


@pytest.mark.parametrize(
    "decoders", [{"wrod": Raw()}, {"group": {"word": Raw()}}, {"steps": {"x": None}}]
)
def test_an_override_that_names_no_field_is_an_error(decode, decoders):
    with pytest.raises(KeyError, match="Unknown field"):
        decode(decoders)


def test_features_follow_views(tmp_path):
    data = stoker.open(write_tfrecord(tmp_path / "x.tfrecord", [RECORD]), schema=SCHEMA)
    view = data.select_columns(["word"]).rename_columns({"word": "name"}).decode(name=len)
    assert view.features.decode_example(RECORD) == view[0] == {"name": 1}
    assert data.select_columns("word").features == {"word": Text()}


def test_parsed_records_may_use_flat_names_and_row_lengths():
    features = Features({"a": {"b": "uint64"}, "ragged": Sequence(Sequence(Value("int32")))})
    lists = {"ragged_flat_values": [7, 8, 9], "ragged_row_lengths_0": [2, 0, 1]}
    decoded = features.decode_example({"a/b": 2**64 - 1, "ragged": lists})
    assert decoded["a"]["b"] == 2**64 - 1
    assert [row.tolist() for row in decoded["ragged"]] == [[7, 8], [], [9]]


@pytest.mark.parametrize(
    ("feature", "stored", "wanted"),
    [
        (Value("int8", (2, None)), [1, 2, 3, 4], np.int8([[1, 2], [3, 4]])),
        (Sequence(Value("int8", (None,)), 2), [1, 2, 3, 4], np.int8([[1, 2], [3, 4]])),
        (Sequence(Value("bool", (0,))), [], np.empty((0, 0), bool)),
        (Tensor("bfloat16", (1,), encoding="bytes"), b"\xc0\x3f", np.float32([1.5])),
        (Tensor("complex64", encoding="bytes"), np.complex64(1j).tobytes(), np.complex64(1j)),
        (Sequence(Tensor("int8", (None, 2), encoding="zlib")), [], np.empty((0, 0, 2), "int8")),
        (Tensor("str", (1, None)), [b"a", b"b"], [["a", "b"]]),
    ],
)
def test_unusual_tensor_shapes_and_dtypes(feature, stored, wanted):
    assert comparable(
        Features({"x": feature}).decode_example(example({"x": stored}))["x"]
    ) == comparable(wanted)


RAGGED = Sequence(Sequence(Value("int64")))
DYNAMIC = Tensor("uint8", (None, None), encoding="zlib")


@pytest.mark.parametrize(
    ("feature", "record", "message"),
    [
        (RAGGED, example({"x/ragged_flat_values": 1, "x/ragged_row_lengths_0": 2}), "shape"),
        (RAGGED, example({"x/ragged_flat_values": 1, "x/ragged_row_lengths_0": [2, -1]}), "agree"),
        (RAGGED, example({"x/ragged_row_lengths_0": [2**62] * 4}), "agree"),
        (RAGGED, example({"x": [1, 2]}), "shape"),
        (Sequence(STEP), example({"x/word": [b"a"]}), "differ in length"),
        (Tensor("int32", (2,), encoding="bytes"), example({"x": b"12345"}), "5 bytes"),
        (
            Tensor("int8", (2,), encoding="zlib"),
            example({"x": zlib.compress(bytes(9999))}),
            "past 2",
        ),
        (DYNAMIC, example({"x/shape": [2**30] * 2, "x/value": zlib.compress(b"a")}), "1 bytes"),
        (DYNAMIC, example({"x/shape": [-1, 1], "x/value": zlib.compress(b"a")}), "its shape"),
        (DYNAMIC, example({"x/shape": [1, 1], "x/value": zlib.compress(b"a")[:-2]}), "cut short"),
        (Value("int64"), {"y": 1}, "nothing under"),
        (Value("int64"), {"x": "1"}, "numbers are needed"),
        (Value("int64"), {"x": 1.5}, "does not fit"),
        (Sequence(Text()), {"x": "word"}, "a list is needed"),
    ],
)
def test_a_record_that_does_not_fit_names_the_field(feature, record, message):
    with pytest.raises(stoker.DataError, match=f"Field 'x'.*{message}"):
        Features({"x": feature}).decode_example(record)
