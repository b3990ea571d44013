"""Audio and video in tables, or stored as numbers or as one image per frame."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from recordings import reference_audio, reference_frames, sound_file, video_file

import stoker
from stoker.extend import Blobs, Ragged, Source
from stoker.features.audio.stored import Waveform
from stoker.features.records.kinds import DeclaredImage, SoundFile
from stoker.features.video.stored import FrameSequence

from support import picture


class Lists(Source):
    def __init__(self, rows, feature):
        self.rows, self.features = rows, {"x": feature}

    def __len__(self):
        return len(self.rows)

    def read(self, rows, fields, reading):
        chosen = [self.rows[row] for row in rows]
        items = [item for row in chosen for item in row]
        values = Blobs.of(items) if isinstance(self.rows[0][0], bytes) else np.array(items)
        return {"x": Ragged(values, np.cumsum([0, *map(len, chosen)]))}


def test_hugging_face_columns(tmp_path):
    sound, video = sound_file("flac", "flac"), video_file(count=5)
    files = {"audio": sound, "video": video}
    table = pa.table({name: [{"bytes": file, "path": "x"}, None] for name, file in files.items()})
    features = {"audio": {"_type": "Audio", "sampling_rate": 8000}, "video": {"_type": "Video"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "x.parquet")
    data = stoker.open(tmp_path / "x.parquet")
    assert np.allclose(data[0]["audio"], reference_audio(sound, 8000)[0], rtol=0, atol=2e-6)
    assert np.array_equal(data[0]["video"], reference_frames(video)[0])
    resized = data.decode(video=stoker.Video(2, 8, return_timestamps=True))["video"]
    assert resized[0]["timestamps"].tolist() == [0, 0.16] and resized[1] is None


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_sound_stored_as_numbers(dtype):
    rows = [[16384, -32768, 0, 8192], [70000]]
    data = stoker.open(Lists(rows, Waveform(stoker.Sequence(dtype), 4)))
    assert data[0]["x"].tolist() == rows[0]
    clips = data.decode(x=stoker.Audio(clips=2, clip_duration=0.5))
    assert clips[0]["x"].tolist() == [[[0.5, -1]], [[0, 0.25]]]
    with pytest.raises(stoker.DataError, match="not 16-bit"):
        clips[1]
    with pytest.raises(ValueError, match="does not state its sample rate"):
        stoker.open(Lists(rows, Waveform(stoker.Sequence()))).decode(x=stoker.Audio())


def test_video_stored_as_images():
    frames = [picture(seed) for seed in range(3)]
    rows = [[frames[0], b"never decoded", frames[1], b"", frames[2]], [frames[0]] * 4, [b"bad"]]
    data = stoker.open(Lists(rows, FrameSequence(stoker.Image())))
    expected = stoker.open(Lists([frames], FrameSequence(stoker.Image(size=8))))[0]["x"]
    assert np.array_equal(data.decode(x=stoker.Video(3, 8))[0]["x"], expected)
    cropped = data.decode(x=stoker.Video(3, 8, crop="random", flip=0.5)).with_format("torch")
    (batch,) = stoker.Loader(cropped, 3, on_error="skip")
    assert batch["x"].shape == (2, 3, 3, 8, 8) and (batch["x"][1] == batch["x"][1, 0]).all()
    with pytest.raises(ValueError, match="no timestamps"):
        data.decode(x=stoker.Video(fps=1))


def test_clips_of_a_video_stored_as_images():
    frames = [picture(seed) for seed in range(6)]
    data = stoker.open(Lists([frames, frames[:1], []], FrameSequence(stoker.Image())))
    options = {"size": 8, "mean": 0.5, "vflip": 1, "augment": [stoker.augment.Solarize(p=1)]}
    expected = stoker.open(Lists([frames], FrameSequence(stoker.Image(**options))))[0]["x"]
    video = stoker.Video(2, stride=2, clips=2, return_crop=True, **options)
    (batch,) = stoker.Loader(data.decode(x=video), 3, on_error="skip")
    assert np.array_equal(batch["x"]["video"], expected[[[[0, 2], [3, 5]], [[0, 0], [0, 0]]]])
    assert batch["x"]["crop"].shape == (2, 4) and batch["x"]["vflip"].tolist() == [True, True]


def test_an_empty_list_of_images_has_the_same_shape_in_any_batch():
    rows = [[picture()], [], [picture(1, (8, 8))]]
    data = stoker.open(Lists(rows, stoker.Sequence(DeclaredImage())))
    assert data[1]["x"].shape == data[:2]["x"][1].shape == data[:]["x"][1].shape == (0, 0, 0, 3)


@pytest.mark.parametrize("shape", [(None,), (None, 2)])
def test_32_bit_samples_of_a_tfds_sound_file_stay_exact(shape):
    samples = np.random.default_rng(0).integers(-(2**31), 2**31, (50, *shape[1:]), np.int32)
    soundfile.write(file := io.BytesIO(), samples, 8000, "PCM_32", format="WAV")
    decoded = stoker.Features({"x": SoundFile("int64", shape)}).decode_example(
        {"x": file.getvalue()}
    )
    np.testing.assert_array_equal(decoded["x"], samples)
