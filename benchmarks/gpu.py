"""The `imagenet` workload's transform, with batches of 256 that are delivered to the GPU."""

import io
from functools import partial
from itertools import cycle, islice

from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import CORES, Contender, Workload

BATCH, IMAGES, REPEATS = 256, 2048, 8
NORMALIZATION = {"mean": peers.MEAN, "std": peers.STD}


def prepare(work):
    from PIL import Image

    # torchvision's CUDA decoder has no fallback for CMYK, or for a PNG that is named as a JPEG.
    files = [path.read_bytes() for path in images.photos()]
    opened = ((file, Image.open(io.BytesIO(file))) for file in files)
    usable = [file for file, image in opened if image.format == "JPEG" and image.mode != "CMYK"]
    images.write(work, list(islice(cycle(usable), IMAGES)))


def synchronized_sizes(batches):
    """Yields the size of each batch, then waits for the GPU so that its work is timed."""
    import torch

    yield from map(len, batches)
    torch.cuda.synchronize()


def stoker_loader(work, decoder="auto", seek=False, normalization=None, **options):
    import stoker

    data = stoker.open(work / "tar").select_columns(["jpg", "cls"])
    if seek:
        data.build_index(jpeg=True)
    image = stoker.Image(
        size=peers.SIZE, crop="random", flip=0.5, decoder=decoder, **normalization or {}
    )
    data = data.select(list(range(IMAGES)) * REPEATS).decode(jpg=image).with_format("torch")
    loader = stoker.Loader(data, BATCH, shuffle=True, device="cuda", **options)
    return lambda: synchronized_sizes(batch["jpg"] for batch in loader)


def torchvision_cuda(work):
    """Decodes batches on the GPU. The transforms draw one crop per call, so they run per image."""
    import torch
    from torchvision.io import decode_jpeg, read_file
    from torchvision.transforms import v2

    files = peers.jpegs(work) * REPEATS
    augment = v2.Compose([v2.RandomResizedCrop(peers.SIZE), v2.RandomHorizontalFlip()])

    def read(paths):
        # Join the files, because a worker creates a shared-memory file for each tensor it sends.
        contents = [read_file(path) for path in paths]
        return torch.cat(contents), [len(content) for content in contents]

    loader = torch.utils.data.DataLoader(
        files, BATCH, shuffle=True, collate_fn=read, num_workers=2, persistent_workers=True
    )

    def batches():
        for joined, sizes in loader:
            decoded = decode_jpeg(list(joined.split(sizes)), "RGB", device="cuda")
            yield torch.stack([augment(image) for image in decoded])

    return lambda: synchronized_sizes(batches())


def torchvision_cpu(work):
    import torch
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image

    folder = ImageFolder(
        work / "folder", peers.transform(), loader=lambda p: decode_image(p, "RGB")
    )
    options = {"num_workers": CORES, "persistent_workers": True, "pin_memory": True}
    dataset = torch.utils.data.ConcatDataset([folder] * REPEATS)
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, **options)
    return lambda: synchronized_sizes(batch.cuda(non_blocking=True) for batch, _ in loader)


WORKLOADS = [
    Workload(
        "gpu",
        "ImageNet photos, random resized crop to 224 and flip, batches of 256 on the GPU",
        "Images",
        prepare,
        {
            "stoker_gpu": Contender(partial(stoker_loader, decoder="gpu"), "stoker"),
            "stoker": Contender(stoker_loader, "stoker"),
            "stoker_seek": Contender(partial(stoker_loader, seek=True), "reference"),
            "stoker_two_threads": Contender(partial(stoker_loader, threads=2), "reference"),
            "stoker_float32": Contender(
                partial(stoker_loader, normalization=NORMALIZATION), "reference"
            ),
            "stoker_float32_on_device": Contender(
                partial(stoker_loader, normalization=NORMALIZATION, normalize_on_device=True),
                "reference",
            ),
            "torchvision_cuda": Contender(torchvision_cuda),
            "torchvision_cpu": Contender(torchvision_cpu),
        },
    )
]
