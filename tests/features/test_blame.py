"""Damaged files are bad samples. Mistakes in a program, and lack of memory, never are."""

import zlib

import av
import numpy as np
import PIL.ImageFile
import pytest
from pictures import encode, jpeg, scene
from recordings import dataset, decode, sound_file, video_file

import stoker
from stoker.features import containers
from stoker.features.base import Context, is_data_error
from stoker.features.image import from_spec

MISTAKES = [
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


def skipping(feature, *files):
    return list(stoker.Loader(dataset(feature, *files), len(files), on_error="skip"))


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_mistake_in_a_library_is_never_skipped(kind, monkeypatch):
    sound, video = sound_file("mp3", "libmp3lame", 8000), video_file(count=2)
    png, tiff = (encode(scene(8, 8), format) for format in ("PNG", "TIFF"))
    monkeypatch.setattr(av, "open", raising(kind("a mistake")))
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", raising(kind("a mistake")))
    for feature, file in [
        (stoker.Audio(), sound),
        (stoker.Video(), video),
        (stoker.Video(lazy=True), video),
        (stoker.Image(), png),
        (stoker.Image(), tiff),
        (from_spec("pil"), png),
    ]:
        with pytest.raises(kind, match="a mistake") as caught:
            skipping(feature, file)
        assert not isinstance(caught.value, stoker.StokerError)


def test_stokers_own_parsers_are_held_to_a_stricter_rule_than_users_functions():
    rejected = []
    context = Context(lambda index, reason: rejected.append(reason), keys=None)
    assert context.each([1], raising(TypeError("the user's"))) == [None]
    assert context.parse_each([1], raising(zlib.error("damage"))) == [None]
    with pytest.raises(TypeError):
        context.parse_each([1], raising(TypeError("a mistake")))
    assert rejected == ["the user's", "damage"]
    assert not any(is_data_error(kind()) for kind in MISTAKES)


def test_ffmpeg_out_of_memory_is_damage_only_if_there_is_memory(monkeypatch):
    video = video_file(count=2)
    monkeypatch.setattr(av, "open", raising(av.error.MemoryError(12, "Cannot allocate memory")))
    with pytest.raises(stoker.DataError):
        decode(stoker.Video(), video)
    monkeypatch.setattr(containers, "_LARGEST_BLOCK", 1 << 62)
    with pytest.raises(MemoryError):
        skipping(stoker.Video(), video)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("format", ["PNG", "TIFF", "GIF", "WEBP", "BMP", "QOI", "DDS", "JPEG2000"])
def test_mangled_pictures_decode_or_are_skipped(format):
    good, rng = encode(scene(12, 8), format), np.random.default_rng(0)
    files = [good, *(good[:length] for length in rng.integers(len(good), size=20))]
    for _ in range(100):
        file = bytearray(good)
        file[rng.integers(min(len(good), 150))] ^= 1 << rng.integers(8)
        files.append(bytes(file))
    (batch,) = skipping(stoker.Image(size=4, max_pixels=1 << 16), *files)
    assert batch.ids[0] == 0 and len(batch.ids) < len(files) - 10


@pytest.mark.parametrize("sampling", ["grey", "4:2:0"])
def test_pillow_does_not_fill_a_cut_jpeg_unless_told_to(sampling, monkeypatch):
    whole, image = jpeg(64, 64, sampling), stoker.Image(decoder="pillow")
    cut = whole[:-400] + b"\xff\xd9"
    with pytest.raises(stoker.DataError, match="truncated"):
        decode(image, cut)
    assert (decode(image, encode(np.full((9, 9, 3), 128, np.uint8))) == 128).all()
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert (decode(image, cut)[-1, -1] == 128).all()
