"""Compares each augmentation, with fixed parameters, with Pillow, torchvision or NumPy.

The public operations draw their parameters, so these tests hand steps to the kernels directly.
"""

import colorsys
import math

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import on_both_paths, scene
from PIL import ImageEnhance, ImageOps

from stoker import _native
from stoker.features.image.pixels import Output, as_bytes, resize
from stoker.transforms.geometry import Geometry

INVERT, POSTERIZE, SOLARIZE, SOLARIZE_ADD, AUTO_CONTRAST, EQUALIZE = range(6)
BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS, HUE, GRAYSCALE, BLUR, WARP, ERASE = range(6, 15)
BILINEAR, BICUBIC, NEAREST = 0, 1, 3
RESAMPLING = {BILINEAR: PIL.Image.BILINEAR, BICUBIC: PIL.Image.BICUBIC, NEAREST: PIL.Image.NEAREST}
FILL = (124, 116, 104, 7)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BYTES = Output.of()


def apply(picture, *steps, output=BYTES):
    table = np.array([[*step, *[0] * (12 - len(step))] for step in steps], float).reshape(-1, 12)

    def work():
        out = np.empty(output.shape(*picture.shape), output.dtype)
        _native.apply_steps(np.ascontiguousarray(picture), table, output, as_bytes(out))
        return out

    return on_both_paths(work)


def pillow(picture, change):
    image = PIL.Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    return np.asarray(change(image)).reshape(picture.shape)


def errors(actual, expected):
    return np.abs(actual.astype(float) - expected)


def make_picture(width, height, channels, seed, levels):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 1), dtype=np.uint8)
    picture = np.dstack([scene(width, height, seed), noise])[..., :channels]
    return picture // (256 // levels) + (256 - levels) // 2


def pictures(channels=(1, 3)):
    sides = st.integers(1, 4) | st.integers(1, 70)
    seeds, levels = st.integers(0, 99), st.sampled_from([256, 256, 64, 2])
    return st.builds(make_picture, sides, sides, st.sampled_from(channels), seeds, levels)


def with_pillow(image, step):
    code, *values = step
    enhancers = [
        ImageEnhance.Brightness,
        ImageEnhance.Contrast,
        ImageEnhance.Color,
        ImageEnhance.Sharpness,
    ]
    if BRIGHTNESS <= code <= SHARPNESS:
        return enhancers[code - BRIGHTNESS](image).enhance(*values)
    return {
        INVERT: ImageOps.invert,
        POSTERIZE: lambda image, bits: (
            ImageOps.posterize(image, bits) if bits else image.point(lambda _: 0)
        ),
        SOLARIZE: ImageOps.solarize,
        SOLARIZE_ADD: lambda image, add, end: image.point(lambda x: min(255, x + add * (x < end))),
        AUTO_CONTRAST: ImageOps.autocontrast,
        EQUALIZE: ImageOps.equalize,
        GRAYSCALE: lambda image: image.convert("L").convert(image.mode),
    }[code](image, *values)


def steps(code, *parameters):
    return st.tuples(st.just(code), *parameters)


EXACT_STEPS = st.one_of(
    *map(steps, [INVERT, AUTO_CONTRAST, EQUALIZE, GRAYSCALE]),
    steps(POSTERIZE, st.integers(0, 8)),
    steps(SOLARIZE, st.integers(0, 256)),
    steps(SOLARIZE_ADD, st.integers(0, 255), st.integers(0, 256)),
    *(steps(code, st.floats(0, 3)) for code in [BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS]),
)
COLOUR_STEPS = st.one_of(
    EXACT_STEPS,
    steps(HUE, st.floats(-0.5, 0.5)),
    steps(BLUR, st.floats(0, 5), st.integers(0, 15)),
)
SLOPES, SHIFTS = st.just(0) | st.floats(-1, 1), st.just(0) | st.floats(-20, 20)
SCALES = st.just(1) | st.floats(-2, 2)
WARPS = steps(
    WARP,
    *(SCALES, SLOPES, SHIFTS, SLOPES, SCALES, SHIFTS),
    st.sampled_from(list(RESAMPLING)),
    *map(st.just, FILL),
)


@settings(max_examples=120)
@given(pictures(), st.lists(EXACT_STEPS, min_size=1, max_size=4))
def test_chains_of_colour_steps_equal_pillow(picture, chain):
    expected = picture
    for step in chain:
        expected = pillow(expected, lambda image, step=step: with_pillow(image, step))
    np.testing.assert_array_equal(apply(picture, *chain), expected)


