"""Strides, clips, augmentation and normalisation of `stoker.Video`."""

import io
import pickle
from functools import cache

import numpy as np
import PIL.Image
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recordings import dataset, decode, melody, reference_frames, scene, video_file

import stoker
from stoker import augment
from stoker.errors import OptionError

from support import comparable

COLOURS = [augment.ColorJitter(0.4, 0.4, 0.4, 0.1), augment.Affine(degrees=20), augment.Erase(p=1)]


@cache
def recording():
    file = video_file()
    return file, reference_frames(file)[0]


@cache
def still():
    """Three equal frames, which are stored without loss."""
    return video_file(count=3, pictures=[scene(0)] * 3, options={"crf": "0"})


def load(feature, *files, **options):
    return next(iter(stoker.Loader(dataset(feature, *files), len(files), **options)))["x"]


def as_file(frame):
    PIL.Image.fromarray(frame).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def invert(picture):
    return 255 - picture


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"stride": 20}, [0, 20, 40]),
        ({"frames": 3, "stride": 4}, [0, 4, 8]),
        ({"frames": 3, "stride": 4, "clip": "center"}, [21, 25, 29]),
        ({"frames": 4, "stride": 20, "clip": "random"}, [0, 20, 40, 49]),
        ({"frames": 2, "clips": 1}, [[0, 1]]),
        ({"frames": 2, "clips": 3}, [[0, 1], [16, 17], [32, 33]]),
        ({"frames": 2, "clips": 2, "stride": 4, "clip": "center"}, [[10, 14], [35, 39]]),
        ({"frames": 2, "clips": 3, "stride": 29}, [[0, 29], [10, 39], [20, 49]]),
        ({"frames": 2, "clips": 2, "stride": 60}, [[0, 49], [0, 49]]),
        ({"frames": 2, "clips": 2, "fps": 5}, [[0, 5], [25, 30]]),
    ],
    ids=str,
)
def test_strides_and_clips_take_these_frames(options, numbers):
    file, frames = recording()
    value = decode(stoker.Video(return_timestamps=True, **options), file)
    assert_array_equal(value["video"], frames[np.array(numbers)], strict=True)
    assert_allclose(value["timestamps"], np.array(numbers) / 25)


def test_random_clips_are_in_order_and_reach_every_start():
    options = {"frames": 2, "size": 4, "stride": 3, "clip": "random", "return_timestamps": True}
    files = [video_file(count=8)] * 12
    numbers = np.rint(25 * load(stoker.Video(clips=3, **options), *files)["timestamps"])
    assert numbers.shape == (12, 3, 2) and (np.diff(numbers, axis=2) == 3).all()
    assert (np.diff(numbers, axis=1) >= 0).all() and set(numbers[:, :, 0].flat) == {0, 1, 2, 3, 4}


def test_each_clip_has_its_own_audio():
    sound = melody(2)
    file = video_file("matroska", sound=sound, sound_codec="pcm_f32le")
    value = decode(stoker.Video(3, 8, True, stride=2, clips=3, clip="random"), file)
    assert value["audio"].shape == (3, 2, 3200) and value["sample_rate"] == 16000
    for times, audio in zip(value["timestamps"], value["audio"], strict=True):
        assert_array_equal(audio, sound[:, round(times[0] * 16000) :][:, :3200])
    audio = stoker.Audio(clips=4, clip_duration=0.1, return_info=True)
    value = decode(stoker.Video(10, 8, audio, clips=2), file)
    assert value["audio"].shape == (2, 4, 2, 1600)
    assert_allclose(value["starts"], [[0, 0.1, 0.2, 0.3], [1, 1.1, 1.2, 1.3]])
    assert decode(stoker.Video(2, 8, True, clips=2), still())["audio"] is None


