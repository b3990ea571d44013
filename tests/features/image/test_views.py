import pickle

import numpy as np
import pytest
from pictures import ImageSource, bilinear, cut, distance, encode, jpeg, scene, upright

import stoker
from stoker import augment

from support import comparable

FILES = [
    jpeg(90, 70),
    jpeg(61, 83, "grey"),
    jpeg(75, 64, "4:2:2", orientation=6),
    jpeg(80, 66, progressive=True, orientation=3),
    encode(scene(70, 65), "PNG"),
    encode(scene(66, 70), "WEBP", lossless=True),
    encode(scene(64, 72), "BMP"),
]
LARGE = stoker.Image(size=32, crop="random", flip=0.5)
SMALL = stoker.Image(size=(12, 16), crop=stoker.RandomCrop(area=(0.05, 0.4)), mean=0.5, std=0.25)


def viewed(images, files=FILES):
    return stoker.open(ImageSource(files)).decode(image=stoker.Views(images))


def first_batch(data, **options):
    return next(iter(stoker.Loader(data, len(data), **options)))["image"]


def test_each_view_is_its_own_crop_of_the_upright_file():
    options = {"crop": "random", "flip": 0.5, "return_crop": True, "dct_scaling": False}
    images = [stoker.Image(size=size, **options) for size in (40, 40, (9, 20))]
    views = first_batch(viewed(images))
    for view in views:
        for file, image, crop, flip in zip(FILES, *view.values(), strict=True):
            assert distance(image, bilinear(upright(file), crop, image.shape[:2], flip)) < 0.5
    assert (views[0]["crop"] != views[1]["crop"]).any(axis=1).all()


def test_distant_views_without_a_size_are_exact():
    boxes = [(1, 2, 9, 5), (40, 47, 20, 16)]
    *crops, whole = viewed([*(stoker.Image(crop=box) for box in boxes), stoker.Image()])[:]["image"]
    for row, file in enumerate(FILES):
        np.testing.assert_array_equal(whole[row], upright(file))
        for box, view in zip(boxes, crops, strict=True):
            np.testing.assert_array_equal(view[row], cut(upright(file), box))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("interpolation", ["bilinear", "lanczos"])
def test_a_jpeg_is_reduced_only_as_far_as_every_view_allows(progressive, interpolation):
    file = jpeg(400, 300, progressive=progressive)

    def views(*sizes, **options):
        options |= {"interpolation": interpolation, "crop": (37, 21, 333, 251)}
        return viewed([stoker.Image(size=size, **options) for size in sizes], [file])[0]["image"]

    exact = views(12, 40, 200, dct_scaling=False)
    np.testing.assert_equal(views(12, 40, 200), exact)
    for ours, theirs in zip(views(12, 40), exact, strict=False):
        assert 0 < distance(ours, theirs) < 2


def test_the_seek_index_changes_no_view():
    files = [jpeg(400 + row, 150, noise=60, quality=95) for row in range(3)]
    data = viewed([LARGE, SMALL, SMALL], files)
    expected = first_batch(data)
    data.build_index(jpeg=True)
    np.testing.assert_equal(first_batch(data), expected)


@pytest.mark.parametrize("format", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("small", [[], [SMALL]])
@pytest.mark.parametrize("map_options", [None, {}, {"batched": True}])
def test_rows_and_batches_are_lists_of_views(format, small, map_options):
    data = viewed([LARGE, LARGE, *small])
    expected = first_batch(data)
    if map_options is not None:
        data = data.map(lambda row: {"image": row["image"][::-1]}, **map_options)
        expected.reverse()
    data = data.with_format(format)
    batch, row = first_batch(data), data[2]["image"]
    assert type(batch) is type(row) is list
    for view, one, wanted in zip(batch, row, expected, strict=True):
        wanted = np.moveaxis(wanted, -1, 1) if format == "torch" else wanted
        assert type(view).__module__.startswith(format) and one.shape == wanted.shape[1:]
        np.testing.assert_array_equal(np.asarray(view), wanted, strict=True)


def test_map_may_turn_the_views_into_one_array():
    data = viewed([LARGE, LARGE])
    stacked = data.map(lambda row: {"image": np.stack(row["image"])})
    np.testing.assert_array_equal(first_batch(stacked), np.stack(first_batch(data), axis=1))


def test_a_file_that_is_bad_for_one_view_is_left_out_of_all():
    files = [FILES[0], FILES[0][:-300], jpeg(20, 20), b"", encode(scene(9, 9), "BMP"), FILES[6]]
    data = viewed([LARGE, stoker.Image(crop=(0, 0, 30, 30))], files)
    (batch,) = stoker.Loader(data, 6, on_error="skip")
    assert batch.ids.tolist() == [0, 5]
    assert [view.shape for view in batch["image"]] == [(2, 32, 32, 3), (2, 30, 30, 3)]
    (replaced,) = stoker.Loader(data, 6, on_error="replace")
    for view, kept in zip(replaced["image"], batch["image"], strict=True):
        np.testing.assert_array_equal(view[[0, 5]], kept)


def test_null_rows_and_empty_batches():
    data = stoker.open({"image": [FILES[0], None]}).decode(image=stoker.Views([LARGE, SMALL]))
    assert data[1]["image"] is None
    assert [(view[0].shape, view[1]) for view in data[:]["image"]] == [
        ((32, 32, 3), None),
        ((12, 16, 3), None),
    ]
    assert [view.shape for view in viewed([LARGE, SMALL])[:0]["image"]] == [
        (0, 32, 32, 3),
        (0, 12, 16, 3),
    ]


def test_views_of_a_blend():
    data = stoker.blend([viewed([LARGE, SMALL], FILES[:3]), viewed([LARGE, SMALL], FILES[3:])])
    assert [view.shape[1:] for view in first_batch(data)] == [(32, 32, 3), (12, 16, 3)]
    uneven = first_batch(stoker.blend([viewed([LARGE]), viewed([LARGE, SMALL])]))
    assert {(type(row), len(row)) for row in uneven} == {(list, 1), (list, 2)}


def test_normalize_on_device_gives_the_cpus_values():
    turned = stoker.Image(size=24, mean=(0.2, 0.5, 0.7), augment=[augment.RandAugment(count=4)])
    data = viewed([turned, LARGE, SMALL]).with_format("torch")
    on_device = first_batch(data, normalize_on_device=True)
    assert comparable(on_device) == comparable(first_batch(data))


def test_repr_config_and_pickle():
    views = stoker.Views([stoker.Image(size=8), *[stoker.Image(size=4, vflip=0.5)] * 3])
    assert eval(repr(views), {"Views": stoker.Views, "Image": stoker.Image}) == views
    assert pickle.loads(pickle.dumps(views)) == views and views.is_random
    config = viewed(views.images).config()["views"][0]["features"]["image"]
    assert [image.get("vflip") for image in config["images"]] == [None, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "one or more"),
        (LARGE, "a list"),
        ([LARGE, stoker.Raw()], "stoker.Image"),
        ([LARGE, stoker.Image("L")], "same mode"),
        ([stoker.Image(decoder="nvjpeg")], "decoder='auto'"),
    ],
)
def test_impossible_views_are_refused(images, message):
    with pytest.raises(ValueError, match=message):
        stoker.Views(images)
