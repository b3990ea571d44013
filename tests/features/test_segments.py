"""Segments of recordings, against slices of sequential decodes by FFmpeg and libsndfile."""

import io
import json
import pickle
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import soundfile
from recordings import melody, reference_audio, reference_frames, sound_file, video_file

import stoker
from stoker.columns import UnreadFile
from stoker.dataset.request import Request
from stoker.features import on_demand

RATE, SECONDS = 16000, 8
# Each is a container, an encoder, a rate and the encoder's options.
ENCODED = {
    "flac": ("flac", "flac", RATE, {"frame_size": "576"}),
    "mp3": ("mp3", "libmp3lame", 22050, {"b": "64k"}),
    "opus": ("ogg", "libopus", 48000, {"application": "lowdelay", "compression_level": "0"}),
    "speech.opus": ("ogg", "libopus", 48000, {"b": "12k", "compression_level": "0"}),
    "webm": ("webm", "libopus", 48000, {"application": "lowdelay", "compression_level": "0"}),
    "m4a": ("mp4", "aac", RATE, {"aac_pns": "0", "aac_coder": "fast"}),
    "noise.m4a": ("mp4", "aac", RATE, {"aac_coder": "fast", "b": "24k"}),
    "aac": ("adts", "aac", RATE, {"aac_pns": "0", "aac_coder": "fast"}),
    "mp2": ("mp2", "mp2", RATE, {"b": "64k"}),
}
# Each is a container, a coding and a byte order.
WRITTEN = {
    "wav": ("WAV", "PCM_16", "FILE"),
    "24.wav": ("WAVEX", "PCM_24", "FILE"),
    "8.wav": ("WAV", "PCM_U8", "FILE"),
    "float.wav": ("RF64", "FLOAT", "FILE"),
    "big.wav": ("WAV", "PCM_32", "BIG"),
    "ulaw.wav": ("WAV", "ULAW", "FILE"),
    "aiff": ("AIFF", "PCM_24", "FILE"),
    "little.aiff": ("AIFF", "PCM_16", "LITTLE"),
    "sph": ("NIST", "PCM_16", "FILE"),
    "big.sph": ("NIST", "PCM_16", "BIG"),
    "w64": ("W64", "DOUBLE", "FILE"),
    "au": ("AU", "PCM_16", "FILE"),
    "lib.flac": ("FLAC", "PCM_24", "FILE"),
    "ogg": ("OGG", "VORBIS", "FILE"),
}
SEEKABLE = ["wav", "sph", "flac", "lib.flac", "mp3", "ogg", "opus", "webm", "m4a", "aac"]


@cache
def recording(kind):
    """Returns a file, its samples and their rate."""
    if kind in ENCODED:
        container, codec, rate, options = ENCODED[kind]
        samples = melody(SECONDS, rate, 1 if "speech" in kind else 2)
        file = sound_file(container, codec, rate, samples, options)
        return file, *reference_audio(file)
    container, subtype, endian = WRITTEN[kind]
    soundfile.write(out := io.BytesIO(), melody(SECONDS).T, RATE, subtype, endian, container)
    if kind == "ogg":
        return out.getvalue(), *reference_audio(out.getvalue())
    return out.getvalue(), soundfile.read(io.BytesIO(out.getvalue()), dtype="float32")[0].T, RATE


