"""`Image(augment=...)` on each kind of file. The operations themselves are tested elsewhere."""

import pickle

import numpy as np
import PIL.Image
import pytest
from pictures import batch, dataset, encode, jpeg, scene

import stoker
from stoker import augment
from stoker.columns import Blobs
from stoker.extend import Context

PIXELS = scene(50, 40)
FILES = [
    jpeg(50, 40),
    jpeg(41, 57, "grey", orientation=5),
    jpeg(45, 44, progressive=True, orientation=8),
    encode(PIL.Image.fromarray(PIXELS).convert("CMYK"), orientation=6),
    encode(PIXELS, "PNG", orientation=7),
    encode(PIL.Image.fromarray(PIXELS).quantize(), "PNG"),
    encode(np.dstack([PIXELS, PIXELS[::-1, :, 0]]), "PNG"),
    encode(PIXELS[:, :, 0] * np.uint16(257), "PNG"),
    encode(PIXELS, "WEBP"),
    encode(PIXELS, "TIFF", orientation=6),
    encode(PIXELS[:1, :1], "GIF"),
]
GEOMETRY = {"size": (20, 28), "crop": "random", "flip": 0.5, "vflip": 0.5, "fit": "pad", "fill": 9}
SOLARIZE = augment.Solarize(threshold=128, p=1)


def solarized(images):
    return np.where(images >= 128, 255 - images, images)


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("decoder", ["auto", "pillow"])
def test_operations_come_after_the_geometry_and_before_normalisation(mode, decoder):
    options = GEOMETRY | {"mode": mode, "decoder": decoder, "interpolation": "bicubic"}
    expected = batch(FILES, **options)
    expected[..., :3] = solarized(expected[..., :3])
    np.testing.assert_array_equal(batch(FILES, augment=[SOLARIZE], **options), expected)
    floats = batch(FILES, augment=[SOLARIZE], mean=0.5, std=0.25, **options)
    np.testing.assert_allclose(floats, (expected / 255 - 0.5) / 0.25, atol=1e-5)


@pytest.mark.parametrize("geometry", [GEOMETRY, {}])
@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_a_function_gives_what_the_same_operation_does(geometry, format):
    def images(operation):
        data = dataset(FILES, augment=[operation], mean=0.5, **geometry).with_format(format)
        return [np.asarray(image) for image in batch(data, threads=2)]

    np.testing.assert_equal(images(solarized), images(SOLARIZE))


def test_a_function_that_fails_makes_one_bad_sample():
    def needs_width(image):
        assert image.shape[1] > 1, "too narrow"
        return image

    data = dataset([FILES[0], FILES[-1], b"", FILES[3]], augment=[needs_width])
    assert next(iter(stoker.Loader(data, 4, on_error="skip"))).ids.tolist() == [0, 3]
    with pytest.raises(stoker.DataError, match=r"a function in augment raised .*too narrow"):
        data[1]


@pytest.mark.parametrize("orient", [True, False])
def test_draws_from_headers_are_those_of_the_decode(orient):
    image = stoker.Image(return_crop=True, orient=orient, **GEOMETRY)
    files, keys, bad = Blobs.of([*FILES, b"junk"]), np.arange(len(FILES) + 1, dtype=np.uint64), {}
    decoded = image.decode(files, Context(bad.__setitem__, lambda: keys))
    draws = image.draws(files, keys)
    assert draws.bad == bad and list(bad) == [len(FILES)]
    np.testing.assert_array_equal(draws.plan.crops[:-1], decoded["crop"][:-1])
    np.testing.assert_array_equal(draws.plan.placements[:-1], decoded["placement"][:-1])
    orientations = [1, 5, 8, 6, 7, 1, 1, 1, 1, 6, 1] if orient else [1] * len(FILES)
    assert draws.orientation[:-1].tolist() == orientations


def test_normalize_on_device_gives_the_cpus_values_or_refuses():
    def images(operations, **options):
        data = dataset(FILES, mean=(0.2, 0.5, 0.7), std=0.3, augment=operations, **GEOMETRY)
        return next(iter(stoker.Loader(data.with_format("torch"), 11, **options)))["image"]

    operations = [augment.RandAugment(count=4)]
    assert images(operations, normalize_on_device=True).equal(images(operations))
    with pytest.raises(ValueError, match="Erase writes normalised values"):
        images([augment.Erase()], normalize_on_device=True)


def test_repr_config_and_pickle():
    image = stoker.Image(size=8, fit="pad", fill=[1, 2, 3], augment=[SOLARIZE])
    assert repr(image) == (
        f"Image(mode='RGB', size=8, fit='pad', fill=(1, 2, 3), augment=({SOLARIZE!r},))"
    )
    assert {pickle.loads(pickle.dumps(image))} == {image} and not image.is_random

    def config(**options):
        return dataset(FILES, size=8, **options).config()["views"][0]["features"]["image"]

    assert config(augment=[SOLARIZE]).keys() - config().keys() == {"augment"}
    assert config(augment=[SOLARIZE])["augment"][0]["type"] == "Solarize"


@pytest.mark.parametrize("options", [{"mode": None}, {"dtype": "uint16"}, {"decoder": "nvjpeg"}])
def test_options_that_rule_out_augmentation_are_refused(options):
    with pytest.raises(ValueError, match="augment"):
        stoker.Image(augment=[SOLARIZE], **options)
