import pytest
from annotated import write_scenes
from detection_files import coco_files, write_files
from test_examples import run


@pytest.mark.peer
@pytest.mark.parametrize("source", [["shapes.parquet"], ["coco", "--split", "train"]])
def test_a_resumed_detector_has_the_weights_of_an_uninterrupted_one(tmp_path, source):
    import torch

    write_scenes(tmp_path, 8, (96, 80))
    write_files(tmp_path / "coco", coco_files(8))
    common = [tmp_path / source[0], *source[1:], "--size", 64, "--batch-size", 4, "--epochs", 2]
    for name, extra_flags in (("whole", []), ("resumed", ["--stop-at", 3]), ("resumed", [])):
        checkpoint = tmp_path / f"{name}.pt"
        result = run("train_detection.py", *common, "--checkpoint", checkpoint, *extra_flags)
        assert result.returncode == 0, result.stderr
    uninterrupted, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("whole", "resumed"))
    assert uninterrupted["step"] == resumed["step"] == 4
    torch.testing.assert_close(uninterrupted["model"], resumed["model"], rtol=0, atol=0)
