"""Compares the distributions of the draws with torchvision's and timm's, and freezes some draws."""

import math
import random
import zlib
from collections import defaultdict

import numpy as np
import PIL.Image
import pytest

from stoker import augment
from stoker.transforms.augment import Policy

WIDTH, HEIGHT = 120, 80
CODES = [
    *("invert", "posterize", "solarize", "solarize_add", "auto_contrast", "equalize"),
    *("brightness", "contrast", "saturation", "sharpness", "hue", "grayscale"),
    *("blur", "warp", "erase", "function"),
]


def draw(operations, count, **feature):
    """Returns each sample's steps, as pairs of a name and the parameters."""
    keys = np.arange(count, dtype=np.uint64)
    steps = Policy.of(operations, **feature).draw(keys, np.tile([HEIGHT, WIDTH], (count, 1)))
    rows = [(CODES[int(row[0])], row[1:]) for row in steps.table.tolist()]
    return [rows[start:stop] for start, stop in zip(steps.offsets, steps.offsets[1:], strict=False)]


def assert_same_distribution(ours, theirs):
    """Runs a Kolmogorov-Smirnov test on each column, at a level of 1 in 100,000."""
    ours, theirs = (np.reshape(values, (len(values), -1)).round(4) for values in (ours, theirs))
    limit = 2.47 * math.sqrt(1 / len(ours) + 1 / len(theirs))
    for first, second in zip(np.sort(ours, 0).T, np.sort(theirs, 0).T, strict=True):
        # The offset keeps the rounding of float32 from separating equal values.
        points = np.concatenate([first, second]) + 3e-4
        shares = [np.searchsorted(values, points) / len(values) for values in (first, second)]
        assert np.abs(shares[0] - shares[1]).max() < limit


def assert_same_steps(ours, theirs):
    """Compares the number of steps in a sample, their kinds, and each kind's parameters."""
    assert_same_distribution([*map(len, ours)], [*map(len, theirs)])
    by_kind = [defaultdict(list), defaultdict(list)]
    for kinds, samples in zip(by_kind, (ours, theirs), strict=True):
        for name, numbers in (step for sample in samples for step in sample):
            # The entries off the diagonal of a matrix tell the kinds of warp apart.
            changed = [abs(numbers[at]) > 1e-9 for at in (1, 2, 3, 5) if name == "warp"]
            kinds[name, *changed].append([*numbers, *[0] * 11][: 6 if name == "warp" else 2])
    for kind in {*by_kind[0], *by_kind[1]}:
        first, second = (kinds[kind] for kinds in by_kind)
        assert abs(len(first) - len(second)) < 4.5 * math.sqrt(len(first) + len(second)), kind
        assert_same_distribution(first, second)


@pytest.fixture
def transforms():
    import torch
    from torchvision import transforms

    torch.manual_seed(0)
    return transforms


@pytest.fixture
def recorded(monkeypatch):
    """The steps of the latest sample. Pillow's affine transforms are recorded, and not run."""
    steps = []

    def transform(image, size, method, data, *args, **options):
        steps.append(("warp", list(data)))
        return image

    monkeypatch.setattr(PIL.Image.Image, "transform", transform)
    return steps


def run(transform, recorded, count):
    image, samples = PIL.Image.new("RGB", (WIDTH, HEIGHT)), []
    for _ in range(count):
        transform(image)
        samples.append(recorded.copy())
        recorded.clear()
    return samples


def recorder(recorded, name, convert=lambda *numbers: numbers):
    def record(image, *numbers, **options):
        recorded.append((name, convert(*numbers)))
        return image

    return record


def test_color_jitter_draws_as_torchvision(transforms, recorded, monkeypatch):
    for name in ("brightness", "contrast", "saturation", "hue"):
        monkeypatch.setattr(transforms.functional, f"adjust_{name}", recorder(recorded, name))
    amounts = 1.5, (0.5, 0.8), 0.2, 0.1
    ours = draw([augment.ColorJitter(*amounts, p=0.8)], 3000)
    theirs = run(transforms.RandomApply([transforms.ColorJitter(*amounts)], 0.8), recorded, 3000)
    assert_same_steps(ours, theirs)
    orders = [tuple(name for name, _ in sample) for sample in ours if sample]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and counts.min() > 60 and counts.max() < 140
    assert {name for s in draw([augment.ColorJitter(hue=0.1)], 20) for name, _ in s} == {"hue"}