@pytest.mark.parametrize("turns", [-0.5, -0.1, -1e-9, 0, 0.013, 1 / 3, 0.5])
def test_hue_is_the_rounded_rotation_in_hsv(turns):
    picture = np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8)
    picture[:10] = picture[:10] // 64 * 85  # These have equal channels, and the extreme levels.
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in picture.reshape(-1, 3).tolist()]
    expected = np.reshape(
        [colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv], (30, 50, 3)
    )
    assert errors(apply(picture, (HUE, turns)), expected).max() < 0.52


@settings(max_examples=30)
@given(pictures(), st.floats(0.05, 4) | st.just(32), st.integers(0, 12) | st.just(96))
def test_blur_is_a_gaussian_with_reflected_edges(picture, sigma, radius):
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    expected = picture.astype(float)
    for axis in (0, 1):
        padding = [(radius * (axis == other),) * 2 for other in range(3)]
        padded = np.pad(expected, padding, "reflect")
        windows = np.lib.stride_tricks.sliding_window_view(padded, len(weights), axis)
        expected = windows @ weights / weights.sum()
    assert errors(apply(picture, (BLUR, sigma, radius)), expected).max() < (
        0.7 if radius < 96 else 1.2
    )


def rotation(degrees, x, y):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


MATRICES = [
    rotation(27, 48, 30),
    rotation(-135, 48, 30),
    (1, 0.271, 0, 0, 1, 0),
    (1, 0, 0, -0.271, 1, 0),
    (1, 0, -40.32, 0, 1, 0),
    (1, 0, 0, 0, 1, 20.71),
    (1, 0, 0.3, 0, 1, -0.4),
    (0.613, 0.1, 9, 0.2, 1.417, -20),
]


@pytest.mark.parametrize("filter", RESAMPLING)
@pytest.mark.parametrize("matrix", MATRICES)
def test_warps_are_close_to_pillow(matrix, filter):
    for picture in (scene(97, 61), scene(97, 61)[..., :1], scene(3, 2), scene(1, 1)):
        options = PIL.Image.AFFINE, matrix, RESAMPLING[filter]
        fill = FILL[: picture.shape[2]]
        image = PIL.Image.fromarray(picture[..., 0] if len(fill) == 1 else picture)
        expected = np.asarray(image.transform(image.size, *options, fillcolor=fill))
        error = errors(
            apply(picture, (WARP, *matrix, filter, *FILL)), expected.reshape(picture.shape)
        )
        if filter == NEAREST:
            assert not error.any()
        else:
            assert error.mean() < 0.2
            # A pixel on the very border of the filled area may fall on its other side.
            assert (error > 1).mean() < 0.001


@pytest.mark.parametrize("filter", RESAMPLING)
def test_warps_by_whole_pixels_only_move_them(filter):
    picture = make_picture(33, 33, 4, 0, 256)
    for matrix, expected in [
        ((1, 0, 0, 0, 1, 0), picture),
        ((-1, 0, 33, 0, 1, 0), picture[:, ::-1]),
        (rotation(90, 16.5, 16.5), np.rot90(picture)),
        ((1, 0, 33, 0, 1, 0), np.broadcast_to(FILL, picture.shape)),
        ((1e30, -1e30, 1e38, 1e30, 1e30, -1e38), np.broadcast_to(FILL, picture.shape)),
    ]:
        np.testing.assert_array_equal(apply(picture, (WARP, *matrix, filter, *FILL)), expected)


@settings(max_examples=40)
@given(WARPS, st.floats(0, 32), st.integers(0, 255))
def test_an_even_picture_stays_even_and_every_filter_fills_the_same_pixels(warp, sigma, level):
    picture = np.full((19, 23, 3), level, np.uint8)
    nearest = (*warp[:7], NEAREST, *FILL)
    blur = BLUR, sigma, math.ceil(3 * sigma)
    np.testing.assert_array_equal(apply(picture, blur, warp), apply(picture, nearest))


@settings(max_examples=40)
@given(pictures([4]), st.lists(COLOUR_STEPS | WARPS, max_size=4))
def test_alpha_is_moved_and_never_recoloured(picture, chain):
    chain.append((ERASE, 0, 0, 2, 2, 1, 5))
    result = apply(picture, *chain)
    np.testing.assert_array_equal(result[..., :3], apply(picture[..., :3], *chain))
    moves = [(*step[:8], FILL[3]) for step in chain if step[0] == WARP]
    np.testing.assert_array_equal(result[..., 3:], apply(picture[..., 3:], *moves))


