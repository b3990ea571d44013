"""Chooses a feature for each part of a sample, following Energon's decoder options."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column
from stoker.features.base import Context, Feature, Raw
from stoker.features.extensions import AUDIO, VIDEO, Decoders
from stoker.features.serialized import Gzipped
from stoker.features.video.energon import VideoData
from stoker.features.wrapper import Wrapper

_MEDIA_EXTENSIONS = ("mp4", "avi", "flv", "mov", "webm", "mkv", "flac", "mp3", "wav")

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class EnergonDecoders(Decoders):
    """Maps extensions to features as Energon's default decoder does."""

    media: VideoData = VideoData()  # noqa: RUF009
    auto_decode: bool = True
    ignore_errors: bool = False

    def feature(self, name: str) -> Feature:
        if not self.auto_decode:
            return Raw()
        return (
            Forgiving(self._strict_feature(name))
            if self.ignore_errors
            else self._strict_feature(name)
        )

    def _strict_feature(self, name: str) -> Feature:
        stem, _, extension = name.rpartition(".")
        if extension == "gz":
            return Gzipped(self._strict_feature(stem))
        if extension in _MEDIA_EXTENSIONS:
            return self.media
        if extension in AUDIO or extension in VIDEO:
            return Raw()
        return super().feature(name)


@dataclass(frozen=True)
class Forgiving(Wrapper):
    """Replaces a value that cannot be decoded with None and logs a warning, keeping the sample."""

    feature: Feature

    @property
    def output_feature(self) -> Feature:
        return self.feature

    def decode(self, column: Column, context: Context) -> Column:
        reasons: dict[int, str] = {}

        def record_error(index: int, reason: str) -> None:
            reasons.setdefault(index, reason)

        decoded = self.feature.decode(column, replace(context, reject=record_error))
        if not reasons:
            return decoded
        valid = np.ones(columns.length(column), bool)
        for index, reason in reasons.items():
            valid[index] = False
            log.warning("A value could not be decoded, and is None: %s.", reason)
        return columns.Nullable(columns.take(decoded, np.flatnonzero(valid)), valid)

    def override(self, new: Any) -> Feature:
        return Forgiving(self.feature.override(new))

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        return self.feature.encoded_images(column)
