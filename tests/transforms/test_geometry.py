"""The geometry of `stoker.Image`: padding, flips, crops, and sizes that follow the image."""

import io
import itertools
import math
from collections import Counter

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import AspectSizes, FixedCrop, Image, NativeSize, ScaleJitter

from support import picture

ASPECTS = AspectSizes([(24, 12), (16, 16), (12, 24)])
NATIVE = NativeSize(20 * 16, 4, min_pixels=64)


def encoded(array, format="PNG"):
    file = io.BytesIO()
    (PIL.Image.fromarray(array) if isinstance(array, np.ndarray) else array).save(file, format)
    return file.getvalue()


def noise(height, width):
    return np.random.default_rng(0).integers(1, 256, (height, width, 3), dtype=np.uint8)


def decoded(files, *arguments, **options):
    """Returns a dict for each file, with the image and what `return_crop` reports."""
    data = stoker.open({"x": files}).decode(x=Image(*arguments, return_crop=True, **options))
    return [row["x"] for row in data]


def from_pillow(file, sample, interpolation, fill, scaled_first):
    """Makes a sample's image again, from the file and what `return_crop` reports."""
    source, (height, width) = PIL.Image.open(io.BytesIO(file)), sample["image"].shape[:2]
    left, top, *size = sample.get("placement", (0, 0, width, height))
    x, y, crop_width, crop_height = sample["crop"].tolist()
    box = x, y, min(x + crop_width, source.width), min(y + crop_height, source.height)
    method = PIL.Image.Resampling[interpolation.upper()]
    part = (
        source.resize(size, method, box) if scaled_first else source.crop(box).resize(size, method)
    )
    part = np.asarray(part)[:: -1 if sample["vflip"] else 1, :: -1 if sample["flip"] else 1]
    canvas = np.full((height, width, 3), fill, np.uint8)
    canvas[top : top + size[1], left : left + size[0]] = part
    return canvas


CROPS = [None, "center", "random", (1, 2, 5, 3), FixedCrop(), FixedCrop(3), ScaleJitter()]


@pytest.mark.parametrize("size", [None, (14, 20), ASPECTS, NATIVE], ids=repr)
def test_every_combination_is_refused_or_matches_pillow(size):
    shapes = [(41, 30), (9, 11), (17, 60)]
    files = [picture(n, shape, kind) for n, shape in enumerate(shapes) for kind in ("JPEG", "BMP")]
    filters, accepted = itertools.cycle(["bicubic", "bilinear", "lanczos"]), 0
    for resize, crop, fit in itertools.product([None, 16], CROPS, ["stretch", "pad"]):
        options = {"size": size, "resize": resize, "crop": crop, "fit": fit}
        try:
            pads = "placement" in decoded(files[:1], **options)[0]
        except ValueError as error:
            assert isinstance(error, stoker.StokerError)
            with pytest.raises(ValueError):
                Image(**options)
            continue
        accepted += 1
        style = {"interpolation": next(filters), "fill": (9, 99, 199) if pads else 0}
        samples = decoded(files, flip=0.5, vflip=0.5, dct_scaling=False, **options, **style)
        for file, sample in zip(files, samples, strict=True):
            scaled_first = sample["crop"].dtype == np.float32
            expected = from_pillow(file, sample, **style, scaled_first=scaled_first)
            assert np.abs(sample["image"] - expected.astype(int)).max() <= 2, options
    assert accepted == {None: 6, (14, 20): 19, ASPECTS: 5, NATIVE: 4}[size]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(fit="pad"), "needs a size"),
        (lambda: Image(crop=ScaleJitter()), "needs a size"),
        (lambda: Image(size=8, fit="cover"), "fit"),
        (lambda: Image(size=8, interpolation="cubic"), "bicubic"),
        (lambda: Image(vflip=2), "probability"),
        (lambda: Image(size=8, fit="pad", fill=0.5), "0 to 255"),
        (lambda: Image(size=8, fit="pad", fill=256), "0 to 255"),
        (lambda: Image(size=8, fit="pad", fill=-1), "0 to 255"),
        (lambda: Image("L", size=8, fit="pad", fill=(1, 2, 3)), "each channel"),
        (lambda: Image(size=8, crop=FixedCrop(8)), "could miss"),
        (lambda: Image(size=ASPECTS, crop="random"), r"FixedCrop\(\) for a random part"),
        (lambda: Image(size=NATIVE, resize=8), "leave resize out"),
        (lambda: FixedCrop(-1), "padding"),
        (lambda: ScaleJitter((2, 1)), "scale"),
        (lambda: AspectSizes(), "either"),
        (lambda: AspectSizes(1024), "pass pixels="),
        (lambda: AspectSizes((512, 512)), "list of"),
        (lambda: AspectSizes([(8, 8), (16, 16)]), "same aspect ratio"),
        (lambda: AspectSizes([(8, 8)], multiple=8), "go with pixels"),
        (lambda: AspectSizes(pixels=1024), "height times a width"),
        (lambda: NativeSize(100, 28), "one patch"),
        (lambda: NativeSize(1000, 28, 2000), "min_pixels"),
    ],
)
def test_impossible_options_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_letterboxing_centres_the_picture_and_normalises_the_padding():
    (sample,) = decoded([picture(0, (40, 10))], size=(20, 20), fit="pad", fill=51, mean=0.1, std=2)
    assert sample["placement"].tolist() == [0, 7, 20, 5]
    assert np.allclose(np.delete(sample["image"], range(7, 12), axis=0), (0.2 - 0.1) / 2)
    assert set(sample) == {"image", "crop", "flip", "placement"}
    (thin,) = decoded([picture(0, (1, 900))], size=8, fit="pad")
    assert thin["placement"].tolist() == [3, 0, 1, 8]