@pytest.fixture(autouse=True)
def small_files_count_as_long(monkeypatch):
    monkeypatch.setattr(on_demand, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(on_demand, "_MIN_BLOCK_BYTES", 512)


@pytest.fixture
def reads(monkeypatch):
    """The sizes of the reads from recordings."""
    sizes, read = [], UnreadFile.read

    def counted(file, start, stop):
        sizes.append(stop - start)
        return read(file, start, stop)

    monkeypatch.setattr(UnreadFile, "read", counted)
    return sizes


def manifest(folder, file, rows, name="talk.bin"):
    (folder / name).write_bytes(file)
    lines = (json.dumps({"path": name, **row}) + "\n" for row in rows)
    (folder / "rows.jsonl").write_text("".join(lines))
    return stoker.open(folder / "rows.jsonl")


def timed(**options):
    return stoker.Audio(start="offset", duration="duration", **options)


def spans(count, length, seed=0):
    """Returns first samples and counts, which include both ends of a recording."""
    random = np.random.default_rng(seed)
    firsts = random.integers(0, length - 1, count).tolist()
    drawn = [(first, int(random.integers(1, min(length - first, 9000) + 1))) for first in firsts]
    return [(0, 1), (1, 5000), (length - 1, 1), (length - 7000, 7000), *drawn]


def rows_of(pairs, rate):
    return [{"offset": first / rate, "duration": count / rate} for first, count in pairs]


@pytest.mark.parametrize("kind", [*WRITTEN, *ENCODED])
def test_a_segment_equals_the_slice_of_a_full_decode(kind, tmp_path):
    file, samples, rate = recording(kind)
    pairs = spans(5, samples.shape[1])
    data = manifest(tmp_path, file, rows_of(pairs, rate)).decode(path=timed())
    for (first, count), row in zip(pairs, data, strict=True):
        assert np.array_equal(row["path"], samples[:, first : first + count]), (first, count)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg", "opus", "m4a"])
@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_resampled_segment_equals_the_slice_of_the_resampled_track(kind, rate, tmp_path):
    file = recording(kind)[0]
    whole = stoker.open({"x": [file]}).decode(x=stoker.Audio(rate, mono=True))[0]["x"]
    pairs = spans(3, whole.shape[1] - 6, rate)
    data = manifest(tmp_path, file, rows_of(pairs, rate))
    data = data.decode(path=timed(sample_rate=rate, mono=True))
    for (first, count), row in zip(pairs, data, strict=True):
        assert np.array_equal(row["path"], whole[:, first : first + count]), (first, count)


@pytest.mark.parametrize("kind", SEEKABLE)
def test_a_segment_reads_a_small_part_of_its_file(kind, tmp_path, reads, monkeypatch):
    monkeypatch.setattr("stoker.features.audio.flac._SCAN_BYTES", 512)
    monkeypatch.setattr("stoker.features.audio.packets._GROUP", 4)
    file = recording(kind)[0]
    rows = [{"offset": offset, "duration": 0.1} for offset in (3, 6)]
    data = manifest(tmp_path, file, rows).decode(path=timed())
    data[0]
    reads.clear()
    data[1]
    assert 0 < sum(reads) < len(file) * 0.4


def test_a_seek_table_is_only_a_hint(tmp_path):
    file, samples, rate = recording("flac")
    pairs = spans(4, samples.shape[1])
    for number, offsets in enumerate([(0, len(file) - 9000), (5, 6), (2**63, 2**40), (9000, 0)]):
        points = zip((0, samples.shape[1]), offsets, strict=True)
        table = b"".join(at.to_bytes(8) + offset.to_bytes(8) + b"\2@" for at, offset in points)
        edited = file[:42] + b"\3" + len(table).to_bytes(3) + table + file[42:]
        data = manifest(tmp_path, edited, rows_of(pairs, rate), f"{number}.flac")
        for (first, count), row in zip(pairs, data.decode(path=timed()), strict=True):
            assert np.array_equal(row["path"], samples[:, first : first + count])


def test_a_replaced_recording_is_indexed_again(tmp_path):
    for kind in "mp3", "flac", "wav", "m4a":
        file, samples, rate = recording(kind)
        data = manifest(tmp_path, file, [{}]).decode(path=stoker.Audio(start=5, end=6))
        assert np.array_equal(data[0]["path"], samples[:, 5 * rate : 6 * rate])


@pytest.mark.parametrize(
    ("start", "end", "first", "stop"),
    [
        (None, 1, 0, 16000),
        (7.5, None, 120000, 128000),
        ("00:00:01.5", "0:02", 24000, 32000),
        ("00:00:01,500", "00:00:02,000", 24000, 32000),
        ("", "0.5", 0, 8000),
        (-1e-9, 1, 0, 16000),
        (7, 8.4, 112000, 128000),
        (np.nan, np.float32(0.1), 0, 1600),
        (0.5 / RATE, 1 + 0.5 / RATE, 1, 16001),
    ],
)
def test_times_as_manifests_give_them(start, end, first, stop):
    file, samples, _ = recording("wav")
    data = stoker.open({"x": [file, file], "a": [start, None], "b": [end, None]})
    cut, whole = data.decode(x=stoker.Audio(start="a", end="b"))
    assert np.array_equal(cut["x"], samples[:, first:stop])
    assert np.array_equal(whole["x"], samples)


@pytest.mark.parametrize(
    ("offset", "duration", "reason"),
    [
        (8, None, "from 8.000 s lies past the end of the recording, at 8.000 s"),
        (7, 1.6, "7.000 s to 8.600 s lies past the end"),
        (-1, 1, "negative"),
        (1, 0, "not above 0"),
        (1, -1, "not above 0"),
        (1e300, 1, "not a time"),
        ("soon", 1, "its start is 'soon', not a time"),
    ],
)
def test_an_impossible_segment_is_one_bad_sample(offset, duration, reason, tmp_path):
    rows = [{"offset": type(offset)(1), "duration": 1}, {"offset": offset, "duration": duration}]
    data = manifest(tmp_path, recording("flac")[0], rows).decode(path=timed())
    with pytest.raises(stoker.DataError, match=f"line 2, field 'path': .*{reason}"):
        data[1]
    (batch,) = stoker.Loader(data, 2, on_error="skip")
    assert len(batch["path"]) == 1


@pytest.mark.parametrize("feature", [stoker.Audio, stoker.Video])
@pytest.mark.parametrize(
    "options",
    [
        {"start": -1},
        {"duration": 0},
        {"start": 2, "end": 2},
        {"duration": 1, "end": 2},
        {"start": True},
        {"start": [1]},
        {"end": float("inf")},
    ],
)
def test_impossible_options_are_refused(feature, options):
    with pytest.raises(ValueError):
        feature(**options)


def test_names_that_cannot_hold_times_are_refused():
    file = recording("wav")[0]
    data = stoker.open({"x": [file], "offset": [1], "list": [[file]]})
    with pytest.raises(KeyError, match="state no duration, leave that option out"):
        data.decode(x=timed())
    with pytest.raises(ValueError, match="holds the recordings"):
        data.decode(x=stoker.Audio(start="x"))
    with pytest.raises(ValueError, match="field of its own"):
        data.decode(list=stoker.Audio(start="offset"))[0]


def test_an_end_that_is_a_number_cuts_only_longer_recordings(tmp_path):
    file, samples, _ = recording("wav")
    data = manifest(tmp_path, file, [{"at": 1}, {"at": 7}, {"at": 9}])
    assert np.array_equal(data.decode(path=stoker.Audio(duration=30))[0]["path"], samples)
    (batch,) = stoker.Loader(data.decode(path=stoker.Audio(start="at", end=30)), 3, on_error="skip")
    assert [audio.shape[1] for audio in batch["path"]] == [7 * RATE, RATE]


@pytest.mark.parametrize("as_json", [False, True])
def test_times_may_be_entries_of_a_dict(as_json):
    file, samples, _ = recording("wav")
    times = [{"from": 1, "to": 1.5}, {"from": None, "to": 2}]
    data = stoker.open({"x": [file] * 2, "j": [*map(json.dumps, times)] if as_json else times})
    data = data.decode(j=json.loads) if as_json else data
    first, second = data.decode(x=stoker.Audio(start="j.from", end="j.to")).select_columns(["x"])
    assert np.array_equal(first["x"], samples[:, 16000:24000])
    assert np.array_equal(second["x"], samples[:, :32000])
    with pytest.raises(stoker.DataError, match=r"field 'j'.*entry 'form'"):
        data.decode(x=stoker.Audio(start="j.form"))[0]


def test_clips_lie_within_the_segment_and_are_padded_with_silence(tmp_path):
    file, samples, _ = recording("flac")
    rows = [{"offset": 2, "duration": 3}, {"offset": 1, "duration": 0.25}]
    audio = timed(clips=3, clip_duration=0.5, random=True, return_info=True, max_duration=3)
    long, short = (row["path"] for row in manifest(tmp_path, file, rows).decode(path=audio))
    for start, clip in zip(long["starts"], long["audio"], strict=True):
        assert 2 <= start <= 4.5
        assert np.array_equal(clip, samples[:, round(start * RATE) :][:, :8000])
    assert (short["audio"] == np.pad(samples[:, 16000:20000], ((0, 0), (0, 4000)))).all()


def test_times_follow_their_rows_through_views(tmp_path):
    file, samples, _ = recording("flac")
    rows = [{"id": n, "offset": n, "duration": 0.5} for n in range(4)]
    plain = manifest(tmp_path, file, rows)
    data = plain.decode(path=timed())
    renamed = plain.rename_columns({"offset": "duration", "duration": "offset"})
    times = stoker.open({"id": [3, 2, 1, 0], "offset": [3, 2, 1, 0], "duration": [0.5] * 4})
    raw = plain.decode(path=stoker.Audio(start="id"))
    in_memory = stoker.open({"path": [file] * 4, "id": range(4)}).map(lambda row: {"at": row["id"]})
    views = [
        data.select_columns(["path", "id"]).select([3, 1]),
        data.rename_columns({"offset": "at", "duration": "offset"}),
        renamed.decode(path=stoker.Audio(start="duration", duration="offset")),
        raw.rename_columns({"id": "n"}).decode(path=timed()).rename_columns({"n": "id"}),
        plain.select_columns(["id", "path"]).join(times, on="id").decode(path=timed()),
        stoker.blend([plain, plain.select([1])]).decode(path=timed()),
        stoker.blend([data, plain.decode(path=stoker.Audio(start="id", duration=0.5))]),
        in_memory.decode(path=stoker.Audio(start="at", duration=0.5)),
        data.filter(lambda row: row["id"] > 1).map(lambda row: {}),
        pickle.loads(pickle.dumps(data)),
    ]
    for view in views:
        for batch in stoker.Loader(view, 3, shuffle=True):
            for number, audio in zip(batch["id"], batch["path"], strict=True):
                assert np.array_equal(audio, samples[:, number * RATE :][:, :8000])
    assert list(views[0][0]) == ["path", "id"]
    assert data.features["path"] == timed()
    assert "Deferred" not in json.dumps(data.config())
    assert data.decode(path=stoker.Audio())[1]["path"].shape == samples.shape


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "m4a"])
def test_a_failed_read_is_not_taken_for_a_damaged_file(kind, tmp_path, monkeypatch):
    file, samples, rate = recording(kind)
    read = UnreadFile.read
    for successes in range(4):
        data = manifest(tmp_path, file, [{}], f"{successes}.bin")
        data, calls = data.decode(path=stoker.Audio(start=4, duration=1)), iter(range(99))

        def failing(file, start, stop, calls=calls, successes=successes):
            if next(calls) >= successes:
                raise stoker.StorageError("no connection")
            return read(file, start, stop)

        with monkeypatch.context() as patch:
            patch.setattr(UnreadFile, "read", failing)
            with suppress(stoker.StorageError):
                assert len(next(iter(stoker.Loader(data, 1, on_error="skip")))["path"]) == 1
        assert np.array_equal(data[0]["path"], samples[:, 4 * rate : 5 * rate])