OUTPUTS = [
    Output.of(dtype, channels_first, *((MEAN, STD) if "float" in dtype else ()))
    for dtype in ("uint8", "uint16", "float16", "float32")
    for channels_first in (False, True)
]


@settings(max_examples=80)
@given(pictures([1, 3, 4]), st.lists(COLOUR_STEPS | WARPS, max_size=5), st.sampled_from(OUTPUTS))
def test_one_call_equals_separate_steps_and_a_plain_conversion(picture, chain, output):
    separate = picture
    for step in chain:
        separate = apply(separate, step)
    expected = np.empty(output.shape(*picture.shape), output.dtype)
    plan = Geometry.of(None, None, None, 0).plan(
        np.array([picture.shape[:2]]), np.zeros(1, np.uint64)
    )
    resize([separate], plan, output, expected)
    np.testing.assert_array_equal(apply(picture, *chain, output=output), expected)


def channels_last(array, output):
    return array.transpose(1, 2, 0) if output.channels_first else array


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_final_erase_writes_values_of_the_output(output):
    picture = scene(20, 10)
    values = (0, -1.2345, 1e-6) if output.dtype.kind == "f" else (0, 7, 255)
    expected = channels_last(apply(picture, (INVERT,), output=output), output)
    expected[3:5, 15:] = expected[:1, :2] = values
    erases = (ERASE, 15, 3, 99, 2, 0, *values), (ERASE, 0, 0, 2, 1, 0, *values)
    result = apply(picture, (INVERT,), *erases, (ERASE, 50, 50, 5, 5, 1), output=output)
    np.testing.assert_array_equal(channels_last(result, output), expected)


@pytest.mark.parametrize("output", OUTPUTS[::2])
def test_an_erase_before_other_steps_writes_the_nearest_level(output):
    picture, erase = scene(20, 10), (ERASE, 2, 3, 9, 5, 0, 0, 1, 2)
    final = apply(picture, erase, output=output)
    earlier = apply(picture, erase, (INVERT,), (INVERT,), output=output)
    half_level = {"u1": 0, "u2": 128, "f2": 0.01, "f4": 0.009}[output.dtype.str[1:]]
    assert errors(earlier, final).max() <= half_level


def test_noise_is_normal_independent_and_the_same_in_every_output():
    picture = scene(128, 128)

    def noise(key, output):
        return channels_last(
            apply(picture, (ERASE, 0, 0, 128, 128, 1, *key), output=output), output
        )

    values = noise((1, 0), OUTPUTS[-1])
    assert abs(values.mean()) < 0.015
    assert abs(values.std() - 1) < 0.01
    for z in (-3, -2, -1, 0.5, 2.5):
        assert abs((values < z).mean() - (1 + math.erf(z / math.sqrt(2))) / 2) < 0.006
    others = [np.roll(values, 1, axis) for axis in range(3)]
    for other in [*others, noise((2, 0), OUTPUTS[-1]), noise((1, 1), OUTPUTS[-1])]:
        assert abs((values * other).mean()) < 0.015
    np.testing.assert_array_equal(noise((1, 0), OUTPUTS[4]), values.astype(np.float16))
    assert errors(noise((1, 0), BYTES), (128 + 64 * values).clip(0, 255)).max() < 0.501


@pytest.mark.parametrize(
    "step",
    [(16,), (0.5,), (POSTERIZE, 9), (HUE, math.nan), (BLUR, 1, 97), (BLUR, -1, 3), (ERASE, -1)],
)
def test_an_impossible_step_is_refused(step):
    with pytest.raises(ValueError, match="is not a step"):
        apply(scene(4, 4), step)


@pytest.mark.peer
def test_hue_and_blur_are_close_to_torchvision():
    import torch
    from torchvision.transforms.v2 import functional

    picture = scene(97, 61)
    tensor = torch.from_numpy(picture).permute(2, 0, 1)
    for step, expected, mean in [
        ((HUE, 0.1), functional.adjust_hue(tensor, 0.1), 0.2),
        ((HUE, -0.37), functional.adjust_hue(tensor, -0.37), 0.2),
        ((BLUR, 0.4, 2), functional.gaussian_blur(tensor, 5, 0.4), 0.05),
        ((BLUR, 2, 11), functional.gaussian_blur(tensor, 23, 2), 0.05),
    ]:
        error = errors(apply(picture, step), expected.permute(1, 2, 0).numpy())
        assert error.mean() < mean
        assert error.max() <= 1
