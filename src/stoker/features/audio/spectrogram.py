"""`stoker.LogMel`: the options of a log-mel spectrogram, and the call that computes one."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.errors import DataError, OptionError, check_choice, check_count
from stoker.features import media
from stoker.transforms.augment.checks import check_number

_MAX_BANDS = 1024
_MAX_SAMPLES = 1 << 16


@dataclass(frozen=True, repr=False)
class LogMel:
    """A log-mel spectrogram, for the `spectrogram` option of `stoker.Audio`.

    By default it is Whisper's. Values are float32 arrays (bands, frames). An option that is None
    takes its value from the style.

    Args:
        bands: The number of mel bands. Whisper has 80, and 128 from large-v3 on.
        style: Whose conventions to follow for framing, filters and the logarithm: "whisper",
            "kaldi" (its fbank), "nemo" or "librosa" (in decibels).
        frame_length: The samples in a frame. The default is 25 ms, or for "librosa" `fft_size`
            or 2,048.
        hop: The samples from one frame to the next. The default is 10 ms, or a quarter of a
            frame for "librosa".
        fft_size: The samples in a transform: an even number with no prime factor above 7. The
            default is the smallest that holds a frame, or for "kaldi" and "nemo" a power of two.
        window: "hann", "hamming" or "povey". The default is "hann", or "povey" for "kaldi".
        min_frequency: Where the first band starts, in hertz. The default is 0, or 20 for "kaldi".
        max_frequency: Where the last band ends. The default is half the sample rate.
        scale: A factor for the samples. 32768 gives the 16-bit range that Kaldi's own tools read.
        normalize: Whether each band of a row gets a mean of 0 and a standard deviation of 1. The
            default is true only for "nemo".

    Raises:
        OptionError: An option is invalid. `Audio` checks the options that depend on its rate.

    Example:
        >>> import soundfile
        >>> soundfile.write("two-seconds.wav", np.zeros(96000), 48000)
        >>> audio = stoker.Audio(16000, mono=True, spectrogram=stoker.LogMel(128))
        >>> stoker.open("two-seconds.wav").decode(audio=audio)[0]["audio"].shape
        (128, 200)
    """

    bands: int = 80
    _: KW_ONLY
    style: Literal["whisper", "kaldi", "nemo", "librosa"] = "whisper"
    frame_length: int | None = None
    hop: int | None = None
    fft_size: int | None = None
    window: Literal["hann", "hamming", "povey"] | None = None
    min_frequency: float | None = None
    max_frequency: float | None = None
    scale: float = 1.0
    normalize: bool | None = None

    def __post_init__(self) -> None:
        if check_count("bands", self.bands) > _MAX_BANDS:
            raise OptionError(f"bands is at most {_MAX_BANDS:,}, not {self.bands:,}.")
        check_choice("style", self.style, ["whisper", "kaldi", "nemo", "librosa"])
        if self.window is not None:
            check_choice("window", self.window, ["hann", "hamming", "povey"])
        for option, least in (("frame_length", 2), ("hop", 1), ("fft_size", 2)):
            value = getattr(self, option)
            if value is not None and check_count(option, value, least) > _MAX_SAMPLES:
                raise OptionError(f"{option} is at most {_MAX_SAMPLES:,} samples, not {value:,}.")
        if self.fft_size and self.fft_size != (size := _next_fft_size(self.fft_size)):
            raise OptionError(
                f"fft_size must be even, with no prime factor above 7. {self.fft_size} is not, "
                f"and the next such size is {size}."
            )
        for option in ("min_frequency", "max_frequency"):
            if getattr(self, option) is not None:
                check_number(option, getattr(self, option), 0, 1e6)
        check_number("scale", self.scale, 1e-9, 2**31)
        if self.normalize not in (None, False, True):
            raise OptionError(f"normalize is True or False, not {self.normalize!r}.")

    def __repr__(self) -> str:
        return media.short_repr(self)


@lru_cache(32)
def kernel_of(options: LogMel, rate: int) -> _native.LogMel:
    """Returns the kernel for audio at this rate, or raises `OptionError` if they do not fit."""
    style = options.style
    length, hop = max(rate // 40, 2), max(rate // 100, 1)
    if style == "librosa":  # Its frames are as long as its transforms, and four hops long.
        length = options.fft_size or 2048
        hop = max((options.frame_length or length) // 4, 1)
    length = int(options.frame_length or length)
    size = 1 << (length - 1).bit_length() if style in ("kaldi", "nemo") else _next_fft_size(length)
    size = options.fft_size or size
    if length > size:
        raise OptionError(f"fft_size={size} is less than the {length} samples of a frame.")
    low = (
        (20 if style == "kaldi" else 0) if options.min_frequency is None else options.min_frequency
    )
    high = rate / 2 if options.max_frequency is None else options.max_frequency
    if not low < high <= rate / 2:
        raise OptionError(
            f"The bands must rise from min_frequency to max_frequency, within the {rate / 2:g} Hz "
            f"that sample_rate={rate} can hold, and not from {low:g} to {high:g} Hz."
        )
    complete = replace(
        options,
        frame_length=length,
        hop=options.hop or hop,
        fft_size=size,
        window=options.window or ("povey" if style == "kaldi" else "hann"),
        min_frequency=low,
        max_frequency=high,
        normalize=style == "nemo" if options.normalize is None else bool(options.normalize),
    )
    return _native.LogMel(complete, rate)


def _next_fft_size(least: int) -> int:
    # Such a size divides a power of 2 * 3 * 5 * 7.
    return next(size for size in count(int(least + least % 2), 2) if pow(210, 20, size) == 0)


def write_levels(
    kernel: _native.LogMel, samples: NDArray[np.float32], padded: int, out: NDArray[np.float32]
) -> None:
    """Writes a spectrogram for each clip and channel of `samples`, padded to `padded` samples."""
    waves, spectrograms = samples.reshape(-1, samples.shape[-1]), out.reshape(-1, *out.shape[-2:])
    for wave, levels in zip(waves, spectrograms, strict=True):
        if not kernel.write(wave, padded, levels):
            raise DataError("its samples are NaN, infinite or far too large. Leave it out")