def test_affine_draws_as_torchvision(transforms, recorded):
    options = (-10, 40), (0.1, 0.3), (0.7, 1.2), (-5, 20, 10, 30)
    theirs = run(transforms.RandomAffine(*options), recorded, 3000)
    assert_same_steps(draw([augment.Affine(*options)], 3000), theirs)
    fixed = (25, 25), (0, 0), (0.8, 0.8), (10, 10, -20, -20)
    [[(_, ours)]] = draw([augment.Affine(*fixed)], 1)
    [[(_, theirs)]] = run(transforms.RandomAffine(*fixed), recorded, 1)
    assert ours[:6] == pytest.approx(theirs)


def test_trivial_augment_draws_as_torchvision(transforms, recorded, monkeypatch):
    names = {
        f"adjust_{name}": name for name in ("brightness", "contrast", "saturation", "sharpness")
    }
    names |= {"posterize": "posterize", "equalize": "equalize", "autocontrast": "auto_contrast"}
    for function, name in names.items():
        monkeypatch.setattr(transforms.functional, function, recorder(recorded, name))
    solarize = recorder(recorded, "solarize", lambda threshold: [math.ceil(threshold)])
    monkeypatch.setattr(transforms.functional, "solarize", solarize)
    theirs = transforms.TrivialAugmentWide()
    space = theirs._augmentation_space(31)
    theirs._augmentation_space = lambda bins: space
    assert_same_steps(draw([augment.TrivialAugment()], 8000), run(theirs, recorded, 8000))


def test_blur_and_choices_follow_their_options():
    choices = [
        augment.GaussianBlur(sigma=(0.5, 3)),
        [augment.Grayscale(), augment.Solarize(p=0.5)],
        [],
        np.flipud,
    ]
    samples = draw([augment.OneOf(choices, weights=[4, 2, 2, 0], p=0.8)], 8000)
    shares = {("blur",): 0.4, ("grayscale",): 0.1, ("grayscale", "solarize"): 0.1, (): 0.4}
    names = [tuple(name for name, _ in sample) for sample in samples]
    assert {kind: names.count(kind) / 8000 for kind in set(names)} == pytest.approx(
        shares, abs=0.02
    )
    sigmas, radii = np.array([n[:2] for s in samples for name, n in s if name == "blur"]).T
    assert_same_distribution(sigmas, np.linspace(0.5, 3, 10_000))
    assert (radii == np.ceil(3 * sigmas)).all()
    assert draw([augment.GaussianBlur(sigma=2, kernel_size=5)], 1)[0][0][1][:2] == [2, 2]


@pytest.mark.parametrize(
    ("operation", "feature", "expected"),
    [
        (augment.RandAugment(), {}, [0, 128, 128, 128]),
        (augment.RandAugment(), {"filter": 2, "mean": (0.485, 0.456, 0.406)}, [1, 124, 116, 104]),
        (augment.RandAugment(interpolation="nearest", fill=7), {"mean": (0.5,)}, [3, 7, 7, 7]),
        (augment.TrivialAugment(), {"filter": 1, "mean": (0.5,)}, [1, 0, 0, 0]),
        (augment.OneOf([[augment.Affine(9)]]), {"filter": 3, "fill": (1, 2, 3, 4)}, [3, 1, 2, 3]),
    ],
)
def test_warps_take_their_filter_and_fill_from_the_feature(operation, feature, expected):
    steps = [step for sample in draw([operation], 50, **feature) for step in sample]
    assert {tuple(numbers[6:10]) for name, numbers in steps if name == "warp"} == {tuple(expected)}


