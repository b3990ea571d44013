"""Sound files, and the sound of videos, to arrays."""

from stoker.features.audio.feature import Audio

__all__ = ["Audio"]
