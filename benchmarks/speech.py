"""Turns utterances in long recordings into padded batches of Whisper's log-mel spectrograms.

Preparing the data needs the ffmpeg program. Each peer runs in a `DataLoader` with one worker for
each core. Every contender shuffles, and delivers torch tensors.
"""

import json
import subprocess

import numpy as np

from benchmarks.harness import CORES, DATA, Contender, Workload

RATE, STORED_RATE, BATCH_SIZE, FRAMES_PER_SECOND = 16_000, 48_000, 16, 100
RECORDINGS, RECORDING_SECONDS, UTTERANCES = 4, 900, 100


def prepare(folder):
    rng, rows = np.random.default_rng(0), []
    for number in range(RECORDINGS):
        name, source = f"{number}.flac", DATA / "audio/lhotse/2412-153948-0000.flac"
        options = f"-t {RECORDING_SECONDS} -ac 1 -ar {STORED_RATE} -sample_fmt s16".split()
        command = ["ffmpeg", "-y", "-v", "error", "-stream_loop", "-1", "-i", source]
        subprocess.run([*command, *options, folder / name], check=True)
        times = rng.uniform((0, 2), (RECORDING_SECONDS - 20, 15), (UTTERANCES, 2)).round(2)
        for offset, duration in times.tolist():
            rows.append(
                {"audio_filepath": name, "offset": offset, "duration": duration, "text": "words"}
            )
    (folder / "manifest.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def read_manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def seconds_of(lengths):
    return int(lengths.sum()) / FRAMES_PER_SECOND


def stoker_loader(folder):
    import stoker

    audio = stoker.Audio(
        RATE, mono=True, start="offset", duration="duration", spectrogram=stoker.LogMel(), pad=True
    )
    data = stoker.open(folder / "manifest.jsonl").decode(audio_filepath=audio).with_format("torch")
    loader = stoker.Loader(data, BATCH_SIZE, shuffle=True, threads=CORES)
    return lambda: (seconds_of(batch["audio_filepath"]["lengths"]) for batch in loader)


def torch_loader(rows, collate):
    """`collate` returns the padded spectrograms of some rows, and their lengths."""
    from torch.utils.data import DataLoader

    loader = DataLoader(
        rows,
        BATCH_SIZE,
        shuffle=True,
        num_workers=CORES,
        collate_fn=collate,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: (seconds_of(lengths) for _, lengths in loader)


def handwritten(folder):
    """soundfile reads each segment, soxr resamples it, and torch makes the spectrogram."""
    import soundfile
    import soxr
    import torch
    from transformers import WhisperFeatureExtractor

    filters = torch.from_numpy(WhisperFeatureExtractor().mel_filters).float()
    window = torch.hann_window(400)

    def spectrogram(row):
        start, count = round(row["offset"] * STORED_RATE), round(row["duration"] * STORED_RATE)
        samples, _ = soundfile.read(folder / row["audio_filepath"], count, start, dtype="float32")
        samples = torch.from_numpy(soxr.resample(samples, STORED_RATE, RATE))
        spectrum = torch.stft(samples, 400, 160, window=window, return_complex=True)[:, :-1]
        levels = ((spectrum.abs() ** 2).T @ filters).clamp(min=1e-10).log10()
        return (levels.clamp(min=levels.max() - 8) + 4) / 4

    def collate(rows):
        spectrograms = [spectrogram(row) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(spectrograms, batch_first=True)
        return padded, np.array([len(levels) for levels in spectrograms])

    return torch_loader(read_manifest(folder), collate)


def lhotse_loader(folder):
    from lhotse import CutSet, MonoCut, Recording, WhisperFbank
    from lhotse.dataset import OnTheFlyFeatures

    recordings = {path.name: Recording.from_file(path) for path in folder.glob("*.flac")}
    cuts = [
        MonoCut(
            str(n), row["offset"], row["duration"], 0, recording=recordings[row["audio_filepath"]]
        ).resample(RATE)
        for n, row in enumerate(read_manifest(folder))
    ]
    extract = OnTheFlyFeatures(WhisperFbank())
    return torch_loader(cuts, lambda some: extract(CutSet.from_cuts(some)))


WORKLOADS = [
    Workload(
        "speech",
        "400 utterances of 2 to 15 s, in FLAC recordings of 15 minutes at 48 kHz, to padded "
        "batches of 80 log-mel bands at 16 kHz",
        "seconds of audio",
        prepare,
        {
            "stoker": Contender(stoker_loader, "stoker"),
            "handwritten": Contender(handwritten),
            "lhotse": Contender(lhotse_loader),
        },
    )
]
