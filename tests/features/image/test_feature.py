"""Compares the options of `stoker.Image` with Pillow and torchvision."""

import csv
import pickle

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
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

import stoker
from stoker.errors import OptionError

from support import run_python

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MIXED = [
    jpeg(120, 80),
    encode(scene(33, 140), "PNG"),
    jpeg(301, 203, "4:4:4", orientation=8),
    jpeg(64, 64, progressive=True),
    jpeg(9, 14, "grey"),
    encode(scene(77, 50), "WEBP", orientation=6),
]


@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 90), st.integers(1, 90), st.data())
def test_resize_matches_pillows_bilinear(width, height, out_width, out_height, draw):
    data = encode(scene(width, height, noise=120), "BMP")
    box, flip = draw.draw(boxes(width, height)), draw.draw(st.booleans())
    ours = on_both_paths(lambda: decode(data, crop=box, size=(out_height, out_width), flip=flip))
    assert (
        np.abs(ours.astype(int) - bilinear(upright(data), box, (out_height, out_width), flip)).max()
        <= 1
    )


@pytest.mark.parametrize("shape", [(3, 9000), (9000, 3), (70, 70)])
def test_flat_colours_survive_any_reduction(shape):
    for level in (1, 100, 254, 255):
        data = encode(np.full(shape, level, np.uint8), "PNG")
        for size in (1, 2, 301):
            assert (decode(data, size=size) == level).all()


@pytest.mark.parametrize("decoder", ["auto", "pillow"])
def test_returned_crops_match_the_pixels_of_a_mixed_batch(decoder):
    options = {"size": (48, 40), "crop": "random", "flip": 0.5, "return_crop": True}
    result = batch(MIXED * 4, threads=2, decoder=decoder, dct_scaling=False, **options)
    assert result["image"].shape == (24, 48, 40, 3)
    assert result["crop"].dtype == np.int64
    assert 0 < result["flip"].sum() < 24
    for data, pixels, box, flip in zip(MIXED * 4, *result.values(), strict=True):
        assert distance(pixels, bilinear(upright(data), box, (48, 40), flip)) < 0.5


def test_pixels_depend_on_the_seed_but_not_on_decoder_or_threads():
    options = {"size": 64, "crop": "random", "flip": 0.5}
    first = batch(MIXED * 12, **options)
    assert_array_equal(first, batch(MIXED * 12, threads=4, **options))
    assert distance(first, batch(MIXED * 12, decoder="pillow", **options)) < 0.01
    assert distance(first, batch(MIXED * 12, seed=1, **options)) > 10


def test_images_of_different_sizes_stay_a_list():
    for pixels, data in zip(batch(MIXED), MIXED, strict=True):
        assert_array_equal(pixels, upright(data))
    assert batch([jpeg(8, 6), encode(scene(8, 6), "PNG")]).shape == (2, 6, 8, 3)
    assert [p.shape for p in batch(MIXED[:2], resize=20)] == [(20, 30, 3), (84, 20, 3)]


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (257, 256), (101, 67), (256, 301)])
def test_resize_and_centre_crop_match_torchvision(size):
    from torchvision.transforms import v2

    data = jpeg(*size, quality=90)
    expected = v2.CenterCrop((224, 199))(v2.Resize(256)(upright(data)))
    ours = decode(data, resize=256, size=(224, 199), crop="center")
    assert np.abs(ours.astype(int) - expected).max() <= 1
    assert_array_equal(
        decode(data, size=(60, 51), crop="center"), v2.CenterCrop((60, 51))(upright(data))
    )


def test_a_box_after_resize_is_in_the_resized_image():
    result = decode(MIXED[0], resize=40, crop=(10, 5, 30, 20), return_crop=True)
    assert result["crop"].tolist() == [20, 10, 60, 40]
    assert distance(result["image"], cut(decode(MIXED[0], resize=40), (10, 5, 30, 20))) < 0.01


def test_a_centre_crop_of_a_small_image_is_scaled_up():
    result = decode(MIXED[0], size=200, crop="center", return_crop=True)
    assert result["crop"].tolist() == [20, 0, 80, 80]
    assert result["image"].shape == (200, 200, 3)