def test_the_matrices_undo_the_warps_of_each_sample():
    policy = Policy.of([augment.RandAugment(3), augment.Affine(30, 0.2, (0.5, 2), 10, p=0.5)])
    steps = policy.draw(np.arange(60, dtype=np.uint64), np.tile([HEIGHT, WIDTH], (60, 1)))
    for sample, matrix in enumerate(steps.matrices()):
        for warp in steps[sample : sample + 1].warps()[1][::-1]:
            matrix = warp[1:7].reshape(2, 3) @ np.vstack([matrix, [0, 0, 1]])
        np.testing.assert_allclose(matrix, np.eye(2, 3), atol=1e-9)
    assert np.bincount(steps.warps()[0]).max() >= 3


def test_one_operation_does_not_change_the_draws_of_another():
    before = draw([augment.Grayscale(p=0.5), augment.ColorJitter(0.4)], 50)
    after = draw([augment.RandAugment(), augment.ColorJitter(0.4), augment.Erase()], 50)
    assert [sample[-1] for sample in before] == [sample[-2] for sample in after]


# A resumed run must get the draws that it would have had, so never change these.
GOLDEN = {
    augment.RandAugment(): 3941853100,
    augment.RandAugment(3, 7, math.inf, p=0.9, operations=["rotate", "posterize"]): 1373459691,
    augment.TrivialAugment(): 3679867162,
    augment.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8): 1036603663,
    augment.Affine(30, 0.2, (0.5, 2), (-10, 10, -5, 5)): 2498450095,
    augment.Erase(p=0.5): 2233946363,
    augment.OneOf(
        [augment.GaussianBlur(), augment.Solarize(p=0.5), np.flipud], [3, 2, 1]
    ): 431560648,
}


@pytest.mark.parametrize("operation", GOLDEN, ids=lambda operation: type(operation).__name__)
def test_the_draws_are_frozen(operation):
    checksum = zlib.crc32(repr(draw([operation], 200)).encode())
    assert checksum == GOLDEN[operation]


@pytest.mark.peer
@pytest.mark.parametrize(
    ("config", "ours"),
    [
        ("rand-m9-mstd0.5-inc1", augment.RandAugment()),
        ("rand-m6-n3-p0.8-mstd101-inc1", augment.RandAugment(3, 6, math.inf, p=0.8)),
        ("rand-m2-n1-mstd4-inc1", augment.RandAugment(1, 2, 4)),
    ],
)
def test_rand_augment_draws_as_timm(config, ours, recorded):
    from timm.data.auto_augment import rand_augment_transform

    random.seed(0)
    np.random.seed(0)
    theirs = rand_augment_transform(config)
    for operation in theirs.ops:
        name = operation.aug_fn.__name__.replace("color", "saturation")
        if name in CODES:
            threshold = [128] * (name == "solarize_add")
            operation.aug_fn = recorder(recorded, name, lambda *n, more=threshold: [*n, *more])
    # Pillow skips a turn by 0 degrees, so warps that change nothing are not compared.
    samples = [
        [[s for s in sample if s[0] != "warp" or s[1][:6] != [1, 0, 0, 0, 1, 0]] for sample in side]
        for side in (draw([ours], 40_000), run(theirs, recorded, 40_000))
    ]
    assert_same_steps(*samples)


@pytest.mark.peer
def test_erase_draws_as_timm():
    import torch
    from timm.data.random_erasing import RandomErasing

    class Canvas(list):
        def __setitem__(self, index, value):
            _, rows, columns = index
            self.append([columns.start, rows.start, value.shape[2], value.shape[1]])

    random.seed(0)
    erase, theirs = RandomErasing(0.7, mode="pixel", device="cpu"), Canvas()
    for _ in range(20_000):
        erase._erase(theirs, 1, HEIGHT, WIDTH, torch.float32)
    ours = [numbers[:4] for sample in draw([augment.Erase(p=0.7)], 20_000) for _, numbers in sample]
    assert abs(len(ours) - len(theirs)) < 400
    assert_same_distribution(ours, theirs)
