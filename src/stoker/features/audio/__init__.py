"""Decodes audio files, and the audio of videos, to arrays."""

from stoker.features.audio.feature import Audio

__all__ = ["Audio"]
