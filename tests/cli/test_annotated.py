"""Previews of views, masks, boxes and keypoints, and the flags that name them."""

import json

import numpy as np
import PIL.Image
import pytest
from annotated import write_scenes
from click.testing import CliRunner
from pictures import encode

import stoker
from stoker.cli.main import main

from support import write_tar

GREY = encode(np.full((100, 200, 3), 100, np.uint8), "PNG")


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def first_thumbnail(folder, *flags):
    run("preview", folder / "0.tar", "-o", folder / "x.png", *flags)
    return np.asarray(PIL.Image.open(folder / "x.png"))[14:, 14:]


@pytest.mark.parametrize(
    ("flags", "drawn"),
    [
        (["--boxes", "json.box"], [140, 20, 190, 60]),
        (["--boxes", "json.yolo", "--box-format", "cxcywh", "--normalized"], [140, 20, 190, 60]),
        (["--keypoints", "json.point"], [147, 27, 154, 34]),
        (["--mask", "mask.png"], [100, 50, 180, 90]),
    ],
)
def test_annotations_are_drawn_where_they_lie_in_the_output(tmp_path, flags, drawn):
    mask = np.zeros((100, 200), np.uint8)
    mask[50:90, 20:100] = 3
    document = {"box": [[10, 20, 60, 60]], "yolo": [[0.175, 0.4, 0.25, 0.4]], "point": [[50, 30]]}
    flags = [*flags, "--unrelated", "box,yolo,point"] if "--boxes" in flags else flags
    members = {
        "a.png": GREY,
        "a.mask.png": encode(mask, "PNG"),
        "a.json": json.dumps(document).encode(),
    }
    write_tar(tmp_path / "0.tar", members)
    thumbnail = first_thumbnail(tmp_path, "--flip", 1, "--follow", "png", *flags)[:100, :200]
    changed = np.argwhere((thumbnail != 100).any(axis=2))[:, ::-1]
    assert [*changed.min(axis=0), *changed.max(axis=0) + 1] == drawn


def test_views_are_drawn_at_one_scale_with_their_own_normalisation_undone(tmp_path):
    write_tar(tmp_path / "0.tar", {"a.png": GREY})
    thumbnail = first_thumbnail(tmp_path, "--views", 4, "--size", 64)[:256, :256]
    assert (thumbnail[..., 0] == 100).sum() == 4 * 126 * 126
    (script := tmp_path / "job.py").write_text(
        f"import stoker\ndata = stoker.open({str(tmp_path / '0.tar')!r})\n"
        "views = [stoker.Image(size=64, mean=0.5, std=0.2), stoker.Image(size=32, mean=0.1)]\n"
        "data = data.decode(png=stoker.Views(views))"
    )
    run("preview", f"{script}:data", "-o", tmp_path / "x.png")
    is_grey = np.asarray(PIL.Image.open(tmp_path / "x.png"))[14:140, 14:270, 0] == 100
    assert is_grey[:, :126].all() and is_grey[:63, 130:193].all() and not is_grey[63:, 126:].any()


def test_inspect_prints_the_features_and_check_finds_bad_boxes(tmp_path):
    write_scenes(tmp_path, 4, (64, 48))
    source = tmp_path / "shapes.parquet", "--mask", "mask", "--boxes", "objects.bbox"
    code = json.loads(run("inspect", *source, "--box-format", "xywh", "--size", 32, "--json"))
    exec(code["python"].rpartition("\n")[0], names := {})
    assert names["data"].features["objects"]["bbox"] == stoker.Boxes("image", "xywh")
    assert names["data"][0]["mask"].shape == (32, 32)
    assert "<img" in names["data"].map(dict)._repr_html_()
    assert "negative size" in run("check", *source, code=1)
    assert "--boxes" in run("check", source[0], "--labels", "category", code=2)
