"""Tests the operations of `stoker.augment` as options of `stoker.Image`."""

import json
import math
import pickle

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import stoker
import stoker.augment
from stoker import augment

from support import comparable, picture

FILES = [picture(seed, (40, 30), "PNG" if seed % 2 else "JPEG") for seed in range(12)]


def photos(operations=(), **options):
    return stoker.open({"image": FILES}).decode(image=stoker.Image(augment=operations, **options))


def epoch(data, batch_size=12, **options):
    return np.concatenate([batch["image"] for batch in stoker.Loader(data, batch_size, **options)])


def roll(picture, rng):
    return np.roll(picture, rng.integers(1000), axis=1)


EVERYTHING = [
    augment.RandAugment(),
    augment.TrivialAugment(p=0.5),
    augment.Function(roll, random=True, p=0.5),
    augment.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
    augment.OneOf([augment.Grayscale(), [augment.Solarize(), augment.GaussianBlur()], np.flipud]),
    augment.Affine(10, 0.1, (0.9, 1.1), 5, fill=(1, 2, 3)),
    augment.Erase(p=0.5),
]


def test_operations_pickle_compare_and_appear_in_the_config():
    image = stoker.Image(size=16, augment=EVERYTHING)
    copy = pickle.loads(pickle.dumps(image))
    assert copy == image and hash(copy) == hash(image)
    config = json.loads(json.dumps(photos(EVERYTHING).config()))["features"]["image"]["augment"]
    assert [entry["type"] for entry in config] == [type(item).__name__ for item in EVERYTHING]
    assert config[2]["fn"].endswith(".roll")
    assert config[3]["brightness"] == [0.6, 1.4] and config[3]["p"] == 0.8
    assert config[4]["operations"][1][0] == {"type": "Solarize", "threshold": 128, "p": 1}


def test_a_sample_depends_only_on_the_seed_and_its_position():
    # A worker process cannot import this module, so it gets a lambda in place of `roll`.
    shuffle = augment.Function(lambda picture, rng: rng.permutation(picture), random=True)
    operations = [*EVERYTHING[:2], shuffle, *EVERYTHING[3:]]
    data = photos(operations, size=24, crop="random", mean=0.5, std=0.25)
    expected = epoch(data)
    assert comparable(epoch(data, 5, threads=2)) == comparable(expected)
    assert comparable(epoch(data, 4, executor="processes", threads=1)) == comparable(expected)
    assert all((a != b).any() for a, b in zip(epoch(data, seed=1), expected, strict=True))


def test_only_operations_that_draw_make_a_feature_random():
    fixed = [augment.Grayscale(), augment.GaussianBlur(sigma=1), np.flipud, augment.Erase(p=0)]
    assert not stoker.Image(augment=fixed).is_random
    for operation in [*EVERYTHING, augment.Solarize(p=0.5), augment.Function(roll, random=True)]:
        assert stoker.Image(augment=[*fixed, [operation]]).is_random


def test_a_fixed_list_gives_what_torchvision_gives():
    from torchvision.transforms import functional

    affine = augment.Affine((20, 20), scale=1.1, shear=(5, 5), fill=(9, 8, 7))
    operations = [augment.ColorJitter(contrast=(1.3, 1.3)), affine, augment.GaussianBlur(sigma=1)]
    ours = photos(operations, interpolation="bicubic")[:]["image"]
    for result, plain in zip(ours, photos()[:]["image"], strict=True):
        image = functional.adjust_contrast(PIL.Image.fromarray(plain), 1.3)
        image = functional.affine(image, 20, [0, 0], 1.1, [5, 0], PIL.Image.BICUBIC, (9, 8, 7))
        assert np.abs(result - np.asarray(functional.gaussian_blur(image, 7, 1), int)).mean() < 1


def test_functions_run_in_order_between_the_native_operations():
    def halve(picture):
        picture //= 2
        return picture

    def mirror(picture):
        return PIL.ImageOps.mirror(PIL.Image.fromarray(picture))

    operations = [halve, augment.Solarize(64), mirror, halve, augment.Solarize(0)]
    halved = photos()[:]["image"] // 2
    expected = 255 - np.where(halved < 64, halved, 255 - halved)[:, :, ::-1] // 2
    np.testing.assert_array_equal(photos(operations)[:]["image"], expected)
    normalised = photos(operations, mean=0.5, std=0.5)[:]["image"]
    np.testing.assert_allclose(normalised, expected / 127.5 - 1, atol=1e-6)


