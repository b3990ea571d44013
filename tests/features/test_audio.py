"""Compares `stoker.Audio` with sequential decodes by PyAV and soundfile."""

import io
from functools import cache

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from recordings import dataset, decode, melody, reference_audio, sound_file, video_file

import stoker
from stoker.features.audio import ffmpeg

from support import comparable, run_python, write_tar

KINDS = {
    "wav": ("wav", "pcm_s16le", 16000),
    "wav-24": ("wav", "pcm_s24le", 8000),
    "wav-adpcm": ("wav", "adpcm_ms", 8000),
    "aiff": ("aiff", "pcm_s16be", 8000),
    "flac": ("flac", "flac", 44100),
    "mp3": ("mp3", "libmp3lame", 44100),
    "mp3-8k": ("mp3", "libmp3lame", 8000),
    "vorbis": ("ogg", "vorbis", 22050),
    "vorbis-webm": ("webm", "vorbis", 22050),
    "opus": ("ogg", "libopus", 48000),
    "opus-webm": ("webm", "libopus", 48000),
    "opus-speech": ("ogg", "libopus", 48000, None, {"application": "voip", "b": "10000"}),
    "aac": ("mp4", "aac", 16000, None, {"aac_pns": "0"}),
    "aac-noise": ("mp4", "aac", 44100, None, {"aac_coder": "twoloop"}),
    "aac-adts": ("adts", "aac", 16000),
    "aac-mkv": ("matroska", "aac", 16000),
}


@cache
def recording(kind):
    return sound_file(*KINDS[kind])


def assert_clips_are_slices(file, count=5, duration=0.11, rate=None):
    """Checks evenly spaced clips, random clips and the last samples against a sequential decode."""
    tolerance = 1e-6 if rate else 0  # FFmpeg's resampler adds its products in another order.
    expected, rate = reference_audio(file, rate)
    full_track = decode(stoker.Audio(rate), file)
    assert full_track.dtype == np.float32 and 0 <= full_track.shape[1] - expected.shape[1] <= 1
    np.testing.assert_allclose(full_track[:, : expected.shape[1]], expected, 0, tolerance)
    total, length = full_track.shape[1], round(duration * rate)
    padded = np.pad(full_track, [(0, 0), (0, length)])
    for random in (False, True):
        audio = stoker.Audio(rate, False, count, duration, random=random, return_info=True)
        value = next(iter(stoker.Loader(dataset(audio, file), 1)))["x"]
        assert value["duration"][0] == pytest.approx(total / rate, abs=1 / rate)
        starts = np.rint(value["starts"][0] * rate).astype(int)
        assert np.array_equal(
            value["audio"][0], [padded[:, start : start + length] for start in starts]
        )
    track = audio.open(memoryview(file), read_all=False)
    last_samples = stoker.Audio(rate).decode_track(
        track, window=(track.start + (total - 50) / rate, 50 / rate)
    )
    assert np.array_equal(last_samples["audio"], full_track[:, -50:])


@pytest.mark.parametrize("kind", KINDS)
def test_clips_equal_slices_of_a_sequential_decode(kind):
    assert_clips_are_slices(recording(kind))


@pytest.mark.parametrize(("kind", "rate"), [("flac", 16000), ("wav", 44100), ("mp3-8k", 8001)])
def test_resampled_clips_equal_slices_of_the_resampled_track(kind, rate):
    assert_clips_are_slices(recording(kind), rate=rate)


def test_every_real_file(shared):
    videos = ["energon/sync_test.mp4", "torchcodec/nasa_13013.mp4"]
    paths = [*shared.glob("audio/*/*"), *(shared / "video" / name for name in videos)]
    assert len(paths) > 15
    for path in paths:
        assert_clips_are_slices(path.read_bytes())


def test_lengths_match_hugging_face_datasets(shared):
    for name, rate, shape in [
        ("test_audio_44100.mp3", None, (2, 110592)),
        ("test_audio_44100.mp3", 48000, (2, 120373)),
        ("test_audio_16000.mp3", 48000, (2, 122688)),
        ("test_audio_48000.opus", None, (1, 48000)),
    ]:
        data = stoker.open(shared / "audio/hf-datasets" / name).decode(audio=stoker.Audio(rate))
        assert data[0]["audio"].shape == shape