def test_a_centre_crop_can_pad_as_torchvision_does():
    array = noise(3, 11)
    (sample,) = decoded([encoded(array)], size=(6, 8), crop="center", fit="pad")
    assert np.array_equal(sample["image"], np.pad(array, [(1, 2), (0, 0), (0, 0)])[:, 2:10])


@pytest.mark.parametrize(("shape", "padding"), [((4, 4), 1), ((6, 2), 0), ((1, 5), 1)])
def test_fixed_crops_are_uniform_over_the_padded_picture(shape, padding):
    array = noise(*shape)
    # As in torchvision, what the padded picture lacks is added on both sides.
    margins = [(padding + max(4 - edge - 2 * padding, 0),) * 2 for edge in shape]
    padded = np.pad(array, [*margins, (0, 0)])[::-1, ::-1]
    windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 4, 3)).reshape(-1, 48)
    image = Image(size=4, crop=FixedCrop(padding), flip=1, vflip=1)
    crops = stoker.open({"x": [encoded(array)] * 900}).decode(x=image)["x"]
    counts = Counter(map(bytes, crops.reshape(-1, 48)))
    assert set(counts) == set(map(bytes, windows))
    assert min(counts.values()) > 0.6 * 900 / len(windows)


def test_scale_jitter_scales_uniformly_and_pads_the_far_sides():
    image = Image(size=40, crop=ScaleJitter((0.25, 2)), flip=0.5, return_crop=True)
    batch = stoker.open({"x": [picture(0, (100, 50))] * 600}).decode(x=image)["x"]
    crops, placements = batch["crop"], batch["placement"]
    factors = placements[:, 2:] / crops[:, 2:] * 100 / 40
    assert np.abs(factors[:, 0] - factors[:, 1]).max() < 0.05
    assert np.allclose(np.quantile(factors, [0, 0.5, 1]), [0.25, 1.125, 2], atol=0.1)
    assert not placements[:, :2].any()
    assert (placements[factors[:, 0] > 1, 2] == 40).all()
    offsets = (crops[:, 0] / (100.01 - crops[:, 2]))[factors[:, 0] > 1.2]
    assert np.allclose(np.quantile(offsets, [0, 0.5, 1]), [0, 0.5, 1], atol=0.1)


def test_scale_jitter_of_one_is_a_letterbox_in_the_corner():
    options = {"size": 20, "crop": ScaleJitter((1, 1))}
    (sample,) = decoded([picture(0, (40, 10))], **options)
    assert sample["placement"].tolist() == [0, 0, 20, 5]
    assert not Image(**options).is_random