@pytest.mark.parametrize("turn", [None, (90,)])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 40, "crop": "random", "interpolation": "bicubic", "flip": 0.5, "vflip": 0.5},
        {"size": (30, 50), "interpolation": "lanczos", "fit": "pad", "fill": (9, 99, 199)},
        {"size": 40, "interpolation": "nearest", "vflip": 1},
        {"size": 80, "crop": stoker.FixedCrop(padding=4), "fill": 200},
        {"size": 48, "crop": stoker.ScaleJitter()},
        {"size": stoker.AspectSizes([(32, 48), (48, 32)])},
        {"size": 40, "crop": "random", "augment": COLOURS},
        {"augment": [invert, *COLOURS]},
    ],
    ids="-".join,
)
def test_frames_get_what_an_image_gets(turn, options):
    file = video_file(count=1, turn=turn)
    frame = as_file(np.ascontiguousarray(reference_frames(file)[0][0]))
    ours = load(stoker.Video(return_crop=True, **options), *[file] * 3)
    theirs = load(stoker.Image(return_crop=True, **options), *[frame] * 3)
    frames, images = ours.pop("video"), theirs.pop("image")
    assert frames[:, 0].shape == images.shape and comparable(ours) == comparable(theirs)
    assert np.abs(frames[:, 0].astype(int) - images).mean() < 2.5


def test_aspect_sizes_give_batches_of_one_shape():
    files = [video_file(count=1), video_file(count=1, turn=(90,))] * 4
    data = dataset(stoker.Video(2, stoker.AspectSizes([(16, 24), (24, 16)])), *files)
    shapes = sorted(batch["x"].shape for batch in stoker.Loader(data, 4, shuffle=True))
    assert shapes == [(4, 2, 16, 24, 3), (4, 2, 24, 16, 3)]


@pytest.mark.parametrize("operations", [COLOURS, [*COLOURS, invert]], ids=len)
def test_all_frames_and_clips_share_one_draw(operations):
    video = stoker.Video(2, 24, clips=2, augment=operations, mean=0.5)
    values = load(video, *[still()] * 4)
    assert values.shape == (4, 2, 2, 24, 24, 3) and (values == values[:, :1, :1]).all()
    assert len({value.tobytes() for value in values}) == 4
    assert_array_equal(load(pickle.loads(pickle.dumps(video)), *[still()] * 4, threads=3), values)
    lazy = load(stoker.Video(size=24, lazy=True, augment=operations, mean=0.5), *[still()] * 4)
    assert_array_equal([one[:2] for one in lazy], values[:, 0])


@pytest.mark.parametrize("size", [None, 24])
def test_normalisation_and_dtypes(size):
    levels, mean = decode(stoker.Video(2, size), still()), (0.4, 0.5, 0.6)
    for dtype in (None, np.float16):
        values = decode(stoker.Video(2, size, mean=mean, std=0.25, dtype=dtype), still())
        assert values.dtype == (dtype or np.float32)
        assert_allclose(values, (levels / 255 - mean) / 0.25, atol=2e-3)
    with pytest.raises(stoker.DataError, match="max_bytes"):
        decode(stoker.Video(2, size, dtype="float32", max_bytes=4 * levels.size - 1), still())


def test_bad_files_and_failing_functions_are_bad_samples():
    def refuse_wide(picture):
        assert picture.shape[1] < 90, "too wide"
        return picture

    video = stoker.Video(1, augment=[refuse_wide], return_crop=True)
    files = b"", still(), video_file(count=1, size=(16, 32))
    value = load(video, *files, on_error="skip")
    assert value["video"].shape == (1, 1, 16, 32, 3) and value["crop"].tolist() == [[0, 0, 32, 16]]
    assert dataset(video, *files)[:0]["x"]["crop"].shape == (0, 4)
    with pytest.raises(stoker.DataError, match="too wide"):
        decode(video, still())


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 0},
        {"fps": 2, "stride": 2},
        {"clips": 2},
        {"frames": 2, "clips": 0},
        {"lazy": True, "stride": 2},
        {"lazy": True, "frames": 2, "clips": 2},
        {"lazy": True, "return_crop": True},
        {"interpolation": "cubic"},
        {"dtype": "uint8", "mean": 0.5},
        {"std": (1, 2)},
    ],
    ids=str,
)
def test_impossible_options_are_refused(options):
    with pytest.raises(OptionError, match=list(options)[-1]):
        stoker.Video(**options)
