"""Damaged files are bad samples. Bugs and lack of memory never are."""

import zlib

import av
import numpy as np
import PIL.ImageFile
import pytest
from pictures import encode, jpeg, scene
from recordings import dataset, decode, sound_file, video_file

import stoker
from stoker.features import containers
from stoker.features.bad_rows import is_data_error, try_each
from stoker.features.base import Context
from stoker.features.image import from_spec
from stoker.runtime import Runtime

BUG_ERRORS = [
    TypeError,
    AttributeError,
    KeyError,
    IndexError,
    AssertionError,
    RuntimeError,
    MemoryError,
]


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def load_with_skip(feature, *files):
    return list(stoker.Loader(dataset(feature, *files), len(files), on_error="skip"))


@pytest.mark.parametrize("kind", BUG_ERRORS)
def test_a_bug_in_a_library_is_never_skipped(kind, monkeypatch):
    sound, video = sound_file("mp3", "libmp3lame", 8000), video_file(count=2)
    png, tiff = (encode(scene(8, 8), format) for format in ("PNG", "TIFF"))
    monkeypatch.setattr(av, "open", raising(kind("a mistake")))
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", raising(kind("a mistake")))
    for feature, file in [
        (stoker.Audio(), sound),
        (stoker.Video(), video),
        (stoker.Video(lazy=True), video),
        (stoker.Image(decoder="pillow"), png),
        (stoker.Image(), tiff),
        (from_spec("pil"), png),
    ]:
        with pytest.raises(kind, match="a mistake") as caught:
            load_with_skip(feature, file)
        assert not isinstance(caught.value, stoker.StokerError)


def test_a_type_error_is_a_bad_row_only_in_a_users_function():
    rejected = []
    context = Context(lambda index, reason: rejected.append(reason), keys=None)
    assert context.each([1], raising(TypeError("the user's"))) == [None]
    assert context.parse_each([1], raising(zlib.error("damage"))) == [None]
    with pytest.raises(TypeError):
        context.parse_each([1], raising(TypeError("a mistake")))
    assert rejected == ["the user's", "damage"]
    assert not any(is_data_error(kind()) for kind in BUG_ERRORS)


def test_try_each_reports_bad_rows_in_order_and_raises_other_errors():
    class Backwards(Runtime):
        def spread(self, count, work, grain=1):
            for start in reversed(range(count)):
                work(start, start + 1)

    def on_error(index, error):
        return index if isinstance(error, ValueError) else None

    results, reports = try_each(int, ["x", "1", "y"], on_error, runtime=Backwards())
    assert results == [None, 1, None]
    assert list(reports.items()) == [(0, 0), (2, 2)]
    with pytest.raises(TypeError):
        try_each(int, ["x", None], on_error)


def test_an_ffmpeg_memory_error_means_damage_only_if_memory_is_available(monkeypatch):
    video = video_file(count=2)
    monkeypatch.setattr(av, "open", raising(av.error.MemoryError(12, "Cannot allocate memory")))
    with pytest.raises(stoker.DataError):
        decode(stoker.Video(), video)
    monkeypatch.setattr(containers, "_FFMPEG_MAX_ALLOCATION", 1 << 62)
    with pytest.raises(MemoryError):
        load_with_skip(stoker.Video(), video)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("format", ["PNG", "TIFF", "GIF", "WEBP", "BMP", "QOI", "DDS", "JPEG2000"])
def test_corrupted_images_decode_or_are_skipped(format):
    good, rng = encode(scene(12, 8), format), np.random.default_rng(0)
    files = [good, *(good[:length] for length in rng.integers(len(good), size=20))]
    for _ in range(100):
        file = bytearray(good)
        file[rng.integers(min(len(good), 150))] ^= 1 << rng.integers(8)
        files.append(bytes(file))
    (batch,) = load_with_skip(stoker.Image(size=4, max_pixels=1 << 16), *files)
    assert batch.ids[0] == 0 and len(batch.ids) < len(files) - 10


@pytest.mark.parametrize("sampling", ["grey", "4:2:0"])
def test_pillow_does_not_pad_a_truncated_jpeg_unless_told_to(sampling, monkeypatch):
    complete, image = jpeg(64, 64, sampling), stoker.Image(decoder="pillow")
    truncated = complete[:-400] + b"\xff\xd9"
    with pytest.raises(stoker.DataError, match="truncated"):
        decode(image, truncated)
    assert (decode(image, encode(np.full((9, 9, 3), 128, np.uint8))) == 128).all()
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert (decode(image, truncated)[-1, -1] == 128).all()
