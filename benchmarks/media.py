"""Decodes video and audio into arrays. Each peer decodes files in a pool of one thread per core.

Preparing the data needs the ffmpeg program. Stoker also shuffles, and delivers stacked batches.
"""

import io
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.harness import CORES, DATA, Contender, Workload

FRAMES, SIZE, STARTS = 64, 224, (0, 7.5, 15, 22.5)


def prepare(source, options, suffix, copies, folder):
    (files := folder / "files").mkdir(exist_ok=True)
    first = files / f"0.{suffix}"
    command = ["ffmpeg", "-y", "-v", "error", "-stream_loop", "-1", "-i", DATA / source]
    subprocess.run([*command, *options.split(), first], check=True)
    for copy in range(1, copies):
        shutil.copy(first, files / f"{copy}.{suffix}")


def frame_indices(total):
    return np.linspace(0, total - 1, FRAMES).astype(int).tolist()


def stoker_loader(field, batch_size, folder):
    import stoker

    feature = {"video": stoker.Video(FRAMES, SIZE), "audio": stoker.Audio(clips=len(STARTS))}
    data = stoker.open(folder / "files").decode({field: feature[field]})
    loader = stoker.Loader(data, batch_size, shuffle=True, threads=CORES)
    return lambda: (len(batch[field]) for batch in loader)


def peer(decode, role="peer"):
    def build(folder):
        files, pool = sorted((folder / "files").iterdir()), ThreadPoolExecutor(CORES)
        decode(files[0])  # Import the library before several threads try to at once.
        return lambda: (1 for _ in pool.map(decode, files))

    return Contender(build, role)


def video_torchcodec(path):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(path, transforms=[Resize((SIZE, SIZE))])
    return decoder.get_frames_at(frame_indices(len(decoder))).data


def video_decord(path):
    import decord

    reader = decord.VideoReader(str(path), width=SIZE, height=SIZE, num_threads=1)
    return reader.get_batch(frame_indices(len(reader))).asnumpy()


def video_energon(path):
    from megatron.energon.av import AVDecoder
    from megatron.energon.av.utils import get_single_frames_uniform

    decoder = AVDecoder(io.BytesIO(path.read_bytes()))
    return get_single_frames_uniform(decoder, FRAMES, video_out_frame_size=(SIZE, SIZE))


def video_pyav(path):
    """A hand-written loop that decodes every frame and scales the wanted ones."""
    import av

    with av.open(path) as container:
        stream, scaler = container.streams.video[0], av.video.reformatter.VideoReformatter()
        stream.thread_count = 1
        wanted_numbers = set(frame_indices(stream.frames))
        frames = (
            f for number, f in enumerate(container.decode(stream)) if number in wanted_numbers
        )
        scaled = [scaler.reformat(f, SIZE, SIZE, "rgb24", threads=1).to_ndarray() for f in frames]
        return np.stack(scaled)


def audio_torchcodec(path):
    from torchcodec.decoders import AudioDecoder

    decoder = AudioDecoder(path)
    return [decoder.get_samples_played_in_range(start, start + 1).data for start in STARTS]


def audio_energon(path):
    from megatron.energon.av import AVDecoder

    decoder = AVDecoder(io.BytesIO(path.read_bytes()))
    return decoder.get_audio_clips([(start, start + 1) for start in STARTS])[0]


def audio_soundfile(path):
    import soundfile

    with soundfile.SoundFile(path) as track:
        clips = []
        for start in STARTS:
            track.seek(int(start * track.samplerate))
            clips.append(track.read(track.samplerate, "float32"))
        return clips


WORKLOADS = [
    Workload(
        "video",
        "16 H.264 videos of 10 s at 640x360 to 64 evenly spaced frames of 224x224",
        "videos",
        partial(
            prepare,
            "video/torchcodec/nasa_13013.mp4",
            "-t 10 -an -vf scale=640:360,fps=30 -c:v libx264 -pix_fmt yuv420p",
            "mp4",
            16,
        ),
        {
            "stoker": Contender(partial(stoker_loader, "video", 2), "stoker"),
            "torchcodec": peer(video_torchcodec),
            "decord": peer(video_decord),
            "energon": peer(video_energon),
            "pyav": peer(video_pyav, "reference"),
        },
    ),
    Workload(
        "audio",
        "200 stereo FLAC tracks of 30 s at 44.1 kHz to 4 evenly spaced clips of 1 s",
        "tracks",
        partial(
            prepare,
            "audio/spotlight/gs-16b-1c-44100hz.ogg",
            "-t 30 -vn -ar 44100 -ac 2 -sample_fmt s16",
            "flac",
            200,
        ),
        {
            "stoker": Contender(partial(stoker_loader, "audio", 8), "stoker"),
            "soundfile": peer(audio_soundfile),
            "torchcodec": peer(audio_torchcodec),
            "energon": peer(audio_energon),
        },
    ),
]