def test_random_crops_have_torchvisions_distribution():
    import torch
    from torchvision.transforms import RandomResizedCrop

    ours = batch([jpeg(100, 75, noise=0)] * 3000, size=1, crop="random", return_crop=True)["crop"]
    torch.manual_seed(0)
    ranges = torch.empty(3, 75, 100), (0.08, 1), (3 / 4, 4 / 3)
    theirs = np.array([RandomResizedCrop.get_params(*ranges) for _ in range(3000)])[:, [1, 0, 3, 2]]
    quantiles = [0.1, 0.3, 0.5, 0.7, 0.9]
    assert_allclose(np.quantile(ours, quantiles, 0), np.quantile(theirs, quantiles, 0), atol=3)


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.01, 1), st.floats(0.1, 10))
def test_random_crops_always_fit(width, height, area, aspect):
    crop = stoker.RandomCrop(area=(area, area), aspect=(aspect, aspect), attempts=2)
    result = batch([jpeg(width, height)] * 4, crop=crop, return_crop=True)
    for pixels, (left, top, out_width, out_height) in zip(
        result["image"], result["crop"], strict=True
    ):
        assert 0 <= left < left + out_width <= width and 0 <= top < top + out_height <= height
        assert pixels.shape == (out_height, out_width, 3)
        assert (out_width - 1) * (out_height - 1) <= area * width * height


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_dtypes_and_layouts(mode, format):
    def ours(**options):
        pixels = np.asarray(
            batch(dataset(MIXED, mode=mode, size=(9, 37), **options).with_format(format))
        )
        return pixels.transpose(0, 2, 3, 1) if format == "torch" else pixels

    levels = batch(MIXED, mode=mode, size=(9, 37))
    assert levels.shape == (6, 9, 37, len(mode))
    assert_array_equal(ours(), levels, strict=True)
    assert_array_equal(ours(dtype="float32"), levels.astype(np.float32) / 255, strict=True)
    mean, std = (*MEAN, 0)[: len(mode)], (*STD, 1)[: len(mode)]
    for dtype, tolerance in ("float32", 1e-6), ("float16", 1e-3):
        normalised = ours(dtype=dtype, mean=mean, std=std)
        assert normalised.dtype == dtype
        assert_allclose(normalised, (levels / 255 - mean) / std, atol=tolerance)
    assert_array_equal(ours(dtype=np.uint16), levels.astype(np.uint16) * 257, strict=True)


def test_return_crop_moves_channels_only_in_the_image():
    import torch

    result = batch(dataset(MIXED, size=8, crop="random", return_crop=True).with_format("torch"))
    shapes_and_dtypes = {name: (tuple(value.shape), value.dtype) for name, value in result.items()}
    assert shapes_and_dtypes == {
        "image": ((6, 3, 8, 8), torch.uint8),
        "crop": ((6, 4), torch.int64),
        "flip": ((6,), torch.bool),
    }


def test_an_empty_batch_is_an_empty_array():
    assert_array_equal(
        dataset(MIXED, size=8, mean=0.5)[:0]["image"], np.empty((0, 8, 8, 3), "f4"), strict=True
    )
    assert dataset(MIXED, mode="L")[:0]["image"].shape == (0, 0, 0, 1)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_errors_name_the_exceeded_limit(format):
    data = encode(scene(40, 30), format)
    with pytest.raises(stoker.DataError, match=r"40 x 30 pixels.*1,199.*max_pixels"):
        decode(data, max_pixels=1199)
    assert decode(data, max_pixels=1200).shape == (30, 40, 3)
    with pytest.raises(stoker.DataError, match="outside the image, which is 40 wide and 30 high"):
        decode(data, crop=(30, 0, 11, 5))
    with pytest.raises(stoker.DataError, match="max_pixels"):
        decode(encode(scene(9000, 1), format), resize=256)


def test_a_header_that_claims_a_huge_size_is_refused():
    data = jpeg(16, 16)
    size_offset = data.index(b"\xff\xc0") + 5  # The height and width in the frame header.
    for side, reason in (65000, "max_pixels"), (16000, "truncated"):
        with pytest.raises(stoker.DataError, match=reason):
            decode(data[:size_offset] + side.to_bytes(2) * 2 + data[size_offset + 4 :], size=8)


