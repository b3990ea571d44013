"""Compares the resize filters, vertical flips and padding with Pillow."""

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pictures import boxes, cut, dataset, decode, distance, encode, jpeg, on_both_paths, upright

import stoker

FILTERS = ["bicubic", "lanczos", "nearest"]


def noise(width, height, channels=3):
    """Half of the samples are black or white, so that the filters overshoot everywhere."""
    levels = np.random.default_rng(width).integers(-128, 384, (height, width, channels))
    return levels.clip(0, 255).astype(np.uint8)


def resized(pixels, size, interpolation):
    """Resizes with Pillow, across and then down. Pillow 13 would swap the passes for some sizes."""
    image = PIL.Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    method = PIL.Image.Resampling[interpolation.upper()]
    return np.atleast_3d(image.resize((size[1], image.height), method).resize(size[::-1], method))


def assert_matches(ours, theirs, interpolation):
    error = np.abs(ours.astype(int) - theirs)
    assert ours.shape == theirs.shape
    assert error.max() <= (0 if interpolation == "nearest" else 2)
    assert error.size < 1000 or error.mean() < 0.1


@settings(max_examples=80)
@given(
    st.data(),
    st.sampled_from(FILTERS),
    st.tuples(st.integers(1, 200), st.integers(1, 90), st.sampled_from([1, 3])),
    st.tuples(st.integers(1, 70), st.integers(1, 130)),
    st.tuples(st.booleans(), st.booleans()),
)
def test_crops_match_pillow(data, interpolation, shape, size, flips):
    pixels, box = noise(*shape), data.draw(boxes(*shape[:2]))
    file = encode(pixels[:, :, 0] if shape[2] == 1 else pixels, "BMP")
    options = {"size": size, "crop": box, "vflip": float(flips[0]), "flip": float(flips[1])}
    ours = on_both_paths(lambda: decode(file, mode=None, interpolation=interpolation, **options))
    theirs = resized(cut(pixels, box), size, interpolation)
    assert_matches(ours, np.flip(theirs, np.flatnonzero(flips)), interpolation)


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("width", [7, 48, 50, 75, 110, 150, 190, 215, 260, 3000])
def test_every_scale_matches_pillow(interpolation, width):
    for pixels, size in [(noise(width, 37), (37, 48)), (noise(37, width), (48, 37))]:
        ours = decode(encode(pixels, "BMP"), size=size, interpolation=interpolation)
        assert_matches(ours, resized(pixels, size, interpolation), interpolation)


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_resize_and_a_centre_crop_match_pillow(interpolation, orientation):
    file = jpeg(120, 80, orientation=orientation)
    pixels = np.asarray(upright(file))
    # At this scale, the centre of every seventh output pixel lies between two source pixels.
    whole = resized(pixels, tuple(edge * 7 // 10 for edge in pixels.shape[:2]), interpolation)
    theirs = cut(whole, [(whole.shape[1] - 40) // 2, (whole.shape[0] - 40) // 2, 40, 40])
    ours = decode(file, resize=56, size=40, crop="center", interpolation=interpolation)
    if orientation < 5 or interpolation == "nearest":
        assert_matches(ours, theirs, interpolation)
    else:  # The passes run along the stored axes, which changes where samples are rounded.
        assert distance(ours, theirs) < 0.4


def test_nearest_reads_the_full_size_jpeg():
    file = jpeg(400, 300)
    ours = decode(file, size=20, interpolation="nearest")
    assert_array_equal(ours, resized(np.asarray(upright(file)), (20, 20), "nearest"))


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("shape", [(1, 1), (40000, 2), (2, 40000)])
def test_a_flat_picture_stays_flat(interpolation, shape):
    file = encode(np.full((*shape, 3), (0, 77, 255), np.uint8), "BMP")
    for size in (2, 5):
        assert (decode(file, size=size, interpolation=interpolation) == (0, 77, 255)).all()


@pytest.mark.parametrize("interpolation", ["bilinear", *FILTERS])
@pytest.mark.parametrize("file", [jpeg(60, 30, orientation=6), jpeg(60, 30, "grey")], ids=len)
def test_padding_surrounds_the_resized_picture(interpolation, file):
    options = {"mode": "RGBA", "interpolation": interpolation, "vflip": 1}
    value = decode(file, size=40, fit="pad", fill=(1, 2, 3, 4), return_crop=True, **options)
    expected = np.full((40, 40, 4), (1, 2, 3, 4), np.uint8)
    inside = cut(expected, value["placement"])
    inside[:] = decode(file, size=inside.shape[:2], **options)
    assert inside.size == 20 * 40 * 4
    assert_array_equal(value["image"], expected)


@pytest.mark.parametrize("dtype", ["uint16", "float16", "float32"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("width", [5, 32, 149])
def test_every_level_is_stored_in_every_dtype(dtype, mode, width):
    file = encode(np.random.default_rng(0).integers(256, size=(9, width, 3), dtype="u1"), "BMP")
    levels = decode(file, mode=mode)
    mean = np.linspace(0.3, 0.6, len(mode))
    options = {} if dtype == "uint16" else {"mean": mean, "std": mean / 2}
    ours = on_both_paths(lambda: decode(file, mode=mode, dtype=dtype, **options))
    expected = levels * 257.0 if dtype == "uint16" else (levels / 255 - mean) / (mean / 2)
    assert ours.dtype == dtype
    assert np.abs(ours - expected).max() < (3e-3 if dtype == "float16" else 1e-5)


@pytest.mark.peer
def test_a_pretrained_model_predicts_as_with_timm(shared):
    import timm
    import torch

    paths = sorted(shared.glob("imagenet/*.JPEG"))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    steps = timm.data.create_transform(**config)
    options = {"resize": 235, "size": 224, "crop": "center", "interpolation": "bicubic"}
    files = [path.read_bytes() for path in paths]
    data = dataset(files, mean=config["mean"], std=config["std"], **options).with_format("torch")
    same = 0
    with torch.inference_mode():
        for result in stoker.Loader(data, 25):
            images = [steps(PIL.Image.open(paths[row]).convert("RGB")) for row in result.ids]
            theirs = model(torch.stack(images)).argmax(1)
            same += int((model(result["image"]).argmax(1) == theirs).sum())
    print(f"same top-1 on {same} of {len(paths)}")
    assert len(paths) == 500 and same >= 495
