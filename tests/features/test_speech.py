"""Padded batches of audio, its augmentation, and budgets of seconds."""

import pickle

import numpy as np
import pytest
from recordings import dataset, decode, reference_audio
from voices import voice, wav

import stoker
from stoker import Audio, LogMel, augment

LENGTHS = [4000, 1600, 8000, 2400, 6400, 3200]
FILES = [wav(voice(length, seed)) for seed, length in enumerate(LENGTHS)]
EVERYTHING = [augment.Speed(), augment.Gain(), augment.SpecAugment(time_warp=2)]


def table(audio, files=FILES):
    return stoker.open({"x": files, "seconds": np.array(LENGTHS) / 16000}).decode(x=audio)


def drawn(audio, file, count):
    """Returns the values that one file gives at many positions."""
    data = dataset(audio, *[file] * count)
    return list(next(iter(stoker.Loader(data, count)))["x"])


def assert_padded(batch, rows, width=None):
    assert batch["lengths"].tolist() == [row.shape[-1] for row in rows]
    assert batch["values"].shape[-1] == (width or max(batch["lengths"]))
    for found, row in zip(np.asarray(batch["values"]), rows, strict=True):
        assert np.array_equal(found[:, : row.shape[-1]], row)
        assert not found[:, row.shape[-1] :].any()


@pytest.mark.parametrize("spectrogram", [None, LogMel(style="kaldi")])
@pytest.mark.parametrize("options", [{"pad": True}, {"pad_to": 0.5}])
@pytest.mark.parametrize("view", ["plain", "row map", "two maps", "batched map", "blend"])
def test_batches_are_padded_rows(spectrogram, options, view):
    rows = [decode(Audio(16000, mono=True, spectrogram=spectrogram), file) for file in FILES]
    data = table(Audio(16000, mono=True, spectrogram=spectrogram, **options))
    if view == "blend":
        data = stoker.blend([data.select(range(3)), data.select(range(3, 6))])
    for _ in range(view.endswith("map") + 2 * view.endswith("maps")):
        data = data.map(lambda row: {"twice": 2 * row["seconds"]}, batched=view == "batched map")
    for batch in stoker.Loader(data, 4, shuffle=True):
        numbers = [LENGTHS.index(round(seconds * 16000)) for seconds in batch["seconds"]]
        width = rows[2].shape[-1] if "pad_to" in options else None
        assert_padded(batch["x"], [rows[number] for number in numbers], width)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("options", [{"pad": True}, {"pad_to": 0.5}])
def test_bad_rows_leave_the_padding_of_the_others_right(on_error, options):
    files = [*FILES[:2], b"damaged", *FILES[3:]]
    data = table(Audio(16000, **options), files)
    for batch in stoker.Loader(data, 3, on_error=on_error):
        numbers = [LENGTHS.index(round(seconds * 16000)) for seconds in batch["seconds"]]
        assert 2 not in numbers
        rows = [decode(Audio(), FILES[number]) for number in numbers]
        assert_padded(batch["x"], rows, 8000 if "pad_to" in options else None)


def test_a_null_row_has_no_length():
    data = table(Audio(16000, pad=True, return_info=True), [None, None, *FILES[2:]])
    batch = data[1:4]["x"]
    assert_padded(batch, [np.empty((1, 0)), *(decode(Audio(), file) for file in FILES[2:4])])
    assert batch["duration"].tolist() == [0, 0.5, 0.15]
    assert data[:2]["x"]["values"].shape == (2, 1, 0) and data[0]["x"] is None


def test_a_row_longer_than_pad_to_is_bad():
    with pytest.raises(stoker.DataError, match=r"0\.5 s, more than pad_to=0\.4"):
        decode(Audio(16000, pad_to=0.4), FILES[2])


def test_different_channels_cannot_be_padded_together():
    with pytest.raises(ValueError, match="mono=True"):
        dataset(Audio(16000, pad=True), FILES[0], wav(np.zeros((2, 9))))[:]


