"""Compares the native decoder of progressive JPEG with Pillow's libjpeg-turbo."""

import io
from itertools import pairwise

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pictures import (
    batch,
    bilinear,
    boxes,
    cut,
    dataset,
    decode,
    distance,
    encode,
    jpeg,
    on_both_paths,
    scene,
    upright,
)
from progressive_writer import write

import stoker
from stoker.features.image import pillow

SAMPLINGS = ["grey", "4:4:4", "4:2:2", "4:2:0", "rgb"]
YUV420 = [(2, 2), (1, 1), (1, 1)]
FACTORS = [
    [(1, 1)],
    [(2, 2)],
    YUV420,
    [(1, 1)] * 3,
    [(1, 2)] * 3,
    [(2, 1), (1, 1), (1, 1)],
    [(1, 2), (1, 1), (1, 1)],
    [(2, 2), (2, 1), (1, 2)],
    [(1, 1), (2, 2), (1, 1)],
]
# mozjpeg chooses among scripts like this one, with a DC scan for each component.
MOZJPEG = [
    *(([index], 0, 0, 0, 0) for index in range(3)),
    *(([index], 1, 8, 0, 2 * (index == 0)) for index in range(3)),
    ([0], 9, 63, 0, 2),
    ([0], 1, 63, 2, 1),
    ([0], 1, 63, 1, 0),
    ([1], 9, 63, 0, 0),
    ([2], 9, 63, 0, 0),
]
SPECTRAL = [
    ([0, 1, 2], 0, 0, 0, 0),
    *(
        ([index], *band, 0, 0)
        for band in [(1, 2), (3, 9), (10, 35), (36, 63)]
        for index in range(3)
    ),
]


@pytest.fixture
def native_only(monkeypatch):
    """Fails the test if a file falls back to Pillow, since the comparison would be vacuous."""
    monkeypatch.setattr(pillow, "read", lambda *_: pytest.fail("The file fell back to Pillow"))


def assert_matches_pillow(data, *crops, mode="RGB"):
    expected = np.atleast_3d(upright(data, mode))
    assert_array_equal(on_both_paths(lambda: decode(data, mode=mode)), expected, strict=True)
    for box in crops:
        assert_array_equal(decode(data, mode=mode, crop=box), cut(expected, box), strict=True)


def simplest_script(count):
    return [(list(range(count)), 0, 0, 0, 0), *(([n], 1, 63, 0, 0) for n in range(count))]


def random_script(rng, count):
    """A complete script whose bands are divided anew for each bit."""
    indices = list(range(count))
    groups = [[indices], [[index] for index in indices], [indices[:1], indices[1:]]]
    dc_shift, script, later = int(rng.integers(3)), [], []
    for shift in range(dc_shift, -1, -1):
        previous = 0 if shift == dc_shift else shift + 1
        scans = [(group, 0, 0, previous, shift) for group in groups[rng.integers(3)] if group]
        (later if previous else script).extend(scans)
    for index in indices:
        ac_shift = int(rng.integers(4))
        for shift in range(ac_shift, -1, -1):
            edges = sorted({1, 64, *rng.choice([2, 3, 6, 9, 20, 40, 63], rng.integers(3)).tolist()})
            previous = 0 if shift == ac_shift else shift + 1
            later += [([index], a, b - 1, previous, shift) for a, b in pairwise(edges)]
    return script + sorted(later, key=lambda scan: -scan[4])


@settings(max_examples=40)
@given(
    st.tuples(*[st.integers(1, 70) | st.integers(150, 250)] * 2),
    st.sampled_from(SAMPLINGS),
    st.sampled_from([0, 4, 30, 120]),
    st.sampled_from([0, 0, 0, 1, 7, 64]),
    st.integers(5, 100),
    st.sampled_from(["RGB", "RGB", "L", "RGBA"]),
    st.data(),
)
def test_pixels_match_pillow(native_only, size, sampling, noise, restart, quality, mode, draw):
    data = jpeg(*size, sampling, 0, noise, restart, quality=quality, progressive=True)
    assert_matches_pillow(data, draw.draw(boxes(*size)), mode=mode)


@pytest.mark.parametrize("seed", range(27))
def test_any_complete_script_with_tables_and_restart_intervals_that_change(native_only, seed):
    rng, factors = np.random.default_rng(seed), FACTORS[seed % len(FACTORS)]
    width, height = rng.integers(17, 58, 2).tolist()
    pixels, step = scene(width, height, seed, rng.choice([2, 10, 100])), rng.choice([1, 4, 20])
    restarts, shortest = rng.choice([0, 0, 1, 3, 10], 4).tolist(), int(rng.choice([1, 1, 7, 12]))
    data = write(pixels, factors, random_script(rng, len(factors)), step, restarts, shortest)
    assert_matches_pillow(data, (width - 1, height - 1, 1, 1), (9, 10, 7, 6))
    simple = write(pixels, factors, simplest_script(len(factors)), step)
    for size in 4, 2:
        assert distance(decode(data, size=size), decode(simple, size=size)) < 1


