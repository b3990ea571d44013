"""Whole training recipes on ImageNet photos, to normalised float32 torch batches.

`deit` is a bicubic random resized crop to 224, a flip, RandAugment (timm's rand-m9-mstd0.5-inc1),
random erasing, and mixup or cutmix with smoothed targets. `dino` makes two views of 224 and eight
of 96 from each photo, with colour jitter, grey, blur and solarisation.

Albumentations has no RandAugment, so it picks two of its nearest operations. It also resizes
without antialiasing, which is less work.
"""

import os
from functools import partial
from typing import NamedTuple

from benchmarks import images
from benchmarks.harness import CORES, Contender, Workload
from benchmarks.image_peers import BATCH, MEAN, SIZE, STD, torch_loader

CLASSES = 1000
DINO_BATCH = 25
DINO_STRIDE = 4  # An epoch of `dino` takes every fourth photo.


class DinoView(NamedTuple):
    size: int
    area: tuple[float, float]
    blur: float  # The probabilities of two operations.
    solarize: float = 0


DINO_VIEWS = [
    DinoView(224, (0.4, 1), blur=1),
    DinoView(224, (0.4, 1), blur=0.1, solarize=0.2),
    *[DinoView(96, (0.05, 0.4), blur=0.5)] * 8,
]


def stoker_folder(work, seek):
    import stoker

    if seek:
        stoker.open(work / "folder").build_index(jpeg=True)
    return stoker.open(work / "folder").select_columns(["image", "label"])


def deit_stoker(work, seek=False):
    import stoker
    from stoker import augment

    operations = [augment.RandAugment(count=2, magnitude=9, std=0.5), augment.Erase(p=0.25)]
    options = {"interpolation": "bicubic", "mean": MEAN, "std": STD, "augment": operations}
    data = stoker_folder(work, seek)
    data = data.decode(image=stoker.Image(size=SIZE, crop="random", flip=0.5, **options))
    data = data.mixup("image", "label", alpha=0.8, cutmix=1.0, smoothing=0.1, num_classes=CLASSES)
    loader = stoker.Loader(data.with_format("torch"), BATCH, shuffle=True)
    return lambda: (len(batch["image"]) for batch in loader)


def dino_views():
    import stoker
    from stoker import augment

    def image(view):
        operations = [
            augment.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            augment.Grayscale(p=0.2),
            augment.GaussianBlur(sigma=(0.1, 2), p=view.blur),
            augment.Solarize(p=view.solarize),
        ]
        options = {"interpolation": "bicubic", "mean": MEAN, "std": STD, "augment": operations}
        crop = stoker.RandomCrop(area=view.area)
        return stoker.Image(size=view.size, crop=crop, flip=0.5, **options)

    return stoker.Views([image(view) for view in DINO_VIEWS])


def dino_stoker(work, seek=False):
    import stoker

    data = stoker_folder(work, seek)
    data = data.select(range(0, len(data), DINO_STRIDE)).decode(image=dino_views())
    loader = stoker.Loader(data.with_format("torch"), DINO_BATCH, shuffle=True)
    return lambda: (len(batch["label"]) for batch in loader)


def with_timm_mixup(dataset):
    from timm.data import Mixup
    from torch.utils.data import default_collate

    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=CLASSES)

    def collate(samples):
        return mixup(*default_collate(samples))

    return torch_loader(dataset, batch_size=BATCH, shuffle=True, collate_fn=collate)


def deit_timm(work):
    from timm.data import create_transform
    from torchvision.datasets import ImageFolder

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    transform = create_transform(SIZE, is_training=True, interpolation="bicubic", **policy)
    return with_timm_mixup(ImageFolder(work / "folder", transform))


def import_albumentations():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would look for a new release when imported.
    import albumentations
    import cv2

    cv2.setNumThreads(0)
    return albumentations, {"interpolation": cv2.INTER_CUBIC}


def opencv_folder(work, transform):
    import cv2
    from torchvision.datasets import ImageFolder

    return ImageFolder(
        work / "folder", transform, loader=partial(cv2.imread, flags=cv2.IMREAD_COLOR_RGB)
    )


def deit_albumentations(work):
    a, cubic = import_albumentations()
    choices = [a.AutoContrast(), a.Equalize(), a.InvertImg(), a.Posterize(), a.Sharpen()]
    choices += [a.Solarize(), a.Solarize(), a.ColorJitter(0, 0, 0.8, 0), a.Rotate(27, **cubic)]
    choices += [a.RandomBrightnessContrast(0.8, 0), a.RandomBrightnessContrast(0, 0.8)]
    for axis in "xy":
        choices.append(a.Affine(shear={axis: (-15, 15)}, **cubic))
        choices.append(a.Affine(translate_percent={axis: (-0.4, 0.4)}, **cubic))
    geometry = [a.RandomResizedCrop((SIZE, SIZE), **cubic), a.HorizontalFlip()]
    output = [a.Normalize(MEAN, STD), a.Erasing(p=0.25), a.ToTensorV2()]
    pipeline = a.Compose([*geometry, a.SomeOf(choices, n=2, replace=True), *output])
    return with_timm_mixup(opencv_folder(work, lambda photo: pipeline(image=photo)["image"]))


def dino_albumentations(work):
    from torch.utils.data import DataLoader, Subset

    a, cubic = import_albumentations()

    def pipeline(view):
        crop = a.RandomResizedCrop((view.size, view.size), view.area, **cubic)
        colour = [a.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), a.ToGray(p=0.2)]
        colour += [a.GaussianBlur(sigma_limit=(0.1, 2), p=view.blur), a.Solarize(p=view.solarize)]
        output = [a.Normalize(MEAN, STD), a.ToTensorV2()]
        return a.Compose([crop, a.HorizontalFlip(), *colour, *output])

    pipelines = [pipeline(view) for view in DINO_VIEWS]
    photos = opencv_folder(work, lambda photo: [run(image=photo)["image"] for run in pipelines])
    photos = Subset(photos, range(0, len(photos), DINO_STRIDE))
    loader = DataLoader(photos, DINO_BATCH, True, num_workers=CORES, persistent_workers=True)
    return lambda: (len(labels) for _, labels in loader)


def stoker_contenders(build):
    return {
        "stoker": Contender(build, "stoker"),
        "stoker_seek": Contender(partial(build, seek=True), "stoker"),
    }


WORKLOADS = [
    Workload(
        "deit",
        "ImageNet photos, bicubic crop to 224, RandAugment, erasing and mixup, float32",
        "Images",
        images.prepare,
        stoker_contenders(deit_stoker)
        | {"albumentations": Contender(deit_albumentations), "timm": Contender(deit_timm)},
        folder="imagenet",
    ),
    Workload(
        "dino",
        "ImageNet photos, two views of 224 and eight of 96 with jitter and blur, float32",
        "Photos",
        images.prepare,
        stoker_contenders(dino_stoker) | {"albumentations": Contender(dino_albumentations)},
        folder="imagenet",
    ),
]
