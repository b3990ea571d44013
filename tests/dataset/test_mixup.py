"""Tests `Dataset.mixup`. Each row is its own class, so a target says what a picture must hold."""

import json
import math
import zlib

import numpy as np
import pytest
from pictures import portable

import stoker

from support import comparable, picture, ranks

COUNT, HEIGHT, WIDTH = 23, 12, 20
FILES = [picture(row, (WIDTH, HEIGHT), "PNG") for row in range(COUNT)]


def photos(bad=(), **options):
    files = [b"damaged" if row in bad else file for row, file in enumerate(FILES)]
    data = stoker.open({"image": files, "label": np.arange(COUNT), "row": np.arange(COUNT)})
    return data.decode(image=stoker.Image(**options), label=stoker.ClassLabel(num_classes=COUNT))


def mixed(data, **options):
    return data.mixup("image", "label", **{"smoothing": 0, **options})


def check(batch, originals, tolerance=0.51):
    """Checks each picture against its target, and returns the kinds of mixing that it finds."""
    kinds, valid_rows = set(), batch.ids[batch.valid].tolist()
    partners = dict(zip(valid_rows, valid_rows[::-1], strict=True))
    samples = zip(batch.ids, batch.valid, batch["image"], batch["label"], strict=True)
    for row, valid, image, target in samples:
        partner = partners[row] if valid else row
        assert set(np.flatnonzero(target)) <= {row, partner} and target.sum() == pytest.approx(1)
        own, other = originals[row].astype(float), originals[partner].astype(float)
        if np.abs(image - (target[row] * own + (1 - target[row]) * other)).max() <= tolerance:
            kinds.add("blend" if target[row] < 1 else "none")
            continue
        changed = (image != own).any(axis=-1).reshape(-1, *own.shape[-3:-1]).any(axis=0)
        rows, columns = (slice(places.min(), places.max() + 1) for places in np.nonzero(changed))
        own[..., rows, columns, :] = other[..., rows, columns, :]
        np.testing.assert_array_equal(image, own)
        assert changed[rows, columns].size / changed.size == pytest.approx(
            1 - target[row], abs=1e-6
        )
        kinds.add("cut")
    return kinds


@pytest.mark.parametrize("mode", ["batch", "pair"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("uint8", 0.51), ("uint16", 1.6), ("float16", 3e-4), ("float32", 1e-6)]
)
def test_each_picture_is_what_its_target_says(dtype, tolerance, mode):
    data, kinds = photos(dtype=dtype), set()
    originals = data[:]["image"]
    for size in (2, 5, COUNT):
        for batch in stoker.Loader(mixed(data, mode=mode), size, shuffle=True):
            assert batch["image"].dtype == dtype and batch["label"].dtype == np.float32
            assert batch["row"].tolist() == batch.ids.tolist()
            kinds |= check(batch, originals, tolerance)
    assert kinds == {"blend", "cut", "none"}


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16", "float32"])
def test_the_portable_code_gives_the_same_bytes(dtype):
    data = mixed(photos(size=(21, 19), dtype=dtype), cutmix=0, mode="pair")
    [expected] = stoker.Loader(data, COUNT)
    with portable():
        [batch] = stoker.Loader(data, COUNT)
    assert batch["image"].tobytes() == expected["image"].tobytes()


def test_large_batches_are_shared_among_threads():
    data = photos(size=(250, 300), dtype="float32")
    [batch] = stoker.Loader(mixed(data, mode="pair"), COUNT, threads=3)
    assert check(batch, data[:]["image"], 1e-6) == {"blend", "cut", "none"}


def test_videos_are_mixed_with_one_box_for_all_frames():
    rng, header = np.random.default_rng(0), b"YUV4MPEG2 W16 H12 F25:1\n"
    files = [header + b"".join(b"FRAME\n" + rng.bytes(288) for _ in range(3)) for _ in range(8)]
    data = stoker.open({"image": files, "label": np.arange(8)})
    data = data.decode(image=stoker.Video(3, return_timestamps=True))
    originals, kinds = data[:]["image"]["video"], set()
    for batch in stoker.Loader(mixed(data, num_classes=8, switch=0.7), 2):
        batch["image"] = batch["image"]["video"]
        kinds |= check(batch, originals)
    assert kinds == {"blend", "cut"}


