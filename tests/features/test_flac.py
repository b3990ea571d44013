"""Compares the native FLAC decoder with FFmpeg's, for each way in which a frame can be coded."""

import io

import numpy as np
import pytest
import soundfile
from recordings import decode, melody, reference_audio, sound_file

import stoker

CODINGS = [
    *({"ch_mode": mode} for mode in ("indep", "left_side", "right_side", "mid_side")),
    *({"lpc_type": "fixed", "min_prediction_order": n, "max_prediction_order": n} for n in "01234"),
    *({"min_prediction_order": n, "max_prediction_order": n} for n in ("1", "7", "12", "13", "32")),
    *({"frame_size": size} for size in ("16", "192", "250", "1152", "4097")),
    {"compression_level": "0"},
    {"compression_level": "12"},
]


@pytest.mark.parametrize("options", CODINGS, ids=str)
def test_every_coding(options):
    file = sound_file("flac", "flac", samples=melody(0.7), options=options)
    expected = reference_audio(file)[0]
    assert np.array_equal(decode(stoker.Audio(), file), expected)
    clips = decode(stoker.Audio(clips=2, clip_duration=0.1), file)
    assert np.array_equal(clips, [expected[:, :1600], expected[:, 5600:7200]])


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
def test_silence_noise_spikes_and_unused_low_bits(subtype):
    random = np.random.default_rng(0)
    noise = random.integers(-(2**31), 2**31, size=(9000, 2)).astype(np.int32)
    spikes = np.where(random.random(noise.shape) < 0.001, noise, noise >> 22)
    samples = np.vstack(
        [noise * 0 + 2**28, noise, spikes, noise >> 27 << 26, noise[:, :1] * [1, -1]]
    )
    soundfile.write(file := io.BytesIO(), samples.astype(np.int32), 12345, subtype, format="FLAC")
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0].T
    assert np.array_equal(decode(stoker.Audio(), file.getvalue()), expected)


def test_a_flipped_bit_or_missing_bytes_are_detected():
    file = sound_file("flac", "flac", samples=melody(1), options={"frame_size": "256"})
    for offset in np.random.default_rng(0).integers(len(file) // 2, len(file), 40).tolist():
        for damaged in (
            file[:offset] + bytes([file[offset] ^ 4]) + file[offset + 1 :],
            file[: offset - 999] + file[offset:],
        ):
            with pytest.raises(stoker.DataError, match=r"damaged|cut short"):
                decode(stoker.Audio(), damaged)
