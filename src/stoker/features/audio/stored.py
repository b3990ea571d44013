"""Audio that a dataset stores as numbers, as TFDS does."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Column
from stoker.errors import DataError, OptionError
from stoker.features import media
from stoker.features.audio.feature import Audio
from stoker.features.audio.tracks import ArrayTrack
from stoker.features.base import Context, Feature
from stoker.features.segments import Deferred, Opened
from stoker.features.wrapper import Wrapper

_PCM_16 = np.iinfo(np.int16)


@dataclass(frozen=True)
class Waveform(Wrapper):
    """Audio stored as an array (samples,) or (samples, channels).

    It keeps that form until a `stoker.Audio` overrides it, which sets `audio`.
    """

    stored: Feature
    sample_rate: int | None = None
    audio: Audio | Deferred | None = None

    @property
    def output_feature(self) -> Feature:
        return self.audio or self.stored

    def decode(self, column: Column, context: Context) -> Column:
        decoded = self.stored.decode(column, context)
        if self.audio is None:
            return decoded
        arrays = self.stored.rows(decoded)
        if not self.audio.reads_on_demand and isinstance(self.audio, Audio):
            return self.audio.decode_tracks(
                len(arrays), lambda index: self._track(arrays[index]), context
            )
        tracks = media.decode_each(len(arrays), lambda index: self._track(arrays[index]), context)
        return self.audio.decode([Opened(track) for track in tracks], context)

    def _track(self, array: Any) -> ArrayTrack:
        samples = np.asarray(array)
        if samples.ndim not in (1, 2) or not samples.size:
            raise DataError("it holds no samples. Leave it out")
        # TFDS stores samples in wide integers without scaling them, and they are nearly always
        # 16-bit.
        if samples.dtype in (np.int32, np.int64):
            if samples.min() < _PCM_16.min or samples.max() > _PCM_16.max:
                raise DataError("its samples are not 16-bit, so their scale is unknown. Use map")
            samples = samples.astype(np.int16)
        return ArrayTrack(samples.reshape(len(samples), -1).T, self.sample_rate or 1)

    def override(self, new: Any) -> Feature:
        audio = new.feature if isinstance(new, Deferred) else new
        if not isinstance(audio, Audio):
            return self.stored.override(new)
        if self.sample_rate:
            return replace(self, audio=new)
        if audio.sample_rate is None:
            raise OptionError(
                "This dataset does not state its sample rate. Say what it is, with "
                "stoker.Audio(sample_rate=...)."
            )
        return replace(self, sample_rate=audio.sample_rate, audio=new)
