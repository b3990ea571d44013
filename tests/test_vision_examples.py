import pytest
from test_examples import run

from support import write_shards

pytestmark = pytest.mark.peer


@pytest.mark.parametrize(
    ("script", "weights", "options"),
    [
        ("train_deit.py", "model", ["--classes", 24]),
        ("train_dino.py", "teacher", ["--small-size", 16, "--prototypes", 64]),
    ],
)
def test_a_resumed_run_has_the_weights_of_an_uninterrupted_one(tmp_path, script, weights, options):
    import torch

    common = [write_shards(tmp_path, bad=[5]), "--model", "test_vit", "--size", 32, *options]
    common += ["--batch-size", 8, "--epochs", 2]
    for name, extra_flags in (("whole", []), ("resumed", ["--stop-at", 4]), ("resumed", [])):
        result = run(script, *common, "--checkpoint", tmp_path / f"{name}.pt", *extra_flags)
        assert result.returncode == 0, result.stderr
    uninterrupted, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("whole", "resumed"))
    assert uninterrupted["step"] == resumed["step"] == 6
    torch.testing.assert_close(uninterrupted[weights], resumed[weights], rtol=0, atol=0)