def test_segments_in_object_storage(s3, tmp_path):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, 3_000_000, np.int16)
    rows = []
    for name in "talk.wav", "talk.flac":
        soundfile.write(tmp_path / name, samples, RATE)
        rows += [{"path": name, "offset": offset, "duration": 2} for offset in (101, 102, 104)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = s3.open(s3.upload(tmp_path).rstrip("/") + "/rows.jsonl").decode(path=timed())
    # This is what a loader does ahead of its batches.
    ahead = Request(np.arange(6), np.zeros(6, np.uint64), downloads=[])
    assert list(data._node.planned_reads(ahead))
    assert sum(download() for download in ahead.downloads)
    downloaded = s3.downloaded
    for batch in stoker.Loader(data, 2, shuffle=True):
        for offset, audio in zip(batch["offset"], batch["path"], strict=True):
            assert np.array_equal(audio[0] * 2**15, samples[offset * RATE :][: 2 * RATE])
    assert s3.downloaded == downloaded <= 6 << 20  # The files have 12 MB.


VIDEOS = {
    "mp4": {},
    "mkv": {"format": "matroska"},
    "hevc": {"codec": "libx265"},
    "open-gop": {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}},
    "webm": {"format": "webm", "codec": "libvpx-vp9"},
    "late": {"times": (700 + np.arange(120) * 40 + np.arange(120) % 3 * 9).tolist()},
    "avi": {"format": "avi", "codec": "mpeg4"},
}


