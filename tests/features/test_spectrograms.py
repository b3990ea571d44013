"""`stoker.LogMel` and resampling, against NumPy in float64, FFmpeg and transformers."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from recordings import dataset, decode, reference_audio
from voices import voice, wav

import stoker
from stoker import LogMel

# Their outputs lie at over 1,024 positions between two samples, so filters are interpolated.
UNUSUAL_RATES = [(16000, 16001), (44101, 8000), (12345, 16000), (19301, 16000)]


def levels_of(samples, mel, rate=16000, **options):
    return decode(stoker.Audio(rate, mono=True, spectrogram=mel, **options), wav(samples, rate))


def slaney_filters(bands, size, rate, low=0.0, high=None):
    def mel(hertz):
        return hertz * 0.015 if hertz < 1000 else 15 + 27 * np.log(hertz / 1000) / np.log(6.4)

    mels = np.linspace(mel(low), mel(high or rate / 2), bands + 2)
    corners = np.where(mels < 15, mels / 0.015, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    return np.array(
        [
            np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0])
            for at in sliding_window_view(corners, 3)
        ]
    )


def powers(frames, window, size):
    return np.abs(np.fft.rfft(frames * window, size)).T ** 2


def whisper(samples, bands=80, length=400, hop=160, size=400, rate=16000):
    frames = sliding_window_view(np.pad(samples, -(-length // 2), "reflect"), length)[::hop]
    spectrum = powers(frames[: len(samples) // hop], np.hanning(length + 1)[:-1], size)
    logs = np.log10(np.maximum(slaney_filters(bands, size, rate) @ spectrum, 1e-10))
    return (np.maximum(logs, logs.max() - 8) + 4) / 4


def kaldi(samples, bands, window):
    frames = sliding_window_view(samples.astype(float), 400)[::160]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - 0.97 * np.hstack([frames[:, :1], frames[:, :-1]])
    mels = np.log1p(np.fft.rfftfreq(512, 1 / 16000) / 700)
    corners = np.linspace(np.log1p(20 / 700), mels[-1], bands + 2)
    filters = np.array([np.interp(mels, at, [0, 1, 0]) for at in sliding_window_view(corners, 3)])
    return np.log(np.maximum(filters @ powers(frames, window, 512), 2**-23))


def assert_close(found, expected, tolerance):
    assert found.dtype == np.float32 and found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("length", [160, 199, 401, 2560, 15_850, 15_999, 16_000])
def test_the_default_is_whispers(bands, length):
    samples = voice(length)
    assert_close(levels_of(samples, LogMel(bands)), whisper(samples, bands), 1e-3)
    padded = levels_of(samples, LogMel(bands), pad_to=1)
    assert_close(padded["values"], whisper(np.pad(samples, (0, 16000 - length)), bands), 1e-3)
    assert padded["lengths"] == -(-length // 160)


@settings(max_examples=25)
@given(st.integers(2, 700), st.integers(1, 900), st.integers(1, 40), st.integers(900, 3000))
def test_any_frame_length_and_hop(length, hop, bands, count):
    size = min(n for n in (2, 6, 14, 60, 98, 256, 420, 486, 750) if n >= length)
    mel, samples = LogMel(bands, frame_length=length, hop=hop, fft_size=size), voice(count)
    expected = whisper(samples, bands, length, hop, size, 22050)
    assert_close(levels_of(samples, mel, 22050), expected, 1e-3)


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({"scale": 32768}, 32768 * np.hanning(400) ** 0.85),
        ({"window": "hann"}, np.hanning(400)),
        ({"window": "hamming"}, np.hamming(400)),
    ],
)
def test_kaldi_style(options, window):
    samples, mel = voice(9000), LogMel(40, style="kaldi", **options)
    expected = kaldi(samples, 40, window)
    assert_close(levels_of(samples, mel), expected, 2e-3)
    padded = levels_of(samples, mel, pad_to=1)
    assert_close(padded["values"], np.pad(expected, ((0, 0), (0, 98 - 54))), 2e-3)
    assert padded["lengths"] == 54


def test_nemo_style():
    samples = voice(9000).astype(float)
    emphasized = np.append(samples[0], samples[1:] - 0.97 * samples[:-1])
    frames = sliding_window_view(np.pad(emphasized, 200), 400)[::160][:56]
    logs = np.log(slaney_filters(80, 512, 16000) @ powers(frames, np.hanning(400), 512) + 2**-24)
    assert_close(levels_of(samples, LogMel(style="nemo", normalize=False)), logs, 1e-3)
    scores = (logs.T - logs.mean(axis=1)) / (logs.std(axis=1, ddof=1) + 1e-5)
    assert_close(levels_of(samples, LogMel(style="nemo")), scores.T, 1e-3)
    assert not levels_of(np.zeros(160), LogMel(style="nemo")).any()


def test_librosa_style():
    samples, mel = voice(9000), LogMel(64, style="librosa", min_frequency=50, max_frequency=7000)
    frames = sliding_window_view(np.pad(samples, 1024), 2048)[::512]
    spectrum = powers(frames, np.hanning(2049)[:-1], 2048)
    decibels = 10 * np.log10(slaney_filters(64, 2048, 22050, 50, 7000) @ spectrum)
    assert_close(levels_of(samples, mel, 22050), np.maximum(decibels, decibels.max() - 80), 1e-2)


def test_each_clip_and_channel_has_its_own_spectrogram():
    samples = np.stack([voice(8000), voice(8000, 1) / 100])
    audio = stoker.Audio(16000, clips=2, clip_duration=0.25, spectrogram=LogMel())
    expected = [[whisper(wave) for wave in clip] for clip in np.split(samples, 2, axis=1)]
    assert_close(decode(audio, wav(samples)), np.array(expected), 1e-3)


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        (voice(159), "too few"),
        *((np.insert(voice(900), 500, x), "NaN") for x in (np.nan, np.inf, 1e30)),
    ],
)
def test_audio_without_a_spectrogram_is_a_bad_sample(samples, reason):
    with pytest.raises(stoker.DataError, match=reason):
        levels_of(samples, LogMel())


@pytest.mark.parametrize(
    ("rate", "options", "message"),
    [
        (None, {}, "needs sample_rate"),
        (16000, {"bands": 0}, "bands"),
        (16000, {"style": "Kaldi"}, "style"),
        (16000, {"fft_size": 1102}, "1120"),
        (16000, {"fft_size": 256}, "400 samples"),
        (16000, {"hop": 0.01}, "hop"),
        (8000, {"max_frequency": 8000}, "4000 Hz"),
    ],
)
def test_impossible_options_are_refused(rate, options, message):
    with pytest.raises(ValueError, match=message):
        stoker.Audio(rate, spectrogram=LogMel(**options))


@pytest.mark.parametrize(
    ("stored", "rate"),
    [(48000, 16000), (44100, 16000), (8000, 44100), (96000, 1000), *UNUSUAL_RATES],
)
def test_resampling_is_ffmpegs(stored, rate):
    file = wav(np.random.default_rng(0).uniform(-1, 1, (2, 9001)), stored)
    found, expected = decode(stoker.Audio(rate), file), reference_audio(file, rate)[0]
    assert 0 <= found.shape[1] - expected.shape[1] <= 1
    assert_close(found[:, : expected.shape[1]], expected, 2e-6)


@pytest.mark.parametrize("length", [1, 2, 5, 40])
@pytest.mark.parametrize("rate", [16000, 44100, 96000])
def test_a_track_shorter_than_the_filter_keeps_its_level(length, rate):
    found = decode(stoker.Audio(rate), wav(np.full(length, 0.5), 48000))
    assert_close(found, np.full((1, -(-length * rate // 48000)), 0.5), 1e-4)


def test_the_bytes_are_the_same_on_every_machine():
    samples = (np.arange(30_000) ** 2 % 65_521 / 65_536 - 0.5).astype(np.float32)
    digest = hashlib.sha256()
    for style in ("whisper", "kaldi", "nemo", "librosa"):
        audio = stoker.Audio(16000, spectrogram=LogMel(style=style))
        digest.update(decode(audio, wav(samples, 44100)).tobytes())
    assert digest.hexdigest()[:16] == "61864aaaef61aa84"


@pytest.fixture
def speech(shared):
    """Real utterances, one of which is not at 16 kHz, as files and as samples at 16 kHz."""
    names = ["2412-153948-0000.flac", "LJ002-0020.wav"]
    files = [(shared / "audio/lhotse" / name).read_bytes() for name in names]
    return files, [reference_audio(file, 16000)[0][0] for file in files]


@pytest.mark.peer
def test_the_styles_match_the_extractors_of_transformers(speech):
    import transformers as peer
    from transformers import audio_utils

    for samples in [*speech[1], voice(480_000)]:
        for bands in (80, 128):
            extract = peer.WhisperFeatureExtractor(bands)
            expected = extract(samples, sampling_rate=16000, return_attention_mask=True)
            found = levels_of(samples, LogMel(bands), pad_to=30)
            assert_close(found["values"], expected.input_features[0], 1e-3)
            assert found["lengths"] == expected.attention_mask.sum()
    for samples in speech[1]:
        for extract, mel in [
            (peer.ParakeetFeatureExtractor(), LogMel(style="nemo")),
            (
                peer.Speech2TextFeatureExtractor(),
                LogMel(style="kaldi", scale=32768, normalize=True),
            ),
        ]:
            expected = extract(samples, sampling_rate=16000, return_tensors="pt")
            frames = expected.input_features[0, : expected.attention_mask.sum()]
            assert_close(levels_of(samples, mel), frames.numpy().T, 1e-3)
        expected = peer.ASTFeatureExtractor(do_normalize=False)(samples, sampling_rate=16000)
        mel = LogMel(128, style="kaldi", window="hann")
        found = levels_of(samples[:164_080], mel, pad_to=10.255)["values"]
        assert_close(found, expected.input_values[0].T, 5e-3)
        filters = audio_utils.mel_filter_bank(1025, 128, 0, 8000, 16000, "slaney", "slaney")
        options = {"pad_mode": "constant", "mel_filters": filters, "log_mel": "dB", "db_range": 80}
        window = audio_utils.window_function(2048)
        expected = audio_utils.spectrogram(samples, window, 2048, 512, power=2.0, **options)
        assert_close(levels_of(samples, LogMel(128, style="librosa")), expected, 1e-2)


@pytest.mark.peer
def test_whisper_transcribes_both_alike(speech):
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    audio = stoker.Audio(16000, mono=True, spectrogram=LogMel(), pad_to=30)
    (ours,) = dataset(audio, *speech[0])[:].values()
    theirs = processor(speech[1], sampling_rate=16000).input_features
    found, expected = (
        processor.batch_decode(model.generate(torch.as_tensor(np.array(levels)), language="en"))
        for levels in (ours["values"], theirs)
    )
    assert found == expected
    assert "leave my native country" in found[0]