@given(
    st.sampled_from([8000, 11025, 12345, 96000]),
    st.sampled_from(["PCM_S8", "PCM_16", "PCM_24"]),
    st.integers(1, 3),
    st.integers(1, 200_000),
    st.floats(0, 1),
)
def test_flac_from_another_encoder(rate, subtype, channels, length, loud_fraction):
    noise = np.random.default_rng(length).uniform(-1, 1, (length, channels))
    noise[round(loud_fraction * length) :] = 0  # An uneven bit rate misleads the search.
    soundfile.write(file := io.BytesIO(), noise, rate, subtype, format="FLAC")
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32", always_2d=True)[0].T
    audio = stoker.Audio(clips=4, clip_duration=min(length, 700) / rate, return_info=True)
    value = decode(audio, file.getvalue())
    for clip, start in zip(value["audio"], np.rint(value["starts"] * rate), strict=True):
        assert np.array_equal(clip, expected[:, int(start) :][:, :700])


@pytest.mark.parametrize("kind", ["mp3", "vorbis", "opus", "aac", "aac-noise"])
def test_a_late_clip_does_not_decode_from_the_start(kind, monkeypatch):
    audio = stoker.Audio(exact=kind != "aac-noise")
    expected, rate = reference_audio(recording(kind))
    monkeypatch.delattr(ffmpeg.AudioStream, "frames")
    track = audio.open(memoryview(recording(kind)), read_all=False)
    clip = audio.decode_track(track, window=(track.start + 2, 0.5))["audio"]
    error = np.abs(clip - expected[:, 2 * rate :][:, : rate // 2])
    assert error.max() == 0 if audio.exact else 0 < error.mean() < 0.02


def test_spacing_mixing_and_padding():
    ramp = np.stack([np.arange(1000), np.zeros(1000)]).astype(np.float32) / 1024
    file = sound_file("wav", "pcm_f32le", 100, ramp)
    for clips, seconds, starts in [(4, 1, [0, 250, 500, 750]), (3, 6, [0, 200, 400]), (1, 2, [0])]:
        value = decode(stoker.Audio(mono=True, clips=clips, clip_duration=seconds), file)
        assert value.shape == (clips, 1, 100 * seconds)
        assert (value[:, 0, 0] * 2048).tolist() == starts
    padded_clips = decode(stoker.Audio(clips=2, clip_duration=12, random=True), file)
    assert np.array_equal(padded_clips[1], np.pad(ramp, [(0, 0), (0, 200)]))


def test_many_channels_keep_their_order():
    samples = melody(0.2, channels=10)
    soundfile.write(file := io.BytesIO(), samples.T, 16000, "FLOAT", format="WAV")
    last_channel = decode(stoker.Audio(8000), sound_file("wav", "pcm_f32le", samples=samples[9:]))
    assert np.array_equal(decode(stoker.Audio(8000), file.getvalue())[9:], last_channel)


def test_random_clips_depend_only_on_the_seed():
    data = dataset(stoker.Audio(clips=2, clip_duration=0.01, random=True), *[recording("wav")] * 6)

    def epoch(batch_size, **options):
        return np.concatenate([batch["x"] for batch in stoker.Loader(data, batch_size, **options)])

    assert np.array_equal(epoch(6, threads=1), epoch(4, threads=3))
    assert not np.array_equal(epoch(6), epoch(6, seed=1))
    assert len({clip.tobytes() for clip in epoch(6).reshape(12, -1)}) == 12


def test_folders_tars_and_batches(tmp_path):
    files = {
        "a/0.WAV": recording("wav"),
        "b/1.flac": sound_file("flac", "flac", 8000, melody(1)[:1]),
    }
    for name, file in files.items():
        (tmp_path / "sounds" / name).parent.mkdir(parents=True)
        (tmp_path / "sounds" / name).write_bytes(file)
    data = stoker.open(tmp_path / "sounds").with_format("torch")
    assert [tuple(audio.shape) for audio in data[:]["audio"]] == [(2, 48000), (1, 16000)]
    assert [len(audio[0]) for audio in data.decode(audio=stoker.Audio(8000, clips=1))["audio"]] == [
        2,
        1,
    ]
    batch = data.decode(audio=stoker.Audio(4000, True, 3, return_info=True))[:]
    assert batch["audio"]["audio"].shape == (2, 3, 1, 4000) and batch["label"].tolist() == [0, 1]
    assert str(batch["audio"]["starts"].dtype) == "torch.float64"
    tar = stoker.open(write_tar(tmp_path / "x.tar", files))
    assert (
        comparable(tar[0]["wav"]) == comparable(reference_audio(files["a/0.WAV"])[0])
        and tar[0]["flac"] is None
    )


def with_zeroed_middle(file):
    middle = len(file) // 2
    return file[:middle] + bytes(200) + file[middle + 200 :]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "empty"),
        (lambda: b"just some words " * 100, "damaged or of an unsupported kind"),
        (lambda: recording("wav")[:5000], "cut short"),
        (lambda: recording("flac")[:50000], "cut short"),
        (lambda: recording("opus-webm")[:9000], "cut short"),
        (lambda: recording("mp3")[:9000], "cut short"),
        (lambda: recording("mp3-8k")[:-2000], "cut short"),
        (lambda: recording("vorbis")[:-10], "cut short"),
        (lambda: with_zeroed_middle(recording("flac")), "damaged"),
        (lambda: video_file(count=2), "no sound"),
    ],
)
def test_a_damaged_file_is_one_bad_sample(make, message):
    data = dataset(stoker.Audio(8000, clips=3), recording("wav"), make(), recording("mp3"))
    with pytest.raises(stoker.DataError, match=f"row 1, field 'x'.*{message}"):
        data[1]
    (batch,) = stoker.Loader(data, 3, on_error="skip")
    assert batch.ids.tolist() == [0, 2] and np.array_equal(batch["x"], data[[0, 2]]["x"])


