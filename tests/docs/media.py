from recordings import melody, sound_file, video_file


def set_up(folder, monkeypatch):
    files = {"speech/yes/0.flac": sound_file("flac", "flac"), "speech/no/1.wav": sound_file()}
    video = video_file(count=75, sound=melody(3))
    files |= {"clips/run/0.mp4": video, "clips/walk/1.mp4": video}
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_bytes(file)
    yield
