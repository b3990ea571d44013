import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from language_files import write_data, write_model

from support import write_shards

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_the_image_example_reports_throughput_and_errors(tmp_path):
    assert "Epoch 0: 1,024 images" in run("feed_images.py", "--epochs", 1).stdout
    assert "Epoch 2: 23 images" in run("feed_images.py", write_shards(tmp_path, bad=[1])).stdout
    failed = run("feed_images.py", tmp_path / "absent")
    assert failed.returncode == 1 and failed.stderr.startswith("No file matches")


@pytest.mark.peer
def test_a_resumed_resnet_has_the_weights_of_an_uninterrupted_one(tmp_path):
    common = [write_shards(tmp_path, bad=[5]), "--size", 32, "--batch-size", 9, "--epochs", 2]
    for name, extra_flags in (("whole", []), ("resumed", ["--stop-at", 4]), ("resumed", [])):
        result = run(
            "train_resnet.py", *common, "--checkpoint", tmp_path / f"{name}.pt", *extra_flags
        )
        assert result.returncode == 0, result.stderr
    uninterrupted, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("whole", "resumed"))
    assert uninterrupted["step"] == resumed["step"] == 6
    torch.testing.assert_close(uninterrupted["model"], resumed["model"], rtol=0, atol=0)


@pytest.mark.peer
def test_a_language_model_learns_from_raw_text_in_phases_and_resumes_exactly(tmp_path):
    # The stopped run had planned a longer main phase.
    for name, packs, more in (("whole", 480, []), ("resumed", 900, [17]), ("resumed", 480, [])):
        options = ["--checkpoint", tmp_path / f"{name}.pt", "--weights", 1, 2, "--packs", packs]
        options += ["--anneal-packs", 160, *(f"--stop-at={step}" for step in more)]
        result = run("train_language_model.py", *options)
        assert result.returncode == 0, result.stderr
    assert float(result.stdout.split("loss ")[1].split()[0]) < 2  # Guessing gives 5.5.
    uninterrupted, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("whole", "resumed"))
    assert uninterrupted["loader"] == resumed["loader"] and uninterrupted["step"] == 40
    torch.testing.assert_close(uninterrupted["model"], resumed["model"], rtol=0, atol=0)


@pytest.mark.peer
def test_fine_tuning_on_chats_resumes_exactly(tmp_path):
    write_model(tmp_path / "model", weights=True)
    write_data(tmp_path)
    chats, output = tmp_path / "chats.jsonl", tmp_path / "tuned"
    options = ["--validation", chats, "--output", output, "--length", 256, "--epochs", 2]
    weights = []
    for _ in range(2):
        result = run("finetune_chat.py", tmp_path / "model", chats, *options, "--save-every", 3)
        assert result.returncode == 0 and "eval_loss" in result.stdout, result.stderr
        weights.append((output / "model.safetensors").read_bytes())
        for later in set(output.glob("checkpoint-*")) - {output / "checkpoint-3"}:
            shutil.rmtree(later)
    assert weights[0] == weights[1] != (tmp_path / "model" / "model.safetensors").read_bytes()
