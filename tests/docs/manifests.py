"""A Kaggle competition, LLaVA's JSON, a NeMo manifest and a Kinetics list."""

import json
from pathlib import Path

from recordings import melody, sound_file, video_file

from support import picture


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def set_up(folder, monkeypatch):
    monkeypatch.chdir(folder)
    rows = (f"photos/{('cat', 'dog')[n % 2]}/{n}.jpg,{n % 2}\n" for n in range(8))
    put("pets.csv", "path,label\n" + "".join(rows))
    put("lost.csv", "path,label\nphotos/cat/0.jpg,0\nphotos/cat/99.jpg,0\n")

    put("leaves/train.csv", "image_id,label\n" + "".join(f"00{n},{n % 3}\n" for n in range(4)))
    for number in range(4):
        put(f"leaves/train_images/00{number}.jpg", picture(number))

    chat = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "A cat."}]
    samples = [{"image": "cat/0.jpg", "conversations": chat}, {"conversations": chat}]
    put("llava/chat.json", json.dumps(samples))

    put("speech/wavs/a.wav", sound_file(samples=melody(2.0, channels=1)))
    cut = {"audio_filepath": "/mnt/old/wavs/a.wav", "offset": 0.5, "duration": 1.0, "text": "la"}
    put("speech/manifest.json", json.dumps(cut) + "\n" + json.dumps(cut) + "\n")

    put("kinetics/air drumming/a.mp4", video_file())
    put("kinetics/train.csv", "air drumming/a.mp4 1\n")
    yield