def test_a_map_that_shortens_the_values_must_set_the_lengths():
    data = table(Audio(16000, pad=True))
    with pytest.raises(ValueError, match='must also set "lengths"'):
        data.map(lambda row: {"x": row["x"] | {"values": row["x"]["values"][:, :9]}})[:2]


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_a_speed_reads_the_samples_at_another_rate(factor):
    samples = voice(8000)
    expected = reference_audio(wav(samples, round(16000 * factor)), 8000)[0]
    whole = decode(Audio(8000, augment=augment.Speed(factor)), wav(samples))
    assert whole.shape == (1, round(4000 / factor))
    np.testing.assert_allclose(whole, expected[:, : whole.shape[1]], atol=2e-6)
    audio = Audio(8000, start=0.198, duration=0.099, augment=augment.Speed(factor))
    first, count = round(1584 / factor), round(792 / factor)
    assert np.array_equal(decode(audio, wav(samples)), whole[:, first : first + count])


def test_speeds_are_drawn_evenly_and_never_make_a_row_bad():
    lengths = [row.shape[1] for row in drawn(Audio(augment=augment.Speed()), FILES[1], 150)]
    values, counts = np.unique(lengths, return_counts=True)
    assert values.tolist() == [1455, 1600, 1778] and counts.min() > 30
    slow = Audio(16000, pad_to=0.105, augment=augment.Speed(0.9))
    assert decode(slow, FILES[1])["lengths"] == 1600
    fast = Audio(16000, spectrogram=LogMel(), augment=augment.Speed(2))
    assert decode(fast, wav(voice(200))).shape == (1, 80, 1)


def test_gains_are_uniform_in_decibels():
    audio = Audio(augment=augment.Gain((-12, -2), p=0.75))
    decibels = 20 * np.log10(np.array(drawn(audio, wav(np.ones(4)), 200))[:, 0, 0])
    changed = np.sort(decibels[decibels != 0])
    assert 130 < len(changed) < 170
    np.testing.assert_allclose(changed, np.linspace(-12, -2, len(changed)), atol=1)


@pytest.mark.parametrize("fill", [None, -5])
def test_masks_keep_to_their_limits_and_off_the_padding(fill):
    options = {"mono": True, "spectrogram": LogMel(20), "pad_to": 1}
    plain = decode(Audio(16000, **options), FILES[2])["values"]
    masks = augment.SpecAugment(frequency_masks=1, frequency_width=4, time_masks=1, fill=fill)
    data = dataset(Audio(16000, augment=masks, **options), *[FILES[2]] * 150)
    levels = next(iter(stoker.Loader(data, 150)))["x"]["values"]
    hidden = levels != plain
    assert not hidden[..., 50:].any()
    np.testing.assert_allclose(levels[hidden], fill or plain[:, :50].mean(), rtol=1e-5)
    bands, frames = hidden[..., :50].all(axis=2), hidden[..., :50].all(axis=1)
    assert np.array_equal(hidden[..., :50], bands[:, :, None] | frames[:, None])
    assert set(bands.sum(axis=1)) == set(range(5)) and set(frames.sum(axis=1)) == set(range(11))
    assert bands.any(axis=0).all() and frames.any(axis=0).all()


def test_a_warp_moves_one_frame_and_interpolates_the_rest():
    options = {"mono": True, "spectrogram": LogMel(4)}
    plain, frames = decode(Audio(16000, **options), FILES[1]), np.arange(10)
    warps = {
        (source, shift): [
            np.interp(np.interp(frames, [0, source + shift, 9], [0, source, 9]), frames, band)
            for band in plain
        ]
        for source in range(3, 7)
        for shift in range(-2, 3)
    }
    warp, shifts = augment.SpecAugment(frequency_masks=0, time_masks=0, time_warp=2), set()
    for levels in drawn(Audio(16000, augment=warp, **options), FILES[1], 30):
        shifts.add(next(key[1] for key in warps if np.allclose(levels, warps[key], atol=1e-5)))
    assert shifts == set(range(-2, 3))


def test_augmented_batches_repeat_on_any_threads_and_after_a_resume():
    audio = Audio(8000, mono=True, spectrogram=LogMel(), augment=EVERYTHING, pad=True)
    assert audio.is_random and pickle.loads(pickle.dumps(audio)) == audio

    def loader(threads):
        return stoker.Loader(
            table(audio), stoker.Budget("seconds", 1), shuffle=True, threads=threads
        )

    def epoch(batches):
        return [batch["x"]["values"].tobytes() for batch in batches]

    first, stopped, resumed = loader(1), loader(3), loader(2)
    expected = epoch(first)
    assert epoch([next(iter(stopped))]) == expected[:1]
    resumed.load_state_dict(stopped.state_dict())
    assert epoch(resumed) == expected[1:]
    assert not set(epoch(first)) & set(expected)


