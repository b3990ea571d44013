"""Measures the CPU time of a segment, from a recording and from one ten times as long.

    python -m benchmarks.segments [FORMAT ...] [--minutes 2] [--work FOLDER]

A segment should cost under 1.5 times as much in the long recording. The first segment of a file,
which pays for any scan of it, is shown apart. Preparing the data needs the ffmpeg program.
"""

import argparse
import json
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np

import stoker
from benchmarks.harness import DATA, ROOT, prepared

SOUND = DATA / "audio/lhotse/2412-153948-0000.flac"
VIDEO = DATA / "video/torchcodec/nasa_13013.mp4"
SEGMENT_SECONDS, ROUNDS, MAX_RATIO = 8, 5, 1.5
# FFmpeg's options for each suffix. The AAC and Opus streams are of the kinds that seek exactly.
CODINGS = {
    "wav": "-ar 48000",
    "flac": "-ar 48000 -sample_fmt s16",
    "mp3": "-ar 44100 -q:a 4 -compression_level 9",
    "ogg": "-ar 16000 -c:a libvorbis",
    "opus": "-c:a libopus -application lowdelay -b:a 48k -compression_level 0",
    "m4a": "-ar 16000 -c:a aac -aac_pns 0 -aac_coder fast",
    "mp4": "-an -c:v copy",
}


def prepare(suffix, seconds, folder):
    source, count = (VIDEO, 4) if suffix == "mp4" else (SOUND, 32)
    command = [
        "ffmpeg",
        "-y",
        "-v",
        "error",
        "-stream_loop",
        "-1",
        "-i",
        source,
        "-t",
        str(seconds),
    ]
    subprocess.run([*command, *CODINGS[suffix].split(), folder / f"talk.{suffix}"], check=True)
    offsets = np.random.default_rng(0).uniform(0, seconds - SEGMENT_SECONDS, count).round(2)
    rows = (json.dumps({"path": f"talk.{suffix}", "offset": offset}) for offset in offsets.tolist())
    (folder / "rows.jsonl").write_text("\n".join(rows))


def milliseconds(data, rows):
    start = time.process_time()
    for row in rows:  # A large batch would add the cost of new memory to both recordings.
        data[row]
    return (time.process_time() - start) * 1000 / len(rows)


def measure(suffix, minutes, work):
    """Returns the first segment's time and a later one's, for the short and the long recording."""
    times = {"start": "offset", "duration": SEGMENT_SECONDS}
    feature = stoker.Video(16, 112, **times) if suffix == "mp4" else stoker.Audio(**times)
    datasets = []
    for seconds in minutes * 60, minutes * 600:
        folder = prepared(work / f"segments/{suffix}-{seconds}", partial(prepare, suffix, seconds))
        datasets.append(stoker.open(folder / "rows.jsonl").decode(path=feature))
    first = [milliseconds(data, [0]) for data in datasets]
    rounds = [[milliseconds(data, range(len(data))) for data in datasets] for _ in range(ROUNDS)]
    return first, np.median(rounds, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", default=CODINGS, help=", ".join(CODINGS))
    parser.add_argument("--minutes", type=int, default=2, help="the short recording's length")
    parser.add_argument("--work", type=Path, default=ROOT / "target" / "benchmarks")
    options = parser.parse_args()
    print(
        f"format  {options.minutes} min  {10 * options.minutes} min  ratio  first of the long one"
    )
    ratios = []
    for suffix in options.formats:
        first, (short, long) = measure(suffix, options.minutes, options.work)
        ratios.append(long / short)
        print(f"{suffix:6} {short:6.2f} {long:7.2f} {ratios[-1]:6.2f} {first[1]:6.1f} ms")
    raise SystemExit(max(ratios) >= MAX_RATIO)


if __name__ == "__main__":
    main()