@pytest.mark.parametrize("options", [{}, {"size": 16}, {"size": 16, "return_crop": True}])
def test_bad_files_do_not_affect_the_rest_of_the_batch(options):
    files = [MIXED[0], b"", MIXED[0][:900], MIXED[1], MIXED[1][:900], b"<html>", MIXED[2]]
    (result,) = stoker.Loader(dataset(files, **options), 7, on_error="skip")
    assert result.ids.tolist() == [0, 3, 6]
    np.testing.assert_equal(result["image"], batch(MIXED[:3], **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "rgb"}, "Did you mean 'RGB'"),
        ({"crop": "centre", "size": 8}, "Did you mean 'center'"),
        ({"crop": "center"}, "needs a size"),
        ({"crop": (1, 2, 3)}, "left, top, width, height"),
        ({"crop": (0, 0, 0, 4)}, "width must be"),
        ({"size": 224, "resize": 256}, "crop='center'"),
        ({"size": (1, 2, 3)}, "height, width"),
        ({"size": 0}, "at least 1"),
        ({"flip": 2}, "probability"),
        ({"dtype": "float64"}, "float32"),
        ({"dtype": "uint8", "mean": 0.5}, "need dtype"),
        ({"mean": (1, 2)}, "each channel"),
        ({"std": 0}, "zero"),
        ({"decoder": "turbo"}, "pillow"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        stoker.Image(**options)


def test_features_compare_hash_and_pickle():
    image = stoker.Image(size=[8, 9], crop=[0, 0, 4, 4], mean=np.array(MEAN))
    same = stoker.Image(size=(8, 9), crop=(0, 0, 4, 4), mean=MEAN, dtype=np.float32)
    assert {image} == {same} == {pickle.loads(pickle.dumps(image))}
    assert repr(stoker.Image(size=8)) == "Image(mode='RGB', size=8)"


def test_baseline_jpeg_needs_no_pillow(tmp_path):
    (tmp_path / "a.jpg").write_bytes(MIXED[0])
    script = """
        import sys, stoker
        print(stoker.open(sys.argv[1])[0]["image"].shape, "PIL.Image" in sys.modules)
    """
    assert run_python(script, tmp_path / "a.jpg") == "(80, 120, 3) False\n"


@pytest.mark.parametrize(("side", "scaling", "bound"), [(224, False, 0.3), (56, True, 2)])
def test_real_photos_resize_like_pillow(shared, side, scaling, bound):
    files = [path.read_bytes() for path in sorted(shared.glob("imagenet/*.JPEG"))[::5]]
    result = batch(files, size=side, crop="random", dct_scaling=scaling, return_crop=True)
    for data, pixels, box in zip(files, result["image"], result["crop"], strict=True):
        assert distance(pixels, bilinear(upright(data), box, (side, side))) < bound


@pytest.mark.peer
def test_a_pretrained_model_predicts_as_with_torchvision(shared):
    import timm
    import torch
    from torchvision import transforms as t

    with (shared / "imagenet" / "labels.csv").open() as file:
        labels = {name: int(label) for name, label in list(csv.reader(file))[1:]}
    paths = [shared / "imagenet" / name for name in labels]
    steps = t.Compose([t.Resize(256), t.CenterCrop(224), t.ToTensor(), t.Normalize(MEAN, STD)])
    options = {"resize": 256, "size": 224, "crop": "center", "mean": MEAN, "std": STD}
    data = dataset(map(type(shared).read_bytes, paths), **options).with_format("torch")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    ours, theirs = [], []
    with torch.inference_mode():
        for result in stoker.Loader(data, 25):
            images = [steps(PIL.Image.open(paths[row]).convert("RGB")) for row in result.ids]
            ours += model(result["image"]).argmax(1).tolist()
            theirs += model(torch.stack(images)).argmax(1).tolist()
    agreement, accuracy = (np.equal(ours, other).mean() for other in (theirs, [*labels.values()]))
    print(f"same top-1 on {agreement:.1%} of {len(ours)}; right on {accuracy:.1%}")
    assert agreement >= 0.98
    assert accuracy > 0.6