@given(st.sampled_from(sorted(KINDS)), st.integers(0, 2**32), st.sampled_from([None, 2]))
def test_corrupted_files_decode_or_are_refused(kind, seed, clips):
    rng, file = np.random.default_rng(seed), np.frombuffer(recording(kind), np.uint8).copy()
    file[rng.integers(rng.choice([60, 600, len(file)]), size=4)] = rng.integers(256, size=4)
    try:
        assert decode(stoker.Audio(clips=clips), file.tobytes()).dtype == np.float32
    except stoker.DataError as error:
        assert "field 'x'" in str(error)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3"])
@pytest.mark.parametrize("limit", [{"max_duration": 2}, {"max_bytes": 1000}])
def test_a_track_that_exceeds_a_limit_is_refused(kind, limit):
    for clips in (None, 1):
        with pytest.raises(stoker.DataError, match=next(iter(limit))):
            decode(stoker.Audio(clips=clips, **limit), recording(kind))


@pytest.mark.parametrize(
    "options",
    [{"sample_rate": 0}, {"clips": 1.5}, {"clips": 1, "clip_duration": -1}, {"random": True}],
)
def test_invalid_options_are_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        stoker.Audio(**options)


def test_the_libraries_are_imported_on_use():
    code = """
        import sys, stoker
        stoker.Audio(16000), stoker.Video(8, 224, audio=True)
        print({"av", "soundfile", "yaml"} & sys.modules.keys())
    """
    assert run_python(code).strip() == "set()"


@pytest.mark.parametrize("kind", ["mp3", "vorbis"])
def test_a_trailing_tag_is_not_mistaken_for_truncation(kind):
    tagged = decode(stoker.Audio(), recording(kind) + b"TAG".ljust(128, b"\0"))
    assert np.array_equal(tagged, decode(stoker.Audio(), recording(kind)))


def test_a_format_dtype_casts_the_audio_but_not_its_rate():
    data = dataset(stoker.Audio(return_info=True), recording("flac"))
    value = data.with_format("torch", dtype="float16")[:]["x"]
    assert (str(value["audio"].dtype), value["sample_rate"].tolist()) == ("torch.float16", [44100])