@cache
def video(kind):
    file = video_file(count=120, **VIDEOS[kind])  # x265 corrupts its heap on smaller frames.
    return file, *reference_frames(file)


@pytest.mark.parametrize("kind", VIDEOS)
def test_a_video_segment_has_the_frames_that_appear_in_it(kind, tmp_path):
    file, frames, times = video(kind)
    starts = [0, 0.44, 0.48, 1.9, 2.395, 3.81, 4.7]
    rows = [{"a": start, "b": start + 0.3} for start in starts] + [{"a": 4}, {"b": 0.2}]
    feature = stoker.Video(start="a", end="b", return_timestamps=True)
    for row, value in zip(rows, manifest(tmp_path, file, rows).decode(path=feature), strict=True):
        since = times - times[0] + 1e-4
        chosen = (since >= row.get("a", 0)) & (since < row.get("b", 99))
        assert np.array_equal(value["path"]["video"], frames[chosen]), row
        assert np.allclose(value["path"]["timestamps"], times[chosen])
    with pytest.raises(stoker.DataError, match="past the end"):
        manifest(tmp_path, file, [{"a": 4, "b": 6}]).decode(path=feature)[0]


def test_max_duration_limits_the_segment_of_a_file_that_is_decoded_whole(tmp_path):
    for feature, file in (stoker.Audio, recording("mp2")[0]), (stoker.Video, video("avi")[0]):
        data = manifest(tmp_path, file, [{}], feature.__name__)
        assert data.decode(path=feature(start=3, duration=0.5, max_duration=1))[0]["path"].size
        with pytest.raises(stoker.DataError, match="max_duration"):
            data.decode(path=feature(start=1, max_duration=1))[0]


