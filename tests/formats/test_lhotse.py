"""Lhotse's cut manifests, against soundfile and against Lhotse itself."""

import numpy as np
import pytest
import soundfile
from lhotse_cuts import cut, source, write_cuts
from recordings import melody

import stoker

STEREO, MONO = [source("stereo.flac", (0, 1))], [source("mono.wav")]


@pytest.fixture
def samples(tmp_path):
    """Writes two channels to one file and a third to another, and returns all three."""
    samples = (melody(10, channels=3) * 2**14).astype(np.int16)
    soundfile.write(tmp_path / "stereo.flac", samples[:2].T, 16000)
    soundfile.write(tmp_path / "mono.wav", samples[2], 16000)
    return samples / np.float32(2**15)


def test_cuts_give_their_channels_and_supervisions(tmp_path, samples):
    said = [{"text": "one", "speaker": "a"}, {"text": "two", "speaker": "a"}]
    both = [*STEREO, source(tmp_path / "mono.wav", [2])]
    cuts = [
        cut("a", 1.5, 2, STEREO, 1, supervisions=said),
        cut("b", 0, 10, both, [0, 2], supervisions=[said[0], {"speaker": "b"}]),
        cut("c", 9, 1.01, MONO, transforms=[("Volume", {"factor": 0.5})]),
    ]
    path = write_cuts(tmp_path / "cuts.jsonl.gz", cuts)
    for opened in path, tmp_path:
        a, b, c = stoker.open(opened)
        assert np.array_equal(a["audio"], samples[1:2, 24000:56000])
        assert np.array_equal(b["audio"], samples[[0, 2]])
        assert np.array_equal(c["audio"][0], np.pad(samples[2, 144000:], (0, 160), "reflect") / 2)
        said_by = [(row["id"], row["text"], row["speaker"]) for row in (a, b, c)]
        assert said_by == [("a", "one two", "a"), ("b", "one", None), ("c", None, None)]
        assert a["supervisions"] == cuts[0]["supervisions"]
    assert "recording" in stoker.open(path, format="jsonl").features


def test_cuts_are_resampled_as_the_manifest_or_the_feature_says(tmp_path, samples):
    resample = "Resample", {"source_sampling_rate": 16000, "target_sampling_rate": 8000}
    cuts = [cut("a", 2, 1, MONO, rate=8000, transforms=[resample])]
    data = stoker.open(write_cuts(tmp_path / "train.jsonl", cuts))
    whole = stoker.open(tmp_path / "mono.wav").decode(audio=stoker.Audio(8000))[0]["audio"]
    assert np.array_equal(data[0]["audio"], whole[:, 16000:24000])
    original = data.decode(audio=stoker.Audio(16000, mono=True))[0]["audio"]
    assert np.array_equal(original, samples[2:, 32000:48000])
    with pytest.raises(ValueError, match="its own times"):
        data.decode(audio=stoker.Audio(start="start"))[0]


def test_a_change_of_speed_moves_the_pitch_and_the_times(tmp_path):
    tone = np.sin(2 * np.pi * 400 * np.arange(48000) / 16000) / 2
    soundfile.write(tmp_path / "mono.wav", tone, 16000, "FLOAT")
    cuts = [cut("a", 1.01, 1, MONO, transforms=[("Speed", {"factor": 1.1})])]
    (audio,) = stoker.open(write_cuts(tmp_path / "cuts.jsonl", cuts))[0]["audio"]
    expected = np.sin(2 * np.pi * 440 * (1.01 + np.arange(16000) / 16000)) / 2
    assert np.abs(audio - expected).max() < 1e-3