@pytest.mark.parametrize("size", [(12, 20), (3, 4)])
def test_torch_gets_the_same_pixels_with_channels_first(size):
    data = mixed(photos(size=size, mean=0.5), mode="pair")
    loaders = stoker.Loader(data, 8), stoker.Loader(data.with_format("torch"), 8)
    for plain, tensors in zip(*loaders, strict=True):
        np.testing.assert_array_equal(tensors["image"].permute(0, 2, 3, 1), plain["image"])
        np.testing.assert_array_equal(tensors["label"], plain["label"])


def test_normalize_on_device_is_within_half_a_level():
    data = mixed(photos(dtype="float32"), mode="pair").with_format("torch")
    loaders = stoker.Loader(data, 8), stoker.Loader(data, 8, normalize_on_device=True)
    for exact, rounded in zip(*loaders, strict=True):
        np.testing.assert_allclose(rounded["image"], exact["image"], atol=0.51 / 255)
        assert rounded["label"].equal(exact["label"])


def reject_some(row):
    if row["row"] in (1, 8, 9):
        raise ValueError("rejected")
    return {}


AROUND = {
    "alone": mixed,
    "after a map": lambda data: mixed(data.map(reject_some)),
    "before a map": lambda data: mixed(data).map(reject_some),
    "before a batched map": lambda data: mixed(data).map(dict, batched=True).map(reject_some),
}


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("pipeline", AROUND)
def test_fillers_and_bad_rows_never_reach_a_valid_sample(pipeline, on_error):
    bad = {2, 12, 13, 14, 15, 16, 17}
    data, originals, seen = AROUND[pipeline](photos(bad)), photos()[:]["image"], []
    options = {"on_error": on_error, "max_errors": 100, "last": "pad"}
    for loader in [stoker.Loader(data, 6, **options), *ranks(data, 5, 2, **options)]:
        batches = list(loader)
        assert set().union(*(check(batch, originals) for batch in batches)) > {"none"}
        seen += [row for batch in batches for row in batch.ids[batch.valid].tolist()]
    good = set(range(COUNT)) - bad - (set() if pipeline == "alone" else {1, 8, 9})
    assert sorted(seen) == sorted([*good] * 2)


def test_a_replacement_under_a_budget_is_not_mixed():
    data = mixed(photos().map(reject_some), cutmix=0)
    for batch in stoker.Loader(
        data, stoker.Budget("image", 6 * WIDTH * HEIGHT), on_error="replace"
    ):
        check(batch, photos()[:]["image"])


def test_executors_agree_and_every_state_resumes_exactly():
    data = mixed(photos(bad={4}, size=8, crop="random"), smoothing=0.1)
    options = {"shuffle": True, "on_error": "replace", "last": "pad"}
    loader, expected, states = stoker.Loader(data, 5, **options), [], []
    for batch in loader:
        expected.append(comparable(dict(batch)))
        states.append(loader.state_dict())
    for more in ({"prefetch": 0}, {"threads": 3}, {"executor": "processes", "threads": 1}):
        assert [comparable(dict(b)) for b in stoker.Loader(data, 5, **options, **more)] == expected
    for done, state in enumerate(states[:-1], 1):
        loader = stoker.Loader(data, 5, **options)
        loader.load_state_dict(state)
        assert [comparable(dict(batch)) for batch in loader] == expected[done:]


def test_a_state_goes_on_without_mixing_and_on_other_ranks():
    data = photos(size=8, crop="random")
    loader = stoker.Loader(mixed(data), 6, shuffle=True)
    next(iter(loader))
    [plain] = stoker.Loader(data, COUNT, shuffle=True)
    originals = plain["image"][np.argsort(plain.ids)]
    for p, kinds in ((0, {"none"}), (1, {"none", "blend"})):
        for resumed in ranks(mixed(data, p=p, cutmix=0), 3, 2, shuffle=True):
            resumed.load_state_dict(loader.state_dict())
            assert set().union(*(check(batch, originals) for batch in resumed)) == kinds


