"""The labels of packs, and packs of whole samples."""

import pickle
from itertools import chain

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.errors import FieldError, OptionError
from stoker.features.image import cpu

from support import comparable, picture, ranks

CHATS = {"input_ids": [[5, 6, 7], [8, 9, 2], [4]], "labels": [[-100, 6, 7], [8, 9, 2], [4]]}


@pytest.mark.parametrize("column", ["input_ids", ["labels", "input_ids"]])
@pytest.mark.parametrize("separator", [2, {"input_ids": 2}])
def test_labels_follow_the_tokens_and_learn_only_within_a_segment(column, separator):
    packs = stoker.open(CHATS).pack(column, 5, separator=separator, pad=3)[:]
    assert packs["input_ids"].tolist() == [[5, 6, 7, 2, 8], [9, 2, 4, 2, 3]]
    assert packs["labels"].tolist() == [[-100, 6, 7, 2, -100], [-100, 2, -100, 2, -100]]


def test_labels_with_overlap_lose_no_target():
    packs = stoker.open(CHATS).pack("input_ids", 3, overlap=1)[:]
    assert packs["input_ids"].tolist() == [[5, 6, 7], [7, 8, 9], [9, 2, 4]]
    assert packs["labels"][:, 1:].ravel().tolist() == [6, 7, -100, 9, 2, -100]


def test_a_mask_holds_no_pad_or_separator_token():
    data = stoker.open({"input_ids": [[5, 6]], "loss_mask": [[False, True]]})
    row = data.pack(["loss_mask", "input_ids"], 4, pad=9, separator=9)[0]
    assert comparable(row["loss_mask"]) == ("bool", (4,), [False, True, True, False])


@pytest.mark.parametrize("labels", [[0, 1, 0], [[1], [2, 3], [4, 5]], ["a", "b", "c"]])
def test_labels_that_are_not_one_for_each_token_are_not_packed(labels):
    assert "labels" not in stoker.open(CHATS | {"labels": labels}).pack("input_ids", 4).features


@pytest.mark.parametrize("labels", [[[1, 2, 3], [1], [4]], [[1, 2, 3], None, None]])
def test_a_row_with_too_few_labels_is_a_bad_sample(labels):
    with pytest.raises(stoker.DataError, match="row 1, field 'labels'"):
        stoker.open(CHATS | {"labels": labels}).pack("input_ids", 4)


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_row_that_ends_in_the_separator_gets_no_other(method):
    sources = [stoker.open({"t": [[1, 9], [2], [9, 3], [9]]}), stoker.open({"t": [[4, 9], [5]]})]
    for data in (stoker.blend(sources), stoker.blend(sources, [1, 1])):
        batch = next(
            iter(stoker.Loader(data.pack("t", 64, method=method, separator=9), 1, shuffle=True))
        )
        tokens, ids = batch["t"][0], batch["segment_ids"][0]
        segments = {tuple(tokens[ids == number]) for number in range(1, ids.max())}
        assert segments <= {(1, 9), (2, 9), (9, 3, 9), (9,), (4, 9), (5, 9)} and len(segments) > 3


def size_of_picture(row):
    return 16 * (1 + row % 3), 16 * (1 + row % 2)


def write_captions(path, bad=()):
    """Row r has `1 + r % 5` tokens of value `r + 1`, and `r % 3` pictures."""
    files = [picture(row, size_of_picture(row)) for row in range(6)]
    images = [[b"no" if row in bad else files[row % 6]] * (row % 3) for row in range(40)]
    table = {
        "input_ids": [[row + 1] * (1 + row % 5) for row in range(40)],
        "images": pa.array(images, pa.list_(pa.binary())),
        "name": [f"sample {row}" for row in range(40)],
        "length": [room(row) for row in range(40)],
    }
    pq.write_table(pa.table(table), path, 8)
    return stoker.open(path).decode(images=stoker.Image(size=4, crop="random", return_crop=True))


def room(row):
    width, height = size_of_picture(row)
    return 1 + row % 5 + row % 3 * width * height // 256