def test_what_cannot_be_read_is_one_bad_sample(tmp_path, samples):
    good, marker = cut("good", 0, 1, MONO), tmp_path / "ran"
    down_and_up = [("Resample", {"source_sampling_rate": rate}) for rate in (16000, 8000)]
    bad = {
        "never run": cut("x", 0, 1, [source(f"touch {marker}", type="command")]),
        "'memory', not a file": cut("x", 0, 1, [source("AAAA", type="memory")]),
        "only MonoCut and MultiCut": {"id": "x", "tracks": [{"cut": good}], "type": "MixedCut"},
        "transform 'Tempo'": cut("x", 0, 1, MONO, transforms=[("Tempo", {"factor": 1.1})]),
        "down and then up": cut("x", 0, 1, MONO, transforms=down_and_up),
        "channel 3": cut("x", 0, 1, STEREO, 3),
        "2 channel.s., but the manifest lists 1": cut("x", 0, 1, [source("stereo.flac")]),
        "past the end": cut("x", 9, 2, MONO),
        "names no file": cut("x", 0, 1, [source("gone.wav")]),
        "outside": cut("x", 0, 1, [source(tmp_path.parent / "other.wav")]),
        "no recording": good | {"recording": None},
        "not a valid cut": good | {"recording": {"id": "x"}},
    }
    data = stoker.open(write_cuts(tmp_path / "cuts.jsonl", [good, *bad.values()]))
    for row, reason in enumerate(bad, 1):
        with pytest.raises(stoker.DataError, match=f"line {row + 1}, field 'audio': .*{reason}"):
            data[row]
    (batch,) = stoker.Loader(data, len(data), on_error="skip")
    assert batch["id"] == ["good"]
    assert len(data.select_columns("id")["id"]) == len(data)
    assert not marker.exists()


def test_other_json_is_not_taken_for_cuts(tmp_path):
    rows = [{"id": "a", "duration": 1, "note": '"type": "MonoCut"'}]
    path = write_cuts(tmp_path / "cuts.jsonl.gz", rows)
    assert stoker.open(path)[0] == rows[0]
    with pytest.raises(stoker.DataError, match="no Lhotse cuts"):
        stoker.open(path, format="lhotse")


def test_cuts_in_object_storage(s3, tmp_path, samples):
    write_cuts(tmp_path / "cuts.jsonl.gz", [cut(str(n), n, 1, MONO) for n in range(8)])
    data = s3.open(s3.upload(tmp_path).rstrip("/") + "/cuts.jsonl.gz")
    (batch,) = stoker.Loader(data, 8)
    assert np.array_equal(batch["audio"].ravel(), samples[2, :128000])


@pytest.mark.peer
def test_cuts_equal_lhotses_own(tmp_path, samples):
    from lhotse import AudioSource, CutSet, MonoCut, MultiCut, Recording, SupervisionSegment

    soundfile.write(tmp_path / "odd.flac", melody(10, 22050, 1)[0], 22050)
    stereo, odd = (Recording.from_file(tmp_path / name) for name in ("stereo.flac", "odd.flac"))
    sources = [*stereo.sources, AudioSource("file", [2], str(tmp_path / "mono.wav"))]
    three = Recording("three", sources, 16000, 160000, 10.0)
    said = SupervisionSegment("s", "odd", 0, 1, text="héllo", speaker="a", language="fr")
    random = np.random.default_rng(0)
    cuts = [stereo.to_cut(), MonoCut("over", 9.5, 0.52, 0, recording=odd, supervisions=[said])]
    for number in range(10):
        times = round(random.uniform(0, 7), 2), round(random.uniform(0.1, 3), 2)
        cuts += [
            MonoCut(f"a{number}", *times, 0, recording=odd),
            MonoCut(f"b{number}", *times, 1, recording=stereo).perturb_volume(0.7),
            MultiCut(f"c{number}", *times, [0, 2], recording=three),
        ]
    time = np.arange(220500) / 22050
    soundfile.write(tmp_path / "tone.wav", np.sin(2 * np.pi * 40 * time**2) / 2, 22050)
    tone = MonoCut("tone", 2.0, 3.0, 0, recording=Recording.from_file(tmp_path / "tone.wav"))
    converted = [tone.resample(16000), tone.resample(44100), tone.perturb_speed(0.9)]
    converted.append(tone.resample(16000).perturb_speed(1.1).with_id("both"))
    CutSet([*cuts, *converted]).to_file(tmp_path / "cuts.jsonl.gz")
    rows = list(stoker.open(tmp_path / "cuts.jsonl.gz"))
    assert (rows[1]["text"], rows[1]["speaker"], rows[1]["language"]) == ("héllo", "a", "fr")
    for row, expected in zip(rows, cuts, strict=False):
        assert np.array_equal(row["audio"], expected.load_audio()), expected.id
    for row, expected in zip(rows[len(cuts) :], converted, strict=True):
        # Lhotse resamples the segment by itself, so its ends differ from the whole track's.
        assert row["audio"].shape == (audio := expected.load_audio()).shape
        assert np.abs(row["audio"] - audio)[:, 100:-100].max() < 0.05, expected.id