def test_selecting_or_renaming_fields_changes_no_value():
    data = mixed(photos())
    [whole] = stoker.Loader(data, COUNT)
    for name in ("image", "label", "row"):
        [batch] = stoker.Loader(data.select_columns(name).rename_columns({name: "x"}), COUNT)
        assert comparable(dict(batch)) == comparable({"x": whole[name]})


def test_a_blend_is_mixed_across_its_sources_or_within_each():
    first, second = photos().select(range(12)), photos().select(range(12, COUNT))
    for data, crosses in [
        (mixed(stoker.blend([first, second]), cutmix=0), True),
        (stoker.blend([mixed(first, cutmix=0), mixed(second, cutmix=0)]), False),
    ]:
        targets = np.concatenate([batch["label"] for batch in stoker.Loader(data, 8)])
        assert (targets[:, :12].any(axis=1) & targets[:, 12:].any(axis=1)).any() == crosses
        assert ((targets > 0).sum(axis=1) == 2).sum() > 15


def test_a_blend_matches_the_classes_of_mixed_sources_by_name():
    def source(names):
        data = stoker.open({"image": np.zeros((2, 2, 2)), "label": [0, 1], "name": names})
        return mixed(data.decode(label=stoker.ClassLabel(names)), p=0)

    batch = stoker.blend([source(["cat", "dog"]), source(["bee", "ant"])])[:]
    names = ["ant", "bee", "cat", "dog"]
    assert [names[number] for number in batch["label"].argmax(axis=1)] == list(batch["name"])


def test_a_crop_report_survives_a_map_before_mixup():
    data = photos(return_crop=True).map(dict)
    [batch] = stoker.Loader(mixed(data, cutmix=0), COUNT)
    assert batch["image"]["crop"].shape == (COUNT, 4)
    batch["image"] = batch["image"]["image"]
    assert check(batch, photos()[:]["image"]) == {"blend", "none"}


def test_labels_are_smoothed_and_probabilities_are_mixed():
    values = np.eye(4)
    data = stoker.open({"x": values, "number": [0, 1, 2, 3], "soft": values})
    for label in ("number", "soft"):
        [batch] = stoker.Loader(data.mixup("x", label, cutmix=0, smoothing=0.2, num_classes=4), 4)
        assert 0 < batch["x"][0, 0] < 1
        np.testing.assert_allclose(batch[label], 0.8 * batch["x"] + 0.05, atol=1e-6)
    alone = data.mixup("x", "number", cutmix=0, num_classes=4)
    assert alone[2]["number"] == pytest.approx([0.025, 0.025, 0.925, 0.025])
    assert alone[:0]["number"].shape == (0, 4)


def test_an_array_that_the_user_holds_is_not_modified():
    held = photos()[:]["image"]
    data = mixed(photos().map(lambda batch: {"image": held}, batched=True), cutmix=0)
    [batch] = stoker.Loader(data, COUNT)
    assert check(batch, held) == {"blend", "none"}
    np.testing.assert_array_equal(held, photos()[:]["image"])


def test_a_row_without_a_picture_or_a_label_is_bad():
    data = stoker.open({"image": [None, *FILES[1:6]], "label": [0, 1, None, -1, 4, 6]})
    data = mixed(data.decode(image=stoker.Image()), num_classes=6)
    for row, message in [(0, "'image': it is null"), (2, "'label': it is null"), (5, "0 to 5")]:
        with pytest.raises(stoker.DataError, match=f"row {row}.*{message}"):
            data[row]
    [batch] = stoker.Loader(data, 6, on_error="skip")
    assert batch.ids.tolist() == [1, 4] and check(batch, photos()[:]["image"]) != {"none"}