def test_a_function_does_not_change_what_the_other_operations_give():
    native = [augment.RandAugment(4), augment.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    options = {"size": 24, "crop": "random", "dtype": "float16"}
    expected = epoch(photos([*native, [], augment.Erase()], **options))
    assert comparable(epoch(photos([*native, np.copy, augment.Erase()], **options))) == comparable(
        expected
    )


def test_what_a_function_returns_is_never_modified():
    constant = np.full((30, 40, 3), 9, np.uint8)
    data = photos([lambda _: constant, lambda picture: np.add(picture, 1, out=picture)])
    assert (data[:]["image"] == 10).all() and (constant == 9).all()


def test_a_grey_picture_may_come_back_without_its_channel_axis():
    data = photos([lambda picture: 255 - picture[:, :, 0]], mode="L")
    np.testing.assert_array_equal(data[:]["image"], 255 - photos(mode="L")[:]["image"])


def test_each_function_gets_its_own_generator():
    draws = []

    def note(picture, rng):
        draws.append(rng.random())
        return picture

    epoch(photos([augment.Function(note, random=True)] * 2), prefetch=0)
    assert len(set(draws)) == 24


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda picture: 1 / 0, "division by zero"),
        (lambda picture: None, "must return uint8 of shape .30, 40, 3., but returned NoneType"),
        (lambda picture: picture / 2, "returned float64"),
        (lambda picture: picture[1:], "returned uint8 of shape .29, 40, 3."),
    ],
)
def test_a_function_that_fails_makes_one_bad_sample(function, message):
    plain = photos()[:]["image"]
    data = photos([lambda picture: function(picture) if (picture == plain[3]).all() else picture])
    with pytest.raises(stoker.DataError, match=f"row 3, field 'image'.*{message}"):
        data[:]
    np.testing.assert_array_equal(epoch(data, on_error="skip"), np.delete(plain, 3, axis=0))


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (2, 2), (33, 3)])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_extreme_options_work_on_tiny_pictures(size, mode):
    operations = [
        augment.RandAugment(20, 10, 5, p=1),
        augment.TrivialAugment(),
        augment.ColorJitter(99, 99, 99, 0.5),
        augment.GaussianBlur(sigma=(0, 32)),
        augment.GaussianBlur(sigma=0, kernel_size=193),
        augment.Affine(360, 1, (0.01, 100), (-89, 89, -89, 89)),
        augment.Erase(area=(0, 1), aspect=(1e-6, 1e6), value=300),
    ]
    assert epoch(photos(operations, size=size, mode=mode)).shape == (12, *size, len(mode))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: augment.Grayscale(p=1.5), "p is a number from 0 to 1"),
        (lambda: augment.Grayscale(p=math.nan), "p is a number"),
        (lambda: augment.RandAugment(magnitude=11), "magnitude is a number from 0 to 10"),
        (lambda: augment.RandAugment(1.5), "count must be a whole number"),
        (lambda: augment.RandAugment("rand-m9"), "count is a number"),
        (lambda: augment.RandAugment(operations=["Rotate"]), "Did you mean 'rotate'"),
        (lambda: augment.RandAugment(operations="rotate"), "operations is a list"),
        (lambda: augment.TrivialAugment(interpolation="lanczos"), "Unknown interpolation"),
        (lambda: augment.TrivialAugment(fill=0.5), "fill is a level"),
        (lambda: augment.ColorJitter(-0.1), "brightness is a number from 0"),
        (lambda: augment.ColorJitter(hue=0.6), "hue is a number from 0 to 0.5"),
        (lambda: augment.GaussianBlur(sigma=(2, 1)), "sigma is a number or .min, max."),
        (lambda: augment.GaussianBlur(kernel_size=4), "odd"),
        (lambda: augment.Solarize(0.5), "threshold must be a whole number"),
        (lambda: augment.Affine(translate=10), "translate is a fraction"),
        (lambda: augment.Affine(scale=0), "scale is a number"),
        (lambda: augment.Affine(shear=90), "shear is a number"),
        (lambda: augment.Erase(value="pixel"), "value is 'noise'"),
        (lambda: augment.OneOf([]), "list of operations"),
        (lambda: augment.OneOf([np.flipud], [1, 2]), "for each of the 1 operations"),
        (lambda: augment.OneOf([np.flipud], [0]), "not only zeros"),
        (lambda: stoker.Image(augment=[augment.Erase]), "not its class: Erase"),
        (lambda: stoker.Image(augment="rand-m9"), "neither an operation nor a function"),
    ],
)
def test_an_impossible_option_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_torchvision_transform_is_refused_since_it_would_ignore_an_array():
    from torchvision.transforms import v2

    with pytest.raises(ValueError, match="torchvision's RandomInvert does not work on a bare"):
        stoker.Image(augment=[v2.RandomInvert()])
    with pytest.raises(ValueError, match="does not work on a bare"):
        stoker.Image(augment=[type("Own", (v2.Transform,), {"__module__": __name__})()])