def test_generated_sizes_are_among_those_of_sdxl():
    short = [512, 576, 640, 704, 768, 832, 896, 960, 1024]
    long = [2048, 1792, 1600, 1472, 1344, 1216, 1152, 1088, 1024]
    expected = {*zip(short, long, strict=True), *zip(long, short, strict=True)}
    assert set(AspectSizes(pixels=1024 * 1024).choices) == expected


@given(st.integers(1, 70), st.integers(1, 70))
def test_aspect_sizes_cover_the_nearest_size_without_distortion(height, width):
    (sample,) = decoded([picture(0, (width, height))], size=ASPECTS)
    nearest = min(
        ASPECTS.choices, key=lambda size: abs(math.log(size[1] / size[0] * height / width))
    )
    assert sample["image"].shape == (*nearest, 3)
    assert sample["original_size"].tolist() == [height, width]
    left, top, crop_width, crop_height = sample["crop"]
    assert crop_width == width or crop_height == height
    scale = max(nearest[0] / height, nearest[1] / width)
    assert np.allclose([crop_height * scale, crop_width * scale], nearest, atol=0.51)
    centre = [left + crop_width / 2, top + crop_height / 2]
    assert np.allclose(centre, [width / 2, height / 2], atol=0.55 / scale)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 40), st.data())
def test_native_sizes_keep_to_the_budget(height, width, most, data):
    least = data.draw(st.integers(0, most))
    size = NativeSize(most * 49, 7, least * 49)
    (sample,) = decoded([picture(0, (width, height))], size=size)
    rows, columns = np.array(sample["image"].shape[:2]) / 7
    assert rows.is_integer()
    assert columns.is_integer()
    assert 1 <= rows * columns <= most
    if max(least, 1) <= round(height / 7) * round(width / 7) <= most:
        assert (rows, columns) == (round(height / 7), round(width / 7))


@pytest.mark.peer
def test_native_sizes_are_those_of_qwen():
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    size = NativeSize(1280 * 28 * 28, 28, min_pixels=4 * 28 * 28)
    sizes = np.exp(np.random.default_rng(0).uniform(3, 8.2, (20_000, 2))).astype(np.int64)
    expected = [
        smart_resize(*pair, 28, size.min_pixels, size.max_pixels) for pair in sizes.tolist()
    ]
    assert np.array_equal(size.outputs(sizes), expected)


@pytest.mark.parametrize("interpolation", ["bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("float32", 1)])
def test_deep_pictures_follow_the_same_plan(interpolation, dtype, white):
    levels = np.kron([[0, 255, 0], [255, 0, 255]], np.ones((5, 7))).astype(np.uint8)
    levels[:2, :2] = 100
    options = {"size": 32, "fit": "pad", "fill": 77, "vflip": 1, "interpolation": interpolation}
    files = [encoded(levels), encoded((levels * (white / 255)).astype(dtype), "TIFF")]
    plain, deep = (sample["image"].astype(int) for sample in decoded(files, "L", **options))
    # Only the 8-bit picture is clipped between the two passes of the filter.
    assert np.abs(plain - deep).mean() < 1
    assert np.abs(plain - deep).max() < 40
    (stored,) = decoded(files[1:], None, **options)
    assert stored["image"][0, 0, 0] == pytest.approx(77 / 255 * white)


def test_palette_indices_are_not_blended_and_alpha_is_padded_with_fill():
    indices = PIL.Image.fromarray(np.array([[3, 200]], np.uint8))
    indices.putpalette(list(range(256)) * 3)
    options = {"size": 8, "fit": "pad", "interpolation": "lanczos", "flip": 1}
    (sample,) = decoded([encoded(indices)], None, fill=255, **options)
    expected = np.pad(np.kron([[200, 3]], np.ones((4, 4))), [(2, 2), (0, 0)], constant_values=255)
    assert np.array_equal(sample["image"][:, :, 0], expected)
    glass = encoded(np.full((2, 4, 4), (255, 0, 0, 128), np.uint8))
    (sample,) = decoded([glass], "RGBA", fill=(1, 2, 3, 0), **options)
    assert sample["image"][1:3, 0].tolist() == [[1, 2, 3, 0], [255, 0, 0, 128]]