def from_headers(row):
    return len(row["input_ids"]) + sum(i.width * i.height // 256 for i in row["images"])


@pytest.mark.parametrize("size", ["length", from_headers])
def test_samples_keep_their_pictures_and_are_measured_without_decoding(size, tmp_path, monkeypatch):
    def add_placeholders(row, rng):
        count = room(row["input_ids"][0] - 1)
        return {"input_ids": np.full(count, row["input_ids"][0]), "noise": rng.integers(1 << 30)}

    data, decoded = write_captions(tmp_path / "a.parquet").map(add_placeholders, random=True), []
    decode = cpu.decode
    monkeypatch.setattr(cpu, "decode", lambda *args: decoded.append(len(args[0])) or decode(*args))
    packs = data.pack("input_ids", 32, keep=["images", "name", "noise"], size=size)
    assert sum(decoded) < 20  # A few rows give the types of the fields.
    assert len(packs) == -(-sum(map(room, range(40))) // 32)

    def epoch(number, batch_size, world_size):
        samples = {}
        for loader in ranks(packs, batch_size, world_size, shuffle=True, lanes=2):
            loader.set_epoch(number)
            for batch in loader:
                for i in np.flatnonzero(batch.valid):
                    for k, name in enumerate(batch["name"][i]):
                        row = int(name.split()[1])
                        tokens = batch["input_ids"][i][batch["segment_ids"][i] == k + 1]
                        assert tokens.tolist() == [row + 1] * room(row) and row not in samples
                        images = batch["images"][i][k]
                        assert len(images["image"]) == row % 3
                        samples[row] = comparable([images, batch["noise"][i][k]])
        return samples

    first, second = epoch(0, 2, 1), epoch(1, 2, 1)
    assert first == epoch(0, 1, 3) and len(first) == 40
    assert sum(first[row][0] != second[row][0] for row in range(40)) > 20
    assert len({sample[1][2] for sample in [*first.values(), *second.values()]}) == 80


def test_kept_fields_can_be_decoded_and_laid_out_after_packing(tmp_path):
    data = write_captions(tmp_path / "a.parquet").select(range(1, 40, 3))
    packs = data.pack("input_ids", 9, keep=True).decode(
        images=stoker.Image(size=2), length=stoker.Sequence(layout="offsets")
    )
    batch = pickle.loads(pickle.dumps(packs))[:]
    assert list(batch) == [
        "input_ids",
        "position_ids",
        "segment_ids",
        "mask",
        "images",
        "name",
        "length",
    ]
    assert np.diff(batch["length"]["offsets"]).tolist() == batch["segment_ids"].max(axis=1).tolist()
    assert sorted(batch["length"]["values"]) == sorted(data["length"])
    assert batch["images"][0].shape[1:] == (1, 2, 2, 3)
    assert comparable(stoker.blend([packs, packs])[:]["name"][0]) in comparable(batch["name"])
    assert packs.config()["views"][-1]["keep"] == ["images", "name", "length"]


def test_samples_can_be_grouped_without_tokens():
    data = stoker.open({"seconds": [2.5, 7.0, 0.0, 4.2, 3.0], "name": list("abcde")})
    packs = data.pack(None, 10, keep="name", size="seconds")
    assert packs[:] == {"name": [["a", "b"], ["c", "d", "e"]]}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orient", [True, False])
def test_a_header_gives_the_size_of_the_decoded_picture(format, orient):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data = stoker.open({"image": [picture(0, (12, 8), format, exif=exif)]})
    data, seen = data.decode(image=stoker.Image(orient=orient)), []
    packs = data.pack(None, 1, keep=True, size=lambda row: seen.append(row["image"]) or 1)
    assert packs[0]["image"].shape == (1, seen[0].height, seen[0].width, 3)


def test_a_bad_picture_is_named_and_can_be_skipped(tmp_path):
    data = write_captions(tmp_path / "a.parquet", bad=[4])
    with pytest.raises(stoker.DataError, match="row 4, field 'images'"):
        data.pack("input_ids", 32, keep=True, size=from_headers)
    packs = data.pack("input_ids", 32, keep=True, size=from_headers, on_error="skip")
    assert len([*chain(*packs["name"])]) == 39
    packs = data.pack("input_ids", 32, keep=True, size="length")
    with pytest.raises(stoker.DataError, match="row 4, field 'images'"):
        packs[:]
    (batch,) = stoker.Loader(packs, len(packs), on_error="skip")
    assert len(batch.ids) == len(packs) - 1
    for names, tokens in zip(batch["name"], batch["input_ids"], strict=True):
        assert {int(name.split()[1]) + 1 for name in names} == {*tokens.tolist()} - {0}


def test_a_sample_with_more_tokens_than_its_size_is_bad():
    data = stoker.open({"ids": [[1, 2], [3, 4, 5]], "length": [2, 2]})
    with pytest.raises(stoker.DataError, match=r"row 1.*3 tokens, but was measured as 2"):
        data.pack("ids", 4, size="length")[0]
    with pytest.raises(stoker.DataError, match=r"row 0, field 'length': its size is null"):
        stoker.open({"ids": [[1], [2]], "length": [None, 1]}).pack("ids", 4, size="length")


def test_the_sides_of_a_pair_are_consecutive_segments():
    pairs = {
        "chosen_input_ids": [[1, 2, 3], [6, 0], [8]],
        "chosen_labels": [[-100, -100, 3], [6, 0], [8]],
        "rejected_input_ids": [[4, 5], [], [9, 9]],
        "rejected_labels": [[-100, 5], [], [9, 9]],
        "margin": [0.5, 1.5, 2.5],
    }
    sides = {"input_ids": ["chosen_input_ids", "rejected_input_ids"]}
    packs = stoker.open(pairs).pack(sides, 8, separator=0, pad=7, keep=True)[:]
    assert packs["input_ids"].tolist() == [[1, 2, 3, 0, 4, 5, 0, 7], [6, 0, 8, 0, 9, 9, 0, 7]]
    assert packs["segment_ids"].tolist() == [[1, 1, 1, 1, 2, 2, 2, 0], [1, 1, 3, 3, 4, 4, 4, 0]]
    assert packs["position_ids"][0].tolist() == [0, 1, 2, 3, 0, 1, 2, 0]
    assert packs["labels"][0].tolist() == [-100, -100, 3, 0, -100, 5, 0, -100]
    assert [margins.tolist() for margins in packs["margin"]] == [[0.5], [1.5, 2.5]]
    assert len(packs) == 6


def test_samples_of_a_blend_keep_their_own_fields():
    sources = [
        stoker.open({"ids": [[n] * (1 + n % 4) for n in rows], "row": list(rows)})
        for rows in (range(1, 60), range(100, 110))
    ]
    packs = stoker.blend(sources, [1, 1], 40).pack("ids", 12, keep="row", size="ids")
    loader, seen = stoker.Loader(packs, 4, shuffle=True), set()
    for batch in chain(*(list(loader) for _ in range(5))):
        for tokens, rows in zip(batch["ids"], batch["row"], strict=True):
            assert tokens[tokens > 0].tolist() == [n for n in rows for _ in range(1 + n % 4)]
            seen.update(rows.tolist())
    assert len(seen) == 69


@pytest.mark.parametrize(
    ("column", "options", "error", "message"),
    [
        ("ids", {"overlap": 2}, OptionError, "overlap is 0, or 1"),
        ("ids", {"overlap": 1, "method": "best_fit"}, OptionError, "needs no overlap"),
        ("ids", {"keep": "name", "method": "concat"}, OptionError, "samples stay whole"),
        ("ids", {"keep": "name", "overlong": "split"}, OptionError, "samples stay whole"),
        ("ids", {"keep": "ids"}, OptionError, "both packed and kept"),
        ("ids", {"keep": "nam"}, FieldError, "Did you mean 'name'"),
        ("ids", {"size": 3}, OptionError, "a field's name or a function"),
        ("ids", {"size": "name"}, OptionError, "holds str"),
        ("ids", {"size": lambda row: row["nam"]}, FieldError, "Did you mean 'name'"),
        (None, {"keep": True}, OptionError, "keep and size"),
        ({"a": ["ids", "ids"], "b": ["ids"]}, {}, OptionError, "same number"),
        ({"a": ["ids", "ids"]}, {}, stoker.DataError, "6 tokens do not fit"),
    ],
)
def test_bad_options_are_refused(column, options, error, message):
    with pytest.raises(error, match=message):
        stoker.open({"ids": [[1, 2, 3]], "name": ["a"]}).pack(column, 4, **options)
