"""Compares `image_decode=` with WebDataset's own image handlers."""

import numpy as np
import pytest
from pictures import encode, jpeg, scene
from webdataset.autodecode import ImageHandler, imagespecs

import stoker
from stoker.errors import OptionError

from support import write_tar

FILES = {
    "jpg": jpeg(24, 16, orientation=6),
    "png": encode(np.dstack([scene(24, 16), scene(24, 16, 1)[:, :, 0]]), "PNG"),
    "grey.jpg": jpeg(24, 16, "grey"),
}


@pytest.mark.parametrize("spec", imagespecs)
def test_specs_give_what_webdataset_gives(tmp_path, spec):
    members = {f"{key}.{name}": data for key in "ab" for name, data in FILES.items()}
    data = stoker.open(write_tar(tmp_path / "a.tar", members), image_decode=spec)
    for name, file in FILES.items():
        expected = ImageHandler(spec)(name, file)
        for ours in data[0][name], data[:2][name][1]:
            assert spec.startswith("pil") or type(ours) is type(expected)
            assert not spec.startswith("pil") or ours.mode == expected.mode
            np.testing.assert_array_equal(np.asarray(ours), np.asarray(expected), strict=True)


def test_a_bad_file_among_grey_ones_is_skipped(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.jpg": b"", "b.jpg": FILES["jpg"]})
    (batch,) = stoker.Loader(stoker.open(shard, image_decode="l8"), 2, on_error="skip")
    assert batch["jpg"].shape == (1, 16, 24)


def test_an_unknown_spec_lists_the_valid_ones(tmp_path):
    with pytest.raises(OptionError, match="torchrgb8"):
        stoker.open(write_tar(tmp_path / "a.tar", {"a.jpg": FILES["jpg"]}), image_decode="rbg")
