"""Audio and video that were concatenated, trimmed, tagged or copied without re-encoding."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from recordings import decode, melody, reference_audio, reference_frames, sound_file, video_file

import stoker
from stoker.features import mp3

OPEN_GOP = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
# Its body looks like frame headers, as a cover picture may.
ID3 = b"ID3\3\0\0\0\0\x10\0" + b"\xff\xfb\x90\0" * 512
APE = b"APETAGEX" + (2000).to_bytes(4, "little") + (40).to_bytes(4, "little") + bytes(56)
TAGS = [ID3, ID3 + bytes(99), b"TAG".ljust(128, b"x"), APE, b"LYRICSBEGINla la000016LYRICS200"]


@cache
def sound(format, codec, rate=16000, channels=1, seconds=1.0):
    return sound_file(format, codec, rate, melody(seconds, rate, channels))


def bare_mp3(*arguments):
    """Returns only the audio frames, with no tag and no Xing header."""
    data = memoryview(sound("mp3", "libmp3lame", *arguments))
    return bytes(data[mp3.frame_offsets(data, mp3.skip_tags(data, 0))[1] :])


def decode_and_check_clips(file):
    """Checks that clips are slices of the whole track, and returns the track and its rate."""
    full_track = decode(stoker.Audio(return_info=True), file)
    samples, rate = full_track["audio"], int(full_track["sample_rate"])
    clips = decode(stoker.Audio(clips=4, clip_duration=0.1, return_info=True), file)
    assert clips["duration"] == full_track["duration"]
    for clip, start in zip(clips["audio"], np.rint(clips["starts"] * rate), strict=True):
        assert_array_equal(clip, samples[:, int(start) :][:, : clip.shape[1]])
    return samples, rate


def remuxed(file, format, edit):
    """A stream copy of the packets that `edit` returns."""
    with av.open(io.BytesIO(file)) as source, av.open(out := io.BytesIO(), "w", format) as target:
        streams = [target.add_stream_from_template(stream) for stream in source.streams]
        for packet in edit([packet for packet in source.demux() if packet.size]):
            packet.stream = streams[packet.stream.index]
            target.mux(packet)
    return out.getvalue()


def shifted(packets, seconds):
    for packet in packets:
        ticks = round(seconds / float(packet.time_base))
        packet.pts += ticks
        packet.dts = None if packet.dts is None else packet.dts + ticks
    return packets


def assert_seeking_matches_a_full_decode(file):
    all_frames, lazy = decode(stoker.Video(), file), decode(stoker.Video(lazy=True), file)
    for number in range(len(all_frames) - 1, -1, -3):
        assert_array_equal(lazy[number], all_frames[number])
    first = (len(all_frames) - 1) // 2
    assert_array_equal(decode(stoker.Video(2, clip="center"), file), all_frames[first : first + 2])
    return all_frames


@pytest.mark.parametrize(
    ("kind", "between"),
    [
        (("mp3", "libmp3lame"), b""),
        (("mp3", "libmp3lame"), TAGS[2] + ID3),
        (("ogg", "libopus", 48000), b""),
        (("ogg", "vorbis", 22050, 2), b""),
    ],
    ids=["mp3", "mp3-tags", "opus", "vorbis"],
)
def test_joined_files_give_each_part_in_turn(kind, between):
    parts = [sound(*kind), sound(*kind, seconds=0.7), sound(*kind)]
    expected = np.hstack([reference_audio(part)[0] for part in parts])
    assert_array_equal(decode_and_check_clips(between.join(parts))[0], expected)


@pytest.mark.parametrize("tag", TAGS, ids=range(len(TAGS)))
def test_tags_among_and_after_frames_change_no_sample(tag):
    for file in bare_mp3(), sound("mp3", "libmp3lame"):
        data = memoryview(file)
        offset = mp3.frame_offsets(data, mp3.skip_tags(data, 0))[11]
        for tagged in file[:offset] + tag + file[offset:], file + tag:
            assert_array_equal(decode_and_check_clips(tagged)[0], reference_audio(file)[0])


@pytest.mark.parametrize("middle", [(44100, 1), (16000, 2), (32000, 2)])
@pytest.mark.parametrize("format", ["mp3", "adts"])
def test_a_rate_or_channels_that_change_and_change_back(format, middle):
    def part(*arguments):
        return bare_mp3(*arguments) if format == "mp3" else sound("adts", "aac", *arguments)

    parts = [part(), part(*middle), part()]
    samples, rate = decode_and_check_clips(b"".join(parts))
    first, second = (decode(stoker.Audio(rate), file) for file in parts[:2])
    assert (rate, len(samples)) == middle
    assert samples.shape[1] == 2 * first.shape[1] + second.shape[1]
    assert_allclose(samples[-1, : rate // 2], first[0, : rate // 2], atol=1e-4)
    error = samples[:, first.shape[1] :][:, rate // 4 : rate] - second[:, rate // 4 : rate]
    assert np.abs(error).mean() < 0.02  # AAC's random noise differs between decodes.


@pytest.mark.parametrize(
    "kind", [("mp3", "libmp3lame"), ("au", "pcm_s16be"), ("caf", "pcm_s16le"), ("asf", "wmav2")]
)
def test_slight_truncation_is_detected_if_the_length_is_stated(kind):
    file = sound_file(*kind, options={"b": "32000"})
    assert_array_equal(decode(stoker.Audio(), file), reference_audio(file)[0])
    with pytest.raises(stoker.DataError, match="cut short"):
        decode(stoker.Audio(), file[: -len(file) // 50])


def test_truncated_sphere_and_avi_files():
    soundfile.write(sphere := io.BytesIO(), melody(0.5).T, 16000, "PCM_16", format="NIST")
    avi = video_file("avi", "mpeg4", 9)
    for feature, file in (stoker.Audio(), sphere.getvalue()), (stoker.Video(), avi):
        assert decode(feature, file).size
        with pytest.raises(stoker.DataError, match="cut short"):
            decode(feature, file[:-400])


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("early", [0, 4], ids=["from a keyframe", "from within a group"])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_stream_copy_with_open_gops(codec, early, format):
    def cut(packets):
        first = [number for number, packet in enumerate(packets) if packet.is_keyframe][1]
        return shifted(packets[first - early :], -0.6)  # MP4 hides frames before 0 by an edit list.

    original = video_file(codec=codec, options=OPEN_GOP if codec == "libx264" else None)
    file = remuxed(original, format, cut)
    all_frames = assert_seeking_matches_a_full_decode(file)
    assert_array_equal(all_frames, reference_frames(file)[0])
    assert len(all_frames) >= 24
    assert_array_equal(all_frames[-24:], reference_frames(original)[0][-24:])


def test_damage_in_a_stream_copy_with_open_gops_is_detected():
    def cut(packets):
        keyframes = [number for number, packet in enumerate(packets) if packet.is_keyframe]
        keyframe = memoryview(packets[keyframes[2]])
        keyframe[len(keyframe) // 3 :] = bytes(len(keyframe) - len(keyframe) // 3)
        return packets[keyframes[1] :]

    with pytest.raises(stoker.DataError, match="damaged"):
        decode(stoker.Video(), remuxed(video_file(options=OPEN_GOP), "mp4", cut))


@pytest.mark.parametrize(
    "sizes", [[(64, 96), (96, 128), (64, 96)], [(96, 128), (64, 96), (64, 96)]]
)
@pytest.mark.parametrize("codec", ["libvpx-vp9", "libx264", "libx265"])
def test_frames_that_change_size_get_the_size_of_the_first(codec, sizes):
    # A transport stream repeats the parameter sets. The header states the last part's size.
    part_format = "webm" if codec == "libvpx-vp9" else "mpegts"
    parts = [video_file(part_format, codec, 6, size=size) for size in sizes]
    inputs = [av.open(io.BytesIO(part)) for part in parts]
    with av.open(out := io.BytesIO(), "w", "matroska") as target:
        stream = target.add_stream_from_template(inputs[-1].streams[0])
        for number, source in enumerate(inputs):
            for packet in shifted([packet for packet in source.demux() if packet.size], number):
                packet.stream = stream
                target.mux(packet)
    all_frames = assert_seeking_matches_a_full_decode(out.getvalue())
    assert all_frames.shape == (18, *sizes[0], 3)
    expected = np.concatenate([decode(stoker.Video(size=sizes[0]), part) for part in parts])
    assert np.abs(all_frames.astype(int) - expected).mean() < 3


@pytest.mark.parametrize(("format", "codec"), [("matroska", "pcm_f32le"), ("mp4", "aac")])
def test_audio_stays_in_sync_after_a_gap(format, codec):
    out = io.BytesIO()
    with av.open(io.BytesIO(video_file(count=75))) as source, av.open(out, "w", format) as target:
        video, track = (
            target.add_stream_from_template(source.streams[0]),
            target.add_stream(codec, 16000, layout="mono"),
        )
        packets = []
        for number, samples in enumerate(np.split(melody(2.048, channels=1), 32, axis=1)):
            frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            frame.sample_rate, frame.time_base, frame.pts = 16000, Fraction(1, 16000), 1024 * number
            packets += track.encode(frame)
        packets += track.encode(None)
        target.mux(packets[:16] + shifted(packets[16:], 0.5))
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = video
            target.mux(packet)
    samples = reference_audio(file := out.getvalue())[0]
    synced = decode(stoker.Video(2, audio=True), file)["audio"]
    assert_array_equal(synced[:, :8000], samples[:, :8000])
    assert not synced[:, 17000:23000].any()
    assert_array_equal(synced[:, 32000:40000], samples[:, 24000:32000])
    assert_array_equal(decode(stoker.Video(lazy=True), file).audio(2, 2.5), synced[:, 32000:40000])
    assert_array_equal(decode(stoker.Audio(), file), samples)


def test_a_stream_is_selected_by_its_index():
    files = [video_file(count=3), sound("mp4", "aac"), video_file(count=2, size=(32, 32))]
    inputs = [av.open(io.BytesIO(file)) for file in [*files, sound("mp4", "aac", 8000, 2, 4)]]
    with av.open(out := io.BytesIO(), "w", "mp4") as target:
        streams = [target.add_stream_from_template(source.streams[0]) for source in inputs]
        for source, stream in zip(inputs, streams, strict=True):
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = stream
                target.mux(packet)
    file = out.getvalue()
    for index in 0, 2:
        assert_array_equal(
            decode(stoker.Video(stream=index), file), reference_frames(files[index])[0]
        )
    assert decode(stoker.Audio(clips=2, stream=1), file).shape == (2, 1, 16000)
    assert decode(stoker.Audio(clips=2, stream=3), file).shape == (2, 2, 8000)
    for feature in stoker.Audio(stream=0), stoker.Video(stream=4):
        with pytest.raises(stoker.DataError, match="0 is video, 1 is audio"):
            decode(feature, file)


@pytest.mark.parametrize(
    ("stored", "channels", "layout"), [(1, 2, "stereo"), (6, 2, "stereo"), (2, 1, "mono")]
)
def test_channels_are_mixed_as_ffmpeg_mixes_them(stored, channels, layout):
    file = sound("wav", "pcm_f32le", channels=stored)
    with av.open(io.BytesIO(file)) as container:
        mixer = av.AudioResampler("fltp", layout)
        mixed = [
            part.to_ndarray()
            for frame in container.decode(audio=0)
            for part in mixer.resample(frame)
        ]
    assert_allclose(decode(stoker.Audio(channels=channels), file), np.hstack(mixed), atol=1e-6)