@pytest.mark.parametrize("script", [MOZJPEG, SPECTRAL], ids=["mozjpeg", "spectral"])
def test_common_scripts_give_the_same_scaled_pixels_as_each_other(native_only, script):
    """The steps are too large for any bit to be left out, so only unused bands are."""
    pixels, scripts = scene(90, 70, noise=100), (script, simplest_script(3))
    data, expected = (write(pixels, YUV420, scans, step=30) for scans in scripts)
    assert_matches_pillow(data, (33, 20, 40, 30))
    for size in 16, 8, 4:
        assert_array_equal(decode(data, size=size), decode(expected, size=size))


def test_runs_of_thousands_of_empty_blocks(native_only):
    pixels = np.full((1500, 1500), 77, np.uint8)
    pixels[-20:, -100:] = scene(100, 20)[:, :, 0]
    data, box = encode(pixels, progressive=True), (1380, 1400, 120, 100)
    assert_array_equal(decode(data, mode="L", crop=box)[:, :, 0], cut(upright(data, "L"), box))


@pytest.mark.parametrize("quality", [10, 50, 75, 90, 100])
@pytest.mark.parametrize("sampling", ["grey", "4:4:4", "4:2:0"])
def test_dct_scaling_is_nearly_as_accurate_as_for_a_baseline_file(native_only, sampling, quality):
    data, baseline = (
        jpeg(403, 351, sampling, quality=quality, progressive=flag, orientation=6)
        for flag in (True, False)
    )
    image, box = upright(data), (13, 51, 330, 340)
    for side in 80, 40, 20:
        expected = bilinear(image, box, (side, side))
        scaled = on_both_paths(lambda side=side: decode(data, crop=box, size=side))
        limit = distance(decode(baseline, crop=box, size=side), expected) + 0.25
        assert distance(scaled, expected) < limit
    exact = [decode(file, crop=box, size=20, dct_scaling=False) for file in (data, baseline)]
    assert_array_equal(*exact)


def test_segments_between_scans_and_bytes_after_the_end(native_only):
    data, comment = jpeg(64, 48, progressive=True), b"\xff\xff\xfe\x00\x06\xff\xd9\xff\xda"
    assert_matches_pillow(data.replace(b"\xff\xc4", comment + b"\xff\xc4"))
    assert_matches_pillow(data[:-2] + bytes(9) + comment + data[-2:] + data[:300])


def test_unusual_files_are_left_to_pillow():
    pixels = scene(40, 30)
    one_by_one = [([n], at, at, 0, 1) for n in range(3) for at in range(1, 64)]
    too_many = [SPECTRAL[0], *one_by_one, *((*scan[:3], 1, 0) for scan in one_by_one)]
    incomplete = [MOZJPEG[:length] for length in (3, 6, 8, 10)]
    for script in *incomplete, too_many, [*SPECTRAL, SPECTRAL[1]]:
        assert_matches_pillow(write(pixels, YUV420, script), (3, 4, 20, 9))
    assert_matches_pillow(write(pixels, [(4, 1), (1, 1), (1, 1)], SPECTRAL))
    assert_matches_pillow(encode(PIL.Image.fromarray(pixels).convert("CMYK"), progressive=True))


@pytest.mark.parametrize("restart", [0, 4])
@pytest.mark.parametrize("ending", [b"", bytes(500)], ids=["cut", "zeros"])
def test_truncation_is_an_error_whatever_the_crop(restart, ending):
    data = jpeg(160, 120, restart=restart, quality=90, progressive=True)
    for length in 400, len(data) // 2, data.rindex(b"\xff\xc4"), len(data) - 30, len(data) - 2:
        for options in {}, {"crop": (0, 0, 8, 8)}, {"size": 8}:
            with pytest.raises(stoker.DataError, match=r"row 0.*truncated"):
                decode(data[:length] + ending, **options)


def test_a_file_that_was_cut_and_given_an_end_marker_matches_pillow_whatever_the_crop():
    data = jpeg(160, 120, quality=90, progressive=True)
    for length in len(data) // 2, len(data) - 500:
        assert_matches_pillow(data[:length] + b"\xff\xd9", (0, 0, 8, 8), (100, 100, 60, 20))


def test_a_small_file_cannot_claim_a_huge_size(native_only):
    data = bytearray(jpeg(64, 48, progressive=True))
    at = data.index(b"\xff\xc2") + 5
    data[at : at + 4] = (16000).to_bytes(2) * 2
    with pytest.raises(stoker.DataError, match="truncated"):
        decode(bytes(data), size=32)


def test_an_image_does_not_depend_on_the_rest_of_the_batch():
    files = [
        jpeg(90 + 31 * n, 200 - 13 * n, SAMPLINGS[n % 5], n, quality=95, progressive=n % 4 > 0)
        for n in range(12)
    ]
    files[5] = files[5][:-900] + b"\xff\xd9"
    together = batch(files, threads=3, size=(20, 28))
    for data, pixels in zip(files, together, strict=True):
        assert_array_equal(pixels, decode(data, size=(20, 28)))


def test_real_photos(shared, native_only):
    files = []
    for path in sorted((shared / "imagenet").glob("*.JPEG"))[::50]:
        files.append(encode(upright(path.read_bytes()), quality=90, progressive=True))
    for data, sample in zip(files, dataset(files), strict=True):
        assert_array_equal(sample["image"], PIL.Image.open(io.BytesIO(data)))
