"""Creates audio and video files for tests, and decodes them sequentially for comparison."""

import io
import os
from fractions import Fraction

import av
import numpy as np

import stoker
from stoker.extend import Blobs, Source

_ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast", "x264-params": "bframes=3:b-adapt=0:scenecut=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "libvpx-vp9": {"cpu-used": "8", "deadline": "realtime"},
    "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
    "vorbis": {"strict": "experimental"},
}


class BytesSource(Source):
    """Files in memory, as the field "x"."""

    def __init__(self, files, feature):
        self.values, self.features = list(files), {"x": feature}

    def __len__(self):
        return len(self.values)

    def read(self, rows, fields, reading):
        return {name: Blobs.of(self.values[row] for row in rows) for name in fields}


def dataset(feature, *files):
    return stoker.open(BytesSource(files, feature))


def decode(feature, file):
    return dataset(feature, file)[0]["x"]


def melody(seconds=3.0, rate=16000, channels=2, noise=0.01):
    """Returns rising tones with clicks, so that no two parts of the signal are alike."""
    time = np.arange(round(seconds * rate)) / rate
    tones = [0.3 * np.sin(2 * np.pi * (200 + 90 * c + 60 * time) * time) for c in range(channels)]
    sound = np.array(tones) + noise * np.random.default_rng(0).normal(size=(channels, len(time)))
    sound[:, rate // 3 :: rate // 3] = 0.9
    return sound.astype(np.float32)


def _add_sound(container, codec, rate, channels, options=None):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[channels]
    options = _ENCODER_OPTIONS.get(codec, {}) | (options or {})
    return container.add_stream(codec, rate, options, layout=layout)


def _write_sound(container, stream, samples, start=0):
    rate = stream.codec_context.sample_rate
    frame = av.AudioFrame.from_ndarray(samples, "fltp", stream.codec_context.layout.name)
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start * rate)
    container.mux(stream.encode(frame) + stream.encode(None))


def sound_file(format="wav", codec="pcm_s16le", rate=16000, samples=None, options=None):
    samples = melody(rate=rate) if samples is None else samples
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        _write_sound(container, _add_sound(container, codec, rate, len(samples), options), samples)
    return file.getvalue()


def scene(number, size=(64, 96)):
    """Returns a frame of drifting colours, with a bar whose position shows the frame number."""
    y, x = np.mgrid[: size[0], : size[1]]
    waves = [np.sin((x + 2 * number) / 19), np.cos((y - number) / 13), np.sin((x + y) / 23)]
    image = (128 + 80 * np.stack(waves, -1)).astype(np.uint8)
    image[:8, number % size[1]] = 255
    return image


def video_file(
    format="mp4",
    codec="libx264",
    count=50,
    *,
    times=None,
    fps=25,
    size=(64, 96),
    pictures=None,
    sound=None,
    sound_start=0,
    sound_codec="aac",
    options=None,
    turn=None,
    **settings,
):
    """Encodes a video. `times` are in milliseconds, and `sound` is samples at 16 kHz."""
    file = io.BytesIO()
    time_base = Fraction(1) / fps if times is None else Fraction(1, 1000)
    with av.open(file, "w", format) as container:
        options = _ENCODER_OPTIONS.get(codec, {}) | (options or {})
        stream = container.add_stream(codec, fps, options, time_base=time_base)
        defaults = {"height": size[0], "width": size[1], "gop_size": 12, "thread_count": 1}
        for name, value in (defaults | settings).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        if sound is not None:
            track = _add_sound(container, sound_codec, 16000, len(sound))
        for number, pts in enumerate(range(count) if times is None else times):
            image = scene(number, size) if pictures is None else pictures[number]
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = pts, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if sound is not None:
            _write_sound(container, track, sound, sound_start)
    # As root, SVT-AV1 makes its caller a real-time thread. Later tests' children would inherit
    # that, and one that spins would starve the whole machine.
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def reference_audio(file, rate=None):
    """Returns (channels, samples) and the rate, from one pass with no seeking."""
    with av.open(io.BytesIO(file)) as container:
        stream, parts = container.streams.best("audio"), []
        floats, resampler = av.AudioResampler("flt"), av.AudioResampler(rate=rate)
        for frame in container.decode(stream):
            for converted in floats.resample(frame):
                parts += resampler.resample(converted)
        parts += [part for part in resampler.resample(None) if part]
        samples = np.hstack([part.to_ndarray() for part in parts])
        return samples.reshape(-1, stream.codec_context.channels).T, parts[0].sample_rate


def reference_frames(file):
    """Returns all frames, upright, and their times, from one pass with no seeking."""
    with av.open(io.BytesIO(file)) as container:
        frames = list(container.decode(container.streams.best("video")))
        converter = av.video.reformatter.VideoReformatter()
        pictures = [converter.reformat(f, format="rgb24", threads=1).to_ndarray() for f in frames]
        upright = np.rot90(np.stack(pictures), frames[0].rotation // 90, axes=(1, 2))
        return upright, np.array([frame.time for frame in frames])
