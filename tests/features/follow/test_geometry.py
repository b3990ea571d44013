"""Annotations that are painted into a picture are found in place after any geometric steps."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from annotated import painted
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import encode

import stoker
from stoker import augment

from support import comparable

GEOMETRIES = [
    {},
    {"size": (40, 56)},
    {"resize": 33},
    {"resize": 40, "size": 31, "crop": "center"},
    {"size": 48, "crop": "center", "fit": "pad"},
    {"crop": (3, 2, 8, 9), "size": 30},
    {"crop": "random"},
    {"size": 48, "crop": "random"},
    {"size": (48, 64), "crop": "random", "fit": "pad"},
    {"size": 50, "fit": "pad"},
    {"size": 32, "crop": stoker.FixedCrop(padding=6)},
    {"size": 48, "crop": stoker.ScaleJitter((0.5, 2))},
    {"size": stoker.AspectSizes([(32, 64), (48, 48), (64, 32)]), "crop": stoker.FixedCrop()},
    {"size": stoker.NativeSize(48 * 48, multiple=8)},
]
MOVES = ["rotate", "shear_x", "shear_y", "translate_x", "translate_y"]
WARPS = [
    augment.Affine(degrees=180),
    augment.Affine(degrees=20, translate=0.3, scale=(0.7, 1.5), shear=15, p=0.7),
    augment.RandAugment(count=2, operations=MOVES, fill=0),
]


def following(rows, image, frame="stored"):
    return stoker.open(rows).decode(
        image=image,
        mask=stoker.Mask("image", ignore=0, frame=frame),
        instances=stoker.Mask("image", frame=frame),
        points=stoker.Keypoints("image", count=2, frame=frame),
        boxes=stoker.Boxes(
            "image", labels=["classes", "points", "instances"], min_size=0, frame=frame
        ),
    )


def near(region, distance):
    """Returns the pixels that lie within a distance of a region, along both axes."""
    padded = np.pad(region, distance)
    return np.lib.stride_tricks.sliding_window_view(padded, [2 * distance + 1] * 2).any(axis=(2, 3))


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.sampled_from(GEOMETRIES),
    st.lists(st.sampled_from(WARPS), max_size=2),
    st.integers(1, 8),
)
def test_painted_annotations_are_found_in_place(seed, geometry, warps, orientation):
    rows = [painted(seed + n, count=3 - n, orientation=orientation) for n in range(4)]
    options = {"flip": 0.5, "vflip": 0.5, "interpolation": "nearest", "augment": warps}
    data = following(rows, stoker.Image(**geometry, **options))
    batches = stoker.Loader(data, 4, seed=seed)  # `AspectSizes` gives one batch for each shape.
    for batch, row in ((part, row) for part in batches for row in range(len(part.ids))):
        stored = rows[batch.ids[row]]
        red, source = batch["image"][row][..., 0], batch["image"][row][..., 1:]
        assert np.array_equal(batch["mask"][row], red)
        kept = batch["classes"][row].tolist()
        assert {n for n in range(3) if (red & 2 << n).sum() > 8} <= set(kept)
        objects = (batch[name][row] for name in ("boxes", "instances", "points"))
        for number, box, instance, points in zip(kept, *objects, strict=True):
            assert np.array_equal(instance, red >> number + 1 & 1)
            # Each warp rounds to whole pixels again, which moves an edge by up to a pixel.
            slack = 0.51 + 2 * len(warps)
            centres = np.argwhere(instance)[:, ::-1] + 0.5
            assert (centres >= box[:2] - slack).all() and (centres <= box[2:] + slack).all()
            if not warps and len(centres):
                painted_box = np.hstack([centres.min(axis=0) - 0.5, centres.max(axis=0) + 0.5])
                assert np.abs(box - painted_box).max() <= slack
            for (x, y, visible), point in zip(points, stored["points"][number], strict=True):
                distances = np.abs(source + 0.5 - point).max(axis=2)
                if visible:
                    window = np.zeros(red.shape, bool)
                    window[min(int(y), len(red) - 1), min(int(x), red.shape[1] - 1)] = True
                    shown = near(window, 1 + len(warps)) & (red > 0)
                    assert not shown.any() or distances[shown].min() <= 2
                elif not warps:  # If its pixel is shown at all, that is at the edge.
                    inner = ~near(np.pad(red == 0, 1, constant_values=True), 4)[1:-1, 1:-1]
                    assert (x, y) == (0, 0) and not (distances[inner] == 0).any()


def test_a_warped_box_is_as_tight_as_what_is_left_of_its_rectangle():
    rows = [painted(seed, (48, 40), 1) for seed in range(24)]
    turns = [augment.Affine(degrees=(20, 40), translate=0.3), augment.Affine(degrees=(-65, -50))]
    image = stoker.Image(size=(200, 240), interpolation="nearest", augment=turns)
    (batch,) = stoker.Loader(following(rows, image), 24)
    gaps = []
    for picture, boxes in zip(batch["image"], batch["boxes"], strict=True):
        pixels = np.argwhere(picture[..., 0] & 2)[:, ::-1]
        if len(pixels) > 50:
            gaps.append(np.abs(boxes[0] - [*pixels.min(axis=0), *pixels.max(axis=0) + 1]).max())
        elif not len(pixels):
            assert not len(boxes) or (boxes[0, 2:] - boxes[0, :2]).min() < 3
    assert len(gaps) > 12 and max(gaps) < 4 and np.median(gaps) < 1


def test_masks_follow_the_moves_of_trivial_augment():
    mask = np.zeros((64, 64), np.uint8)
    mask[10:40, 20:50] = 1
    rows = [{"image": encode(mask * 255, "PNG"), "mask": encode(mask, "PNG")}] * 48
    image = stoker.Image(interpolation="nearest", augment=[augment.TrivialAugment()])
    data = stoker.open(rows).decode(image=image, mask=stoker.Mask("image"))
    (batch,) = stoker.Loader(data, 48)
    for picture, ids in zip(batch["image"], batch["mask"], strict=True):
        # Solarizing can invert the picture, or make all of it black.
        is_bright = picture[..., 0] > picture.min() / 2 + picture.max() / 2
        assert not is_bright.any() or len(np.unique(is_bright == (ids == 1))) == 1
    assert (batch["mask"] == -100).any(axis=(1, 2)).sum() > 8


@pytest.mark.parametrize("orientation", range(2, 9))
def test_upright_annotations_are_not_turned_and_a_mask_has_its_own_turn(orientation):
    upright = painted(orientation, (30, 20), 2)
    inverse = {6: 8, 8: 6}.get(orientation, orientation)

    def stored(file):
        pixels = np.asarray(PIL.Image.open(io.BytesIO(file)))
        turned = PIL.ImageOps.exif_transpose(
            PIL.Image.open(io.BytesIO(encode(pixels, "PNG", inverse)))
        )
        return encode(np.asarray(turned), "PNG", orientation)

    image = stoker.Image(crop=(2, 3, 20, 15), flip=1)
    expected = comparable(following([upright], image)[0])
    row = upright | {"image": stored(upright["image"])}
    assert comparable(following([row], image, "upright")[0]) == expected
    for frame in ("stored", "upright"):
        data = following([row | {"mask": stored(row["mask"])}], image, frame)
        assert comparable(data["mask"][0]) == expected["mask"]
    if orientation >= 5:
        with pytest.raises(stoker.DataError, match=r"30 wide and 20 high.*frame='upright'"):
            following([row], image)["mask"]


def test_without_orient_nothing_is_turned():
    row = painted(0, (30, 20), 2, orientation=6)
    sample = following([row], stoker.Image(orient=False))[0]
    assert np.array_equal(sample["mask"], sample["image"][..., 0])
    assert sample["boxes"].tolist() == row["boxes"]
    with pytest.raises(ValueError, match="orient=True"):
        following([row], stoker.Image(orient=False), "upright")


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "TIFF"])
def test_the_turn_of_every_format_is_followed_with_any_filter(format):
    mask = np.zeros((40, 64), np.uint8)
    mask[8:24, 8:40] = 1
    rows = [{"image": encode(mask * 255, format, turn), "mask": mask} for turn in range(1, 9)]
    image = stoker.Image("L", 96, crop="random", flip=0.5, interpolation="bicubic")
    (batch,) = stoker.Loader(stoker.open(rows).decode(image=image, mask=stoker.Mask("image")), 8)
    assert ((batch["image"][..., 0] > 127) != batch["mask"]).mean(axis=(1, 2)).max() < 0.01


@pytest.mark.parametrize(
    ("flip", "vflip", "orientation", "swapped"),
    [(0, 0, 1, False), (1, 0, 1, True), (0, 1, 1, True), (1, 1, 1, False)]
    + [(0, 0, turn, turn in (2, 4, 5, 7)) for turn in range(2, 9)],
)
def test_pairs_of_keypoints_change_places_in_a_mirror_image(flip, vflip, orientation, swapped):
    picture = encode(np.zeros((20, 30), np.uint8), "PNG", orientation)
    data = stoker.open([{"image": picture, "points": [[5, 5, 1, 9, 5, 2, 7, 9, 2, 0, 0, 0]]}])
    keypoints = stoker.Keypoints("image", flip_pairs=[(0, 1), (3, 2)])
    points = data.decode(image=stoker.Image(flip=flip, vflip=vflip), points=keypoints)[0]["points"]
    assert points[0, :, 2].tolist() == ([2, 1, 0, 2] if swapped else [1, 2, 2, 0])
