"""Test signals for the speech features, and files that hold them exactly."""

import io

import numpy as np
import soundfile


def wav(samples, rate=16000):
    file = io.BytesIO()
    soundfile.write(file, np.transpose(samples), rate, "FLOAT", format="WAV")
    return file.getvalue()


def voice(length, seed=0):
    """Returns a rising tone in noise, whose level swells and fades by 60 dB."""
    time, noise = np.arange(length) / 16000, np.random.default_rng(seed).normal(0, 0.02, length)
    level = 10 ** (1.5 * np.cos(9 * time) - 1.5)
    return (level * (0.5 * np.sin(2000 * time + 5000 * time**2) + noise) + 0.01).astype(np.float32)