def test_video_options_apply_within_the_segment(tmp_path, reads):
    file, frames, _ = video("mp4")
    data = manifest(tmp_path, file, [{}])
    spread = data.decode(path=stoker.Video(3, start=2, duration=0.44, max_duration=1))[0]["path"]
    assert np.array_equal(spread, frames[[50, 55, 60]])
    clips = stoker.Video(2, clips=2, start=2, duration=0.4)
    assert np.array_equal(data.decode(path=clips)[0]["path"], frames[[[50, 51], [55, 56]]])
    brief = data.decode(path=stoker.Video(start=2.01, duration=0.01))[0]["path"]
    assert np.array_equal(brief, frames[[50]])


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("matroska", "libopus")])
def test_a_video_segment_has_its_own_sound(format, codec, tmp_path):
    file = video_file(format, count=100, size=(32, 48), sound=melody(4), sound_codec=codec)
    data = manifest(tmp_path, file, [{}])
    whole = data.decode(path=stoker.Video(audio=True))[0]["path"]
    part = data.decode(path=stoker.Video(audio=True, start=2, end=3))[0]["path"]
    rate = whole["sample_rate"]
    assert np.array_equal(part["video"], whole["video"][50:75])
    assert np.array_equal(part["audio"], whole["audio"][:, 2 * rate : 3 * rate])
    long = data.decode(path=stoker.Video(4, fps=2, audio=True, start=2, end=3))[0]["path"]
    assert np.array_equal(long["audio"], np.pad(part["audio"], ((0, 0), (0, rate))))


def test_a_video_segment_reads_a_small_part_of_its_file(tmp_path, reads):
    noise = np.random.default_rng(0).integers(0, 256, (400, 64, 64, 3), np.uint8)
    file = video_file(count=400, size=(64, 64), pictures=noise, options={"preset": "ultrafast"})
    data = manifest(tmp_path, file, [{}]).decode(path=stoker.Video(start=9, duration=0.2))
    assert len(data[0]["path"]) == 5
    assert sum(reads) < len(file) * 0.5
