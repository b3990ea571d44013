"""Spoken words in class folders, and utterances of different lengths with their transcripts."""

from recordings import melody, sound_file

from support import write_tar


def set_up(folder, monkeypatch):
    for number in range(4):
        path = folder / "words" / ("yes", "no")[number % 2] / f"{number}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sound_file())
    members = {}
    for number in range(24):
        members[f"{number}.flac"] = sound_file("flac", "flac", samples=melody(0.2 + number / 20))
        members[f"{number}.txt"] = b"the words that were spoken"
    write_tar(folder / "utterances" / "0.tar", members)
    yield
