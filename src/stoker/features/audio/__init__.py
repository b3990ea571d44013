"""Decodes audio files, and the audio of videos, to arrays."""

from stoker.features.audio.feature import Audio
from stoker.features.audio.spectrogram import LogMel

__all__ = ["Audio", "LogMel"]