def shares(count, **options):
    """Returns the share that each of some pairs exchanged, and whether that was by cutmix."""
    pictures = np.zeros((2 * count, 9, 14), np.float32)
    pictures[count:] = 1
    data = stoker.open({"image": pictures, "label": np.repeat([0, 1], count)})
    [batch] = stoker.Loader(mixed(data, num_classes=2, mode="pair", **options), 2 * count)
    return batch["label"][:count, 1], np.ptp(batch["image"][:count], axis=(1, 2)) == 1


def distance(first, second):
    """The largest difference between two cumulative distributions of shares."""
    edges = np.linspace(0.001, 0.999, 200)
    return np.abs((first < edges[:, None]).mean(1) - (second < edges[:, None]).mean(1)).max()


@pytest.mark.parametrize("alpha", [1e-4, 0.2, 0.8, 1, 30])
def test_the_share_follows_a_beta_distribution(alpha):
    expected = np.random.default_rng(0).beta(alpha, alpha, 50_000)
    assert distance(shares(5000, alpha=alpha, cutmix=0)[0], expected) < 0.03


def test_the_probabilities_and_the_mode_are_followed():
    share, cut = shares(5000, p=0.6, switch=0.25, alpha=2, cutmix=9)
    assert ((share > 0).mean(), cut.mean()) == pytest.approx((0.6, 0.15), abs=0.025)
    for mode, count in [("batch", 1), ("pair", 11)]:
        [batch] = stoker.Loader(mixed(photos(), cutmix=0, mode=mode), COUNT)
        assert len(set(batch["label"].diagonal()[:11])) == count


def test_the_draws_are_frozen():
    assert zlib.crc32(shares(200)[0].tobytes()) == 749243893


@pytest.mark.peer
def test_the_draws_follow_timm():
    import torch
    from timm.data import Mixup

    np.random.seed(0)
    pictures = torch.zeros(40_000, 1, 9, 14)
    pictures[20_000:] = 1
    mixup = Mixup(0.8, 1.0, prob=0.9, mode="pair", label_smoothing=0, num_classes=2)
    pictures, targets = mixup(pictures, torch.arange(40_000) // 20_000)
    their_cuts = np.ptp(pictures[:20_000].numpy(), axis=(1, 2, 3)) == 1
    (ours, our_cuts), theirs = shares(20_000, p=0.9), targets[:20_000, 1].numpy()
    assert our_cuts.mean() == pytest.approx(their_cuts.mean(), abs=0.02)
    assert distance(ours[our_cuts], theirs[their_cuts]) < 0.03
    assert distance(ours[~our_cuts], theirs[~their_cuts]) < 0.03


def test_the_config_holds_the_options():
    view = json.loads(json.dumps(photos().mixup("image", "label", p=0.5).config()))["views"][-1]
    names = "view", "image", "alpha", "num_classes", "p"
    assert [view[name] for name in names] == ["mixup", "image", 0.8, COUNT, 0.5]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda data: data.mixup("image", "lable"), "Did you mean 'label'"),
        (lambda data: data.mixup("image", "row"), "needs num_classes"),
        (lambda data: data.mixup("label", "label"), "two fields"),
        (lambda data: mixed(data, alpha=math.nan), "alpha is a number"),
        (lambda data: mixed(data, alpha=0, cutmix=0), "pass p=0"),
        (lambda data: mixed(data, mode="elem"), "Unknown mode"),
        (lambda data: mixed(data.decode(image=stoker.Views([stoker.Image()]))), "has Views"),
        (lambda data: mixed(data).decode(row=stoker.Mask(follow="image")), "would not match"),
        (lambda data: mixed(mixed(data).map(dict)), "only once"),
        (lambda data: mixed(data).pack("row", 4), "pack cannot follow"),
        (lambda data: mixed(data.decode(image=stoker.Raw()))[:4], "arrays of one shape"),
        (lambda data: mixed(data.decode(image=stoker.Image(crop="random")))[:9], "one shape"),
        (lambda data: mixed(data.decode(label=str), num_classes=3)[:4], "a class number"),
        (lambda data: mixed(data.map(lambda row: {"image": np.ones(3)}))[:4], "Pass cutmix=0"),
    ],
)
def test_misuse_is_refused(use, message):
    with pytest.raises(ValueError, match=message):
        use(photos())
