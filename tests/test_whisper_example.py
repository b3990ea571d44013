import json

import pytest
from test_examples import run
from voices import voice, wav


@pytest.mark.peer
def test_a_resumed_whisper_has_the_weights_of_an_uninterrupted_one(tmp_path):
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor

    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 12}
    config = WhisperConfig.from_pretrained("openai/whisper-tiny", **sizes, dropout=0.1)
    WhisperForConditionalGeneration(config).save_pretrained(model := tmp_path / "model")
    WhisperProcessor.from_pretrained("openai/whisper-tiny").save_pretrained(model)
    (tmp_path / "talk.wav").write_bytes(wav(voice(80_000)))
    rows = [
        {"audio_filepath": "talk.wav", "offset": n, "duration": 1.5, "text": "word " * (n + 1)}
        for n in range(3)
    ]
    (manifest := tmp_path / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = [model, manifest, "--batch-size", 2, "--epochs", 2, "--warmup", 1]
    for name, extra_flags in (("whole", []), ("resumed", ["--stop-at", 1]), ("resumed", [])):
        result = run("finetune_whisper.py", *common, "--output", tmp_path / name, *extra_flags)
        assert result.returncode == 0, result.stderr
    start, whole, resumed = (
        WhisperForConditionalGeneration.from_pretrained(tmp_path / name).state_dict()
        for name in ("model", "whole", "resumed")
    )
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0)
    assert not torch.equal(start["proj_out.weight"], whole["proj_out.weight"])
