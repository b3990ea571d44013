"""Decodes video files to arrays of frames."""

from stoker.features.video.feature import Video

__all__ = ["Video"]
