"""Compares `stoker.Video` with sequential decodes by PyAV."""

import io
import pickle
import shutil
import subprocess
from fractions import Fraction
from functools import cache

import av
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import dataset, decode, melody, reference_audio, reference_frames, scene, video_file

import stoker
from stoker.features.video.reader import FrameReader

from support import comparable, ranks, write_tar

UNEVEN_TIMES = (np.cumsum(np.random.default_rng(0).integers(10, 120, 50)) + 8300).tolist()
KINDS = {
    "h264": {},
    "h264-mov": {"format": "mov"},
    "h264-mkv": {"format": "matroska", "fps": Fraction(30000, 1001)},
    "h264-open-gop": {"options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "h264-refresh": {"options": {"x264-params": "intra-refresh=1"}},
    "h264-10-bit": {"pix_fmt": "yuv420p10le"},
    "h264-ts": {"format": "mpegts"},
    "uneven-late": {"times": UNEVEN_TIMES},
    "uneven-late-mkv": {"times": UNEVEN_TIMES, "format": "matroska"},
    "hevc": {"codec": "libx265"},
    "hevc-layers": {
        "codec": "libx265",
        "options": {"x265-params": "log-level=none:pools=none:frame-threads=1:temporal-layers=3"},
    },
    "vp9": {"format": "webm", "codec": "libvpx-vp9"},
    "av1": {"format": "matroska", "codec": "libsvtav1"},
    "mpeg4-avi": {"format": "avi", "codec": "mpeg4", "max_b_frames": 2},
}


@cache
def recording(kind="h264"):
    file = video_file(**KINDS[kind])
    return file, *reference_frames(file)


def assert_frames_are_slices(file, frames, times):
    for count in (3, 7):
        value = decode(stoker.Video(count, return_timestamps=True), file)
        chosen = np.linspace(0, len(frames) - 1, count).astype(int)
        assert np.array_equal(value["video"], frames[chosen])
        assert np.allclose(value["timestamps"], np.sort(times)[chosen], rtol=0, atol=1e-9)
    lazy = decode(stoker.Video(lazy=True), file)
    assert (len(lazy), lazy.size) == (len(frames), frames.shape[1:3])
    for chosen in np.random.default_rng(0).integers(len(frames), size=(2, 3)):
        assert np.array_equal(lazy[chosen], frames[chosen])


@pytest.mark.parametrize("kind", KINDS)
def test_frame_k_is_the_kth_of_a_sequential_decode(kind):
    file, frames, times = recording(kind)
    assert len(frames) == 50 and np.array_equal(decode(stoker.Video(), file), frames)
    assert_frames_are_slices(file, frames, times)
    lazy = decode(stoker.Video(lazy=True), file)
    assert np.array_equal([lazy[number] for number in range(8, 28)], frames[8:28])


def test_every_real_file(shared):
    paths = [path for path in shared.glob("video/*/*") if path.suffix != ".json"]
    assert len(paths) > 15
    for path in paths:
        assert_frames_are_slices(path.read_bytes(), *reference_frames(path.read_bytes()))


@pytest.mark.peer
def test_real_files_against_the_ffmpeg_program(shared):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    for path in (path for path in shared.glob("video/*/*") if path.suffix != ".json"):
        stream = "0:3" if path.name == "nasa_13013.mp4" else "0:v:0"
        options = f"-map {stream} -vsync passthrough -f rawvideo -pix_fmt rgb24 -".split()
        process = subprocess.run(["ffmpeg", "-i", path, *options], capture_output=True, check=True)
        ours = stoker.open(path)[0]["video"]
        theirs = np.frombuffer(process.stdout, np.uint8).reshape(ours.shape)
        # FFmpeg releases differ in how they reduce bit depth.
        if path.name in ("h264_10bits.mp4", "testsrc2_hdr.mp4"):
            assert np.abs(ours.astype(np.int16) - theirs).mean(axis=(1, 2, 3)).max() < 4, path
        else:
            assert np.array_equal(ours, theirs), path


def test_a_flash_and_its_click_are_in_sync(shared):
    data = stoker.open(shared / "video/energon/sync_test.mp4")
    lazy = data.decode(video=stoker.Video(lazy=True))[0]["video"]
    assert (lazy.at(4 + 1 / 30)[18:55, 18:55] > 250).all()
    video = stoker.Video(75, clip="random", crop=(18, 18, 37, 37), audio=stoker.Audio(mono=True))
    (batch,) = stoker.Loader(data.select([0] * 6).decode(video=video), 6)
    clips = batch["video"]
    assert clips["audio"].shape == (6, 1, 120000) and len(set(clips["timestamps"][:, 0])) == 6
    for frames, sound in zip(clips["video"], np.abs(clips["audio"][:, 0]), strict=True):
        white = (frames > 250).all(axis=(1, 2, 3))
        flash = (np.flatnonzero(white[4:] & ~white[3:-1])[0] + 4) / 30
        search_start = round((flash - 0.1) * 48000)
        click = (search_start + np.argmax(sound[search_start:] > 0.3 * sound.max())) / 48000
        assert abs(click - flash) < 1 / 30


def test_only_needed_packets_are_decoded():
    class Counting:
        def __init__(self, codec):
            vars(self).update(codec=codec, decoded=[])

        def __getattr__(self, name):
            return getattr(self.codec, name)

        def __setattr__(self, name, value):
            setattr(self.codec, name, value)

        def decode(self, packet):
            self.decoded.extend(frames := self.codec.decode(packet))
            return frames

    reader = FrameReader(memoryview(recording()[0]), 1 << 20, 60)
    reader.codec = counting = Counting(reader.codec)
    assert [number for number, _ in reader.frames(np.array([12, 47]))] == [12, 47]
    decoded = {round(frame.time * 25) for frame in counting.decoded}
    assert decoded < {12, *range(36, 48)} and len(decoded) < 10


def test_frame_rates_and_clips():
    file, frames, times = recording("h264-mkv")

    def numbers(**options):
        value = decode(stoker.Video(return_timestamps=True, **options), file)
        frame_numbers = np.searchsorted(times, value["timestamps"] - 1e-6)
        assert np.array_equal(value["video"], frames[frame_numbers])
        return frame_numbers.tolist()

    assert numbers(fps=30000 / 1001) == [*range(50)]
    assert numbers(fps=1.2) == [0, 24, 49]
    assert numbers(frames=4, clip="center") == [23, 24, 25, 26]
    assert numbers(frames=4, fps=60000 / 1001) == [0, 0, 1, 1]
    assert numbers(frames=52, clip="random") == [*range(50), 49, 49]
    file, frames, times = recording("uneven-late")
    assert numbers(fps=2) == [np.sum(times <= times[0] + k / 2) - 1 for k in range(6)]


def test_random_clips_crops_and_flips_depend_only_on_the_seed():
    video = stoker.Video(4, 16, clip="random", crop="random", flip=0.5, return_timestamps=True)
    data = dataset(video, *[video_file(count=6)] * 30)
    (first,), (other_seed,) = (list(stoker.Loader(data, 30, seed=seed)) for seed in (0, 1))
    small_batches = [batch["x"]["video"] for batch in stoker.Loader(data, 7, threads=3)]
    assert np.array_equal(np.concatenate(small_batches), first["x"]["video"])
    assert not np.array_equal(other_seed["x"]["video"], first["x"]["video"])
    assert set(first["x"]["timestamps"][:, 0]) == {0, 0.04, 0.08}


def as_image(frame, **options):
    PIL.Image.fromarray(np.ascontiguousarray(frame)).save(file := io.BytesIO(), "BMP")
    return next(iter(stoker.Loader(dataset(stoker.Image(**options), file.getvalue()), 1)))["x"][0]


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"turn": (90,)},
        {"turn": (180,), "pix_fmt": "yuv444p", "size": (63, 95), "colorspace": 1},
        {"turn": (270,), "pix_fmt": "yuvj422p"},
        {"turn": (90,), "pix_fmt": "yuv420p10le"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        {"size": (20, 30)},
        {"size": 100, "flip": 1},
        {"size": 24, "resize": 40, "crop": "center"},
        {"size": 32, "crop": "random", "flip": 0.5},
        {"crop": (5, 11, 41, 23), "flip": 1},
    ],
    ids=str,
)
def test_size_and_crop_match_image(stored, options):
    file = video_file(count=2, **stored)
    data = dataset(stoker.Video(**options), file)
    ours = next(iter(stoker.Loader(data, 1)))["x"][0]
    expected = np.array([as_image(frame, **options) for frame in reference_frames(file)[0]])
    error = np.abs(ours.astype(int) - expected)
    assert error.mean() < 2.5 if "size" in options else error.max() == 0
    tensor = next(iter(stoker.Loader(data.with_format("torch"), 1)))["x"][0]
    assert np.array_equal(tensor.permute(0, 2, 3, 1), ours)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_mirroring_display_matrix(degrees):
    file = video_file(count=1, turn=(degrees, True))
    expected = np.rot90(scene(0), degrees // 90)[:, ::-1]
    half = tuple(edge // 2 for edge in expected.shape[:2])
    for size in (None, half):
        ours = decode(stoker.Video(size=size), file)[0].astype(int)
        assert np.abs(ours - as_image(expected, size=size)).mean() < 6


def test_audio_is_aligned_with_the_frames():
    sound = melody(1)
    file = video_file("matroska", sound=sound, sound_start=0.4, sound_codec="pcm_f32le")
    timeline = np.pad(sound, [(0, 0), (6400, 9600)])
    value = decode(stoker.Video(2, audio=True), file)
    assert value["sample_rate"] == 16000 and np.array_equal(value["audio"], timeline)
    data = dataset(stoker.Video(5, 8, True, clip="random", fps=10), *[file] * 8, video_file())
    (batch,) = stoker.Loader(data, 9)
    assert batch["x"]["audio"][8] is None and batch["x"]["video"].shape == (9, 5, 8, 8, 3)
    for times, audio in zip(batch["x"]["timestamps"], batch["x"]["audio"][:8], strict=False):
        assert np.array_equal(audio, timeline[:, round(times[0] * 16000) :][:, :8000])


def test_lazy_videos():
    file = video_file(sound=melody(2))
    frames, samples = reference_frames(file)[0], reference_audio(file)[0]
    lazy = pickle.loads(pickle.dumps(decode(stoker.Video(lazy=True), file)))
    assert (lazy.fps, lazy.duration, lazy.codec, lazy.sample_rate) == (25, 2, "h264", 16000)
    assert np.array_equal(lazy[-1], frames[-1]) and np.array_equal(lazy[40:3:-9], frames[40:3:-9])
    assert np.array_equal(lazy.at([0.07, 1]), frames[[1, 25]])
    assert np.array_equal(lazy.clip(0.4, 0.6), frames[10:15])
    assert np.array_equal(lazy.clip(1, 9, fps=5), frames[25::5])
    assert lazy.clip(5, 6).shape == lazy.clip(5, 6, fps=1).shape == (0, 64, 96, 3)
    assert np.array_equal(lazy.audio(1, 1.5), samples[:, 16000:24000])
    with pytest.raises(IndexError):
        lazy.at(2.5)
    resized = dataset(stoker.Video(size=8, lazy=True), file).with_format("torch")[:]["x"][0]
    assert tuple(resized[:2].shape) == (2, 3, 8, 8) and resized.size == (64, 96)


def test_folders_and_tars(tmp_path):
    files = {"a/0.MP4": recording()[0], "b/1.webm": recording("vp9")[0]}
    for name, file in files.items():
        (tmp_path / "clips" / name).parent.mkdir(parents=True)
        (tmp_path / "clips" / name).write_bytes(file)
    data = stoker.open(tmp_path / "clips")
    assert np.array_equal(data["video"], [recording()[1], recording("vp9")[1]])
    batch = data.decode(video=stoker.Video(3, 16, return_timestamps=True)).with_format("jax")[:]
    assert batch["video"]["video"].shape == (2, 3, 16, 16, 3) and batch["label"].tolist() == [0, 1]
    tar = stoker.open(write_tar(tmp_path / "x.tar", files))
    assert np.array_equal(tar[1]["webm"], recording("vp9")[1])


def with_faststart(file, path):
    with (
        av.open(io.BytesIO(file)) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            target.mux(packet)
    return path.read_bytes()


@pytest.mark.parametrize("lazy", [False, True])
def test_damaged_files_are_bad_samples_and_ranks_keep_equal_steps(tmp_path, lazy):
    good = recording()[0]
    damaged_by_message = {
        "empty": b"",
        "damaged": good[: good.index(b"moov") - 4],
        "cut short": with_faststart(good, tmp_path / "a.mp4")[:-300],
        "it is cut": recording("vp9")[0][:-900],
    }
    members = {
        f"{n}.mp4": file for n, file in enumerate([good, *damaged_by_message.values(), good, good])
    }
    data = stoker.open(write_tar(tmp_path / "x.tar", members))
    data = data.decode(mp4=stoker.Video(lazy=True) if lazy else stoker.Video(2, 8))
    for row, message in enumerate(damaged_by_message, 1):
        with pytest.raises(stoker.DataError, match=f"x.tar, key '{row}', field 'mp4'.*{message}"):
            data[row]
    epochs = [list(loader) for loader in ranks(data, 2, 2, on_error="skip")]
    assert [len(epoch) for epoch in epochs] == [2, 2]
    assert sorted(i for epoch in epochs for b in epoch for i in b.ids[b.valid]) == [0, 5, 6]


@settings(max_examples=100)
@given(st.sampled_from(sorted(KINDS)), st.integers(0, 2**32))
def test_corrupted_files_decode_or_are_refused(kind, seed):
    rng, file = np.random.default_rng(seed), np.frombuffer(recording(kind)[0], np.uint8).copy()
    file[rng.integers(len(file), size=4)] = rng.integers(256, size=4)
    try:
        assert decode(stoker.Video(4, 8), file.tobytes()).shape == (4, 8, 8, 3)
    except stoker.DataError as error:
        assert "field 'x'" in str(error)


def test_playlists_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(recording("h264-ts")[0])
    concat = b"ffconcat version 1.0\nfile other.ts\n"
    assert len(reference_frames(concat)[0]) == 50  # By default, FFmpeg reads the other file.
    hls = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n"
    for playlist in (concat, hls):
        for feature in (stoker.Video(), stoker.Audio()):
            with pytest.raises(stoker.DataError, match="unsupported kind"):
                decode(feature, playlist)


@pytest.mark.parametrize("kind", ["h264", "mpeg4-avi"])
def test_a_video_that_exceeds_a_limit_is_refused(kind):
    tight_limits = {"max_pixels": 64 * 96, "max_duration": 2.05, "max_bytes": 50 * 64 * 96 * 3}
    assert comparable(decode(stoker.Video(**tight_limits), recording(kind)[0]).shape) == [
        50,
        64,
        96,
        3,
    ]
    for option, value in tight_limits.items():
        with pytest.raises(stoker.DataError, match=option):
            decode(stoker.Video(**{option: value - 1}), recording(kind)[0])


@pytest.mark.parametrize(
    "options",
    [{"frames": 0}, {"fps": 0}, {"clip": "random"}, {"audio": 1}, {"frames": 2, "lazy": True}],
)
def test_invalid_options_are_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        stoker.Video(**options)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_tags_that_are_not_utf8(format):
    file = video_file(format=format, sound=melody())
    frames, sound = reference_frames(file)[0], decode(stoker.Audio(), file)
    assert b"Lavf" in file  # The muxer's name, in the tag "encoder".
    file = file.replace(b"Lavf", b"\xe9\xff\xfe\x80")
    assert np.array_equal(decode(stoker.Video(), file), frames)
    assert np.array_equal(decode(stoker.Audio(), file), sound)