@pytest.mark.parametrize("column", ["seconds", "x", "mapped x"])
def test_a_budget_of_seconds(column, monkeypatch):
    data = table(Audio(8000, mono=True, spectrogram=LogMel(), pad=True))
    if column == "mapped x":
        data = data.map(lambda row: {"words": 1})
    with monkeypatch.context() as patch:
        if column != "mapped x":  # The fields of a map are found from one row.
            patch.setattr(Audio, "decode_track", None)
        loader = stoker.Loader(data, stoker.Budget(column.split()[-1], 0.8))
        assert len(loader) == 3
    assert [batch["x"]["lengths"].tolist() for batch in loader] == [[50], [40, 25], [20, 15, 10]]


def test_a_budget_of_audio_counts_its_segment_and_its_slowest_speed():
    audio = Audio(16000, duration="part", augment=augment.Speed((0.5, 1)), pad=True)
    data = stoker.open({"x": [FILES[2]] * 12, "part": [0.1] * 12}).decode(x=audio)
    assert [len(batch.ids) for batch in stoker.Loader(data, stoker.Budget("x", 0.8))] == [4, 4, 4]


def test_a_budget_of_audio_uses_the_times_that_a_map_gives():
    audio, files = Audio(16000, duration="part", pad=True), stoker.open({"x": [FILES[2]] * 8})
    data = files.map(lambda row: {"part": 0.2}).decode(x=audio).map(lambda row: {})
    assert [len(batch.ids) for batch in stoker.Loader(data, stoker.Budget("x", 0.8))] == [4, 4]
    data = files.map(lambda row, rng: {"part": rng.random()}, random=True).decode(x=audio)
    with pytest.raises(ValueError, match="holds each row's duration"):
        stoker.Loader(data, stoker.Budget("x", 0.8))


def test_a_budget_measures_seconds_that_a_map_sees_as_tensors():
    data = table(Audio(16000, pad=True)).with_format("torch").map(lambda row: {})
    assert [len(batch.ids) for batch in stoker.Loader(data, stoker.Budget("seconds", 0.8))] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_budget_runs_a_map_on_all_the_audio_only_if_it_changes_the_seconds(factor):
    data, calls = stoker.open({"x": [FILES[1]] * 40, "s": [0.1] * 40}).decode(x=Audio()), []
    data = data.map(lambda row: calls.append(1) or {"s": row["s"] * factor})
    loader = stoker.Loader(data, stoker.Budget("s", 1))
    assert (len(calls) > 40) == (factor == 2)
    assert [len(batch.ids) for batch in loader] == [10 // factor] * 4 * factor


def test_a_budget_warns_of_unknown_durations(caplog):
    stoker.Loader(stoker.open({"s": [1.0, None, np.nan, -1.0, 0.0]}), stoker.Budget("s", 2))
    assert "counts 3 row(s) as empty" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Audio(augment=[augment.Erase()]), "Erase is for pictures"),
        (lambda: Audio(augment=[augment.Gain]), "takes Speed()"),
        (lambda: stoker.Image(augment=[augment.Gain()]), "Gain is for audio"),
        (lambda: stoker.Video(augment=[[augment.Speed()]]), "Speed is for audio"),
        (lambda: stoker.Video(audio=Audio(augment=augment.Speed())), "times of its frames"),
        (lambda: Audio(augment=augment.SpecAugment()), "needs a spectrogram"),
        (lambda: Audio(augment=[augment.Speed(), augment.Speed()]), "one Speed"),
        (lambda: Audio(pad=30), "pad_to"),
        (lambda: Audio(pad_to=30), "sample_rate"),
        (lambda: Audio(pad=True), "sample_rate"),
        (lambda: Audio(16000, pad_to=480_000), "in seconds"),
        (lambda: Audio(clips=2, pad=True), "one length"),
        (lambda: Audio(16000, spectrogram=LogMel), "stoker.LogMel"),
        (lambda: Audio(16000, spectrogram=LogMel(), pad_to=0.001), "too short"),
        (lambda: augment.Speed([]), "factors"),
        (lambda: augment.Gain(-6), "decibels"),
        (lambda: augment.SpecAugment(time_width=0.05), "time_width"),
    ],
)
def test_impossible_options_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
