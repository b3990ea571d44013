"""The steps from the chosen samples to a value: gain, the spectrogram, masks and fixed padding."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, OptionError
from stoker.features.audio.resample import ResampledTrack
from stoker.features.audio.spectrogram import LogMel, kernel_of, write_levels
from stoker.features.containers import check_bytes
from stoker.features.media import Allocate
from stoker.transforms.augment.sound import SoundPolicy, SpecAugment


@dataclass(frozen=True)
class Output:
    """The options of a `stoker.Audio` that decide the form of its values."""

    sample_rate: int | None
    mono: bool
    clips: int | None
    clip_duration: float
    spectrogram: LogMel | None
    policy: SoundPolicy
    pad_to: float | None
    max_bytes: int

    def __post_init__(self) -> None:
        if self.spectrogram is None:
            if self.policy.count(SpecAugment):
                raise OptionError(
                    "SpecAugment needs a spectrogram. Add spectrogram=stoker.LogMel()."
                )
            return
        if not isinstance(self.spectrogram, LogMel):
            raise OptionError(f"spectrogram is a stoker.LogMel(...), not {self.spectrogram!r}.")
        if self.sample_rate is None:
            raise OptionError("A spectrogram needs sample_rate, such as 16000 for Whisper.")
        kernel_of(self.spectrogram, self.sample_rate)
        fixed = self.clip_duration if self.clips else self.pad_to
        if fixed and not self._has_frames(round(fixed * self.sample_rate)):
            raise OptionError(f"{fixed:g} s are too short for one frame of the spectrogram.")

    def render(
        self,
        resampled: ResampledTrack,
        starts: list[int],
        length: int,
        key: int,
        allocate: Allocate,
    ) -> tuple[NDArray[np.float32], int]:
        """Returns the value for clips of `length` samples, and its length without padding."""
        if reason := self.misfit(length):
            raise DataError(reason)
        track, rate, channels = resampled.track, resampled.rate, resampled.channels
        padded = round(self.pad_to * rate) if self.pad_to else length
        shape = self.shape(channels, padded)
        stored = track.channels * min(length * resampled.played_rate // rate, track.length)
        # A float32 takes 4 bytes, as stored, after resampling and in the spectrogram.
        largest = max(len(starts) * stored, len(starts) * channels * length, math.prod(shape))
        check_bytes(4 * largest, self.max_bytes)
        out = allocate(shape, np.float32)
        if self.spectrogram:
            samples = np.empty((len(starts), channels, length), np.float32)
        else:
            samples = out.reshape(len(starts), channels, padded)
        resampled.write(starts, samples[..., :length])
        samples[..., length:] = 0
        if (gain := self.policy.gain(key)) != 1:
            samples[..., :length] *= np.float32(gain)
        if not self.spectrogram:
            return out, length
        kernel = kernel_of(self.spectrogram, rate)
        write_levels(kernel, samples, padded, out)
        frames, _ = kernel.frames(length, padded)
        self.policy.mask(out[..., :frames], key)
        return out, frames

    def shape(self, channels: int, samples: int) -> tuple[int, ...]:
        """Returns the shape of a value whose clips have this many samples."""
        clips = (self.clips,) if self.clips else ()
        if not self.spectrogram:
            return *clips, channels, samples
        _, frames = kernel_of(self.spectrogram, self.sample_rate).frames(samples, samples)
        return *clips, *(() if self.mono else (channels,)), self.spectrogram.bands, frames

    def _has_frames(self, samples: int) -> bool:
        return bool(math.prod(self.shape(1, samples)))

    def misfit(self, samples: int) -> str | None:
        """Returns the reason why so many samples cannot be a value, if there is one."""
        rate = self.sample_rate or 1
        if self.pad_to and samples > round(self.pad_to * rate):
            return (
                f"it lasts {samples / rate:,.6g} s, more than pad_to={self.pad_to:g}. Cut it into "
                'segments, or leave such rows out with filter or on_error="skip"'
            )
        if self.spectrogram and not self._has_frames(samples):
            return f"its {samples} samples are too few for a frame of the spectrogram. Leave it out"
        return None
